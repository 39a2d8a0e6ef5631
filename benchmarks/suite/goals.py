"""`belief` on goals that only the reward shows: with its candidates, and with the network alone."""

import warnings
from itertools import product

import numpy as np
from one_run import STEPS, one_on_each_core, trials
from routes import SEEDS, TASKS

import quickstudy as qs
from quickstudy.belief import candidates
from quickstudy.belief.tuning import TUNING
from quickstudy.core.episodes import by_episode
from quickstudy.core.intervals import Estimate
from quickstudy.proof.estimates import LastEstimates

FAMILIES = ("point-goal", "reacher-2", "cheetah-vel")


def scores(name: str, seed: int, has_candidates: bool) -> tuple[np.ndarray, float]:
    """The first episodes' returns, and the estimate's error as a share of a guess's."""
    warnings.simplefilter("ignore")
    candidates.TUNING = TUNING if has_candidates else TUNING._replace(max_candidate_numbers=0)
    tasks, last = qs.tasks(name), LastEstimates(0)
    agent = qs.train(qs.Belief(), tasks, steps=STEPS, seed=seed)
    drawn, rollout = trials(agent, tasks, 100 + seed, TASKS, quota=1)
    last.note(0, rollout, 0)
    (accuracy,) = last.accuracies(agent.spec.task, drawn).values()
    return by_episode(rollout, 1)[0].ravel(), accuracy.error / accuracy.prior


if __name__ == "__main__":
    print("| Family | Network alone | With candidates | Lead | Errors |\n" + "|---" * 5 + "|")
    with one_on_each_core() as pool:
        for name in FAMILIES:
            runs = [pool.submit(scores, name, seed, x) for x, seed in product((False, True), SEEDS)]
            returns, errors = zip(*(each.result() for each in runs), strict=True)
            without, ours = np.reshape(returns, (2, len(SEEDS), -1))
            lead, errors = Estimate.of(ours - without), np.reshape(errors, (2, -1)).mean(axis=1)
            print(
                f"| `{name}` | {without.mean():.3g} | {ours.mean():.3g} | {lead.mean:.3g} "
                f"({lead.low:.3g} to {lead.high:.3g}) | {errors[0]:.0%}, {errors[1]:.0%} |",
                flush=True,
            )
