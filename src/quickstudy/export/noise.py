"""Random draws, which read the file's `noise` input: uniform numbers in [0, 1).

ONNX's own random operators differ between runtimes, and would hide state inside a session.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.export.graph import Graph, Tensor
from quickstudy.export.primitives import Rule, written_as

_BELOW_ONE = 1 - 2.0**-23
# Giles 2010, "Approximating the erfinv function", in single precision.
_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_TAILS = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


@dataclass(frozen=True)
class Entropy:
    """The step's key, or one made from it. Its value only tells one stream from another."""

    value: Any


def drawn(graph: Graph, keys: Entropy, shape: tuple[int, ...]) -> Tensor:
    """As in JAX, a key that is used twice gives the same numbers."""
    stream, size = np.asarray(jax.random.key_data(keys.value)).tobytes(), math.prod(shape)
    fresh = Tensor(f"draw_{len(graph.draws)}", (size,), np.dtype(np.float32))
    flat = graph.draws.setdefault((stream, size), fresh)
    return Tensor(graph.reshape(flat, shape), shape, flat.dtype)


def feed_draws(graph: Graph, source: str, needed: set[str]) -> int:
    """Give each draw that is needed its own part of the input `source`. Returns its size."""
    size = 0
    for draw in graph.draws.values():
        if draw.name in needed:
            graph.node("Slice", source, [size], [size + draw.shape[0]], [0], to_name=draw.name)
            size += draw.shape[0]
    return size


def _uniform(draw: Any, *bounds: Any) -> Any:
    low, high = jnp.minimum(*bounds), jnp.maximum(*bounds)  # given by name, they come sorted by it
    return jnp.maximum(low, jnp.clip(draw[0], 0, _BELOW_ONE) * (high - low) + low)


def _integer(draw: Any, low: Any, high: Any) -> Any:
    span = jnp.maximum(high - low, 1)
    return low + jnp.clip((draw[0] * span).astype(span.dtype), 0, span - 1)


# JAX builds all its draws on these two functions, from random bits. Each has a stand-in here, and
# the numbers that it takes from `noise` for an entry. Released files take two for an integer.
DRAWS = {"_uniform": (_uniform, 1), "_randint": (_integer, 2)}


def _inverse_erf(x: Any) -> Any:
    w = -jnp.log((1 - x) * (1 + x))
    return x * jnp.where(w < 5, _polynomial(_CENTRE, w - 2.5), _polynomial(_TAILS, jnp.sqrt(w) - 3))


def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    total, *others = coefficients
    for coefficient in others:
        total = total * x + coefficient
    return total


RULES: dict[str, Rule] = {"erf_inv": written_as(_inverse_erf)}
