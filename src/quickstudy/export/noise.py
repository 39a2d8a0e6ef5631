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
from quickstudy.export.primitives import Operation, Rule, Unsupported, written_as

_MANTISSA = 1 << 23
_OTHER_BITS = 1 << 9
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
            graph.node("Slice", source, [size], [size + draw.shape[0]], to_name=draw.name)
            size += draw.shape[0]
    return size


def as_bits(uniform: Any) -> Any:
    """JAX makes a float from the high bits and an integer from the low ones, so both vary."""
    whole = jnp.clip(uniform * _MANTISSA, 0, _MANTISSA - 1).astype(np.uint32)
    return whole * _OTHER_BITS + jax.lax.rem(whole, np.uint32(_OTHER_BITS))


def _shift_right(op: Operation, bits: Any, places: Any) -> Any:
    if isinstance(places, Tensor) or op.dtype != np.uint32:
        raise Unsupported("other than of uint32 by a constant")
    return op.graph.node("Div", bits, 2 ** np.asarray(places, np.int64))


def _bitcast(op: Operation, bits: Any) -> Any:
    if (bits.dtype, op.dtype) != (np.uint32, np.float32):
        raise Unsupported("other than from uint32 to float32")
    return op.traced(_as_float, bits)


def _as_float(bits: Any) -> Any:
    head, fraction = (f(bits, np.uint32(_MANTISSA)) for f in (jax.lax.div, jax.lax.rem))
    exponent = jax.lax.rem(head, np.uint32(256)).astype(np.float32) - 127
    size = (1 + fraction.astype(np.float32) / _MANTISSA) * 2**exponent
    return jnp.where(head < 256, size, -size)


def _inverse_erf(x: Any) -> Any:
    w = -jnp.log((1 - x) * (1 + x))
    return x * jnp.where(w < 5, _polynomial(_CENTRE, w - 2.5), _polynomial(_TAILS, jnp.sqrt(w) - 3))


def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    total, *others = coefficients
    for coefficient in others:
        total = total * x + coefficient
    return total


RULES: dict[str, Rule] = {
    "bitcast_convert_type": _bitcast,
    "erf_inv": written_as(_inverse_erf),
    "shift_right_logical": _shift_right,
}
