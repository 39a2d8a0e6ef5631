"""How the file's ports reach one actor: for one agent, or for a team under central control."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Shaped

from quickstudy.agents.controller import Controller
from quickstudy.agents.team_controller import TeamController
from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import Box, Choices, Group, Masked, Space
from quickstudy.core.teams import Member, Team, allowed_actions
from quickstudy.core.types import AnyArray
from quickstudy.export.ports import Path, Port, observation_ports, raw_observation


class Wiring(NamedTuple):
    actor: Actor
    seat: Member  # the spaces that the actor works in
    agents: tuple[Member, ...]  # those that it acts for
    is_central: bool
    masked: bool  # the user asked for an input for the action mask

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
        return [Port(self.path("action", x), x.action.shape, x.action.dtype) for x in self.agents]

    def path(self, role: str, agent: Member) -> Path:
        return (role, agent.name) if self.is_central else (role,)

    def perceive(
        self, given: Mapping[Path, Array]
    ) -> tuple[Shaped[Array, " obs"], Bool[Array, " flags"] | None]:
        """The flat observation and the flat mask."""
        flat = []
        masks: list[Any] = [given.get(self.path("action_mask", x)) for x in self.agents]
        for agent, mask in zip(self.agents, masks, strict=True):
            raw = raw_observation(own_observation(agent), self.path("observation", agent), given)
            raw = {"observation": raw, "action_mask": mask} if _has_mask_apart(agent) else raw
            flat.append(agent.observation.flatten(raw, jnp))
        if not self.is_central:
            return flat[0], masks[0]
        present = [given[self.path("present", agent)] for agent in self.agents]
        obs = _central_observation(self.agents, flat, present)
        if masks[0] is None:
            return obs, None
        return obs, jnp.concatenate([x | ~here for x, here in zip(masks, present, strict=True)])

    def legal(self, action: Shaped[AnyArray, " action"]) -> list[Array]:
        if not self.is_central:
            return [self.seat.action.legal(action, jnp)]
        joint = self.seat.action.legal(action, jnp)
        parts = jnp.split(joint, np.cumsum([x.action_width for x in self.agents])[:-1])
        return [x.action.legal(part, jnp) for x, part in zip(self.agents, parts, strict=True)]


def own_observation(agent: Member) -> Space:
    """Without the mask that was added to it."""
    if not _has_mask_apart(agent):
        return agent.observation
    assert isinstance(agent.observation, Group)
    return agent.observation.members[0]


def _has_mask_apart(agent: Member) -> bool:
    return agent.mask_in_info or isinstance(agent.observation, Masked)


def wiring_of(controller: Controller, agent: str | None, masked: bool) -> Wiring:
    """`agent` names the one of a team that the file is for."""
    team = controller._team if isinstance(controller, TeamController) else None
    if agent is not None and (team is None or team.solo or team.mode == "centralized"):
        raise InputError("One file holds this run's whole controller, so it takes no --agent.")
    if isinstance(controller, TeamController):
        assert team is not None
        actors = {name: seat._actor for name, seat in controller._seats.items()}
        seat = _chosen_seat(team, actors, agent)
        is_central = team.mode == "centralized" and not team.solo
        wiring = Wiring(
            actors[seat.name], seat, team.agents if is_central else (seat,), is_central, masked
        )
    else:
        seat = Member(None, controller._spec.observation, controller._spec.action)
        wiring = Wiring(controller._actor, seat, (seat,), False, masked)
    if masked and isinstance(seat.action, Box):
        raise InputError("This run's actions are continuous, so it takes no --action-mask.")
    return wiring


def _chosen_seat(team: Team, actors: Mapping[Any, Actor], agent: str | None) -> Member:
    seats = {str(seat.name): seat for seat in team.seats}
    names = ", ".join(seats)
    if agent is not None:
        if agent not in seats:
            offer = suggestion(agent, seats)
            raise InputError(f"There is no agent {agent!r}.{offer} There are: {names}.")
        return seats[agent]
    first, *others = (jax.tree.leaves(actor) for actor in actors.values())
    if others and (
        team.mode == "concurrent" or not all(all(map(np.array_equal, first, x)) for x in others)
    ):
        raise InputError(
            "This team's agents each have a controller of their own. Export a file for each, with "
            f"--agent NAME. They are: {names}."
        )
    return team.seats[0]


def _central_observation(agents: tuple[Member, ...], flat: list[Array], present: list[Any]) -> Any:
    """`Team.central_observation`, where who is present is known only when the file runs."""
    parts = [jnp.where(here, obs, 0) for obs, here in zip(flat, present, strict=True)]
    parts.append(jnp.stack(present))
    for agent, obs, here in zip(agents, flat, present, strict=True):
        if isinstance(agent.action, Choices):
            idle = np.concatenate([np.arange(count) == 0 for count in agent.action.counts])
            parts.append(jnp.where(here, allowed_actions(agent, obs, jnp), idle))
    return jnp.concatenate(parts, dtype=np.float32)
