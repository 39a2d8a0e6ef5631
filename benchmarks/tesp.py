"""TESP against MAML and Meta-SGD, at equal steps, on new goals and on goals beyond the range.

python benchmarks/tesp.py FOLDER [--only reacher wheeled]
"""

from pathlib import Path

from common import SCORING_SEED, SEEDS, main, over_seeds, print_row

import quickstudy as qs
from quickstudy.core.intervals import Estimate

STEPS = 2_000_000
EPISODES = 16  # that the rivals adapt on. TESP takes only those of its trained stages.
ROBOT = {"activation": "relu", "gamma": 0.95, "gae_lambda": 0.9}
TESP = {**ROBOT, "meta_batch_size": 16, "fast_batch_size": 2, "buffer_size": 2, "inner_steps": 1}
TESP |= {"learning_rate": 5e-3, "max_kl": 0.05, "embedding_size": 4, "min_std": 0.3}
RIVAL = {**ROBOT, "meta_batch_size": 10, "initial_std": 0.7, "min_std": 0.3, "cg_damping": 0.1}
# Each method takes the best of three settings, by seed 0's return on training goals. These are
# the rivals'. TESP's others had 4 episodes a round, and 3 inner steps.
LARGE_ROUNDS = {**RIVAL, "fast_batch_size": 8, "max_kl": 0.04}
LONG_STEP = {**RIVAL, "fast_batch_size": 4, "inner_lr": 0.3, "max_kl": 0.04}
TWO_STEPS = {**RIVAL, "fast_batch_size": 4, "inner_steps": 2, "max_kl": 0.08}


def returns(folder: Path, env: str, algorithm, seed: int) -> list[float]:
    """After adapting, on the test goals and on those beyond the range."""
    tasks, run = qs.tasks(env), folder / f"{env}-{type(algorithm).__name__}-{seed}"
    if not run.exists():
        rarely = {"validate_every": 10_000, "validation_tasks": 2}
        qs.train(algorithm, tasks, steps=STEPS, seed=seed, out=run, **rarely)
    stages = None if isinstance(algorithm, qs.TESP) else EPISODES // algorithm.fast_batch_size
    how = {"stages": stages, "episodes": 1, "seed": SCORING_SEED}
    found = (
        qs.evaluate(qs.load(run), tasks, num_tasks=50, split=split, deterministic=False, **how)
        for split in ("test", "ood")
    )
    return [each.to_dict()["curve"][-1]["return"]["mean"] for each in found]


def contest(folder: Path, env: str, algorithms: list) -> None:
    ours = None
    for each in algorithms:
        splits = [*zip(*(returns(folder, env, each, x) for x in SEEDS), strict=True)]
        leads = map(Estimate.of_difference, ours, splits) if ours else ["", ""]
        print_row(f"`{env}`", type(each).__name__, *(over_seeds(x, 1) for x in splits), *leads)
        ours = ours or splits


def reacher(folder):
    contest(
        folder, "reacher-2", [qs.TESP(**TESP), qs.MAML(**TWO_STEPS), qs.MetaSGD(**LARGE_ROUNDS)]
    )


def wheeled(folder):
    contest(folder, "wheeled", [qs.TESP(**TESP), qs.MAML(**LONG_STEP), qs.MetaSGD(**LONG_STEP)])


if __name__ == "__main__":
    columns = ["Family", "Method", "test", "ood", "TESP's lead: test", "ood"]
    main(__doc__, [reacher, wheeled], columns)
