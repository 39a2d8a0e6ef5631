"""A small convolutional network, from uint8 pixels to a vector."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from quickstudy.nets.mlp import xavier, zeros
from quickstudy.ops.host_random import host_rng

FEATURES = 128

_LARGEST_MAP_SIDE = 6
_LARGE_IMAGE_SIDE = 64
_RELU_GAIN = math.sqrt(2)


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
