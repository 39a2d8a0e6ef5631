"""The network that off-policy methods use for policies and critics, and its actors."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quickstudy.core.spaces import Space
from quickstudy.core.types import Percept
from quickstudy.nets.distributions import SquashedGaussian, mask_grid
from quickstudy.nets.mlp import MLP, Activation
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.senses import Inputs, Senses
from quickstudy.nets.tower import Eyes


class FeedForward(eqx.Module):
    """From an observation and some `extra` inputs, such as an action."""

    eyes: Eyes
    mlp: MLP
    senses: Senses = eqx.field(static=True)

    def __init__(
        self,
        observation: Space,
        extra: int,
        sizes: Sequence[int],
        activation: Activation,
        *,
        key: Array,
    ) -> None:
        eyes_key, mlp_key = jax.random.split(key)
        self.senses = Senses.of(observation)
        self.eyes = Eyes(self.senses, observation.size, key=eyes_key)
        self.mlp = MLP([self.eyes.size + extra, *sizes], activation, output_scale=0.1, key=mlp_key)

    def __call__(self, inputs: Inputs, *extra: Array) -> Array:
        return self.mlp(jnp.concatenate([self.eyes(inputs), *extra]))

    def by_row(self, inputs: Inputs, *extra: Array) -> Array:
        return jax.vmap(self)(inputs, *extra)

    def perceive(self, percept: Percept, normalizer: Normalizer, *extra: Array) -> Array:
        return self(self.senses.read(percept.obs, None, normalizer), *extra)


class _Memoryless(eqx.Module):
    network: FeedForward
    normalizer: Normalizer

    def initial_memory(self) -> None:
        return None


class SquashedActor(_Memoryless):
    deterministic: bool = eqx.field(static=True)

    def act(
        self, memory: None, percept: Percept, key: Array
    ) -> tuple[Array, None, dict[str, Array]]:
        distribution = SquashedGaussian.of(self.network.perceive(percept, self.normalizer))
        return distribution.mode() if self.deterministic else distribution.sample(key), None, {}


class DeterministicActor(_Memoryless):
    def act(
        self, memory: None, percept: Percept, key: Array
    ) -> tuple[Array, None, dict[str, Array]]:
        return jnp.tanh(self.network.perceive(percept, self.normalizer)), None, {}


class GreedyActor(_Memoryless):
    """The network gives a value for each combination of the action's parts."""

    counts: tuple[int, ...] = eqx.field(static=True)

    def act(
        self, memory: None, percept: Percept, key: Array
    ) -> tuple[Array, None, dict[str, Array]]:
        inputs = self.network.senses.read(percept.obs, None, self.normalizer)
        values = allowed_values(self.network(inputs), inputs.mask, self.counts)
        if percept.action_mask is not None:
            values = _within(values, percept.action_mask, self.counts)
        best = jnp.argmax(values)
        return jnp.stack(jnp.unravel_index(best, self.counts)).astype(jnp.int32), None, {}


def allowed_values(values: Array, mask: Array | None, counts: tuple[int, ...]) -> Array:
    """Masked combinations get −∞. An episode's last mask may be empty, and then bars none."""
    if mask is None or len(mask) != sum(counts):
        return values
    grid = mask_grid(mask, counts)
    return jnp.where(grid.any(axis=1).all(), _within(values, grid, counts), values)


def _within(values: Array, grid: Array, counts: tuple[int, ...]) -> Array:
    choices = np.array(np.unravel_index(np.arange(len(values)), counts))
    return jnp.where(jnp.take_along_axis(grid, choices, axis=1).all(axis=0), values, -jnp.inf)
