"""A memory that adds up evidence, and slowly forgets it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.core.types import AnyArray
from quickstudy.nets.memory import Memory
from quickstudy.nets.mlp import MLP

# The most that the first and the last channel forget in a step. That keeps the sums bounded for
# ever, and lets them follow a plant that changes.
_RATES = (0.2, 0.002)
_HALF_WEIGHT = 0.3  # of a step that makes it forget half of that

Sums = Float[AnyArray, "2 channels"]  # of weight × value, and of weight
Rows = Float[Array, "rows 2 channels"]
Flags = Bool[AnyArray, " rows"]
_IS_VALUE = np.array([[True], [False]])


class Evidence(NamedTuple):
    inputs: Float[Array, "*rows inputs"]
    begins: Bool[AnyArray, "*rows"]  # a new task, so the sums are cleared first


class EvidenceMemory(Memory[Sums]):
    """Each step gives every channel a value and a weight. The output is the sums themselves."""

    encoder: MLP

    def __init__(self, inputs: int, width: int, channels: int, *, key: PRNGKeyArray) -> None:
        self.encoder = MLP([inputs, width, width, 2 * channels], "relu", output_scale=1, key=key)

    def initial_state(self) -> Sums:
        return np.zeros((2, len(self.encoder.biases[-1]) // 2), np.float32)

    def step(self, state: Sums, x: Evidence) -> tuple[Sums, Sums]:
        return _added(state, (self.terms(x.inputs), x.begins))

    def sequence(self, state: Sums, xs: Evidence) -> tuple[Sums, Float[Array, "rows 2 channels"]]:
        """No term depends on the sums, so the network takes all steps at once."""
        return jax.lax.scan(_added, state, (jax.vmap(self.terms)(xs.inputs), xs.begins))

    def terms(self, inputs: Float[Array, " inputs"]) -> Sums:
        """What a step adds."""
        outputs = self.encoder(inputs).reshape(2, -1)
        return jax.nn.softplus(outputs[1:]) * jnp.where(_IS_VALUE, outputs, 1)


def running_sums(start: Sums, terms: Rows, begins: Flags) -> tuple[Rows, Rows]:
    """The sums before each step, and after it."""
    after = jax.lax.scan(_added, start, (terms, begins))[1]
    return jnp.where(begins[:, None, None], 0, jnp.concatenate([start[None], after[:-1]])), after


def twice(terms: Rows, begins: Flags, after: Rows) -> Rows:
    """The sums `after` each step, had each task's steps all been taken in once before."""
    rows, is_last = len(after), jnp.append(begins[1:], True)
    ends = after[jax.lax.cummin(jnp.where(is_last, jnp.arange(rows), rows), reverse=True)]
    terms += begins[:, None, None] * (1 - jax.vmap(_forgotten)(terms)) * ends
    return running_sums(jnp.zeros_like(after[0]), terms, begins)[1]


def lingered(sums: Sums, terms: Rows, begins: Flags, steps: Float[Array, ""]) -> Sums:
    """After so many more steps, each like the mean of those given that are of this task."""
    is_own = (jnp.cumsum(begins) == 0)[:, None, None]
    shares = is_own / jnp.maximum(is_own.sum(), 1)
    rates = (shares * jax.vmap(_forgotten)(terms)).sum(axis=0) + 1e-9
    gone = -jnp.expm1(steps * jnp.log1p(-rates))
    return (1 - gone) * sums + gone / rates * (shares * terms).sum(axis=0)


def summary(sums: Sums) -> Float[Array, " 2*channels"]:
    """The weighted means, which begin at zero, and how much stands behind each."""
    return jnp.concatenate([sums[0] / (1 + sums[1]), jnp.log1p(sums[1]) / 3])


def _forgotten(terms: Sums) -> Float[Array, "1 channels"]:
    """A channel forgets only as new evidence comes. Or else a plant at rest, which shows nothing,
    would lose what is known of it, and burst out of control."""
    rates = np.geomspace(*_RATES, terms.shape[1], dtype=np.float32)[None]
    return rates * terms[1:] / (terms[1:] + _HALF_WEIGHT)


def _added(sums: Sums, step: tuple[Sums, Bool[Array, ""]]) -> tuple[Sums, Sums]:
    terms, begins = step
    sums = jnp.where(begins, 0, (1 - _forgotten(terms)) * sums) + terms
    return sums, sums
