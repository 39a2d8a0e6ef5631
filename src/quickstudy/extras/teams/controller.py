"""Acting for a team: one actor for the sampler, and a controller that takes dicts by agent."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import flat_dtype
from quickstudy.core.teams import Member, Team
from quickstudy.core.types import AnyArray, Percept, Spec
from quickstudy.learning.actors import Action, Extras
from quickstudy.runs.controller import Controller, checked_mask, checked_observation, checked_reward


class Decision(NamedTuple):
    obs: Shaped[AnyArray, "*rows obs"]
    first: Bool[AnyArray, "*rows"]
    action: Shaped[AnyArray, "*rows action"]
    extras: dict[str, Shaped[AnyArray, "..."]]


class SeatMemory(NamedTuple):
    """A seat's last decision is kept, since it may close only in the next collection."""

    now: Any  # the actor's memory
    last: Decision
    before_last: Any  # the actor's memory before `last`


class TeamActor(eqx.Module):
    """Each of `actors` serves a group: all the seats if there is one actor, or else one seat.
    Only a seat that decides updates its memory."""

    actors: tuple[Actor, ...]
    team: Team = eqx.field(static=True)

    def initial_memory(self) -> list[SeatMemory]:
        memories = []
        for actor, seats in zip(self.actors, groups(self.team, len(self.actors)), strict=True):
            own = _blank_memory(actor, self.team.seats[seats.start])
            count = seats.stop - seats.start
            memories.append(jax.tree.map(lambda x, n=count: jnp.stack([x] * n), own))
        return memories

    def act(
        self, memories: list[SeatMemory], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, list[SeatMemory], Extras]:
        team, signals = self.team, self.team.signals(percept.obs)
        keys, after = jax.random.split(key, len(team.seats)), []
        spans = groups(team, len(self.actors))
        for actor, memory, seats in zip(self.actors, memories, spans, strict=True):
            own = Percept(
                observations(team, percept.obs, seats), signals.reward[seats], signals.first[seats]
            )
            decide = jax.vmap(lambda *seat, actor=actor: _decide(actor, *seat))
            after.append(decide(memory, own, signals.acts[seats], keys[seats]))
        actions = [each.last.action.astype(jnp.float32).ravel() for each in after]
        extras = {
            f"{n}/{k}": x for n, each in enumerate(after) for k, x in each.last.extras.items()
        }
        return jnp.concatenate(actions), after, extras


def groups(team: Team, actors: int) -> list[slice]:
    count = len(team.seats)
    return [slice(0, count)] if actors == 1 else [slice(n, n + 1) for n in range(count)]


def observations(
    team: Team, joint: Float[AnyArray, "*rows joint"], seats: slice
) -> Shaped[AnyArray, "*rows seats width"]:
    """A group's observations, out of the team's vector."""
    block = joint[..., team.starts[seats.start] : team.starts[seats.stop]]
    block = block.reshape(*joint.shape[:-1], seats.stop - seats.start, -1)
    return block.astype(flat_dtype(team.seats[seats.start].observation), copy=False)


def _decide(
    actor: Actor, memory: SeatMemory, percept: Percept, acts: Bool[Array, ""], key: PRNGKeyArray
) -> Any:
    action, now, extras = actor.act(memory.now, percept, key)
    decided = SeatMemory(now, Decision(percept.obs, percept.first, action, extras), memory.now)
    return jax.tree.map(lambda new, old: jnp.where(acts, new, old), decided, memory)


def _blank_memory(actor: Actor, seat: Member) -> SeatMemory:
    memory = actor.initial_memory()
    obs = jnp.zeros(seat.observation.size, flat_dtype(seat.observation))
    percept = Percept(obs, jnp.float32(0), jnp.array(True))
    action, _, extras = jax.eval_shape(lambda: actor.act(memory, percept, jax.random.key(0)))
    action, extras = jax.tree.map(jnp.zeros_like, (action, extras))
    return SeatMemory(memory, Decision(obs, percept.first, action, extras), memory)


class TeamController(Controller):
    """A Controller for each seat. Give `act` the observations of the agents that are to act."""

    def __init__(self, actor: TeamActor, spec: Spec, key: PRNGKeyArray) -> None:
        self._team, seats = actor.team, actor.team.seats
        self._agents = {agent.name: agent for agent in actor.team.agents}
        actors = actor.actors * (len(seats) // len(actor.actors))
        keys = jax.random.split(key, len(seats))
        self._seats = {
            seat.name: Controller(own, Spec(seat.observation, seat.action, spec.horizon), own_key)
            for seat, own, own_key in zip(seats, actors, keys, strict=True)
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
