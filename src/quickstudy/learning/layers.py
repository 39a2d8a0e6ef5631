"""The layers that networks are made of: a perceptron, a convolution and a recurrent memory."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from quickstudy.learning.arrays import host_rng

Activation = Literal["tanh", "relu"]
Hidden = Float[Array, " memory"]

FEATURES = 128  # the size of a CNN's output

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "relu": jax.nn.relu}
_LARGEST_MAP_SIDE = 6
_LARGE_IMAGE_SIDE = 64
_RELU_GAIN = math.sqrt(2)
_GRU_INPUT_SCALE = 0.25


def xavier(
    rng: np.random.Generator, inputs: int, outputs: int, scale: float = 1.0
) -> Float[Array, "inputs outputs"]:
    weights = rng.uniform(-1, 1, (inputs, outputs)) * np.sqrt(6 / (inputs + outputs)) * scale
    return jax.device_put(weights.astype(np.float32))


def zeros(*shape: int) -> Float[Array, "*shape"]:
    return jax.device_put(np.zeros(shape, np.float32))


class MLP(eqx.Module):
    """Xavier-uniform weights and zero biases. It maps one input; callers apply `vmap`."""

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation,
        *,
        output_scale: float,
        key: PRNGKeyArray,
    ) -> None:
        rng, (*hidden, last) = host_rng(key), pairwise(sizes)
        self.weights = (*(xavier(rng, *each) for each in hidden), xavier(rng, *last, output_scale))
        self.biases = tuple(zeros(size) for size in sizes[1:])
        self.activation = activation

    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, " outputs"]:
        return self.activations(x)[-1]

    def activations(self, x: Float[Array, " inputs"]) -> list[Array]:
        """The input of each layer, and then the output."""
        values = [x]
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            values.append(_ACTIVATIONS[self.activation](values[-1] @ weight + bias))
        return [*values, values[-1] @ self.weights[-1] + self.biases[-1]]

    def slope_at(self, h: Float[Array, "*units"]) -> Float[Array, "*units"]:
        """f′ of the activation f, at its output `h`."""
        return 1 - h * h if self.activation == "tanh" else (h > 0).astype(h.dtype)

    def bend_at(self, h: Float[Array, "*units"]) -> Float[Array, "*units"]:
        """f″/f′ of the activation f, at its output `h`."""
        return -2 * h if self.activation == "tanh" else jnp.zeros_like(h)


class CNN(eqx.Module):
    """Strided convolutions until the map is small, and then one dense layer."""

    kernels: tuple[Array, ...]
    dense: Float[Array, "map features"]
    biases: tuple[Array, ...]
    strides: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, shape: tuple[int, int, int], *, key: PRNGKeyArray) -> None:
        rng, (*sides, channels) = host_rng(key), shape
        kernels: list[Array] = []
        strides = []
        while max(sides) > _LARGEST_MAP_SIDE:
            stride, width = (4, 4) if max(sides) >= _LARGE_IMAGE_SIDE else (2, 3)
            outputs = 32 if kernels else 16
            weights = xavier(rng, width * width * channels, outputs, _RELU_GAIN)
            kernels.append(weights.reshape(width, width, channels, outputs))
            strides.append(stride)
            sides, channels = [math.ceil(side / stride) for side in sides], outputs
        self.kernels, self.strides = tuple(kernels), tuple(strides)
        self.dense = xavier(rng, math.prod(sides) * channels, FEATURES, _RELU_GAIN)
        self.biases = tuple(zeros(weights.shape[-1]) for weights in (*kernels, self.dense))

    def __call__(self, pixels: Shaped[Array, "height width channels"]) -> Float[Array, " features"]:
        """`pixels` are [height, width, channels], from 0 to 255."""
        x = pixels[None].astype(jnp.float32) / 255
        for kernel, bias, stride in zip(self.kernels, self.biases[:-1], self.strides, strict=True):
            x = jax.lax.conv_general_dilated(
                x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.relu(x + bias[None, None, None])
        return jax.nn.relu(x.reshape(-1) @ self.dense + self.biases[-1])


class GRU(eqx.Module):
    """A gated recurrent unit (Cho et al. 2014), with time scales from one step to `span`.

    With the usual zero bias every unit halves at each step, and a long memory is slow to learn
    (Tallec and Ollivier 2018).
    """

    input_weights: Float[Array, "inputs 3*memory"]
    hidden_weights: Float[Array, "memory 3*memory"]
    bias: Float[Array, " 3*memory"]

    def __init__(self, inputs: int, size: int, span: int, *, key: PRNGKeyArray) -> None:
        rng = host_rng(key)
        self.input_weights = xavier(rng, inputs, 3 * size, _GRU_INPUT_SCALE)
        self.hidden_weights = xavier(rng, size, 3 * size)
        update_bias = -np.log(rng.uniform(1, max(span, 2), size))
        self.bias = jax.device_put(np.pad(update_bias, (0, 2 * size)).astype(np.float32))

    @property
    def size(self) -> int:
        return len(self.hidden_weights)

    def initial_state(self) -> Hidden:
        return zeros(self.size)

    def __call__(
        self, hidden: Hidden, x: Float[Array, " inputs"], extra: Hidden | float = 0.0
    ) -> Hidden:
        """`extra` is a further input to the candidate state."""
        update_x, reset_x, candidate_x = jnp.split(x @ self.input_weights + self.bias, 3)
        update_h, reset_h, candidate_h = jnp.split(hidden @ self.hidden_weights, 3)
        reset = jax.nn.sigmoid(reset_x + reset_h)
        candidate = jnp.tanh(candidate_x + extra + reset * candidate_h)
        return hidden + jax.nn.sigmoid(update_x + update_h) * (candidate - hidden)
