"""Meta-World's protocol, and the scores that it asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quickstudy.core.tasks import Task
from quickstudy.extras.meta_world.family import (
    ADAPTATION_EPISODES,
    GOALS_PER_CLASS,
    SCORED_EPISODES,
)

_ENVIRONMENTS = 20  # that Meta-World's own evaluator runs


@dataclass(frozen=True)
class MetaWorldScores:
    """Of the last stage."""

    departures: tuple[str, ...]  # from the protocol
    adaptation_episodes: float
    classes: tuple[dict[str, Any], ...]
    goals: tuple[dict[str, Any], ...]
    first_to_finish_success: float

    def rows(self) -> list[tuple[str, ...]]:
        cells = [
            (each["name"], str(each["goals"]), f"{each['return']:.0f}", f"{each['success']:.2f}")
            for each in self.classes
        ]
        return [("class", "goals", "return", "success"), *cells]

    def notes(self) -> list[str]:
        verdict = f"departs from it: {'; '.join(self.departures)}" if self.departures else "does"
        return [
            "Counting only the first episodes of a class to finish, as Meta-World's evaluator "
            f"does, success would read {self.first_to_finish_success:.2f}.",
            f"To compare with published scores, follow Meta-World's protocol. This {verdict}.",
        ]


def meta_world_scores(
    tasks: Sequence[Task],
    returns: np.ndarray,
    succeeded: np.ndarray,
    steps_to_success: np.ndarray,
    adaptation_episodes: float,
    departures: Sequence[str],
) -> MetaWorldScores:
    """The arrays are [tasks, episodes]. `departures` are those that only the caller can see."""
    names = np.array([task["name"] for task in tasks])
    members = {name: np.flatnonzero(names == name) for name in sorted(set(names.tolist()))}

    def means(rows: Any) -> dict[str, float]:
        return {"return": float(returns[rows].mean()), "success": float(succeeded[rows].mean())}

    departures = list(departures)
    if (fewest := min(map(len, members.values()))) < GOALS_PER_CLASS:
        departures.append(f"{fewest} of {GOALS_PER_CLASS} goals for a class")
    if returns.shape[1] != SCORED_EPISODES:
        departures.append(f"{returns.shape[1]} scored episodes, not {SCORED_EPISODES}")
    if adaptation_episodes > ADAPTATION_EPISODES:
        departures.append(f"{adaptation_episodes:g} episodes to adapt, not {ADAPTATION_EPISODES}")

    side_by_side = max(_ENVIRONMENTS // len(members), 1)
    rounds = [
        rows[start : start + side_by_side]
        for rows in members.values()
        for start in range(0, len(rows), side_by_side)
    ]
    return MetaWorldScores(
        tuple(departures),
        adaptation_episodes,
        tuple({"name": name, "goals": len(rows), **means(rows)} for name, rows in members.items()),
        tuple({"name": t["name"], "goal": t["goal"], **means(i)} for i, t in enumerate(tasks)),
        float(np.mean([first_to_finish(succeeded[r], steps_to_success[r]) for r in rounds])),
    )


def first_to_finish(succeeded: np.ndarray, steps_to_success: np.ndarray) -> float:
    """What `metaworld.evaluation` reads for goals of one class that run side by side.

    It keeps as many episodes for the class as each goal should have. Success ends an episode, so
    those that it keeps are mostly successes.
    """
    order = np.argsort(steps_to_success.cumsum(axis=1), axis=None, kind="stable")
    return float(succeeded.ravel()[order[: succeeded.shape[1]]].mean())
