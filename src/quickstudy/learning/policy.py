"""Stochastic policies for any supported action space, and whole networks from observations."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.masks import Span, flag_span
from quickstudy.core.spaces import Box, Space, without_mask
from quickstudy.core.types import Metrics, Spec
from quickstudy.learning import layers
from quickstudy.learning.distributions import Categorical, Distribution, Gaussian, mask_grid
from quickstudy.learning.features import Observation, ObservationLayout
from quickstudy.learning.layers import GRU, MLP, Activation, Hidden
from quickstudy.learning.normalizer import Normalizer


def layer_sizes(spec: Spec, hidden_sizes: Sequence[int]) -> tuple[int, ...]:
    action = spec.action
    outputs = action.size if isinstance(action, Box) else len(action.counts) * max(action.counts)
    return without_mask(spec.observation).size, *hidden_sizes, outputs


def policy_inputs(
    normalizer: Normalizer, obs: Float[Array, "*batch obs"], mask_span: Span | None
) -> Float[Array, "*batch inputs"]:
    """A policy's inputs: the normalized observation, followed by the raw action mask, if any."""
    inputs = normalizer(obs[..., : len(normalizer.mean)])
    if mask_span is None:
        return inputs
    return jnp.concatenate([inputs, obs[..., slice(*mask_span)]], axis=-1)


class Policy(eqx.Module):
    """Gaussian with a state-independent `log_std` for a Box, and otherwise categorical."""

    network: MLP
    log_std: Float[Array, " action"] | None
    counts: tuple[int, ...] | None = eqx.field(static=True)
    min_log_std: float = eqx.field(static=True)
    mask_span: Span | None = eqx.field(static=True)  # in the flat observation

    def __init__(
        self,
        spec: Spec,
        hidden_sizes: Sequence[int],
        activation: Activation,
        *,
        initial_std: float = 1.0,
        min_std: float = 1e-6,
        inputs: int | None = None,
        output_scale: float = 0.1,
        key: PRNGKeyArray,
    ) -> None:
        """`inputs` is the width of the first layer. By default it is the observation's size."""
        observation_size, *sizes = layer_sizes(spec, hidden_sizes)
        sizes = [inputs or observation_size, *sizes]
        self.network = MLP(sizes, activation, output_scale=output_scale, key=key)
        self.min_log_std = math.log(min_std)
        self.mask_span = flag_span(spec.observation, spec.action)
        if isinstance(spec.action, Box):
            self.counts = None
            self.log_std = jax.device_put(np.full(spec.action.size, math.log(initial_std), "f4"))
        else:
            self.counts, self.log_std = spec.action.counts, None

    def __call__(self, inputs: Float[Array, " inputs"]) -> Distribution:
        features, mask = self.split(inputs)
        return self.from_outputs(self.network(features), mask)

    def split(
        self, inputs: Float[Array, "*batch inputs"]
    ) -> tuple[Float[Array, "*batch features"], Float[Array, "*batch flags"] | None]:
        """`policy_inputs`, as the network's part and the mask."""
        if self.mask_span is None:
            return inputs, None
        flags = self.mask_span[1] - self.mask_span[0]
        return inputs[..., :-flags], inputs[..., -flags:]

    def from_outputs(
        self, outputs: Float[Array, " outputs"], mask: Float[Array, " flags"] | None = None
    ) -> Distribution:
        return self.distribution(outputs, self.log_std, mask)

    def distribution(
        self,
        outputs: Float[Array, " outputs"],
        log_std: Float[Array, " action"] | None,
        mask: Float[Array, " flags"] | None = None,
    ) -> Distribution:
        if log_std is not None:
            # Not `maximum`, which halves the gradient of a parameter that sits on the floor.
            return Gaussian(
                outputs, jnp.where(log_std >= self.min_log_std, log_std, self.min_log_std)
            )
        assert self.counts is not None
        found = Categorical.from_logits(outputs, self.counts)
        if mask is None or self.mask_span is None:
            return found
        return found.masked(mask_grid(mask, self.counts))

    def std_metrics(self) -> Metrics:
        if self.log_std is None:
            return {}
        return {"action_std": float(np.exp(np.asarray(self.log_std)).mean())}

    def with_std_floor(self) -> "Policy":
        """Clip `log_std` to its floor, since below the floor it has no gradient to rise by."""
        if self.log_std is None:
            return self
        floored = np.maximum(np.asarray(self.log_std), np.float32(self.min_log_std))
        return eqx.tree_at(lambda policy: policy.log_std, self, floored)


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

    cnns: tuple[layers.CNN, ...]
    size: int = eqx.field(static=True)

    def __init__(self, space: Space, *, key: PRNGKeyArray) -> None:
        layout = ObservationLayout.of(space)
        images = enumerate(layout.images(np.empty(space.size, np.uint8)))
        self.cnns = tuple(layers.CNN(x.shape, key=jax.random.fold_in(key, i)) for i, x in images)
        self.size = layout.vector_size + layers.FEATURES * len(self.cnns)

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
            hidden = self.gru(jnp.where(inputs.first, 0, hidden), x)
            x = jnp.concatenate([hidden, x])
        return hidden, self.head.from_outputs(self.head.network(x), inputs.mask)

    def by_row(self, inputs: Observation) -> Any:
        """The outputs of a network without a memory."""
        return jax.vmap(lambda row: self.step(None, row)[1])(inputs)
