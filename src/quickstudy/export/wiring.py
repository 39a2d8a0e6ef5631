"""A file's inputs and outputs, and how they reach one actor: an agent's, or a central team's."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Shaped

from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import Box, Choices, Group, Masked, Space, is_image
from quickstudy.core.teams import Member, allowed_actions
from quickstudy.core.types import AnyArray

Path = tuple[Any, ...]  # a role, and then the agent, keys and indices that lead to a part of it

MEANINGS = {
    "observation": "Raw, as the environment gave it.",
    "action_mask": "Which choices are allowed, part after part.",
    "present": "If false, its other inputs and its action mean nothing.",
    "reward": "Raw, since the last action, also across episodes. At first 0.",
    "first": "Whether the observation begins an episode.",
    "memory": "The last next_memory, also across episodes. At first zeros.",
    "noise": "New random numbers at every step, uniform in [0, 1).",
    "fallback": "What your own controller would do now, flat and in the environment's units.",
    "enabled": "If false, it only watches, and gives the fallback.",
    "applied": "What reached the plant at the last step. NaN stands for the last action.",
    "action": "Legal, and in the environment's units.",
    "next_memory": "The next step's memory.",
    "estimate": "Of each condition, in its own units. A choice has each value's probability.",
    "estimate_std": "The standard deviation of each.",
    "unfamiliar": "Whether what it sees fits no condition that it was trained on.",
    "mode": "Who is in control: 0 learned, 1 shadow, 2 bad input, 3 unfamiliar, 4 limit.",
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
    """The values of the space's ports, nested as the environment would give them."""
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


class Wiring(NamedTuple):
    actor: Actor
    seat: Member  # the spaces that the actor works in
    agents: tuple[Member, ...]  # that the actor acts for
    is_central: bool
    masked: bool  # the user asked for an input for the action mask
    hides_reward: bool = False
    horizon: int = 1
    supervised: bool = False  # it takes a fallback

    def inputs(self) -> list[Port]:
        ports = []
        for agent in self.agents:
            ports += observation_ports(own_observation(agent), self.path("observation", agent))
            if isinstance(agent.action, Choices) and (self.masked or _has_mask_apart(agent)):
                choices = sum(agent.action.counts)
                ports.append(Port(self.path("action_mask", agent), (choices,), bool))
            if self.is_central:
                ports.append(Port(self.path("present", agent), (), bool))
        return ports

    def outputs(self) -> list[Port]:
        return [
            Port(self.path("action", x), x.action.shape, x.action.dtype, x.action)
            for x in self.agents
        ]

    def path(self, role: str, agent: Member) -> Path:
        return (role, agent.name) if self.is_central else (role,)

    def perceive(
        self, given: Mapping[Path, Array]
    ) -> tuple[Shaped[Array, " obs"], Bool[Array, " flags"] | None]:
        """The flat observation and the flat mask."""
        flat = [self._flat(agent, given) for agent in self.agents]
        masks: list[Any] = [given.get(self.path("action_mask", x)) for x in self.agents]
        if not self.is_central:
            return flat[0], masks[0]
        present = [given[self.path("present", agent)] for agent in self.agents]
        obs = _central_observation(self.agents, flat, present)
        if masks[0] is None:
            return obs, None
        return obs, jnp.concatenate([x | ~here for x, here in zip(masks, present, strict=True)])

    def discrete_checks(self, given: Mapping[Path, Array]) -> list[Bool[Array, ""]]:
        """Whether each discrete observation has a legal value. Flattening would hide that."""
        checks = []
        for agent in self.agents:
            is_absent = ~given[self.path("present", agent)] if self.is_central else False
            for port in observation_ports(own_observation(agent), self.path("observation", agent)):
                if isinstance(port.space, Choices):
                    checks.append(_is_legal(port.space, given[port.path]) | is_absent)
        return checks

    def _flat(self, agent: Member, given: Mapping[Path, Array]) -> Shaped[Array, " obs"]:
        raw = raw_observation(own_observation(agent), self.path("observation", agent), given)
        if _has_mask_apart(agent):
            raw = {"observation": raw, "action_mask": given[self.path("action_mask", agent)]}
        return agent.observation.flatten(raw, jnp)

    def legal(self, action: Shaped[AnyArray, " action"]) -> list[Array]:
        """Each agent's action, in the plant's units.

        This may be traced in 64 bits, and JAX caches a 32-bit copy of each array that it has traced
        before. So it works on copies of the spaces, whose bounds are new arrays.
        """
        joint = replace(self.seat.action).legal(action, jnp)
        if not self.is_central:
            return [joint]
        parts = jnp.split(joint, np.cumsum([x.action_width for x in self.agents])[:-1])
        return [replace(x.action).legal(y, jnp) for x, y in zip(self.agents, parts, strict=True)]


def own_observation(agent: Member) -> Space:
    """The environment's observation space, without an action mask that was joined to it."""
    if not _has_mask_apart(agent):
        return agent.observation
    assert isinstance(agent.observation, Group)
    return agent.observation.members[0]


def _has_mask_apart(agent: Member) -> bool:
    return agent.mask_in_info or isinstance(agent.observation, Masked)


def _is_legal(space: Choices, value: Array) -> Bool[Array, ""]:
    index = value.ravel() - np.array(space.starts)
    is_legal = (index >= 0) & (index < np.array(space.counts))
    if value.dtype == np.float32:  # as in C, where -ffast-math may drop a comparison with NaN
        is_legal &= jnp.isfinite(value.ravel()) & (index == jnp.floor(index))
    return is_legal.all()


def _central_observation(agents: tuple[Member, ...], flat: list[Array], present: list[Any]) -> Any:
    """`Team.central_observation`, with `present` known only at run time."""
    parts = [jnp.where(here, obs, 0) for obs, here in zip(flat, present, strict=True)]
    parts.append(jnp.stack(present))
    for agent, obs, here in zip(agents, flat, present, strict=True):
        if isinstance(agent.action, Choices):
            idle = np.concatenate([np.arange(count) == 0 for count in agent.action.counts])
            parts.append(jnp.where(here, allowed_actions(agent, obs, jnp), idle))
    return jnp.concatenate(parts, dtype=np.float32)
