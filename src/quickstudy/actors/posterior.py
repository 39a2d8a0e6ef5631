"""PEARL's actor: posterior sampling."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.actors.basic import Action, Extras
from quickstudy.core.types import Percept, PerTask
from quickstudy.nets.distributions import Gaussian, SquashedGaussian
from quickstudy.nets.feed_forward import FeedForward
from quickstudy.nets.normalizer import Normalizer


class PosteriorActor(eqx.Module):
    """Draws a latent as each episode begins, and acts as if that were the task."""

    policy: FeedForward
    normalizer: Normalizer
    posterior: Gaussian | PerTask[Gaussian]
    deterministic: bool = eqx.field(static=True)

    def initial_memory(self) -> Float[Array, " latent"]:
        assert isinstance(self.posterior, Gaussian), "the sampler hands each slot its own task's"
        return jnp.zeros_like(self.posterior.mean)

    def act(
        self, latent: Float[Array, " latent"], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Float[Array, " latent"], Extras]:
        assert isinstance(self.posterior, Gaussian)
        (latent_key, action_key), posterior = jax.random.split(key), self.posterior
        drawn = posterior.mode() if self.deterministic else posterior.sample(latent_key)
        latent = jnp.where(percept.first, drawn, latent)
        actions = SquashedGaussian.of(self.policy.perceive(percept, self.normalizer, latent))
        return actions.mode() if self.deterministic else actions.sample(action_key), latent, {}
