"""A multilayer perceptron."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Activation = Literal["tanh", "relu"]


@jax.custom_jvp
def _tanh(x: Array) -> Array:
    return jnp.tanh(x)


@_tanh.defjvp
def _tanh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule factors 1 - y², which doubles what a second derivative has to store.
    y = _tanh(primals[0])
    return y, tangents[0] * (1 - y * y)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": _tanh, "relu": jax.nn.relu}


class MLP(eqx.Module):
    """Xavier-uniform weights and zero biases. It maps one input; callers apply `vmap`."""

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    activation: Activation = eqx.field(static=True)

    def __init__(
        self, sizes: Sequence[int], activation: Activation, *, output_scale: float, key: Array
    ) -> None:
        # NumPy draws the weights: JAX would compile a program for each shape.
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        weights = [
            rng.uniform(-1, 1, (inputs, outputs)) * np.sqrt(6 / (inputs + outputs))
            for inputs, outputs in pairwise(sizes)
        ]
        weights[-1] *= output_scale
        self.weights = tuple(jax.device_put(weight.astype(np.float32)) for weight in weights)
        self.biases = tuple(jax.device_put(np.zeros(size, np.float32)) for size in sizes[1:])
        self.activation = activation

    def __call__(self, x: Array) -> Array:
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            x = _ACTIVATIONS[self.activation](x @ weight + bias)
        return x @ self.weights[-1] + self.biases[-1]
