"""Where the C keeps each number.

While statements are written, a number is known by its address: a buffer, and a place in it. Once
all are written, buffers whose lifetimes do not overlap share the same part of the stack.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from quickstudy.core.errors import InputError

SPAN = 1 << 32  # from one buffer's addresses to the next one's
_MENTION = re.compile(r"@(\d+):(\d+)([^#]*)#")
_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST = float(np.finfo(np.float32).tiny)
_FEWEST_ROLLED = 8
_TYPES = {"work": "float", "whole": "long"}


@dataclass
class _Buffer:
    array: str  # the name of the C array
    size: int
    start: int | None = None  # in that array
    values: np.ndarray | None = None  # of a constant


class Body(NamedTuple):
    lines: list[str]
    stack_bytes: int  # assuming a 32-bit long


class Storage:
    def __init__(self) -> None:
        self.tables: dict[str, list[float]] = {"weights": [], "integers": []}
        self._buffers: list[_Buffer] = []
        self._constants: dict[tuple[str, bytes], np.ndarray] = {}

    def given(self, array: str, start: int, shape: tuple[int, ...]) -> np.ndarray:
        """The addresses of a part of an array that the caller declares."""
        return self._added(_Buffer(array, math.prod(shape), start)).reshape(shape)

    def fresh(self, like: np.ndarray) -> np.ndarray:
        array = "work" if like.dtype.kind == "f" else "whole"
        return self._added(_Buffer(array, like.size)).reshape(like.shape)

    def constant(self, values: np.ndarray) -> np.ndarray:
        array, flat = "weights", as_written(values.ravel())
        if values.dtype.kind != "f":
            array, flat = "integers", values.ravel().astype(np.int64)
            if np.abs(flat).max(initial=0) >= 2**31:
                raise InputError("This actor's integers need over 31 bits. Export it as .onnx.")
        if (content := (array, flat.tobytes())) not in self._constants:
            self._constants[content] = self._added(_Buffer(array, flat.size, values=flat))
        return self._constants[content].reshape(values.shape)

    def mention(self, addresses: np.ndarray) -> str:
        """Text for entry `i` of these evenly spaced addresses, which `laid_out` later resolves."""
        values = self._buffers[addresses[0] // SPAN].values
        if values is not None and len(found := np.unique(values[addresses % SPAN])) == 1:
            return f"({text})" if (text := literal(found[0])).startswith("-") else text
        stride = int(addresses[1] - addresses[0]) if len(addresses) > 1 else 0
        steps = {0: "", 1: " + i"}.get(stride, f" {'+-'[stride < 0]} {abs(stride)} * i")
        return entry(addresses[0], steps)

    def laid_out(self, statements: Sequence[str]) -> Body:
        """A function's statements, after its declarations, with every buffer in its place."""
        statements = list(_rolled(statements))
        lives: dict[int, tuple[int, int]] = {}
        for line, statement in enumerate(statements):
            for number in (int(found[1]) for found in _MENTION.finditer(statement)):
                lives[number] = (lives.get(number, (line,))[0], line)
        sizes = dict.fromkeys(_TYPES, 0)
        for number in sorted(lives, key=lambda number: -self._buffers[number].size):
            buffer = self._buffers[number]
            if buffer.array in _TYPES:
                buffer.start = self._first_free(number, lives)
                sizes[buffer.array] = max(sizes[buffer.array], buffer.start + buffer.size)
            elif buffer.start is None and buffer.values is not None:
                buffer.start = len(self.tables[buffer.array])
                self.tables[buffer.array] += buffer.values.tolist()
        declared = [f"{_TYPES[array]} {array}[{size}];" for array, size in sizes.items() if size]
        lines = [_MENTION.sub(self._resolved, statement) for statement in statements]
        return Body(declared + lines, 4 * sum(sizes.values()))

    def _first_free(self, number: int, lives: dict[int, tuple[int, int]]) -> int:
        own, (born, dies), taken = self._buffers[number], lives[number], []
        for other, (first, last) in lives.items():
            buffer, overlaps = self._buffers[other], first <= dies and born <= last
            if overlaps and buffer.array == own.array and buffer.start is not None:
                taken.append((buffer.start, buffer.start + buffer.size))
        start = 0
        for low, high in sorted(taken):
            if start + own.size > low:
                start = max(start, high)
        return start

    def _resolved(self, found: re.Match[str]) -> str:
        buffer = self._buffers[int(found[1])]
        assert buffer.start is not None
        index = f"{buffer.start + int(found[2])}{found[3]}".removeprefix("0 + ")
        return f"{buffer.array}[{index}]"

    def _added(self, buffer: _Buffer) -> np.ndarray:
        self._buffers.append(buffer)
        return (len(self._buffers) - 1) * SPAN + np.arange(buffer.size)


def _rolled(statements: Sequence[str]) -> Iterator[str]:
    """A matrix's rows as one loop. Compilers are slow on thousands of statements."""
    for _, group in groupby(statements, key=lambda text: _MENTION.sub(r"@\1\3#", text)):
        first, *others = group
        places = [[int(x[2]) for x in _MENTION.finditer(text)] for text in (first, *others)]
        strides = np.diff(places, axis=0)
        if len(places) < _FEWEST_ROLLED or (strides != strides[0]).any():
            yield from (first, *others)
            continue
        *parts, rest = first.split("#")
        terms = (f" + {stride} * j" if stride else "" for stride in strides[0])
        body = "".join(f"{part}{term}#" for part, term in zip(parts, terms, strict=True))
        yield f"for (int j = 0; j < {len(places)}; j++) {body}{rest}"


def entry(address: int, steps: str = "") -> str:
    return f"@{address // SPAN}:{address % SPAN}{steps}#"


def as_written(values: np.ndarray) -> np.ndarray:
    """Drop the values that compilers warn of or may change: infinities, subnormals and -0."""
    finite = np.clip(values, -_LARGEST, _LARGEST)
    return np.where(np.abs(values) < _SMALLEST, 0, finite).astype(np.float32)


def literal(value: float) -> str:
    """A float has the fewest digits that give the same float32."""
    if not isinstance(value, float | np.floating):
        return str(value)
    return "NAN" if math.isnan(value) else f"{np.float32(value)!s}f"
