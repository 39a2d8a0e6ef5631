"""Actors: what the sampler and a controller call to get an action."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quickstudy.core.spaces import Box, mask_span
from quickstudy.core.teams import Member
from quickstudy.core.types import Percept, PerTask, Spec
from quickstudy.nets.distributions import Categorical, choose, mask_grid
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.policy import Policy
from quickstudy.nets.tower import Tower


class PolicyActor(eqx.Module):
    """Acts from the present observation alone, and records the action's log-probability."""

    policy: Policy | PerTask[Policy]
    normalizer: Normalizer
    deterministic: bool = eqx.field(static=True, default=False)

    def initial_memory(self) -> None:
        return None

    def act(
        self, memory: None, percept: Percept, key: Array
    ) -> tuple[Array, None, dict[str, Array]]:
        assert isinstance(self.policy, Policy), "the sampler hands each slot its own task's policy"
        distribution = self.policy(self.normalizer(percept.obs))
        action, log_prob = choose(distribution, key, self.deterministic, percept.action_mask)
        return action, None, {"log_prob": log_prob}


class TowerActor(eqx.Module):
    """The same for a tower. If that has a memory, each episode begins with it cleared."""

    policy: Tower[Policy]
    normalizer: Normalizer
    deterministic: bool = eqx.field(static=True, default=False)

    def initial_memory(self) -> Array | None:
        return self.policy.initial_hidden()

    def act(
        self, memory: Array | None, percept: Percept, key: Array
    ) -> tuple[Array, Array | None, dict[str, Array]]:
        inputs = self.policy.senses.read(percept.obs, percept.first, self.normalizer)
        memory, distribution = self.policy.step(memory, inputs)
        action, log_prob = choose(distribution, key, self.deterministic, percept.action_mask)
        return action, memory, {"log_prob": log_prob}


class RandomActor(eqx.Module):
    """Uniform over the allowed actions; an unbounded component is uniform in [-1, 1]."""

    spec: Spec = eqx.field(static=True)

    def initial_memory(self) -> None:
        return None

    def act(
        self, memory: None, percept: Percept, key: Array
    ) -> tuple[Array, None, dict[str, Array]]:
        spec, team = self.spec, self.spec.team
        if team is None:
            return _random(Member(None, spec.observation, spec.action), percept.obs, key), None, {}
        keys = jax.random.split(key, len(team.seats))
        seats = zip(team.seats, team.starts, keys, strict=False)
        actions = [_random(seat, percept.obs[start:], own) for seat, start, own in seats]
        return jnp.concatenate(actions, dtype=jnp.float32), None, {}


def _random(member: Member, obs: Array, key: Array) -> Array:
    space, span = member.action, mask_span(member.observation)
    if isinstance(space, Box):
        return jax.random.uniform(key, (space.size,), jnp.float32, -1, 1)
    if span is None or span[1] - span[0] != sum(space.counts):
        return jax.random.randint(key, (len(space.counts),), 0, np.array(space.counts), jnp.int32)
    allowed = mask_grid(obs[slice(*span)], space.counts)
    return Categorical(jnp.zeros(allowed.shape)).masked(allowed).sample(key)
