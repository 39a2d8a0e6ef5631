"""The file's inputs and outputs."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from quickstudy.core.spaces import Box, Choices, Group, Space, is_image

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
