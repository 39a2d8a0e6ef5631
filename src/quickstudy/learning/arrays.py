"""Small operations on arrays: batches and their rows, masked statistics, and random keys."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt

from quickstudy.core.types import AnyArray

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def tree_where(condition: Bool[Array, ""], chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, other)


def as_rows(tree: Any) -> Any:
    """[N, T, ...] to [N × T, ...]."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def unroll(step: Callable[[Any, Any], Any], hidden: Any, rows: Any) -> tuple[Any, Any]:
    """Run `step` along sequences of `rows` [N, T], from `hidden` [N]. Outputs are [N × T]."""
    if hidden is None:
        return jax.vmap(lambda row: step(None, row))(as_rows(rows))
    # Recomputing a step is faster than storing its activations, which fall out of the cache.
    step = jax.checkpoint(partial(step), prevent_cse=False)
    hidden, outputs = jax.vmap(lambda *sequence: jax.lax.scan(step, *sequence))(hidden, rows)
    return hidden, as_rows(outputs)


def masked_mean(values: Float[Array, "*rows"], valid: Bool[Array, "*rows"]) -> Float[Array, ""]:
    return jnp.sum(jnp.where(valid, values, 0)) / jnp.maximum(jnp.sum(valid), 1).astype(
        values.dtype
    )


def standardize(
    values: Float[Array, "*rows"],
    valid: Bool[Array, "*rows"],
    noise_floor: Float[Array, ""] | float = 0.0,
) -> Float[Array, "*rows"]:
    """Zero mean and unit variance over the valid entries, and zero elsewhere.

    A standard deviation within `noise_floor` is rounding error. Scaling it up would invent a
    signal, so the result is then zero.
    """
    centred = values - masked_mean(values, valid)
    std = jnp.sqrt(masked_mean(centred**2, valid))
    informative = std > noise_floor
    return jnp.where(valid & informative, centred / jnp.where(informative, std, 1), 0)


def spread_sample(valid: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each mask in `valid` [K, N], `count` indices spread evenly over its valid entries.

    Also returns a mask of the indices to use: with too few valid entries, each is taken once.
    """
    totals = valid.sum(axis=1, keepdims=True)
    # A plain stride could hit the same time step of every episode; this offset never repeats.
    positions = np.arange(count) + np.arange(count) * _GOLDEN_RATIO % 1
    ranks = (positions * np.maximum(totals / count, 1)).astype(np.int64)
    valid_first = np.argsort(~valid, axis=1, kind="stable")
    return np.take_along_axis(valid_first, ranks, axis=1), ranks < totals


class FlatLayout(NamedTuple):
    """Unflattens a vector. Unlike `ravel_pytree`'s closure, it can be a static argument."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    def unflatten(self, vector: Float[AnyArray, " parameters"]) -> Any:
        leaves, start = [], 0
        for shape in self.shapes:
            leaves.append(vector[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        return self.structure.unflatten(leaves)


def flatten(tree: Any) -> tuple[np.ndarray, FlatLayout]:
    leaves, structure = jax.tree.flatten(tree)
    vector = np.concatenate([np.asarray(leaf).ravel() for leaf in leaves])
    return vector, FlatLayout(structure, tuple(leaf.shape for leaf in leaves))


def host_rng(key: PRNGKeyArray) -> np.random.Generator:
    """A NumPy generator, since JAX would compile a program for each shape that it draws."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def stored_key(words: UInt[AnyArray, " words"], like: PRNGKeyArray) -> PRNGKeyArray:
    """Rebuild a key from its `key_data`, which is the form that a checkpoint can hold."""
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(like))
