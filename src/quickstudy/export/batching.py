"""A graph for one plant, rewritten for a fleet of any size. `vmap` would fix the size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from quickstudy.core.errors import InputError
from quickstudy.export.graph import Graph, Node

# Where an operator is told its axes: an attribute's name, or an input's place.
_AXES: dict[str, str | int] = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "Gather", "ScatterElements"), "axis"),
    **dict.fromkeys(("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"), 1),
    "CumSum": 1,
    "Slice": 3,
    "Unsqueeze": 1,
}


def batched(
    single: Graph,
    inputs: Sequence[str],
    outputs: Sequence[str],
    shapes: Mapping[str, Sequence[int]],
) -> Graph:
    """Every value but the constants gains a leading axis. `shapes` are those without it."""
    fleet = _Fleet(single, inputs, shapes)
    for node in single.nodes_for(outputs):
        fleet.add(node, is_output=node.output in outputs)
    return fleet.graph


class _Fleet:
    def __init__(
        self, single: Graph, inputs: Sequence[str], shapes: Mapping[str, Sequence[int]]
    ) -> None:
        self.graph, self._constants = Graph(), single.constants
        self._shapes = {name: x.shape for name, x in single.constants.items()} | dict(shapes)
        self._names = {name: name for name in inputs}
        self._size = self.graph.node("Slice", self.graph.node("Shape", inputs[0]), [0], [1], [0])

    def add(self, node: Node, is_output: bool) -> None:
        if is_output:
            whole = self._whole(node.inputs[0])
            self._names[node.output] = self.graph.cast(whole, node.attributes["to"], node.output)
        else:
            self._names[node.output] = self._rewritten(node)

    def _rewritten(self, node: Node) -> str:
        kind, inputs, output, attributes = node
        graph, shape = self.graph, list(self._shapes[output])
        varies = [name not in self._constants for name in inputs]
        if kind == "Reshape":
            return graph.reshape(self._whole(inputs[0]), [-1, *shape])
        if kind in ("Expand", "Tile"):
            sizes = self._constants[inputs[1]].tolist()
            return graph.node(kind, self._whole(inputs[0]), [1, *sizes])
        if kind == "Transpose":
            order = [0, *(axis + 1 for axis in attributes["perm"])]
            return graph.node(kind, self._whole(inputs[0]), perm=order)
        if kind == "Conv":
            if varies[1]:
                raise InputError("This actor computes a convolution's kernel. Leave out --batch.")
            images = graph.reshape(self._whole(inputs[0]), [-1, *self._shapes[inputs[0]][1:]])
            found = graph.node(kind, images, self._constants[inputs[1]], **attributes)
            return graph.reshape(found, [-1, *shape])
        if kind == "Gather" and varies[1]:  # from a vector
            places = graph.reshape(self._whole(inputs[1]), [-1, math.prod(shape)])
            found = graph.node("GatherElements", self._whole(inputs[0]), places, axis=1)
            return graph.reshape(found, [-1, *shape])
        if kind in _AXES:
            return self._along_next_axis(node)
        rank = 0 if kind == "MatMul" else len(shape)
        return graph.node(kind, *(self._broadcasting(name, rank) for name in inputs), **attributes)

    def _along_next_axis(self, node: Node) -> str:
        kind, inputs, _, attributes = node
        count = len(inputs) if kind in ("Concat", "ScatterElements") else 1
        operands: list[Any] = [
            *map(self._whole, inputs[:count]),
            *(self._constants[x] for x in inputs[count:]),
        ]
        if isinstance(place := _AXES[kind], int):
            operands[place] = operands[place] + 1
        else:
            attributes = attributes | {place: attributes.get(place, 0) + 1}
        return self.graph.node(kind, *operands, **attributes)

    def _broadcasting(self, name: str, rank: int) -> str:
        """With axes enough that its first meets the others' first."""
        if name in self._constants:
            return self.graph.name_of(self._constants[name])
        shape = self._shapes[name]
        if len(shape) >= rank:
            return self._names[name]
        return self.graph.reshape(self._names[name], [-1, *[1] * (rank - len(shape)), *shape])

    def _whole(self, name: str) -> str:
        """A constant too has a row for each plant."""
        if name not in self._constants:
            return self._names[name]
        constant, size = self._constants[name], self._size
        if constant.ndim:
            size = self.graph.node("Concat", size, list(constant.shape), axis=0)
        return self.graph.node("Expand", constant[None], size)
