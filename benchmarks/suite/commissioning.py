"""`belief` as an engineer would take it into service: at rest, in shadow, and through faults.

Each plant is trained with --track, and once more for return alone. What the folder holds is kept.
The tank needs the environment of `make test-outside`, and the FMU that tank.sh builds.
"""

import argparse
import json
import warnings
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from one_run import one_on_each_core
from plants import EXAMPLES, HERE, family

import quickstudy as qs
from quickstudy.core.specifications import Specifications
from quickstudy.runs.baselines.baseline import BaselineActor, baselines_of

SEEDS, HORIZONS, TASKS, RESTS = (11, 12, 13), 20, 40, 6
LOAD = 0.03  # added to every action, as a share of its range
WRONG = 0.01  # the error of a frozen reading that starts the clock, as a share of the range
CLASSICAL = EXAMPLES / "outside" / "classical.py"


class Plant(NamedTuple):
    track: list[str]
    baseline: str
    gains: dict
    span: float  # of the set-points
    strange: dict  # conditions well out of range, which matter
    held: dict = {}
    steps: int = 120_000


def ranges(names: str, low: float, high: float) -> dict:
    return dict.fromkeys(names.split(), f"loguniform({low},{high})")


PLANTS = {
    "oven": Plant(
        ["obs[0]=obs[1]"],
        f"{EXAMPLES}/pid.py:PI",
        {"kp": 0.02232, "ki": 0.0009334, "bias": 0.2011},  # as `make demo` tunes it
        40,
        {"power": 10_000},
        {"set_point": 345.0},
    ),
    "tanks": Plant(
        ["obs[0]=obs[2]", "obs[1]=obs[3]"],
        f"{HERE}/simulators.py:LoopsPI",
        ranges("kp", 0.02, 2) | ranges("ki", 0.001, 0.2),
        6,
        {"pump": 3.5},
        {"hold_steps": 10**6, "set_points": (11.0, 12.0)},
    ),
    "drone": Plant(
        ["obs[0]=0", "obs[1]=0"],
        f"{HERE}/simulators.py:Autopilot",
        ranges("kz dz kx dx kt dt", 0.05, 2) | ranges("iz it", 0.002, 0.1),
        2,
        {"mass": 0.25},
    ),
    "tank": Plant(
        ["obs[0]=1"],
        f"{CLASSICAL}:TankPI",
        ranges("kp", 0.2, 30) | ranges("ki", 0.01, 5) | {"bias": 0.3},
        1.3,
        {"area": 0.15},
        steps=40_000,
    ),
}


def played(agent, baseline, tasks, task, seed, steps, enabled, fault=None, load=0.0):
    """Under `supervise`. It gives the controller, and each step's observation, action and mode."""
    space, controller, player = tasks.spec.action, agent.controller(), baseline.player()
    low, high, rows, stuck = *map(np.array, (space.low, space.high)), [], None
    with closing(tasks.open(task)) as plant:
        obs = tasks.spec.observation.flatten(plant.reset(seed))
        for step in range(steps):
            fallback, seen = space.legal(player.act(obs, not step, {})), obs.copy()
            stuck = stuck if fault and step > fault[0] else obs[fault[2]] if fault else None
            if fault and fault[0] <= step < fault[1]:
                seen[fault[2]] = stuck
            action, mode = controller.supervise(seen, fallback, enabled(step))
            if not np.allclose(action, fallback, atol=1e-5):
                player.follow(obs, space.in_policy_units(action))
            obs = plant.step(np.clip(action + load * (high - low), low, high, dtype=action.dtype))[
                0
            ]
            obs = tasks.spec.observation.flatten(obs)
            rows.append((obs, (action - low) / (high - low), mode))
    return controller, *map(np.array, zip(*rows, strict=True))


def trained(name: str, seed: int, folder: Path, **options):
    if not folder.exists():
        given = {"steps": PLANTS[name].steps, "seed": seed, "workers": 0, "out": folder}
        qs.train(qs.Belief(**options), family(name, hide_reward=True), **given)
    return qs.load(folder)


