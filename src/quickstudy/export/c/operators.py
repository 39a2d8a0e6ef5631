"""What the graph's operators mean: in NumPy, which records the self-test, and in C."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from quickstudy.core.errors import InputError
from quickstudy.export.graph import Node


class Elementwise(NamedTuple):
    numpy: Callable[..., Any]
    c: str
    c_for_integers: str = ""


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.divide(x, y).astype(x.dtype)  # integers are rounded toward zero


ELEMENTWISE = {
    "Abs": Elementwise(np.abs, "fabsf({0})", "({0} < 0 ? -{0} : {0})"),
    "Add": Elementwise(np.add, "({0} + {1})"),
    "And": Elementwise(np.logical_and, "({0} & {1})"),
    "BitwiseAnd": Elementwise(np.bitwise_and, "({0} & {1})"),
    "BitwiseOr": Elementwise(np.bitwise_or, "({0} | {1})"),
    "BitwiseXor": Elementwise(np.bitwise_xor, "({0} ^ {1})"),
    "Ceil": Elementwise(np.ceil, "ceilf({0})"),
    "Cos": Elementwise(np.cos, "cosf({0})"),
    "Div": Elementwise(_divide, "({0} / {1})"),
    "Equal": Elementwise(np.equal, "({0} == {1})"),
    "Erf": Elementwise(special.erf, "erff({0})"),
    "Exp": Elementwise(np.exp, "expf({0})"),
    "Floor": Elementwise(np.floor, "floorf({0})"),
    "Greater": Elementwise(np.greater, "({0} > {1})"),
    "GreaterOrEqual": Elementwise(np.greater_equal, "({0} >= {1})"),
    "IsFinite": Elementwise(np.isfinite, "is_finite({0})"),
    "Less": Elementwise(np.less, "({0} < {1})"),
    "LessOrEqual": Elementwise(np.less_equal, "({0} <= {1})"),
    "Log": Elementwise(np.log, "logf({0})"),
    "Max": Elementwise(np.maximum, "larger({0}, {1})", "larger_whole({0}, {1})"),
    "Min": Elementwise(np.minimum, "smaller({0}, {1})", "smaller_whole({0}, {1})"),
    "Mod": Elementwise(np.fmod, "fmodf({0}, {1})", "({0} % {1})"),
    "Mul": Elementwise(np.multiply, "({0} * {1})"),
    "Neg": Elementwise(np.negative, "(-{0})"),
    "Not": Elementwise(np.logical_not, "(!{0})"),
    "Or": Elementwise(np.logical_or, "({0} | {1})"),
    "Pow": Elementwise(np.power, "powf({0}, {1})"),
    "Round": Elementwise(np.rint, "rintf({0})"),
    "Sigmoid": Elementwise(special.expit, "sigmoid({0})"),
    "Sign": Elementwise(np.sign, "(float)(({0} > 0) - ({0} < 0))", "(({0} > 0) - ({0} < 0))"),
    "Sin": Elementwise(np.sin, "sinf({0})"),
    "Sqrt": Elementwise(np.sqrt, "sqrtf({0})"),
    "Sub": Elementwise(np.subtract, "({0} - {1})"),
    "Tan": Elementwise(np.tan, "tanf({0})"),
    "Tanh": Elementwise(np.tanh, "tanhf({0})"),
    "Where": Elementwise(np.where, "({0} ? {1} : {2})"),
    "Xor": Elementwise(np.logical_xor, "({0} ^ {1})"),
}

# What combines two entries, for reductions and for scattered updates.
COMBINED = {"sum": "Add", "add": "Add", "prod": "Mul", "mul": "Mul", "max": "Max", "min": "Min"}

# C functions. A file gets only those that it calls.
HELPERS = {
    "is_finite": """\
