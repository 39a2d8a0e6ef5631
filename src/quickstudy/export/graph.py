"""An ONNX graph under construction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from quickstudy.core.errors import InputError

OPSET, IR_VERSION = 18, 8


@dataclass(frozen=True)
class Tensor:
    """A value that is known only when the file runs. Those known beforehand are arrays."""

    name: str
    shape: tuple[int, ...]
    dtype: Any


def stored_dtype(dtype: Any) -> np.dtype:
    """Few runtimes compute with uint32, which random bits are."""
    return np.dtype(np.int64 if dtype == np.uint32 else dtype)


def onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(stored_dtype(dtype))


class Graph:
    def __init__(self) -> None:
        self.draws: dict[Any, Tensor] = {}  # random numbers, by their key; no node makes them yet
        self._nodes: list[NodeProto] = []
        self._constants: dict[Any, TensorProto] = {}
        self._unsupported: dict[str, str] = {}

    def node(self, kind: str, *inputs: Any, to_name: str = "", **attributes: Any) -> str:
        """An input is a tensor, an array, what `node` returned, or a list of int64."""
        names = [self._name_of(each) for each in inputs]
        output = to_name or f"{kind}_{len(self._nodes)}"
        # ONNX Runtime 1.20 names the nodes that it fuses after these, and refuses two alike.
        self._nodes.append(helper.make_node(kind, names, [output], name=output, **attributes))
        return output

    def cast(self, value: Any, dtype: Any) -> str:
        return self.node("Cast", value, to=onnx_type(dtype))

    def reshape(self, value: Any, shape: Sequence[int]) -> str:
        if isinstance(value, Tensor) and value.shape == tuple(shape):
            return value.name
        return self.node("Reshape", value, list(shape))

    def unsupported(self, what: str, *inputs: Tensor) -> str:
        """A value that cannot be computed. That matters only if an output depends on it."""
        name = self.node("Unsupported", *inputs)
        self._unsupported[name] = what
        return name

    def needed_for(self, outputs: Sequence[str]) -> set[str]:
        """The names of all the values that these depend on."""
        makers = {node.output[0]: node for node in self._nodes}
        needed, waiting = set(), list(outputs)
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += makers[name].input if name in makers else ()
        if missing := sorted({self._unsupported[x] for x in needed & self._unsupported.keys()}):
            raise InputError(
                "This actor cannot be exported: its act uses operations of JAX that have no "
                f"translation to ONNX here: {', '.join(missing)}. Write them with simpler ones, or "
                "use the controller from Python."
            )
        return needed

    def parts(self, needed: set[str]) -> tuple[list[NodeProto], list[TensorProto]]:
        """The nodes, each after those that it reads, and the constants."""
        nodes = [node for node in self._nodes if node.output[0] in needed]
        draws = {each.name for each in self.draws.values()}
        nodes.sort(key=lambda node: node.output[0] not in draws)
        return nodes, [each for each in self._constants.values() if each.name in needed]

    def _name_of(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, Tensor):
            return value.name
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        array = array.astype(stored_dtype(array.dtype))
        content = (array.dtype, array.shape, array.tobytes())
        if content not in self._constants:
            name = f"constant_{len(self._constants)}"
            self._constants[content] = numpy_helper.from_array(array, name)
        return self._constants[content].name
