"""What a run of skills is scored by: how far they go, and how well their ends tell them apart."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.tasks import Task
from quickstudy.runs.agent import Agent
from quickstudy.sampling.sampler import Sampler

_NEIGHBOURS = 5


@dataclass(frozen=True)
class SkillScores:
    distance: float  # from the start to the final position
    accuracy: float
    final_positions: list[list[float]]  # the mean of each skill's

    def __str__(self) -> str:
        return (
            f"The {len(self.final_positions)} skills travel {self.distance:.3g} on average, and "
            f"the final position tells which it was {self.accuracy:.0%} of the time."
        )


def skill_paths(
    agent: Agent,
    sampler: Sampler,
    tasks: list[Task],
    key: PRNGKeyArray,
    episodes: int,
    deterministic: bool,
) -> list[list[np.ndarray]]:
    """For each skill, the positions of `episodes` episodes. Each has random numbers of its own."""
    algorithm: Any = agent.algorithm
    chosen, paths = [tasks[number % len(tasks)] for number in range(episodes)], []
    for skill in range(algorithm.num_skills):
        actor = algorithm.actor(agent.state, deterministic).using(skill)
        rollout = sampler.episodes(actor, chosen, jax.random.fold_in(key, skill), slots=1)
        places = algorithm._travelled(rollout, sampler.spec.observation)
        paths.append([x[0][valid[0]] for x, valid in zip(places, rollout.valid, strict=True)])
    return paths


def score_skills(paths: list[list[np.ndarray]]) -> SkillScores:
    ends = np.array([[path[-1] for path in own] for own in paths], np.float64)
    distance = float(np.linalg.norm(ends, axis=-1).mean())
    return SkillScores(distance, told_apart(ends), ends.mean(axis=1).tolist())


def told_apart(ends: np.ndarray) -> float:
    """`ends` are [skills, episodes, coordinates]. Half of each skill's episodes are classified by
    their nearest neighbours in the other half, and then the other way round."""
    from scipy.spatial import KDTree  # slow to import

    skills, half = len(ends), ends.shape[1] // 2
    labels, right = np.repeat(np.arange(skills), half), []
    halves = [x.reshape(skills * half, -1) for x in (ends[:, :half], ends[:, half : 2 * half])]
    for known, asked in (halves, halves[::-1]):
        nearest = KDTree(known).query(asked, range(1, min(_NEIGHBOURS, half) + 1))[1]
        votes = labels[nearest][..., None] == np.arange(skills)
        # A tie goes to the nearer.
        weights = 1 + 0.5 ** np.arange(2, 2 + nearest.shape[1])
        right.append((votes * weights[:, None]).sum(axis=1).argmax(axis=1) == labels)
    return float(np.mean(right))