def measured(name: str, seed: int, folder: Path) -> dict:
    warnings.simplefilter("ignore")
    how, tasks = PLANTS[name], family(name, hide_reward=True)
    agent, horizon = (
        trained(name, seed, folder / f"{name}-{seed}", track=how.track),
        tasks.spec.horizon,
    )
    free = trained(name, seed, folder / f"{name}-{seed}-free", smoothness=0)
    scoring = {"num_tasks": 100, "episodes": 1, "stages": 0, "seed": 100 + seed, "workers": 0}
    scores = qs.evaluate(agent, tasks, baseline=how.baseline, baseline_arg=how.gains, **scoring)
    (other,), unbound = scores.baselines, qs.evaluate(free, tasks, **scoring)
    ours, theirs, best = (x.curve[0].returns.mean for x in (scores, other, unbound))
    found = {"lead": ours - theirs, "free lead": best - theirs}
    for who, each in (("ours", scores.margins), ("PI", other.margins)):
        found |= {f"{who} weak 0": each.gain.low < 1, f"{who} strong 0": each.gain.high > 1}
        found[f"{who} late 0"] = each.delay > 0

    baseline = BaselineActor(
        *baselines_of(how.baseline, other.arguments), other.arguments, tasks.spec, True
    )
    drawn, tracked = (
        tasks.sample(np.random.default_rng(seed), TASKS, "test"),
        Specifications.of(agent.algorithm, agent.spec).tracked,
    )
    held = family(name, hide_reward=True, env_args=how.held)

    def run(number, steps, enabled=lambda step: True, on=tasks, changes=(), **more):
        task = {**drawn[number], **dict(changes)}
        return played(agent, baseline, on, task, number, steps, enabled, **more)

    for who, load in product(("ours", "PI"), (0, LOAD)):
        rows = []
        for n in range(RESTS):
            _, obs, actions, modes = run(
                n, HORIZONS * horizon, lambda _, x=who: x == "ours", held, load=load
            )
            errors = np.array([obs[:, x.column] - x.wanted(obs) for x in tracked])[
                :, -5 * horizon :
            ]
            move = np.abs(np.diff(actions[-5 * horizon :], axis=0)).mean()
            figures = (
                np.abs(errors.mean(axis=1)).max() / how.span,
                errors.std(axis=1).max() / how.span,
            )
            rows.append((*figures, move, np.mean(modes != "learned")))
        kinds = ("offset", "ripple", "move", "fallback")
        found |= {f"{who} {x} {load}": y for x, y in zip(kinds, np.mean(rows, axis=0), strict=True)}

    sound = [run(n, 4 * horizon) for n in range(TASKS)]
    found["false fallback"] = np.mean([x[3] != "learned" for x in sound])
    found["usual move"] = np.mean([np.abs(np.diff(x[2], axis=0)).max() for x in sound])
    jumps = [
        run(n, 2 * horizon, lambda step: step // (horizon // 2 + 7) % 2 > 0) for n in range(10)
    ]
    found["hand-over"] = max(
        np.abs(np.diff(a, axis=0))[m[1:] != m[:-1]].max() for *_, a, m in jumps
    )
    for title, enabled in (("control", True), ("shadow", False)):
        estimates = [run(n, horizon, lambda _, x=enabled: x)[0].estimate() for n in range(TASKS)]
        pairs = ((x[key], task[key]) for x, task in zip(estimates, drawn, strict=True) for key in x)
        found[title] = np.mean([abs(mean - truth) < 1.96 * std for (mean, std), truth in pairs])
    soon, column, noticed, returned = horizon // 5, tracked[0].column, [], []
    for n in range(20):
        start, end = n + 2, n + 2 + horizon // 2
        _, obs, _, modes = run(n, 6 * horizon, fault=(start, end, column))
        # A noise-free sensor that freezes at rest still reads right, so nothing can show it.
        is_wrong = np.abs(obs[start:end, column] - obs[start - 1, column]) > WRONG * how.span
        is_noticed = modes[start:end] != "learned"
        if is_wrong.any() or is_noticed.any():
            noticed.append(is_noticed[: np.append(is_wrong, True).argmax() + soon].any())
        returned.append(modes[-1] == "learned")
    found |= {"frozen": np.mean(noticed), "counted": len(noticed), "returns": np.mean(returned)}
    strange = [run(n, soon, changes=how.strange)[3] for n in range(20)]
    found["strange"] = np.mean([(x != "learned").any() for x in strange])
    return {key: float(x) for key, x in found.items()}


def kept(name: str, seed: int, folder: Path) -> dict:
    if not (file := folder / f"{name}-{seed}.json").exists():
        file.write_text(json.dumps(measured(name, seed, folder)))
    return json.loads(file.read_text())


def summarize(results: dict[str, list[dict]]) -> None:
    def pair(title: str, load: float = 0, form: str = ".2%") -> str:
        key = f"{title} {'load' if load else 0}:{form}"
        return f"{{ours {key}}} ({{PI {key}}})"

    rows = {
        "Offset, of the set-points' range (the baseline's)": pair("offset", 0),
        "The same under a load": pair("offset", LOAD),
        "Ripple": pair("ripple", 0),
        "Movement at rest, of the action's range": pair("move", 0),
        "Lead over the baseline (when trained for return alone)": "{lead:.3g} ({free lead:.3g})",
        "Runs that hold the plant at 1.3 times the gain": pair("strong", form=".0%"),
        "At the gain over 1.3": pair("weak", form=".0%"),
        "With one more step of delay": pair("late", form=".0%"),
        "Coverage in control, and in shadow": "{control:.0%}, {shadow:.0%}",
        "Largest move of a hand-over (of ordinary control)": "{hand-over:.1%} ({usual move:.0%})",
        "Steps on the fallback with nothing wrong": "{false fallback:.2%}",
        "The same at rest, and under a load": "{ours fallback 0:.2%}, {ours fallback load:.1%}",
        "A frozen sensor is noticed in time (trials)": "{frozen:.0%} ({counted:.0f})",
        "Control has then returned": "{returns:.0%}",
        "A strange plant is noticed in time": "{strange:.0%}",
    }
    means = [
        {key.replace("0.03", "load"): np.mean([x[key] for x in own]) for key in own[0]}
        for own in results.values()
    ]
    print("| | " + " | ".join(results) + " |\n" + "|---" * (1 + len(results)) + "|")
    for title, form in rows.items():
        print(f"| {title} | " + " | ".join(form.format_map(each) for each in means) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=list(PLANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    with one_on_each_core() as pool:
        jobs = {
            x: [pool.submit(kept, x, n, given.folder) for n in given.seeds] for x in given.plants
        }
        results = {name: [each.result() for each in own] for name, own in jobs.items()}

    summarize(results)


if __name__ == "__main__":
    main()
