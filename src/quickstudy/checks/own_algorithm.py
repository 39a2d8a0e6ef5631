"""Slips in a user's own algorithm, named where they are made and not where they would show."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from quickstudy.core.errors import InputError, warn
from quickstudy.core.types import Metrics, Plan


def require_possible(name: str, plan: Plan) -> None:
    if min(plan.tasks, plan.episodes) < 1 or plan.stages < 0:
        raise InputError(
            f"{name} plans {plan.tasks} tasks, {plan.episodes} episodes and {plan.stages} stages. "
            "A Plan needs at least 1, 1 and 0."
        )


def as_metrics(given: Mapping[str, Any]) -> Metrics:
    metrics = {}
    for name, value in given.items():
        try:
            metrics[name] = float(value)
        except (TypeError, ValueError):
            raise InputError(
                f"iterate's metric {name!r} is not one number. Log its mean, or leave it out."
            ) from None
    return metrics


def warn_of_another_form(before: Any, after: Any) -> None:
    """A checkpoint is loaded into what `init` gives, so it must keep those arrays."""
    was, now = (
        {jax.tree_util.keystr(place): np.shape(x) for place, x in jax.tree.leaves_with_path(state)}
        for state in (before, after)
    )
    if changed := was.items() ^ now.items():
        warn(
            f"iterate changed the form of state{min(changed)[0]}, so the run could not be loaded. "
            "Return a state with the arrays and shapes that init gives, and with no PerTask."
        )
