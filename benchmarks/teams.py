"""Print the table of multi-agent and event-driven control, in docs/benchmarks.md.

    python benchmarks/teams.py FOLDER [--only NAME ...]

The runs are kept in FOLDER, and one that is already there is not trained again.
"""

from importlib import import_module
from pathlib import Path

import numpy as np
from common import (
    SAMPLED,
    SCORING_SEED,
    SEEDS,
    main,
    over_seeds,
    print_row,
    quickstudy,
    read_metrics,
    trained,
)
from rules import (
    against_random,
    discounted_returns,
    hold_to_headway,
    nearest_fire,
    random_returns,
    team_returns,
)

import quickstudy as qs
from quickstudy.extras.families.bus_line import BusLine
from quickstudy.extras.families.wildfire import Wildfire

SPREAD = "mpe2.simple_spread_v4:parallel_env"
PURSUIT = "pettingzoo.sisl.pursuit_v6:parallel_env"
TIC_TAC_TOE = "pettingzoo.classic.tictactoe_v3:env"


def make(name: str):
    module, _, factory = name.partition(":")
    return getattr(import_module(module), factory)()


def runs_of(folder: Path, name: str, arguments: str, seeds: int = 3) -> list[Path]:
    return [trained(folder, f"{name}-{n}", f"{arguments} --seed {n}") for n in SEEDS[:seeds]]


def cost(runs: list[Path]) -> str:
    last = [read_metrics(run)[-1] for run in runs]
    return f"{last[0]['env_steps'] / 1e3:.0f}k, {max(x['seconds'] for x in last) / 60:.0f} min"


def scores(runs: list[Path], field: str, episodes: int, flags: str = "") -> list[dict]:
    evaluation = f"eval {SAMPLED} --episodes {episodes} --seed {SCORING_SEED} {flags}"
    return [quickstudy(evaluation, run)["curve"][0][field] for run in runs]


def mean_over_seeds(runs: list[Path], field: str, episodes: int, flags: str = "") -> str:
    return over_seeds([each["mean"] for each in scores(runs, field, episodes, flags)])


def rule(env, decide, episodes: int = 200) -> str:
    return over_seeds(discounted_returns(env, decide, episodes, SCORING_SEED))


def spread(folder: Path) -> None:
    chance = over_seeds(random_returns(make(SPREAD), 400, SCORING_SEED))
    for mode in ("decentralized", "centralized", "concurrent"):
        arguments = f"ppo {SPREAD} --multi-agent {mode}"
        runs = runs_of(folder, f"spread-{mode}", arguments)
        score = mean_over_seeds(runs, "return", 400)
        print_row(f"`{arguments}`", cost(runs), score, f"random {chance}")


def pursuit(folder: Path) -> None:
    runs = runs_of(folder, "pursuit", f"ppo {PURSUIT}", seeds=1)
    (score,) = scores(runs, "return", 16)
    chance = over_seeds(random_returns(make(PURSUIT), 16, SCORING_SEED))
    margin = f"{score['mean']:.2f} ± {score['high'] - score['mean']:.2f}"
    print_row(f"`ppo {PURSUIT}`", cost(runs), margin, f"random {chance}")


def tic_tac_toe(folder: Path) -> None:
    arguments = f"ppo {TIC_TAC_TOE} --horizon 9"
    runs = runs_of(folder, "tic-tac-toe", arguments)
    controllers = [qs.load(run).controller(deterministic=True) for run in runs]
    results = [against_random(make(TIC_TAC_TOE), x, 1000, SCORING_SEED) for x in controllers]
    wins, losses, illegal = zip(*results, strict=True)
    shares = [", ".join(f"{x:.3f}" for x in each) for each in (wins, losses)]
    score = f"wins {shares[0]}; loses {shares[1]}; {sum(illegal)} illegal moves"
    print_row(f"`{arguments}`", cost(runs), score, "")


def wildfire(folder: Path) -> None:
    rng = np.random.default_rng(SCORING_SEED)
    rules = {
        "random": lambda obs: rng.integers(6),
        "nearest fire": nearest_fire(polite=False),
        "nearest free fire": nearest_fire(polite=True),
    }
    others = ", ".join(f"{name} {rule(Wildfire(), decide)}" for name, decide in rules.items())
    for step in (0, 1, 10):
        arguments = "ppo wildfire" + (f" --env-arg time_step={step}" if step else "")
        runs = runs_of(folder, f"wildfire-{step}", arguments)
        # All are scored in continuous time, which is the problem that rounding stands in for.
        score = mean_over_seeds(runs, "discounted_return", 200, "--env-arg time_step=0")
        print_row(f"`{arguments}`", cost(runs), score, "" if step else others)


def wildfire_at_length(folder: Path) -> None:
    """By its authors' method, and paired with the best rule over the same starts."""
    arguments = "trpo wildfire --horizon 100 --num-envs 128 --max-kl 0.02 --iterations 250"
    runs, starts = (
        runs_of(folder, "wildfire-trpo", f"{arguments} --validate-every 1e9", seeds=1),
        (3000, SCORING_SEED),
    )
    own = team_returns(Wildfire(), qs.load(runs[0]).controller(deterministic=False).act, *starts)
    ruled = discounted_returns(Wildfire(), nearest_fire(polite=True), *starts)
    lead = f"nearest free fire {over_seeds(ruled)}; the lead is {over_seeds(own - ruled, 3)}"
    print_row(f"`{arguments}`", cost(runs), over_seeds(own), lead)


def bus(folder: Path) -> None:
    tuned = {x: discounted_returns(BusLine(), hold_to_headway(x), 20, 0) for x in range(5, 13)}
    best = max(tuned, key=lambda target: tuned[target].mean())
    others = (
        f"never holding {rule(BusLine(), lambda obs: 0)}, "
        f"holding to {best} minutes {rule(BusLine(), hold_to_headway(best))}"
    )
    runs = runs_of(folder, "bus", "ppo bus-line")
    print_row("`ppo bus-line`", cost(runs), mean_over_seeds(runs, "discounted_return", 200), others)


if __name__ == "__main__":
    rows = [spread, pursuit, tic_tac_toe, wildfire, wildfire_at_length, bus]
    main(__doc__, rows, ("`quickstudy train ...`", "Training", "Score", "Compared with"))
