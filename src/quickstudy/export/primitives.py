"""JAX's arithmetic, reductions, layers and changes of shape, in ONNX's operators."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.export.graph import Graph, Tensor, stored_dtype


class Unsupported(Exception):
    """Its text, if any, follows the primitive's name."""


class Operation(NamedTuple):
    """What a rule is given, before the operands."""

    graph: Graph
    traced: Callable[..., Any]  # translates a JAX function, so a rule can be written as one
    params: Mapping[str, Any]
    outputs: Sequence[Any]  # their shapes and dtypes

    @property
    def shape(self) -> list[int]:
        return list(self.outputs[0].shape)

    @property
    def dtype(self) -> Any:
        return self.outputs[0].dtype


Rule = Callable[..., Any]


def written_as(function: Callable[..., Any]) -> Rule:
    return lambda op, *operands: op.traced(function, *operands)


def _direct(kind: str, op: Operation, *operands: Any) -> str:
    return op.graph.node(kind, *operands)


def _wrapped(op: Operation, value: str) -> str:
    """uint32 is held in int64, and must still overflow."""
    return op.graph.node("Mod", value, np.int64(1 << 32)) if op.dtype == np.uint32 else value


def _arithmetic(kind: str, op: Operation, *operands: Any) -> str:
    return _wrapped(op, op.graph.node(kind, *operands))


def _logical(kind: str, op: Operation, *operands: Any) -> str:
    if kind == "Not" and op.dtype != bool:
        return _wrapped(op, op.graph.node("Sub", np.array(-1, stored_dtype(op.dtype)), *operands))
    return _wrapped(op, op.graph.node(kind if op.dtype == bool else f"Bitwise{kind}", *operands))


def _divide(op: Operation, x: Any, y: Any) -> Any:
    if not jnp.issubdtype(op.dtype, jnp.integer) or (not isinstance(y, Tensor) and np.all(y)):
        return op.graph.node("Div", x, y)
    # By zero, JAX gives all bits set, and a runtime would stop.
    safe = op.traced(lambda y: jnp.where(y == 0, 1, y), y)
    quotient = Tensor(op.graph.node("Div", x, safe), tuple(op.shape), op.dtype)
    return op.traced(lambda y, q: jnp.where(y == 0, ~jnp.zeros_like(q), q), y, quotient)


def _remainder(op: Operation, x: Any, y: Any) -> Any:
    if jnp.issubdtype(op.dtype, jnp.integer):  # a runtime's fmod may round them through floats
        return op.traced(lambda x, y: x - jax.lax.div(x, y) * y, x, y)
    return op.graph.node("Mod", x, y, fmod=1)


def _round(op: Operation, x: Any) -> Any:
    if op.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return op.graph.node("Round", x)
    return op.traced(lambda x: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5), x)


def _convert(op: Operation, x: Any) -> Any:
    if op.dtype == bool and x.dtype != bool:  # OpenVINO 2026.5 fails on this Cast after a Slice
        return op.traced(lambda x: x != 0, x)
    return x if x.dtype == op.dtype else _wrapped(op, op.graph.cast(x, op.dtype))


def _select(op: Operation, which: Any, *cases: Any) -> Any:
    if which.dtype != bool:
        return op.traced(_pick, which, *cases)
    if op.dtype == bool:  # few runtimes' Where takes flags
        return op.traced(lambda which, no, yes: (which & yes) | (~which & no), which, *cases)
    return op.graph.node("Where", which, *reversed(cases))


def _pick(which: Any, result: Any, *others: Any) -> Any:
    for number, case in enumerate(others, 1):
        result = jnp.where(which == number, case, result)
    return result


def _reduce(kind: str, op: Operation, x: Any) -> Any:
    graph, axes = op.graph, list(op.params["axes"])
    if not axes:
        return x
    if op.dtype == bool:
        return graph.cast(graph.node(kind, graph.cast(x, np.int32), axes, keepdims=0), bool)
    return _wrapped(op, graph.node(kind, x, axes, keepdims=0))


def _arg(kind: str, op: Operation, x: Any) -> str:
    x = op.graph.cast(x, np.int32) if x.dtype == bool else x
    return op.graph.cast(op.graph.node(kind, x, axis=op.params["axes"][0], keepdims=0), op.dtype)


def _cumsum(op: Operation, x: Any) -> str:
    return op.graph.node("CumSum", x, np.int64(op.params["axis"]), reverse=op.params["reverse"])


def _dot(op: Operation, x: Any, y: Any) -> Any:
    """As MatMul, since few runtimes have Einsum."""
    (x_sum, y_sum), (x_batch, y_batch) = op.params["dimension_numbers"]
    is_plain = not x_batch and (*x_sum, *y_sum) == (len(x.shape) - 1, 0) and len(y.shape) == 2
    if is_plain and not isinstance(y, Tensor) and x.dtype == y.dtype == op.dtype:
        return op.graph.node("MatMul", x, y)

    def as_matrices(x: Any, batch: Sequence[int], summed: Sequence[int]) -> Any:
        others = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, others, summed)]
        return jnp.transpose(x, (*batch, *others, *summed)).reshape(sizes).astype(op.dtype)

    left = op.traced(lambda x: as_matrices(x, x_batch, x_sum), x)
    right = op.traced(lambda y: as_matrices(y, y_batch, y_sum).swapaxes(1, 2), y)
    return _reshape(op, op.graph.node("MatMul", left, right))


