"""PEARL's belief about a task, and the actor that acts on draws from it."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.core.types import Array, Percept, PerTask
from quickstudy.nets.distributions import Gaussian, SquashedGaussian
from quickstudy.nets.feed_forward import FeedForward
from quickstudy.nets.normalizer import Normalizer


class Belief(NamedTuple):
    """A Gaussian over the latent, in the form in which a product of Gaussians is a sum."""

    precision: Array
    weighted_mean: Array  # the mean times the precision

    @classmethod
    def prior(cls, size: int) -> "Belief":
        return cls(np.ones(size, np.float32), np.zeros(size, np.float32))

    def given(self, factors: Array, valid: Array) -> "Belief":
        """Times a Gaussian for each valid row of `factors`, the encoder's [rows, 2 × size]."""
        means, raw = jnp.split(factors, 2, axis=-1)
        precisions = jnp.where(valid[:, None], jax.nn.softplus(raw), 0)
        return Belief(
            self.precision + precisions.sum(axis=0),
            self.weighted_mean + (precisions * means).sum(axis=0),
        )

    def gaussian(self) -> Gaussian:
        return Gaussian(self.weighted_mean / self.precision, -0.5 * jnp.log(self.precision))


class PosteriorActor(eqx.Module):
    """Draws a latent as each episode begins, and acts as if that were the task."""

    policy: FeedForward
    normalizer: Normalizer
    belief: Belief | PerTask[Belief]
    deterministic: bool = eqx.field(static=True)

    def initial_memory(self) -> Array:
        assert isinstance(self.belief, Belief), "the sampler hands each slot its own task's belief"
        return jnp.zeros_like(self.belief.precision)

    def act(
        self, latent: Array, percept: Percept, key: Array
    ) -> tuple[Array, Array, dict[str, Array]]:
        assert isinstance(self.belief, Belief)
        (latent_key, action_key), posterior = jax.random.split(key), self.belief.gaussian()
        drawn = posterior.mode() if self.deterministic else posterior.sample(latent_key)
        latent = jnp.where(percept.first, drawn, latent)
        actions = SquashedGaussian.of(self.policy.perceive(percept, self.normalizer, latent))
        return actions.mode() if self.deterministic else actions.sample(action_key), latent, {}
