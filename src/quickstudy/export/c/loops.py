"""A graph's nodes as C's loops.

A value is an expression over arrays of addresses. Reshaping and slicing rearrange the addresses,
and an elementwise value that is read once goes into its reader's expression.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.export.c.operators import COMBINED, ELEMENTWISE, MOVES
from quickstudy.export.c.storage import SPAN, Body, Storage, entry
from quickstudy.export.graph import Node

_OPERAND = re.compile(r"\{(\d)\}")
_LONGEST_EXPRESSION = 8  # operands


class Term(NamedTuple):
    text: str  # with {} for an entry of each of the arrays in turn
    addresses: Sequence[np.ndarray]  # all of the value's shape

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Term":
        return Term(self.text, [np.asarray(move(each)) for each in self.addresses])


def function_body(
    storage: Storage,
    nodes: Sequence[Node],
    examples: Mapping[str, np.ndarray],
    inputs: Mapping[str, np.ndarray],
    outputs: Mapping[str, np.ndarray],
) -> Body:
    """`inputs` and `outputs` are addresses. `examples` give each value's shape and type."""
    writer = _Writer(storage, examples, inputs)
    reads = Counter(name for node in nodes for name in node.inputs)
    for node in nodes:
        writer.add(node, is_read_once=reads[node.output] == 1)
    # An output may be written over an input, so all are worked out first.
    results = {name: writer.copied(name) for name in outputs}
    for name, addresses in outputs.items():
        writer.assign(_at(addresses), _at(results[name]))
    return storage.laid_out(writer.statements)


class _Writer:
    def __init__(
        self, storage: Storage, examples: Mapping[str, np.ndarray], inputs: Mapping[str, np.ndarray]
    ) -> None:
        self.statements: list[str] = []
        self._storage, self._examples = storage, examples
        self._terms = {name: _at(addresses) for name, addresses in inputs.items()}

    def add(self, node: Node, is_read_once: bool) -> None:
        self._terms[node.output] = term = self._translated(node)
        is_short = len(term.addresses) <= _LONGEST_EXPRESSION
        if not (is_read_once and is_short) and node.kind != "Cast":
            self._stored(node.output)

    def assign(self, target: Term, value: Term) -> None:
        """Entry by entry, in order, so a value may read what has just been written."""
        shape = target.addresses[0].shape
        table = np.array(
            [np.broadcast_to(x, shape).ravel() for x in (*target.addresses, *value.addresses)]
        )
        for start, stop in _strided_runs(table):
            mentions = map(self._storage.mention, table[:, start:stop])
            loop = f"for (int i = 0; i < {stop - start}; i++) " * (stop - start > 1)
            self.statements.append(loop + f"{target.text} = {value.text};".format(*mentions))

    def copied(self, name: str) -> np.ndarray:
        addresses = self._storage.fresh(self._examples[name])
        self.assign(_at(addresses), self._term(name))
        return addresses

    def _term(self, name: str) -> Term:
        return self._terms.get(name) or _at(self._storage.constant(self._examples[name]))

    def _stored(self, name: str) -> np.ndarray:
        if self._term(name).text != "{}":
            self._terms[name] = _at(self.copied(name))
        return self._term(name).addresses[0]

    def _contiguous(self, name: str) -> np.ndarray:
        term = self._term(name)
        is_contiguous = term.text == "{}" and (np.diff(term.addresses[0].ravel()) == 1).all()
        return term.addresses[0] if is_contiguous else self.copied(name)

    def _translated(self, node: Node) -> Term:
        kind, inputs, output, attributes = node
        like, given = self._examples[output], [self._examples[name] for name in inputs]
        if kind in ELEMENTWISE:
            for name, operand in zip(inputs, given, strict=True):
                if operand.size < like.size and name in self._terms:
                    self._stored(name)
            terms = [self._term(x).moved(lambda x: np.broadcast_to(x, like.shape)) for x in inputs]
            return _applied(kind, given[-1], *terms)
        if kind == "Cast":
            return _substituted(_cast(given[0].dtype, like.dtype), self._term(inputs[0]))
        if kind == "Concat":
            return _at(MOVES[kind](*map(self._stored, inputs), **attributes))
        if kind == "Gather" and inputs[1] in self._terms:
            return _substituted(_indexed(self._contiguous(inputs[0])), self._term(inputs[1]))
        if kind in MOVES:
            if like.size > given[0].size:
                self._stored(inputs[0])
            return self._term(inputs[0]).moved(lambda x: MOVES[kind](x, *given[1:], **attributes))
        if kind == "MatMul":
            return _at(self._product(inputs[0], inputs[1], like))
        if kind == "ScatterElements":
            x, places, updates = inputs
            return _at(self._scattered(x, places, updates, attributes["reduction"]))
        if kind == "CumSum":
            return _at(self._accumulated(inputs[0], int(given[1]), attributes["reverse"]))
        if kind.startswith("Arg"):
            return _at(self._arg_extreme(inputs[0], kind[3:], attributes["axis"], like))
        combine = COMBINED[kind.removeprefix("Reduce").lower()]
        return _at(self._reduced(inputs[0], combine, given[1].tolist()).reshape(like.shape))

    def _product(self, x: str, y: str, like: np.ndarray) -> np.ndarray:
        if like.dtype.kind != "f":
            raise InputError("This actor multiplies matrices of integers. Export it as .onnx.")
        left, right, result = self._contiguous(x), self._contiguous(y), self._storage.fresh(like)
        rows, columns = right.shape[-2:]
        matrices = np.broadcast_to(right[..., None, 0, 0], left.shape[:-1] or 1)
        for starts in zip(*map(np.ravel, (left[..., 0], matrices, result[..., 0])), strict=True):
            pointers = ", ".join(f"&{entry(start)}" for start in starts)
            self.statements.append(f"dense({pointers}, {rows}, {columns});")
        return result

    def _reduced(self, name: str, combine: str, axes: Sequence[int]) -> np.ndarray:
        like = _rows(self._examples[name], axes)
        rows = self._term(name).moved(lambda x: _rows(x, axes))
        totals = self._storage.fresh(like[:, 0])
        self.assign(_at(totals), rows.moved(lambda x: x[:, 0]))
        so_far = _at(np.broadcast_to(totals[:, None], like[:, 1:].shape))
        self.assign(so_far, _applied(combine, like, so_far, rows.moved(lambda x: x[:, 1:])))
        return totals

    def _arg_extreme(self, name: str, combine: str, axis: int, like: np.ndarray) -> np.ndarray:
        """ArgMax or ArgMin. It scans backwards, so that the first of tied entries wins."""
        rows = _rows(self._stored(name), [axis])[:, ::-1]
        best, found = self._reduced(name, combine, [axis]), self._storage.fresh(like)
        self.assign(_at(found), Term("0", []))
        places = self._storage.constant(np.arange(rows.shape[1])[::-1])
        so_far = np.broadcast_to(found.reshape(-1, 1), rows.shape)
        self.assign(_at(so_far), Term("{} == {} ? {} : {}", [rows, best[:, None], places, so_far]))
        return found

    def _accumulated(self, name: str, axis: int, reverse: bool) -> np.ndarray:
        result = self.copied(name)
        rows = _rows(result, [axis])[:, :: -1 if reverse else 1]
        self.assign(_at(rows[:, 1:]), Term("{} + {}", [rows[:, :-1], rows[:, 1:]]))
        return result

    def _scattered(self, x: str, places: str, updates: str, reduction: str) -> np.ndarray:
        result = self.copied(x)
        target, new = _substituted(_indexed(result), _at(self._stored(places))), self._term(updates)
        if reduction != "none":
            new = _applied(COMBINED[reduction], self._examples[x], target, new)
        self.assign(target, new)
        return result


