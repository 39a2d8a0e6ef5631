"""How close an agent's estimates of the conditions come to the truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from quickstudy.core.episodes import steps_in_episode
from quickstudy.core.task_space import Category, Quantity, TaskSpace
from quickstudy.core.tasks import Task, conditions_at
from quickstudy.core.types import Rollout
from quickstudy.learning.actors import as_estimating
from quickstudy.runs.agent import Agent

_Z_95 = 1.96


@dataclass(frozen=True)
class Accuracy:
    """For a choice, `error` and `prior` are the shares of wrong guesses."""

    error: float  # root mean square
    prior: float  # the key's standard deviation, which is the error of always guessing its mean
    coverage: float  # how often the 95% interval holds the truth


def has_estimates(agent: Agent) -> bool:
    if agent.spec.task is None:
        return False
    return as_estimating(agent._method.actor(agent.state)) is not None


class LastEstimates:
    """Records each slot's posterior at its last step."""

    def __init__(self, stage: int) -> None:
        self._stage = stage
        self._batches: list[Any] = []

    def note(self, stage: int, rollout: Rollout, episode: int) -> None:
        if stage == self._stage:
            last = (*np.indices(rollout.valid.shape[:2]), rollout.valid.sum(axis=-1) - 1)
            names = ("mean", "std", "log_probs")
            posterior = [np.asarray(rollout.extras[name])[last] for name in names]
            self._batches.append([*posterior, steps_in_episode(rollout)[last]])

    def accuracies(
        self, space: TaskSpace | None, tasks: Sequence[Task]
    ) -> dict[str, Accuracy] | None:
        if space is None or not self._batches:
            return None
        *posterior, steps = jax.tree.map(lambda *x: np.concatenate(x), *self._batches)
        mean, std, log_probs = (x.reshape(steps.size, 1, x.shape[-1]) for x in posterior)
        found = space.described(mean, std, np.exp(log_probs))
        # An estimate has seen only the steps before its own.
        seen = zip(tasks, np.maximum(steps - 1, 0).tolist(), strict=True)
        truths = [space.values(conditions_at(task, step)) for task, own in seen for step in own]
        accuracies = {}
        for part in space.parts:
            if all(part.name in each for each in truths):
                truth = [each[part.name] for each in truths]
                if isinstance(part, Category):
                    accuracies[part.name] = _of_category(part, found[part.name], truth)
                elif np.shape(truth[0]) == part.shape:
                    accuracies[part.name] = _of_quantity(part, found[part.name], truth)
        return accuracies


def _of_quantity(quantity: Quantity, found: tuple[Any, Any], truths: list[Any]) -> Accuracy:
    """The estimated mean and spread are [episodes, 1, ...]."""
    mean, std = found
    errors = mean - np.array(truths, float)[:, None]
    holds = np.abs(errors) <= _Z_95 * std + 1e-9 * np.abs(mean)
    return Accuracy(float(np.sqrt(np.mean(errors**2))), quantity.spread, float(holds.mean()))


def _of_category(category: Category, found: Mapping[Any, Any], truths: list[Any]) -> Accuracy:
    """A choice's 95% interval is the smallest set of values with that much probability."""
    probabilities = np.stack(list(found.values()), axis=-1)
    flags = np.array([category.encoded(truth) for truth in truths])[:, None]
    of_truth = (probabilities * flags).sum(axis=-1, keepdims=True)
    likelier = (probabilities * (probabilities > of_truth)).sum(axis=-1)
    is_wrong = (np.eye(category.size)[probabilities.argmax(axis=-1)] * flags).sum(axis=-1) == 0
    return Accuracy(
        float(is_wrong.mean()), 1 - max(category.shares), float((likelier < 0.95).mean())
    )


def accuracy_rows(accuracies: Mapping[str, Accuracy]) -> list[tuple[str, ...]]:
    rows = [
        (name, f"{each.error:.3g}", f"{each.prior:.3g}", f"{each.coverage:.0%}")
        for name, each in accuracies.items()
    ]
    return [("estimate of", "error", "error of a guess", "95% interval holds"), *rows]


def estimate_lines(estimate: Mapping[str, Any]) -> list[str]:
    """The result of `Controller.estimate`, in words."""
    lines = []
    for name, found in estimate.items():
        if isinstance(found, Mapping):
            text = ", ".join(f"{value} ({share:.0%})" for value, share in found.items())
        else:
            pairs = zip(*map(np.ravel, found), strict=True)
            text = ", ".join(f"{mean:.4g} ± {std:.2g}" for mean, std in pairs)
        lines.append(f"It estimates {name} at {text}.")
    return lines
