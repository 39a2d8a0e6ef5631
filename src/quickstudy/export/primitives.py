"""JAX's primitives as ONNX operators: arithmetic, reductions, layers, shapes and indexing."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from quickstudy.export.graph import Graph, Tensor, stored_dtype

# Giles 2010, "Approximating the erfinv function", in single precision.
_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_TAILS = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


class Unsupported(Exception):
    """A rule cannot translate this use of its primitive. Any text says which use."""


class Operation(NamedTuple):
    """A rule's first argument: the equation that it translates. Its operands follow."""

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
    """uint32 is held in int64, and must still wrap around."""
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
    # Integer division by zero gives all bits set in JAX, and an error in a runtime.
    safe = op.traced(lambda y: jnp.where(y == 0, 1, y), y)
    quotient = Tensor(op.graph.node("Div", x, safe), tuple(op.shape), op.dtype)
    return op.traced(lambda y, q: jnp.where(y == 0, ~jnp.zeros_like(q), q), y, quotient)


def _remainder(op: Operation, x: Any, y: Any) -> Any:
    if jnp.issubdtype(op.dtype, jnp.integer):  # a runtime's fmod may round them through floats
        return op.traced(lambda x, y: x - lax.div(x, y) * y, x, y)
    return op.graph.node("Mod", x, y, fmod=1)


def _round(op: Operation, x: Any) -> Any:
    if op.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return op.graph.node("Round", x)
    return op.traced(lambda x: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5), x)


def _convert(op: Operation, x: Any) -> Any:
    if op.dtype == bool and x.dtype != bool:  # OpenVINO 2026.5 fails on this Cast after a Slice
        return op.traced(lambda x: x != 0, x)
    return x if x.dtype == op.dtype else _wrapped(op, op.graph.cast(x, op.dtype))


def _select(op: Operation, which: Any, *cases: Any) -> Any:
    if which.dtype != bool:
        return op.traced(_pick, which, *cases)
    if op.dtype == bool:  # few runtimes have a Where on booleans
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


def _inverse_erf(x: Any) -> Any:
    w = -jnp.log((1 - x) * (1 + x))
    return x * jnp.where(w < 5, _polynomial(_CENTRE, w - 2.5), _polynomial(_TAILS, jnp.sqrt(w) - 3))


def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    total, *others = coefficients
    for coefficient in others:
        total = total * x + coefficient
    return total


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


# Indexing. JAX applies each operation to the elements' own flat positions, which gives a table for
# indices of zero. Other indices only shift that table, so one flat Gather or Scatter serves all.


def _positions(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _past_the_end(x: Any) -> np.int32:
    return np.int32(math.prod(x.shape))


def _window_positions(
    shape: Sequence[int], numbers: lax.GatherDimensionNumbers, sizes: Sequence[int], starts: Any
) -> tuple[Any, Any]:
    """The flat positions that a gather reads, with windows clamped, and which were in bounds."""
    table = lax.gather(_positions(shape), np.zeros(starts.shape, np.int32), numbers, tuple(sizes))
    shift, inside = jnp.zeros(starts.shape[:-1], np.int32), jnp.ones(starts.shape[:-1], bool)
    for place, axis in enumerate(numbers.start_index_map):
        start = starts[..., place].astype(np.int32)
        moved = jnp.clip(start, 0, shape[axis] - sizes[axis])
        shift, inside = shift + moved * math.prod(shape[axis + 1 :]), inside & (moved == start)
    batch_axes = [axis for axis in range(table.ndim) if axis not in numbers.offset_dims]
    shift, inside = (lax.broadcast_in_dim(x, table.shape, batch_axes) for x in (shift, inside))
    return table + shift, inside


def _block_positions(shape: Sequence[int], sizes: Sequence[int], *starts: Any) -> Any:
    axes = tuple(range(len(shape)))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return _window_positions(shape, numbers, sizes, jnp.stack(starts))[0]


def _read(op: Operation, x: Any, positions: Any) -> str:
    return op.graph.node("Gather", op.graph.reshape(x, [math.prod(x.shape)]), positions)


def _write(op: Operation, x: Any, positions: Any, updates: Any, reduction: str = "none") -> str:
    """A position just past the end drops its update."""
    graph = op.graph
    spare = op.traced(lambda x: jnp.append(x, jnp.zeros(1, x.dtype)), x)
    flat = op.traced(lambda *arrays: [each.ravel() for each in arrays], positions, updates)
    written = graph.node("ScatterElements", spare, *flat, reduction=reduction)
    return graph.reshape(graph.node("Slice", written, [0], [-1], [0]), op.shape)


def _gather(op: Operation, x: Any, starts: Any) -> str:
    window = op.params["dimension_numbers"], op.params["slice_sizes"]
    positions, inside = op.traced(partial(_window_positions, x.shape, *window), starts)
    if op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return _read(op, x, positions)
    filled = op.traced(jnp.append, x, np.array(op.params["fill_value"], x.dtype))
    return _read(op, filled, op.traced(jnp.where, inside, positions, _past_the_end(x)))


def _scatter(reduction: str, op: Operation, x: Any, starts: Any, updates: Any) -> str:
    window_axes, inserted, start_map, *batching = op.params["dimension_numbers"]
    numbers = lax.GatherDimensionNumbers(window_axes, inserted, start_map, *batching)
    window = iter(updates.shape[axis] for axis in window_axes)
    sizes = [1 if a in (*inserted, *batching[0]) else next(window) for a in range(len(x.shape))]
    positions, inside = op.traced(partial(_window_positions, x.shape, numbers, sizes), starts)
    if op.params["mode"] != lax.GatherScatterMode.CLIP:
        positions = op.traced(jnp.where, inside, positions, _past_the_end(x))
    return _write(op, x, positions, updates, reduction)


def _dynamic_slice(op: Operation, x: Any, *starts: Any) -> str:
    return _read(op, x, op.traced(partial(_block_positions, x.shape, op.shape), *starts))


def _dynamic_update(op: Operation, x: Any, update: Any, *starts: Any) -> str:
    positions = op.traced(partial(_block_positions, x.shape, update.shape), *starts)
    return _write(op, x, positions, update)


def _pad(op: Operation, x: Any, value: Any) -> str:
    table = lax.pad(_positions(x.shape), np.int32(-1), op.params["padding_config"])
    return _read(op, op.traced(jnp.append, x, value), table)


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
    "asinh": written_as(lambda x: jnp.sign(x) * jnp.log(jnp.abs(x) + jnp.sqrt(x * x + 1))),
    "broadcast_in_dim": _broadcast,
    "clamp": written_as(lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)),
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "device_put": lambda op, *arrays: arrays,
    "div": _divide,
    "dot_general": _dot,
    "erf_inv": written_as(_inverse_erf),
    "erfc": written_as(lambda x: 1 - lax.erf(x)),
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
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "pad": _pad,
    "rev": lambda op, x: _read(op, x, np.flip(_positions(x.shape), op.params["dimensions"])),
    "scatter": partial(_scatter, "none"),
    **{f"scatter-{kind}": partial(_scatter, kind) for kind in ("add", "mul", "min", "max")},
}
