"""A graph of ONNX's operators under construction. It needs no ONNX, so C needs none either."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from quickstudy.core.errors import InputError
from quickstudy.core.spaces import Box, Choices, Group, Space, is_image


@dataclass(frozen=True)
class Tensor:
    """A value that is known only when the file runs. Those known beforehand are arrays."""

    name: str
    shape: tuple[int, ...]
    dtype: Any


class Node(NamedTuple):
    kind: str  # of opset 18, or IsFinite
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


def stored_dtype(dtype: Any) -> np.dtype:
    """Few runtimes compute with uint32."""
    return np.dtype(np.int64 if dtype == np.uint32 else dtype)


class Graph:
    def __init__(self) -> None:
        self.draws: dict[Any, Tensor] = {}  # random numbers, by their key; no node makes them yet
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
        """The names of all the values that these depend on."""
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
        """Each comes after those that it reads."""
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


# The file's inputs and outputs.

Path = tuple[Any, ...]  # a role, and then the agent, keys and places that lead to a part of it

MEANINGS = {
    "observation": "Raw, as the environment gave it.",
    "action_mask": "Which choices are allowed, part after part.",
    "present": "If false, its other inputs and its action mean nothing.",
    "reward": "Raw, since the last action, also across episodes. At first 0.",
    "first": "Whether the observation begins an episode.",
    "memory": "The last next_memory, also across episodes. At first zeros.",
    "noise": "New random numbers at every step, uniform in [0, 1).",
    "action": "Legal, and in the environment's units.",
    "next_memory": "The next step's memory.",
    "estimate": "Of each condition, in its own units. A choice has each value's probability.",
    "estimate_std": "The standard deviation of each.",
    "unfamiliar": "Whether what it sees fits no condition that it was trained on.",
    "ok": "False if an input was unusable, and the step was skipped.",
}


class Port(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: Any
    space: Box | Choices | None = None  # of an observation or an action

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def observation_ports(space: Space, path: Path) -> list[Port]:
    if isinstance(space, Group):
        members = zip(space.keys or range(len(space.members)), space.members, strict=True)
        return [port for key, member in members for port in observation_ports(member, (*path, key))]
    dtype = np.int64 if isinstance(space, Choices) else np.uint8 if is_image(space) else np.float32
    return [Port(path, space.shape, dtype, space)]


def raw_observation(space: Space, path: Path, given: Mapping[Path, Array]) -> Any:
    """Its ports' values, nested as the environment would give them."""
    if not isinstance(space, Group):
        return given[path]
    members = zip(space.keys or range(len(space.members)), space.members, strict=True)
    parts = {key: raw_observation(member, (*path, key), given) for key, member in members}
    return tuple(parts.values()) if space.keys is None else parts


def port_names(paths: list[Path]) -> dict[Path, str]:
    names: dict[Path, str] = {}
    for path in paths:
        name = ".".join(map(str, path))
        while name in names.values():  # a key may itself hold a dot
            name += "_"
        names[path] = name
    return names
