"""Running statistics of observations, rewards or returns."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from quickstudy.core.types import AnyArray

_CLIP = 10.0
_SETTLED_ROWS = np.float32(1e30)
_FEWEST_ROWS = 20  # fewer do not show that a column is constant
# The spread that rounding leaves: a few float32 steps at the mean, or float64's error around zero.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2.5e-7, 1e-10
_BLOCK_VALUES = 1 << 20
_WHITENING_RATE = 0.05  # the weight of an update
_WHITENING_FLOOR = 0.02  # a variance, so that no direction gains more than a factor of 7


class Normalizer(NamedTuple):
    """A running mean and variance. It is immutable, so acting never changes it."""

    mean: Float[AnyArray, " size"]
    variance: Float[AnyArray, " size"]
    rows: Float[AnyArray, ""]  # seen so far; with none, observations pass through unchanged

    @classmethod
    def empty(cls, size: int) -> "Normalizer":
        return cls(np.zeros(size, np.float32), np.ones(size, np.float32), np.zeros((), np.float32))

    def __call__(self, obs: Shaped[AnyArray, "*rows size"]) -> Float[AnyArray, "*rows size"]:
        """Standardize `obs` [..., D]. A constant column gives 0, whatever it holds now: its
        weights were never trained, and its scale would magnify the smallest change."""
        return jnp.where(jnp.broadcast_to(self.constant(), obs.shape), 0, self.standardized(obs))

    def standardized(self, obs: Shaped[AnyArray, "*rows size"]) -> Float[AnyArray, "*rows size"]:
        mean, std = (jnp.broadcast_to(each, obs.shape) for each in (self.mean, self.std()))
        return jnp.where(self.rows > 0, jnp.clip((obs - mean) / std, -_CLIP, _CLIP), obs)

    def std(self) -> Float[AnyArray, " size"]:
        # The floor is float32's resolution at the mean, so a constant input stays at zero.
        return jnp.maximum(jnp.sqrt(self.variance), 1e-6 * jnp.abs(self.mean) + 1e-8)

    def constant(self, xp: Any = jnp) -> Bool[AnyArray, " size"]:
        """Which columns have never changed by more than rounding."""
        rounding = _RELATIVE_ROUNDING * xp.abs(self.mean) + _ABSOLUTE_ROUNDING
        rounding *= self.rows < _SETTLED_ROWS  # `settled` has taken the rounding out
        return (xp.sqrt(self.variance) <= rounding) & (self.rows >= _FEWEST_ROWS)

    def with_no_column_constant(self) -> "Normalizer":
        """Raise each constant column's variance past rounding, but not past `std`'s floor."""
        spread = 2 * _RELATIVE_ROUNDING * np.abs(self.mean) + 50 * _ABSOLUTE_ROUNDING
        variance = np.where(self.constant(np), spread**2, self.variance)
        return self._replace(variance=variance.astype(np.float32))

    def settled(self) -> "Normalizer":
        """Frozen, so that a policy that was fitted to it stays as it is. New rows then only
        give a scale to a constant column that begins to change."""
        rows = np.array(_SETTLED_ROWS if self.rows else 0, np.float32)
        is_constant = self._replace(rows=np.float32(_FEWEST_ROWS)).constant(np)
        return Normalizer(self.mean, np.where(is_constant, np.float32(0), self.variance), rows)

    def updated(
        self, obs: Shaped[AnyArray, "*rows size"], valid: Shaped[AnyArray, "*rows"]
    ) -> "Normalizer":
        """Merge in the valid rows of `obs` [..., D] (Chan et al. 1979)."""
        if not np.any(valid):
            return self
        flat, kept = np.asarray(obs).reshape(np.size(valid), len(self.mean)), np.ravel(valid)
        if self.rows >= _SETTLED_ROWS:
            moves = np.abs(np.compress(kept, flat, axis=0) - np.asarray(self.mean)).max(axis=0)
            begins = self.constant(np) & (moves > np.asarray(self.std()))
            return self._replace(variance=np.where(begins, moves**2, self.variance).astype("f4"))
        count, width = np.count_nonzero(kept), max(_BLOCK_VALUES // len(flat), 16)
        new_mean, new_variance = np.zeros((2, len(self.mean)))
        for start in range(0, len(self.mean), width):  # all at once would take five copies
            block = slice(start, start + width)
            columns = np.compress(kept, flat[:, block].T, axis=1).astype(np.float64, order="C")
            new_mean[block], new_variance[block] = columns.mean(axis=1), columns.var(axis=1)
        # Always in NumPy, also for JAX arrays, so that a reloaded run rounds the same way.
        mean, variance, rows = (np.asarray(each, np.float64) for each in self)
        total = rows + count
        share = count / total
        shift = new_mean - mean
        variance = (1 - share) * (variance + share * shift**2) + share * new_variance
        merged = (mean + share * shift, variance, total)
        return Normalizer(*(np.asarray(each, np.float32) for each in merged))


class Whitener(NamedTuple):
    """Decorrelates standardized inputs, by their recent correlations (ZCA).

    Under control a measurement follows its set-point, and all that matters is their small
    difference. Whitening makes that difference as large as any other input.
    """

    moments: Float[AnyArray, "size size"]
    matrix: Float[AnyArray, "size size"]

    @classmethod
    def empty(cls, size: int) -> "Whitener":
        return cls(np.eye(size, dtype=np.float32), np.eye(size, dtype=np.float32))

    def __call__(self, x: Float[AnyArray, " size"]) -> Float[AnyArray, " size"]:
        return x @ self.matrix

    def updated(self, rows: Float[np.ndarray, "rows size"]) -> "Whitener":
        moments = np.array(self.moments, np.float64)
        moments += _WHITENING_RATE * (rows.T @ rows / len(rows) - moments)
        sizes = np.sqrt(np.diag(moments)) + 1e-3
        values, vectors = np.linalg.eigh(moments / sizes / sizes[:, None])
        gains = ((1 - _WHITENING_FLOOR) * values + _WHITENING_FLOOR) ** -0.5
        return Whitener(
            moments.astype(np.float32), (vectors * gains @ vectors.T).astype(np.float32)
        )


def find_normalizer(actor: Any, names: Sequence[str] = ("observations", "normalizer")) -> Any:
    """The actor's first normalizer in a field with one of these names, or None."""
    leaves = jax.tree.leaves_with_path(actor, lambda x: isinstance(x, Normalizer))
    named = (x for path, x in leaves if path and getattr(path[-1], "name", "") in names)
    return next((x for x in named if isinstance(x, Normalizer)), None)


def constant_among(columns: Sequence[int], actor: Any) -> set[int]:
    """Which of `columns`, the sources of the actor's first inputs, never changed in training."""
    normalizer = find_normalizer(actor)
    return set() if normalizer is None else set(compress(columns, normalizer.constant(np)))
