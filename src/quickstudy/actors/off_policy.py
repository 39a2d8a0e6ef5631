"""The actors of SAC, DDPG, TD3 and DQN.

One may be made for every step, and a plain dataclass is far cheaper to make than a module.
"""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.actors.basic import Action, Extras
from quickstudy.core.types import Percept
from quickstudy.nets.distributions import SquashedGaussian, mask_grid
from quickstudy.nets.feed_forward import FeedForward
from quickstudy.nets.normalizer import Normalizer


@dataclass(frozen=True)
class _Memoryless:
    network: FeedForward
    normalizer: Normalizer

    def initial_memory(self) -> None:
        return None


@register_dataclass
@dataclass(frozen=True)
class SquashedActor(_Memoryless):
    deterministic: bool = field(metadata={"static": True})

    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        distribution = SquashedGaussian.of(self.network.perceive(percept, self.normalizer))
        return distribution.mode() if self.deterministic else distribution.sample(key), None, {}


@register_dataclass
@dataclass(frozen=True)
class DeterministicActor(_Memoryless):
    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        return jnp.tanh(self.network.perceive(percept, self.normalizer)), None, {}


@register_dataclass
@dataclass(frozen=True)
class GreedyActor(_Memoryless):
    """The network gives a value for each combination of the action's parts."""

    counts: tuple[int, ...] = field(metadata={"static": True})

    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        inputs = self.network.layout.read(percept.obs, self.normalizer)
        values = allowed_values(self.network(inputs), inputs.mask, self.counts)
        if percept.action_mask is not None:
            values = _within(values, percept.action_mask, self.counts)
        best = jnp.argmax(values)
        return jnp.stack(jnp.unravel_index(best, self.counts)).astype(jnp.int32), None, {}


def allowed_values(
    values: Float[Array, " actions"], mask: Float[Array, " flags"] | None, counts: tuple[int, ...]
) -> Float[Array, " actions"]:
    """Masked combinations get −∞. An episode's last mask may be empty, and then bars none."""
    if mask is None or len(mask) != sum(counts):
        return values
    grid = mask_grid(mask, counts)
    return jnp.where(grid.any(axis=1).all(), _within(values, grid, counts), values)


def _within(
    values: Float[Array, " actions"], grid: Bool[Array, "parts choices"], counts: tuple[int, ...]
) -> Float[Array, " actions"]:
    choices = np.array(np.unravel_index(np.arange(len(values)), counts))
    return jnp.where(jnp.take_along_axis(grid, choices, axis=1).all(axis=0), values, -jnp.inf)
