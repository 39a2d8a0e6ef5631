"""Trace a JAX function, and add what it computes to a graph.

Random draws become reads of the file's `noise` input, which is uniform in [0, 1). ONNX's own random
operators differ between runtimes, and would hide state inside a session.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from quickstudy.export.graph import Graph, Tensor
from quickstudy.export.primitives import RULES, Operation, Unsupported

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
_BELOW_ONE = 1 - 2.0**-23


@dataclass(frozen=True)
class Entropy:
    """The step's PRNG key, or one derived from it. Its value only identifies a random stream."""

    value: Any


def _noise_for(graph: Graph, keys: Entropy, shape: tuple[int, ...]) -> Tensor:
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
    low, high = jnp.minimum(*bounds), jnp.maximum(*bounds)  # keywords are traced in name order
    return jnp.maximum(low, jnp.clip(draw, 0, _BELOW_ONE) * (high - low) + low)


def _integer(draw: Any, low: Any, high: Any) -> Any:
    span = jnp.maximum(high - low, 1)
    return low + jnp.clip((draw * span).astype(span.dtype), 0, span - 1)


# JAX builds all its draws on these two functions, from random bits. Each has a stand-in here.
_DRAWS = {"_uniform": _uniform, "_randint": _integer}


def translate(graph: Graph, function: Callable[..., Any], *arguments: Any) -> Any:
    """`arguments` and the result are pytrees of tensors, arrays and entropy."""
    abstract = jax.tree.map(_abstract, arguments)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*abstract)
    results = _inline(graph, traced, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _abstract(value: Any) -> jax.ShapeDtypeStruct:
    value = value.value if isinstance(value, Entropy) else value
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def _inline(graph: Graph, program: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        abstract = atom.aval
        return np.asarray(atom.val, abstract.dtype) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = _apply(graph, equation, [read(each) for each in equation.invars])
        for variable, result in zip(equation.outvars, results, strict=True):
            shape, dtype = variable.aval.shape, variable.aval.dtype
            known[variable] = Tensor(result, shape, dtype) if isinstance(result, str) else result
    return [read(each) for each in jaxpr.outvars]


def _apply(graph: Graph, equation: Any, inputs: list[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    outputs = [each.aval for each in equation.outvars]
    if not any(each.size for each in outputs):
        return [np.zeros(each.shape, each.dtype) for each in outputs]
    is_random = any(isinstance(each, Entropy) for each in inputs)
    if is_random and name == "jit" and params["name"] in _DRAWS:
        stand_in, (key, *bounds) = _DRAWS[params["name"]], inputs
        numbers = _noise_for(graph, key, outputs[0].shape)
        return [translate(graph, partial(_draw, stand_in, outputs[0]), numbers, *bounds)]
    if name in _CALLS:
        return _inline(graph, params.get("jaxpr") or params["call_jaxpr"], inputs)
    if name == "cond":
        branches = [_inline(graph, each, inputs[1:]) for each in params["branches"]]
        cases = zip(*branches, strict=True)
        return [translate(graph, jax.lax.select_n, inputs[0], *each) for each in cases]
    if name == "select_n" and not isinstance(inputs[0], Tensor | Entropy):
        picks = np.unique(inputs[0])
        if len(picks) == 1:  # the other case drops out, and so do inputs that only it reads
            return [inputs[1 + int(picks[0])]]

    tensors = [each for each in inputs if isinstance(each, Tensor)]
    makes_keys = name != "random_bits" and all(_is_key(x) or x.dtype == np.uint32 for x in outputs)
    if not tensors and (makes_keys or not is_random):
        values = (each.value if isinstance(each, Entropy) else each for each in inputs)
        results = equation.primitive.bind(*values, **params)
        results = results if equation.primitive.multiple_results else [results]
        return [Entropy(each) for each in results] if is_random else results
    try:
        if name not in RULES or is_random or any(map(_is_key, (*inputs, *outputs))):
            raise Unsupported
        result = RULES[name](Operation(graph, partial(translate, graph), params, outputs), *inputs)
    except Unsupported as detail:
        return [graph.unsupported(f"{name} {detail}".rstrip(), *tensors)] * len(outputs)
    return result if equation.primitive.multiple_results else [result]


def _draw(stand_in: Callable[..., Any], like: Any, numbers: Any, *bounds: Any) -> Any:
    return stand_in(numbers, *(jnp.broadcast_to(x, like.shape).astype(like.dtype) for x in bounds))


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
