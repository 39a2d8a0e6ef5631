"""A whole network from observations to a policy's or a critic's output."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.spaces import Space
from quickstudy.nets import cnn
from quickstudy.nets.features import Observation, ObservationLayout
from quickstudy.nets.gru import GRU, Hidden
from quickstudy.nets.mlp import MLP, Activation
from quickstudy.nets.policy import Policy


class ValueHead(eqx.Module):
    network: MLP

    def __init__(
        self, inputs: int, hidden_sizes: Sequence[int], activation: Activation, *, key: PRNGKeyArray
    ) -> None:
        self.network = MLP([inputs, *hidden_sizes, 1], activation, output_scale=0, key=key)

    def from_outputs(self, outputs: Float[Array, " 1"], mask: object) -> Float[Array, ""]:
        return outputs[0]


Head = TypeVar("Head", Policy, ValueHead)


class Encoder(eqx.Module):
    """A CNN for each image. Their features join the observation's vector."""

    cnns: tuple[cnn.CNN, ...]
    size: int = eqx.field(static=True)

    def __init__(self, space: Space, *, key: PRNGKeyArray) -> None:
        layout = ObservationLayout.of(space)
        images = enumerate(layout.images(np.empty(space.size, np.uint8)))
        self.cnns = tuple(cnn.CNN(x.shape, key=jax.random.fold_in(key, i)) for i, x in images)
        self.size = layout.vector_size + cnn.FEATURES * len(self.cnns)

    def __call__(self, inputs: Observation) -> Float[Array, " features"]:
        seen = [each(image) for each, image in zip(self.cnns, inputs.images, strict=True)]
        return jnp.concatenate([inputs.vector, *seen])


class Network(eqx.Module, Generic[Head]):
    """An encoder, a GRU if it has a memory, and a head."""

    encoder: Encoder
    gru: GRU | None
    head: Head
    layout: ObservationLayout = eqx.field(static=True)

    def __init__(
        self,
        space: Space,
        make_head: Callable[[int, PRNGKeyArray], Head],
        memory_size: int | None,
        span: int,
        *,
        key: PRNGKeyArray,
    ) -> None:
        encoder_key, gru_key, head_key = jax.random.split(key, 3)
        self.layout, self.encoder = ObservationLayout.of(space), Encoder(space, key=encoder_key)
        self.gru = GRU(self.encoder.size, memory_size, span, key=gru_key) if memory_size else None
        self.head = make_head(self.encoder.size + (memory_size or 0), head_key)

    def initial_hidden(self) -> Hidden | None:
        return None if self.gru is None else self.gru.initial_state()

    def step(self, hidden: Any, inputs: Observation) -> tuple[Any, Any]:
        x = self.encoder(inputs)
        if self.gru is not None:
            hidden, output = self.gru.step(jnp.where(inputs.first, 0, hidden), x)
            x = jnp.concatenate([output, x])
        return hidden, self.head.from_outputs(self.head.network(x), inputs.mask)

    def by_row(self, inputs: Observation) -> Any:
        """The outputs of a network without a memory."""
        return jax.vmap(lambda row: self.step(None, row)[1])(inputs)