def _at(addresses: np.ndarray) -> Term:
    return Term("{}", [addresses])


def _substituted(template: str, *operands: Term) -> Term:
    used = [operands[int(number)] for number in _OPERAND.findall(template)]
    text = _OPERAND.sub(lambda found: operands[int(found[1])].text, template)
    return Term(text, [each for operand in used for each in operand.addresses])


def _applied(kind: str, like: np.ndarray, *operands: Term) -> Term:
    _, for_floats, for_integers = ELEMENTWISE[kind]
    return _substituted(
        for_floats if like.dtype.kind == "f" else for_integers or for_floats, *operands
    )


def _cast(old: np.dtype, new: np.dtype) -> str:
    if new.kind == "b":
        return "{0}" if old.kind == "b" else "({0} != 0)"
    if (old.kind == "f") == (new.kind == "f"):
        return "{0}"
    return "(float){0}" if new.kind == "f" else "(long){0}"


def _indexed(vector: np.ndarray) -> str:
    """A template for the vector's entry at an index that is known only when the C runs."""
    return f"(&{entry(vector[0])})[{{0}}]"


def _rows(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """A matrix, each of whose rows runs over these axes."""
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(-1, np.prod(moved.shape[-len(axes) :]))


def _strided_runs(table: np.ndarray) -> Iterator[tuple[int, int]]:
    """Runs of columns in which each row keeps one buffer and one stride. Each becomes a loop."""
    strides, start, count = np.diff(table), 0, table.shape[1]
    while start < count:
        stop = start + 1
        if stop < count and (np.abs(strides[:, start]) < SPAN // 2).all():
            while stop < count and (strides[:, stop - 1] == strides[:, start]).all():
                stop += 1
        yield start, stop
        start = stop
