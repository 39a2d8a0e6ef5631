"""A multilayer perceptron."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.ops.host_random import host_rng

Activation = Literal["tanh", "relu"]


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "relu": jax.nn.relu}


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
        """f′ of the activation f, where it gave `h`."""
        return 1 - h * h if self.activation == "tanh" else (h > 0).astype(h.dtype)

    def bend_at(self, h: Float[Array, "*units"]) -> Float[Array, "*units"]:
        """f″/f′ there."""
        return -2 * h if self.activation == "tanh" else jnp.zeros_like(h)
