"""A whole network from observations to a policy's or a critic's output."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quickstudy.nets import cnn
from quickstudy.nets.gru import GRU
from quickstudy.nets.mlp import MLP, Activation
from quickstudy.nets.policy import Policy
from quickstudy.nets.senses import Inputs, Senses


class Critic(eqx.Module):
    network: MLP

    def __init__(
        self, inputs: int, hidden_sizes: Sequence[int], activation: Activation, *, key: Array
    ) -> None:
        self.network = MLP([inputs, *hidden_sizes, 1], activation, output_scale=0, key=key)

    def from_outputs(self, outputs: Array, mask: Array | None) -> Array:
        return outputs[0]


Head = TypeVar("Head", Policy, Critic)


class Eyes(eqx.Module):
    """A CNN for each image. Their features join the observation's vector."""

    cnns: tuple[cnn.CNN, ...]
    size: int = eqx.field(static=True)

    def __init__(self, senses: Senses, obs_size: int, *, key: Array) -> None:
        images = enumerate(senses.images(np.empty(obs_size, np.uint8)))
        self.cnns = tuple(cnn.CNN(x.shape, key=jax.random.fold_in(key, i)) for i, x in images)
        self.size = senses.vector_size + cnn.FEATURES * len(self.cnns)

    def __call__(self, inputs: Inputs) -> Array:
        seen = [each(image) for each, image in zip(self.cnns, inputs.images, strict=True)]
        return jnp.concatenate([inputs.vector, *seen])


class Tower(eqx.Module, Generic[Head]):
    """CNNs if there are images, a GRU if it has a memory, and then the head's MLP."""

    eyes: Eyes
    gru: GRU | None
    head: Head
    senses: Senses = eqx.field(static=True)

    def __init__(
        self,
        senses: Senses,
        obs_size: int,
        make_head: Callable[[int, Array], Head],
        memory_size: int | None,
        span: int,
        *,
        key: Array,
    ) -> None:
        eyes_key, gru_key, head_key = jax.random.split(key, 3)
        self.senses, self.eyes = senses, Eyes(senses, obs_size, key=eyes_key)
        self.gru = GRU(self.eyes.size, memory_size, span, key=gru_key) if memory_size else None
        self.head = make_head(self.eyes.size + (memory_size or 0), head_key)

    def initial_hidden(self) -> Array | None:
        return None if self.gru is None else jnp.zeros(self.gru.size)

    def step(self, hidden: Any, inputs: Inputs) -> tuple[Any, Any]:
        x = self.eyes(inputs)
        if self.gru is not None:
            hidden = self.gru(jnp.where(inputs.first, 0, hidden), x)
            x = jnp.concatenate([hidden, x])
        return hidden, self.head.from_outputs(self.head.network(x), inputs.mask)


def unroll(step: Callable[[Any, Any], Any], hidden: Array | None, rows: Any) -> tuple[Any, Any]:
    """Run `step` along sequences of `rows` [N, T], from `hidden` [N]. Outputs are [N × T]."""
    if hidden is None:
        return jax.vmap(lambda row: step(None, row))(as_rows(rows))
    # Recomputing a step is faster than storing its activations, which fall out of the cache.
    step = jax.checkpoint(partial(step), prevent_cse=False)
    hidden, outputs = jax.vmap(lambda *sequence: jax.lax.scan(step, *sequence))(hidden, rows)
    return hidden, as_rows(outputs)


def as_rows(tree: Any) -> Any:
    """[N, T, ...] to [N × T, ...]."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)
