"""Actors: what the sampler and a controller call to get an action."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quickstudy.core.spaces import ActionSpace, Box
from quickstudy.core.types import Percept, PerTask, Spec
from quickstudy.nets.distributions import choose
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
        action, log_prob = choose(distribution, key, self.deterministic)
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
        action, log_prob = choose(distribution, key, self.deterministic)
        return action, memory, {"log_prob": log_prob}


class RandomActor(eqx.Module):
    """Uniform over the action space; an unbounded component is uniform in [-1, 1]."""

    space: ActionSpace = eqx.field(static=True)

    def __init__(self, spec: Spec) -> None:
        self.space = spec.action

    def initial_memory(self) -> None:
        return None

    def act(
        self, memory: None, percept: Percept, key: Array
    ) -> tuple[Array, None, dict[str, Array]]:
        shape, _ = self.space.policy_action
        if isinstance(self.space, Box):
            return jax.random.uniform(key, shape, jnp.float32, -1, 1), None, {}
        return jax.random.randint(key, shape, 0, np.array(self.space.counts), jnp.int32), None, {}
