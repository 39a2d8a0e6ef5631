"""Guards around a user's own algorithm, which name its errors and make it obey action masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from quickstudy.core.errors import InputError, warn
from quickstudy.core.masks import flag_span, unmasked
from quickstudy.core.protocols import Actor, Algorithm, Collect
from quickstudy.core.spaces import Choices, without_mask
from quickstudy.core.tasks import Task
from quickstudy.core.types import Metrics, Percept, Plan, Rollout, Spec
from quickstudy.learning.distributions import mask_grid
from quickstudy.learning.registry import capabilities_of

_CHOSEN = "mask_guard/chosen"


def require_possible(name: str, plan: Plan) -> None:
    if min(plan.tasks, plan.episodes) < 1 or plan.stages < 0:
        raise InputError(
            f"{name} plans {plan.tasks} tasks, {plan.episodes} episodes and {plan.stages} stages. "
            "A Plan needs at least 1, 1 and 0."
        )


def as_metrics(given: Mapping[str, Any]) -> Metrics:
    metrics = {}
    for name, value in given.items():
        try:
            metrics[name] = float(value)
        except (TypeError, ValueError):
            raise InputError(
                f"iterate's metric {name!r} is not one number. Log its mean, or leave it out."
            ) from None
    return metrics


def warn_of_another_form(before: Any, after: Any) -> None:
    """A checkpoint is loaded into what `init` gives, so it must keep those arrays."""
    was, now = (
        {jax.tree_util.keystr(place): np.shape(x) for place, x in jax.tree.leaves_with_path(state)}
        for state in (before, after)
    )
    if changed := was.items() ^ now.items():
        warn(
            f"iterate changed the form of state{min(changed)[0]}, so the run could not be loaded. "
            "Return a state with the arrays and shapes that init gives, and with no PerTask."
        )


def guarded(algorithm: Algorithm[Any], spec: Spec) -> Algorithm[Any]:
    """Make an algorithm that knows nothing of action masks obey them.

    A forbidden action is replaced by the first allowed one. Rollouts keep the action that was
    chosen, so the replacement looks like part of the environment and gradients stay unbiased. The
    mask is cut from the observation, and given to the actor as `percept.action_mask`.
    """
    if capabilities_of(type(algorithm)).masks or flag_span(spec.observation, spec.action) is None:
        return algorithm
    return _GuardedMethod(algorithm, spec)


@dataclass(frozen=True)
class _GuardedMethod:
    algorithm: Algorithm[Any]
    spec: Spec

    def plan(self, spec: Spec) -> Plan:
        return self.algorithm.plan(unmasked(spec))

    def init(self, spec: Spec, key: PRNGKeyArray) -> Any:
        return self.algorithm.init(unmasked(spec), key)

    def iterate(self, state: Any, collect: Collect, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        return self.algorithm.iterate(state, _GuardedCollect(collect), key)

    def adapt(self, state: Any, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray) -> Any:
        return self.algorithm.adapt(state, _GuardedCollect(collect), tasks, key)

    def actor(self, state: Any, deterministic: bool = False) -> Actor:
        return _GuardedActor(self.algorithm.actor(state, deterministic), self.spec)


class _GuardedActor(eqx.Module):
    actor: Actor
    spec: Spec = eqx.field(static=True)

    def initial_memory(self) -> Any:
        return self.actor.initial_memory()

    def act(
        self, memory: Any, percept: Percept, key: PRNGKeyArray
    ) -> tuple[Array, Any, dict[str, Array]]:
        observation, space = self.spec.observation, self.spec.action
        span = flag_span(observation, space)
        assert span is not None and isinstance(space, Choices)
        allowed = mask_grid(percept.obs[slice(*span)], space.counts)
        if percept.action_mask is not None:
            allowed &= percept.action_mask
        own = percept._replace(
            obs=percept.obs[: without_mask(observation).size], action_mask=allowed
        )
        chosen, memory, extras = self.actor.act(memory, own, key)
        chosen = jnp.reshape(chosen, len(space.counts)).astype(jnp.int32)
        is_allowed = jnp.take_along_axis(allowed, chosen[:, None], axis=1)[:, 0]
        played = jnp.where(is_allowed, chosen, jnp.argmax(allowed.astype(jnp.float32), axis=1))
        return played, memory, {**extras, _CHOSEN: chosen}


class _GuardedCollect:
    def __init__(self, collect: Collect) -> None:
        self._collect, self.spec = collect, unmasked(collect.spec)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._collect, name)

    def episodes(
        self, actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray, **sizes: int
    ) -> Rollout:
        guard = _GuardedActor(actor, self._collect.spec)
        return self._own(self._collect.episodes(guard, tasks, key, **sizes))

    def rows(self, actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray, **sizes: int) -> Rollout:
        guard = _GuardedActor(actor, self._collect.spec)
        return self._own(self._collect.rows(guard, tasks, key, **sizes))

    @property
    def demonstrations(self) -> Any:
        steps = self._collect.demonstrations  # type: ignore[attr-defined]
        return steps and steps._replace(obs=steps.obs[:, : self.spec.observation.size])

    def _own(self, rollout: Rollout) -> Rollout:
        extras, size = dict(rollout.extras), self.spec.observation.size
        return rollout._replace(
            obs=rollout.obs[..., :size],
            final_obs=rollout.final_obs[..., :size],
            action=extras.pop(_CHOSEN),
            extras=extras,
        )
