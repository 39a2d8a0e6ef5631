"""Statistics over the valid entries of padded arrays."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def masked_mean(values: Float[Array, "*rows"], valid: Bool[Array, "*rows"]) -> Float[Array, ""]:
    return jnp.sum(jnp.where(valid, values, 0)) / jnp.maximum(jnp.sum(valid), 1).astype(
        values.dtype
    )


def standardize(
    values: Float[Array, "*rows"],
    valid: Bool[Array, "*rows"],
    noise_floor: Float[Array, ""] | float = 0.0,
) -> Float[Array, "*rows"]:
    """Zero mean and unit spread over the valid entries, and zero elsewhere.

    A spread within `noise_floor` is rounding residue. Scaling it up would invent a signal, so the
    result is then zero.
    """
    centred = values - masked_mean(values, valid)
    std = jnp.sqrt(masked_mean(centred**2, valid))
    informative = std > noise_floor
    return jnp.where(valid & informative, centred / jnp.where(informative, std, 1), 0)


def spread_sample(valid: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each mask in `valid` [K, N], `count` indices spread evenly over its valid entries.

    Also gives which of them to use: where there are too few valid entries, each is taken once.
    """
    totals = valid.sum(axis=1, keepdims=True)
    # A plain stride could hit the same time step of every episode; this offset never repeats.
    positions = np.arange(count) + np.arange(count) * _GOLDEN_RATIO % 1
    ranks = (positions * np.maximum(totals / count, 1)).astype(np.int64)
    valid_first = np.argsort(~valid, axis=1, kind="stable")
    return np.take_along_axis(valid_first, ranks, axis=1), ranks < totals
