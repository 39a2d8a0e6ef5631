"""A team's actor, made of single agents' actors. Only a seat that decides moves its memory on."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from quickstudy.actors.basic import Action, Extras
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import flat_dtype
from quickstudy.core.teams import Member, Team
from quickstudy.core.types import AnyArray, Percept


class Decision(NamedTuple):
    obs: Shaped[AnyArray, "*rows obs"]
    first: Bool[AnyArray, "*rows"]
    action: Shaped[AnyArray, "*rows action"]
    extras: dict[str, Shaped[AnyArray, "..."]]


class SeatMemory(NamedTuple):
    """A collection may stop while a decision is running. The next one learns from it."""

    now: Any
    last: Decision
    before_last: Any


class TeamActor(eqx.Module):
    """Each of `actors` serves a group: all the seats if there is one actor, or else one seat."""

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
    """[..., seats, width] of a group."""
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
    memory, obs = (
        actor.initial_memory(),
        jnp.zeros(seat.observation.size, flat_dtype(seat.observation)),
    )
    percept = Percept(obs, jnp.float32(0), jnp.array(True))
    action, _, extras = jax.eval_shape(lambda: actor.act(memory, percept, jax.random.key(0)))
    action, extras = jax.tree.map(jnp.zeros_like, (action, extras))
    return SeatMemory(memory, Decision(obs, percept.first, action, extras), memory)
