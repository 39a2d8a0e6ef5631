"""Actors: what the sampler and a controller call to get an action."""

from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, Shaped

from quickstudy.core.masks import flag_span
from quickstudy.core.spaces import Box
from quickstudy.core.specifications import Specifications
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.teams import Member
from quickstudy.core.types import AnyArray, Percept, PerTask, Spec
from quickstudy.learning.distributions import Categorical, choose, mask_grid
from quickstudy.learning.layers import Hidden
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Network, Policy, policy_inputs

Action = Shaped[Array, " action"]
Extras = dict[str, Array]  # to record in the rollout

HAND_OVER_MOVE = 0.04  # in a policy's units, for an actor whose usual move is not known


@runtime_checkable
class Estimating(Protocol):
    """An actor with a posterior over the plant's conditions. Test for it with `as_estimating`.

    Its `act` also records the posterior in its extras, as `mean`, `std` and `log_probs`.
    """

    @property
    def estimates(self) -> bool:
        """False for a variant without an estimator, such as an oracle."""

    @property
    def task_space(self) -> TaskSpace | None:
        """The space of the posterior, or None if that is a learned latent space."""

    @property
    def detects_unfamiliar(self) -> bool: ...

    def posterior(self, memory: Any) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Standardized means and standard deviations, and the choices' log-probabilities."""

    def is_unfamiliar(self, memory: Any) -> Bool[AnyArray, ""]: ...


def as_estimating(actor: object) -> Estimating | None:
    return actor if isinstance(actor, Estimating) and actor.estimates else None


@runtime_checkable
class Supervised(Protocol):
    """An actor that was trained to specifications, and can watch while another is in control."""

    @property
    def specifications(self) -> Specifications: ...

    @property
    def usual_move(self) -> AnyArray:
        """Of each action in a step, in a policy's units."""

    def applied(self, memory: Any, action: Action) -> Any:
        """The memory, had this action reached the plant in place of the last one."""

    def interrupted(self, memory: Any) -> Any:
        """The memory after a step that had no usable reading."""


class PolicyActor(eqx.Module):
    """Acts from the present observation alone, and records the action's log-probability."""

    policy: Policy | PerTask[Policy]
    normalizer: Normalizer
    deterministic: bool = eqx.field(static=True, default=False)

    def initial_memory(self) -> None:
        return None

    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        assert isinstance(self.policy, Policy), "the sampler hands each slot its own task's policy"
        distribution = self.policy(
            policy_inputs(self.normalizer, percept.obs, self.policy.mask_span)
        )
        action, log_prob = choose(distribution, key, self.deterministic, percept.action_mask)
        return action, None, {"log_prob": log_prob}


class NetworkActor(eqx.Module):
    """`PolicyActor` for a `Network`. A recurrent network's state is cleared for each episode."""

    policy: Network[Policy]
    normalizer: Normalizer
    deterministic: bool = eqx.field(static=True, default=False)

    def initial_memory(self) -> Hidden | None:
        return self.policy.initial_hidden()

    def act(
        self, memory: Hidden | None, percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Hidden | None, Extras]:
        inputs = self.policy.layout.read(percept.obs, self.normalizer, percept.first)
        memory, distribution = self.policy.step(memory, inputs)
        action, log_prob = choose(distribution, key, self.deterministic, percept.action_mask)
        return action, memory, {"log_prob": log_prob}


class RandomActor(eqx.Module):
    """Uniform over the allowed actions; an unbounded component is uniform in [-1, 1]."""

    spec: Spec = eqx.field(static=True)

    def initial_memory(self) -> None:
        return None

    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        spec, team = self.spec, self.spec.team
        if team is None:
            agent = Member(None, spec.observation, spec.action)
            return _random(agent, percept.obs, key, percept.action_mask), None, {}
        keys = jax.random.split(key, len(team.seats))
        seats = zip(team.seats, team.starts, keys, strict=False)
        actions = [_random(seat, percept.obs[start:], own) for seat, start, own in seats]
        return jnp.concatenate(actions, dtype=jnp.float32), None, {}


def _random(
    member: Member,
    obs: Shaped[AnyArray, "*rows obs"],
    key: PRNGKeyArray,
    allowed: Bool[AnyArray, "parts choices"] | None = None,
) -> Shaped[Array, " action"]:
    space, span = member.action, flag_span(member.observation, member.action)
    if isinstance(space, Box):
        return jax.random.uniform(key, (space.size,), jnp.float32, -1, 1)
    if allowed is None and span is not None:
        allowed = mask_grid(obs[slice(*span)], space.counts)
    if allowed is None:
        return jax.random.randint(key, (len(space.counts),), 0, np.array(space.counts), jnp.int32)
    return Categorical(jnp.zeros(allowed.shape)).masked(allowed).sample(key)