def _power(op: Operation, x: Any) -> Any:
    """By products, since Pow is slow, and in some runtimes wrong for a negative base."""

    def raised(x: Any, power: int) -> Any:
        if power < 2:
            return x if power else jnp.ones_like(x)
        half = raised(x, power // 2)
        return half * half * x if power % 2 else half * half

    power = op.params["y"]
    return op.traced(lambda x: raised(x, power) if power >= 0 else 1 / raised(x, -power), x)


def _expm1(x: Any) -> Any:
    return jnp.where(jnp.abs(x) < 0.03, x * (1 + x * (0.5 + x / 6)), jnp.exp(x) - 1)


def _convolve(op: Operation, x: Any, kernel: Any) -> str:
    graph, params = op.graph, op.params
    if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
        raise Unsupported("with a dilated input or a grouped batch")
    x_order, kernel_order, result_order = params["dimension_numbers"]
    result = graph.node(
        "Conv",
        graph.node("Transpose", x, perm=x_order),
        op.traced(partial(jnp.transpose, axes=kernel_order), kernel),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.node("Transpose", result, perm=np.argsort(result_order).tolist())


def _reshape(op: Operation, x: Any) -> str:
    return op.graph.reshape(x, op.shape)


def _reordered(op: Operation, x: Any) -> str:
    order = op.params["dimensions"]
    return _reshape(op, x if order is None else op.graph.node("Transpose", x, perm=order))


def _broadcast(op: Operation, x: Any) -> str:
    sizes = dict(zip(op.params["broadcast_dimensions"], x.shape, strict=True))
    shape = [sizes.get(axis, 1) for axis in range(len(op.shape))]
    aligned = op.graph.reshape(x, shape)
    return aligned if shape == op.shape else op.graph.node("Expand", aligned, op.shape)


def _concatenate(op: Operation, *parts: Any) -> Any:
    filled = [part for part in parts if 0 not in part.shape]
    if len(filled) == 1:
        return filled[0]
    return op.graph.node("Concat", *filled, axis=op.params["dimension"])


def _stack(op: Operation, *parts: Any) -> str:
    axis = op.params["axis"]
    return op.graph.node(
        "Concat", *(op.graph.node("Unsqueeze", x, [axis]) for x in parts), axis=axis
    )


def _unstack(op: Operation, x: Any) -> list[str]:
    places = map(np.int64, range(len(op.outputs)))
    return [op.graph.node("Gather", x, place, axis=op.params["axis"]) for place in places]


def _split(op: Operation, x: Any) -> list[str]:
    spans = pairwise([0, *accumulate(op.params["sizes"])])
    return [op.graph.node("Slice", x, [a], [b], [op.params["axis"]]) for a, b in spans]


def _slice(op: Operation, x: Any) -> str:
    axes, params = range(len(x.shape)), op.params
    spans = (params["start_indices"], params["limit_indices"], axes)
    return op.graph.node("Slice", x, *map(list, spans), list(params["strides"] or [1] * len(axes)))


_SAME = {
    "abs": "Abs",
    "ceil": "Ceil",
    "cos": "Cos",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "is_finite": "IsFinite",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "tan": "Tan",
    "tanh": "Tanh",
}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}

RULES: dict[str, Rule] = {
    **{name: partial(_direct, kind) for name, kind in _SAME.items()},
    **{name: partial(_arithmetic, name.title()) for name in ("add", "sub", "mul", "neg")},
    **{name: partial(_logical, name.title()) for name in ("and", "or", "xor", "not")},
    **{f"reduce_{name}": partial(_reduce, f"Reduce{kind}") for name, kind in _REDUCTIONS.items()},
    **dict.fromkeys(("copy", "name", "stop_gradient"), lambda op, x: x),
    "add_any": partial(_arithmetic, "Add"),
    "argmax": partial(_arg, "ArgMax"),
    "argmin": partial(_arg, "ArgMin"),
    "broadcast_in_dim": _broadcast,
    "clamp": written_as(lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)),
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "device_put": lambda op, *arrays: arrays,
    "div": _divide,
    "dot_general": _dot,
    "erfc": written_as(lambda x: 1 - jax.lax.erf(x)),
    "expm1": written_as(_expm1),
    "integer_pow": _power,
    "log1p": written_as(lambda x: jnp.log(1 + x)),
    "ne": written_as(lambda x, y: ~(x == y)),
    "rem": _remainder,
    "reshape": _reordered,
    "round": _round,
    "rsqrt": written_as(lambda x: 1 / jnp.sqrt(x)),
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "square": written_as(lambda x: x * x),
    "squeeze": _reshape,
    "stack": _stack,
    "tile": lambda op, x: op.graph.node("Tile", x, list(op.params["reps"])),
    "transpose": lambda op, x: op.graph.node("Transpose", x, perm=op.params["permutation"]),
    "unstack": _unstack,
}
