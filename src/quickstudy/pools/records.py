"""A host pool's step as one structured array, a record per environment, to copy at once."""

import numpy as np

from quickstudy.core.spaces import flat_dtype
from quickstudy.core.types import InfoShapes, Spec, Step


def record_dtype(spec: Spec, info_shapes: InfoShapes) -> np.dtype:
    size, obs_dtype = spec.observation.size, flat_dtype(spec.observation)
    action_shape, action_dtype = spec.action.policy_action
    return np.dtype(
        [
            ("obs", obs_dtype, (size,)),
            ("final_obs", obs_dtype, (size,)),
            ("action", action_dtype, action_shape),
            ("reward", np.float32),
            ("info", [(name, np.float32, shape) for name, shape in info_shapes]),
            *((name, bool) for name in ("terminated", "truncated", "first", "active", "diverged")),
            ("failed", bool),
            ("success", np.int8),
        ],
        align=True,
    )


def copy_records(records: np.ndarray) -> np.ndarray:
    # NumPy copies a structured array field by field, many times slower than it copies bytes.
    return records.view(np.uint8).copy().view(records.dtype)


def is_finite(values: np.ndarray) -> bool:
    # On the few numbers of a row, `all` takes twice as long.
    return np.count_nonzero(np.isfinite(values)) == values.size


def stack_records(rows: list[np.ndarray]) -> Step:
    """[envs, rows], the order of a rollout, so that each field is then read front to back."""
    whole = np.dtype((np.void, rows[0].itemsize))
    return as_step(np.stack([row.view(whole) for row in rows], axis=1).view(rows[0].dtype))


def as_step(records: np.ndarray) -> Step:
    *fields, info = [records[name] for name in Step._fields]
    return Step._make([*fields, {name: info[name] for name in info.dtype.names or ()}])
