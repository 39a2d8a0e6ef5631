"""A team in a control loop: dicts by agent in, and a dict of legal actions out."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.actors.team import TeamActor
from quickstudy.agents.controller import (
    Controller,
    checked_mask,
    checked_observation,
    checked_reward,
)
from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.teams import Member
from quickstudy.core.types import Spec


class TeamController(Controller):
    """Give `act` the observations of the agents that are to decide."""

    def __init__(self, actor: TeamActor, spec: Spec, key: PRNGKeyArray) -> None:
        self._team, seats = actor.team, actor.team.seats
        self._agents = {agent.name: agent for agent in actor.team.agents}
        actors = actor.actors * (len(seats) // len(actor.actors))
        self._seats = {
            seat.name: Controller(own, Spec(seat.observation, seat.action, spec.horizon), own_key)
            for seat, own, own_key in zip(
                seats, actors, jax.random.split(key, len(seats)), strict=True
            )
        }

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        if self._team.solo:
            return self._seats[None].act(observation, action_mask)
        masks = self._by_agent({} if action_mask is None else action_mask)
        flat = {
            name: _flattened(self._agents[name], obs, masks.get(name))
            for name, obs in self._by_agent(observation).items()
        }
        if self._team.mode == "centralized":
            return self._act_centrally(flat, masks)
        return {
            name: self._seats[name]._act_on_flat(x, masks.get(name)) for name, x in flat.items()
        }

    def observe(self, reward: Any, done: Any) -> None:
        """`reward` is a dict by agent. `done` is one too, or one flag for the whole episode."""
        if self._team.solo:
            self._seats[None].observe(reward, done)
        elif self._team.mode == "centralized":
            over = all(done.values()) if isinstance(done, Mapping) else done
            self._seats["team"].observe(sum(self._by_agent(reward).values()), over)
        else:
            rewards = {name: checked_reward(x) for name, x in self._by_agent(reward).items()}
            for name, seat in self._seats.items():
                ended = done.get(name, False) if isinstance(done, Mapping) else done
                seat.observe(rewards.get(name, 0.0), ended)

    def reset(self) -> None:
        for seat in self._seats.values():
            seat.reset()

    def _act_centrally(self, flat: Mapping[Any, Any], masks: Mapping[Any, Any]) -> dict[Any, Any]:
        team, mask = self._team, None
        if masks:
            masks = {name: masks.get(name) for name in flat}  # an absent agent's may be empty
            mask = np.concatenate([checked_mask(x.action, masks.get(x.name)) for x in team.agents])
        obs = team.central_observation([flat.get(name) for name in self._agents])
        joint = self._seats["team"]._act_on_flat(obs, mask)
        return {name: team.legal(n, joint) for n, name in enumerate(self._agents) if name in flat}

    def _by_agent(self, values: Any) -> Mapping[Any, Any]:
        names = ", ".join(map(str, self._agents))
        if not isinstance(values, Mapping):
            raise InputError(f"A team's controller takes dicts by agent. Its agents are {names}.")
        for name in values.keys() - self._agents.keys():
            offer = suggestion(str(name), map(str, self._agents))
            raise InputError(f"There is no agent {name!r}.{offer} There are: {names}.")
        return values


def _flattened(agent: Member, obs: Any, mask: Any) -> np.ndarray:
    if agent.mask_in_info:
        obs = {"observation": obs, "action_mask": checked_mask(agent.action, mask)}
    return checked_observation(agent.observation, obs)
