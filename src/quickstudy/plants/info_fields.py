"""Find out which numbers an environment reports in `info`, and their shapes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.family import Family
from quickstudy.core.limits import Limit
from quickstudy.core.spaces import Box
from quickstudy.core.types import TRUE_OBSERVATION
from quickstudy.plants.recording import Player, Trial

_PROBE_STEPS = 50


def example_info(family: Family, steps: int = _PROBE_STEPS) -> dict[str, np.ndarray]:
    """An array of zeros for each field, with its shape and type."""
    return _steady_numbers(_infos(family, steps))


def _always_there(family: Family, name: str) -> bool:
    return all(name in info for info in _infos(family, _PROBE_STEPS))


def _infos(family: Family, steps: int) -> list[dict[Any, Any]]:
    (task,) = family.sample(np.random.default_rng(0), 1, "train")
    if family.is_compiled:
        key, dynamics = jax.random.key(0), family.dynamics
        action: Any = np.zeros(*family.spaces[1].policy_action)
        shapes = jax.eval_shape(
            lambda: dynamics.step(task, dynamics.reset(task, key)[0], action, key)[-1]
        )
        return [jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)]
    if not family.has_info:
        return []
    # A neutral action or the first choice, since random ones may end the episode early.
    trial = Trial(0, level=0.0 if isinstance(family.spaces[1], Box) else -1.0)
    with Player(family, task) as player:
        rows = player.rows(trial, min(steps, family.spec.horizon))
        return [dict(row.info or {}) for row in rows][1:]


def info_shapes(family: Family, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """`TRUE_OBSERVATION` is left out where the observation is the true one, or there is no info."""
    if TRUE_OBSERVATION in names:
        has_it = family.recipe.sensor_noise and family.has_info
        own = {TRUE_OBSERVATION: (family.plain.spaces[0].size,)} if has_it else {}
        return own | info_shapes(family, [x for x in names if x != TRUE_OBSERVATION])
    known = example_info(family) if names else {}
    if not known.keys() >= set(names):  # it may come only at an episode's end
        known = example_info(family, family.spec.horizon)
    for name in names:
        if name not in known:
            raise InputError(
                f"{name!r} is neither a part of {family.name}'s observation nor a number in its "
                f"info.{suggestion(name, known)} Its info has: {', '.join(known) or 'none'}."
            )
    return {name: known[name].shape for name in names}


def require_measurable(limits: Sequence[Limit], family: Family) -> None:
    for limit in limits:
        if limit.field is None:
            continue
        size = math.prod(info_shapes(family, [limit.field])[limit.field])
        if (limit.entry or 0) >= size:
            raise InputError(f"--limit {limit.text!r} needs an index from 0 to {size - 1}.")
        # A step that lacks the field records a zero, which must not count as a breach.
        if not limit.holds(np.zeros(size)) and not _always_there(family, limit.field):
            raise InputError(
                f"--limit {limit.text!r} needs {limit.field} in the info of every step. Put it "
                "there."
            )


def _steady_numbers(infos: list[dict[Any, Any]]) -> dict[str, np.ndarray]:
    """The fields that are numbers, of one shape whenever they are there."""
    found: dict[str, list[np.ndarray | None]] = {}
    for info in infos:
        for name, value in info.items():
            is_numeric = isinstance(value, int | float | np.number | np.bool_ | np.ndarray)
            if isinstance(name, str) and name != TRUE_OBSERVATION:
                found.setdefault(name, []).append(np.asarray(value) if is_numeric else None)
    examples = {}
    for name, values in found.items():
        arrays = [x for x in values if x is not None and x.dtype.kind in "biuf" and x.size <= 256]
        if len(arrays) == len(values) and len({x.shape for x in arrays}) == 1:
            # A field that was the int 0 in the trial may be a fraction later.
            kind = bool if all(x.dtype == bool for x in arrays) else float
            examples[name] = np.zeros(arrays[0].shape, kind)
    return examples
