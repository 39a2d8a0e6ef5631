"""A multi-agent environment as the sampler sees it: one joint observation vector, and one joint
action vector. A row is a moment at which some of the agents decide.

A seat is what a policy acts for: an agent, or under central control all agents together.
The vector holds each seat's observation, then each seat's `Signals`, then each agent's `Account`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.spaces import (
    ActionSpace,
    Box,
    Choices,
    Group,
    Space,
    mask_span,
    space_from_json,
    space_to_json,
    vector_space,
    with_mask,
)

Mode = Literal["centralized", "decentralized", "concurrent"]
Timing = Literal["together", "turns", "events"]


class Signals(NamedTuple):
    """A seat's state. A decision lasts until the seat acts again, or it or the episode ends."""

    acts: Any
    first: Any  # the seat has made no decision in this episode
    open: Any  # the last decision was still running during the step that led here
    terminated: Any
    truncated: Any
    reward: Any  # since the last decision, and discounted back to it
    duration: Any  # since the last decision


class Account(NamedTuple):
    """What an agent earned and did in the step that led to this row."""

    reward: Any
    discounted: Any  # back to the start of the episode
    steps: Any  # 1 if the agent acted


@dataclass(frozen=True)
class Member:
    name: Any
    observation: Space
    action: ActionSpace
    mask_in_info: bool = False  # `observation` is then a Dict of its own and that mask

    @property
    def action_width(self) -> int:
        return self.action.policy_action[0][0]


@dataclass(frozen=True)
class Team:
    agents: tuple[Member, ...]
    mode: Mode
    timing: Timing
    discount_rate: float | None
    solo: bool  # one agent that has no name, so its observations and actions are not in dicts

    @cached_property
    def seats(self) -> tuple[Member, ...]:
        return (self._central_seat(),) if self.mode == "centralized" else self.agents

    @cached_property
    def starts(self) -> list[int]:
        """The offset of each seat's observation in the vector, and then that of the signals."""
        return [0, *accumulate(seat.observation.size for seat in self.seats)]

    @cached_property
    def spaces(self) -> tuple[Box, Box]:
        """The actions are in the policies' units, and discrete ones are indices."""
        width = self.starts[-1] + len(Signals._fields) * len(self.seats)
        width += len(Account._fields) * len(self.agents)
        return vector_space(width), vector_space(sum(agent.action_width for agent in self.agents))

    def signals(self, obs: Any) -> Signals:
        """The seats' signals in a team's vector. Each field is [..., seats]."""
        fields, count = len(Signals._fields), len(self.seats)
        block = obs[..., self.starts[-1] : self.starts[-1] + fields * count]
        *flags, reward, duration = (block[..., field::fields] for field in range(fields))
        return Signals._make((*(flag > 0 for flag in flags), reward, duration))

    def accounts(self, obs: Any) -> Any:
        """[..., agents, the fields of an Account]."""
        shape = (len(self.agents), len(Account._fields))
        return obs[..., -shape[0] * shape[1] :].reshape(*obs.shape[:-1], *shape)

    def legal(self, agent: int, joint: np.ndarray) -> Any:
        space, own = self.agents[agent].action, self._action_slices[agent]
        if isinstance(space, Box):
            return space.legal(joint[own].astype(np.float32, copy=False))
        if space.shape:
            return space.legal(joint[own].astype(np.int64))
        return int(joint.item(own.start)) + space.starts[0]

    def central_observation(self, flat: Sequence[np.ndarray | None]) -> np.ndarray:
        """Join the agents' flat observations. An absent agent gives zeros, and one legal action."""
        pairs = list(zip(self.agents, flat, strict=True))
        parts = [np.zeros(agent.observation.size) if x is None else x for agent, x in pairs]
        parts.append(np.array([x is not None for x in flat]))
        for agent, obs in pairs:
            if isinstance(agent.action, Choices):
                if obs is None:
                    parts += [np.arange(count) == 0 for count in agent.action.counts]
                else:
                    parts.append(allowed_actions(agent, obs))
        return np.concatenate(parts, dtype=np.float32)

    @cached_property
    def _action_slices(self) -> list[slice]:
        starts = [0, *accumulate(agent.action_width for agent in self.agents)]
        return [slice(*each) for each in pairwise(starts)]

    def _central_seat(self) -> Member:
        seen = Group(None, (*(x.observation for x in self.agents), vector_space(len(self.agents))))
        boxes = [x.action for x in self.agents if isinstance(x.action, Box)]
        if len(boxes) == len(self.agents):
            low, high = np.concatenate([box.policy_bounds for box in boxes], axis=1).tolist()
            return Member("team", seen, Box((len(low),), tuple(low), tuple(high), "float32"))
        if boxes:
            raise InputError(
                "--multi-agent centralized needs all actions continuous or all discrete, and these "
                "agents have both. Use concurrent."
            )
        counts = sum((x.action.counts for x in self.agents if isinstance(x.action, Choices)), ())
        action = Choices("MultiDiscrete", (len(counts),), counts, (0,) * len(counts), "int64")
        return Member("team", with_mask(seen, action), action)

    def __str__(self) -> str:
        kinds: dict[str, list[str]] = {}
        for agent in self.agents:
            spaces = f"observations {agent.observation} and actions {agent.action}"
            kinds.setdefault(spaces, []).append(str(agent.name))
        if self.solo:
            return next(iter(kinds))
        return "; ".join(f"{', '.join(x)} with {k}" for k, x in kinds.items()) + f" ({self.mode})"


def allowed_actions(member: Member, obs: Any, xp: Any = np) -> Any:
    """A flag for each choice of each part of a discrete action, from a flat observation."""
    assert isinstance(member.action, Choices)
    span = mask_span(member.observation)
    return xp.ones(sum(member.action.counts), bool) if span is None else obs[slice(*span)] > 0


def team_to_json(team: Team) -> dict[str, Any]:
    agents = [
        vars(x) | {"observation": space_to_json(x.observation), "action": space_to_json(x.action)}
        for x in team.agents
    ]
    settings = {name: getattr(team, name) for name in ("mode", "timing", "discount_rate", "solo")}
    return {"agents": agents, **settings}


def team_from_json(data: Mapping[str, Any]) -> Team:
    agents = tuple(
        Member(**{**x, **{part: space_from_json(x[part]) for part in ("observation", "action")}})
        for x in data["agents"]
    )
    return Team(**{**data, "agents": agents})