/* By its bits, since -ffast-math would drop a comparison. */
static long is_finite(float x) { return (bits_of(x) & 0x7f800000UL) != 0x7f800000UL; }""",
    "larger": "static float larger(float a, float b) { return a > b ? a : b; }",
    "smaller": "static float smaller(float a, float b) { return a < b ? a : b; }",
    "larger_whole": "static long larger_whole(long a, long b) { return a > b ? a : b; }",
    "smaller_whole": "static long smaller_whole(long a, long b) { return a < b ? a : b; }",
    "sigmoid": "static float sigmoid(float x) { return 1.0f / (1.0f + expf(x < -80.0f ? 80.0f : -x)); }",  # noqa: E501
    "dense": """\
/* y = x w. Eight sums at once fill a processor's registers, or its vector unit. */
static void dense(const float *x, const float *w, float *y, int rows, int columns) {
    int j = 0;
    for (; j + 8 <= columns; j += 8) {
        float a = 0, b = 0, c = 0, d = 0, e = 0, f = 0, g = 0, h = 0;
        for (int i = 0; i < rows; i++) {
            const float v = x[i], *row = w + (long)i * columns + j;
            a += v * row[0]; b += v * row[1]; c += v * row[2]; d += v * row[3];
            e += v * row[4]; f += v * row[5]; g += v * row[6]; h += v * row[7];
        }
        y[j] = a; y[j + 1] = b; y[j + 2] = c; y[j + 3] = d;
        y[j + 4] = e; y[j + 5] = f; y[j + 6] = g; y[j + 7] = h;
    }
    for (; j < columns; j++) {
        float sum = 0;
        for (int i = 0; i < rows; i++) sum += x[i] * w[(long)i * columns + j];
        y[j] = sum;
    }
}""",
}


def _slice(x: np.ndarray, starts: Any, stops: Any, axes: Any, steps: Any = None) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for n, axis in enumerate(axes):
        index[axis] = slice(starts[n], stops[n], None if steps is None else steps[n])
    return x[tuple(index)]


# These only move entries, so applied to the entries' addresses they cost the C nothing.
MOVES: dict[str, Callable[..., Any]] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": np.broadcast_to,
    "Gather": lambda x, places, axis=0: np.take(x, places, axis),
    "Reshape": np.reshape,
    "Slice": _slice,
    "Tile": np.tile,
    "Transpose": lambda x, perm: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}


def _scatter(x: np.ndarray, places: np.ndarray, updates: np.ndarray, reduction: str) -> np.ndarray:
    x = x.copy()
    for place, new in zip(places, updates, strict=True):
        is_plain = reduction == "none"
        x[place] = new if is_plain else ELEMENTWISE[COMBINED[reduction]].numpy(x[place], new)
    return x


def _cumsum(x: np.ndarray, axis: Any, reverse: bool) -> np.ndarray:
    flipped = (int(axis),) * reverse
    return np.flip(np.cumsum(np.flip(x, flipped), axis, x.dtype), flipped)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, keepdims: function(x, tuple(axes)).astype(x.dtype)


_MEANINGS: dict[str, Callable[..., Any]] = {
    **{kind: each.numpy for kind, each in ELEMENTWISE.items() if kind != "Mod"},
    **MOVES,
    **{f"Reduce{x.title()}": _reduction(getattr(np, x)) for x in ("sum", "prod", "max", "min")},
    "ArgMax": lambda x, axis, keepdims: x.argmax(axis),
    "ArgMin": lambda x, axis, keepdims: x.argmin(axis),
    "Cast": lambda x, to: x.astype(to),
    "CumSum": _cumsum,
    "MatMul": np.matmul,
    "Mod": lambda x, y, fmod=0: np.fmod(x, y),
    "ScatterElements": _scatter,
}


def evaluated(nodes: Sequence[Node], known: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run the graph in NumPy, from its inputs and constants, and return every value."""
    values = dict(known)
    for kind, inputs, output, attributes in nodes:
        if kind not in _MEANINGS:
            raise InputError(f"This actor uses {kind}, which C lacks here. Export it as .onnx.")
        with np.errstate(all="ignore"):  # both sides of a Where are computed
            values[output] = np.asarray(_MEANINGS[kind](*(values[x] for x in inputs), **attributes))
    return values
