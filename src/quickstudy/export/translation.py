"""Trace a JAX function, and add what it computes to a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from quickstudy.export import indexing, noise, primitives
from quickstudy.export.graph import Graph, Tensor
from quickstudy.export.noise import Entropy
from quickstudy.export.primitives import Operation, Unsupported

_RULES = primitives.RULES | indexing.RULES | noise.RULES
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}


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
    if is_random and name == "jit" and params["name"] in noise.DRAWS:
        (stand_in, count), (key, *bounds) = noise.DRAWS[params["name"]], inputs
        numbers = noise.drawn(graph, key, (count, *outputs[0].shape))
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
        if name not in _RULES or is_random or any(map(_is_key, (*inputs, *outputs))):
            raise Unsupported
        result = _RULES[name](Operation(graph, partial(translate, graph), params, outputs), *inputs)
    except Unsupported as detail:
        return [graph.unsupported(f"{name} {detail}".rstrip(), *tensors)] * len(outputs)
    return result if equation.primitive.multiple_results else [result]


def _draw(stand_in: Callable[..., Any], like: Any, numbers: Any, *bounds: Any) -> Any:
    return stand_in(numbers, *(jnp.broadcast_to(x, like.shape).astype(like.dtype) for x in bounds))


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
