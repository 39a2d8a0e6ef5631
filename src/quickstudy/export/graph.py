"""A graph of ONNX operators under construction. It does not import ONNX, so C needs no extra."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError


@dataclass(frozen=True)
class Tensor:
    """A value that is known only at run time. Constants are plain arrays."""

    name: str
    shape: tuple[int, ...]
    dtype: Any


class Node(NamedTuple):
    kind: str  # of opset 18, or IsFinite
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


def stored_dtype(dtype: Any) -> np.dtype:
    """uint32 is held in int64, since few runtimes compute with it."""
    return np.dtype(np.int64 if dtype == np.uint32 else dtype)


class Graph:
    def __init__(self) -> None:
        self.draws: dict[Any, Tensor] = {}  # random numbers by key; `feed_draws` adds their nodes
        self.constants: dict[str, np.ndarray] = {}
        self._nodes: dict[str, Node] = {}
        self._names: dict[Any, str] = {}  # by content, so that nothing is held or computed twice
        self._unsupported: dict[str, str] = {}

    def node(self, kind: str, *inputs: Any, to_name: str = "", **attributes: Any) -> str:
        """An input is a tensor, an array, what `node` returned, or a list of int64."""
        names, fresh = [self.name_of(each) for each in inputs], f"{kind}_{len(self._nodes)}"
        output = to_name or self._names.setdefault((kind, *names, repr(attributes)), fresh)
        self._nodes.setdefault(output, Node(kind, names, output, attributes))
        return output

    def cast(self, value: Any, dtype: Any, to_name: str = "") -> str:
        return self.node("Cast", value, to=stored_dtype(dtype), to_name=to_name)

    def reshape(self, value: Any, shape: Sequence[int]) -> str:
        if isinstance(value, Tensor) and value.shape == tuple(shape):
            return value.name
        return self.node("Reshape", value, list(shape))

    def unsupported(self, what: str, *inputs: Tensor) -> str:
        """A value that cannot be computed. That matters only if an output depends on it."""
        name = self.node("Unsupported", *inputs, what=what)
        self._unsupported[name] = what
        return name

    def needed_for(self, outputs: Sequence[str]) -> set[str]:
        """The names of all the values that `outputs` depend on."""
        needed, waiting = set(), list(outputs)
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += self._nodes[name].inputs if name in self._nodes else ()
        if missing := sorted({self._unsupported[x] for x in needed & self._unsupported.keys()}):
            raise InputError(
                "This actor cannot be exported: its act uses operations of JAX that have no "
                f"translation to ONNX here: {', '.join(missing)}. Write them with simpler ones, or "
                "use the controller from Python."
            )
        return needed

    def nodes_for(self, outputs: Sequence[str]) -> list[Node]:
        """The nodes that these outputs need, in topological order."""
        needed, draws = self.needed_for(outputs), {each.name for each in self.draws.values()}
        nodes = [node for name, node in self._nodes.items() if name in needed]
        return sorted(nodes, key=lambda node: node.output not in draws)

    def name_of(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, Tensor):
            return value.name
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        array = array.astype(stored_dtype(array.dtype))
        content = (array.dtype, array.shape, array.tobytes())
        name = self._names.setdefault(content, f"constant_{len(self.constants)}")
        self.constants[name] = array
        return name
