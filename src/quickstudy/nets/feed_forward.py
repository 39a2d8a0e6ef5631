"""The network that off-policy methods use for policies and critics."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.spaces import Space
from quickstudy.core.types import Percept
from quickstudy.nets.features import Observation, ObservationLayout
from quickstudy.nets.mlp import MLP, Activation
from quickstudy.nets.network import Encoder
from quickstudy.nets.normalizer import Normalizer


class FeedForward(eqx.Module):
    """From an observation and some `extra` inputs, such as an action."""

    encoder: Encoder
    mlp: MLP
    layout: ObservationLayout = eqx.field(static=True)

    def __init__(
        self,
        observation: Space,
        extra: int,
        sizes: Sequence[int],
        activation: Activation,
        *,
        key: PRNGKeyArray,
    ) -> None:
        encoder_key, mlp_key = jax.random.split(key)
        self.layout = ObservationLayout.of(observation)
        self.encoder = Encoder(observation, key=encoder_key)
        self.mlp = MLP(
            [self.encoder.size + extra, *sizes], activation, output_scale=0.1, key=mlp_key
        )

    def __call__(self, inputs: Observation, *extra: Float[Array, " _"]) -> Float[Array, " outputs"]:
        return self.mlp(jnp.concatenate([self.encoder(inputs), *extra]))

    def by_row(
        self, inputs: Observation, *extra: Float[Array, "rows _"]
    ) -> Float[Array, "rows outputs"]:
        return jax.vmap(self)(inputs, *extra)

    def perceive(
        self, percept: Percept, normalizer: Normalizer, *extra: Float[Array, " _"]
    ) -> Float[Array, " outputs"]:
        return self(self.layout.read(percept.obs, normalizer), *extra)
