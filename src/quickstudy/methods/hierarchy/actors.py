"""The actors of skills and of their manager (Florensa et al. 2017, arXiv 1704.03012)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from quickstudy.core.episodes import episode_metrics
from quickstudy.core.masks import Span
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Percept, Plan, Rollout, Spec
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.normalizer import Normalizer, constant_among
from quickstudy.methods import on_policy
from quickstudy.methods.actor_critic import memory_bytes
from quickstudy.methods.trpo import TRPO


def skill_inputs(
    body: Float[AnyArray, "*rows body"], skill: Int[AnyArray, "*rows"], count: int, xp: Any = jnp
) -> Float[AnyArray, "*rows inputs"]:
    """Bilinear integration, [o, z, o ⊗ z]: each skill gets first-layer weights of its own."""
    one_hot = (skill[..., None] == xp.arange(count).reshape(*[1] * skill.ndim, -1)).astype("f4")
    product = body[..., None, :] * one_hot[..., None]
    return xp.concatenate(
        [body, one_hot, product.reshape(*skill.shape, count * body.shape[-1])], -1
    )


class Body(eqx.Module):
    """What skills are given of a flat observation."""

    columns: tuple[int, ...] = eqx.field(static=True)
    mask_span: Span | None = eqx.field(static=True)

    def inputs(
        self,
        obs: Shaped[AnyArray, "*rows obs"],
        skill: Int[AnyArray, "*rows"],
        count: int,
        xp: Any = jnp,
        normalizer: Normalizer | None = None,
    ) -> Float[AnyArray, "*rows inputs"]:
        """With the policy's `normalizer`, a constant column is held at its value. Its products
        vary with the skill, so they would otherwise still reach the policy."""
        body, own = obs[..., np.array(self.columns, int)], slice(len(self.columns))
        if normalizer is not None:
            body = xp.where(normalizer.constant(xp)[own], normalizer.mean[own], body)
        inputs = skill_inputs(body, skill, count, xp)
        if self.mask_span is None:
            return inputs
        return xp.concatenate([inputs, obs[..., slice(*self.mask_span)]], -1)


class Repertoire(eqx.Module):
    """One policy for all the skills. It sees only some columns of the observation."""

    actor: Any  # a NetworkActor
    body: Body
    count: int = eqx.field(static=True)

    def perform(
        self, skill: Int[AnyArray, "*rows"], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Extras]:
        inputs = self.body.inputs(percept.obs, skill, self.count, jnp, self.actor.normalizer)
        action, _, extras = self.actor.act(None, percept._replace(obs=inputs), key)
        return action, extras


class SkillActor(eqx.Module):
    """Draws a skill as an episode begins, and again every `period` steps if that is not 0."""

    repertoire: Repertoire
    period: int = eqx.field(static=True)
    fixed: Int[AnyArray, ""]  # the one skill to use, if it is not negative

    def using(self, skill: int) -> "SkillActor":
        return SkillActor(self.repertoire, self.period, np.array(skill, np.int32))

    def constant_among(self, columns: Sequence[int]) -> set[int]:
        return constant_among(self.repertoire.body.columns, self)

    def initial_memory(self) -> Int[Array, " 2"]:
        return jnp.zeros(2, jnp.int32)  # the skill, and the steps that it has run

    def act(
        self, memory: Int[Array, " 2"], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Int[Array, " 2"], Extras]:
        skill_key, action_key = jax.random.split(key)
        drawn = jax.random.randint(skill_key, (), 0, self.repertoire.count, jnp.int32)
        drawn = jnp.where(self.fixed < 0, drawn, self.fixed)
        skill, steps = _held(memory, drawn, percept, self.period)
        action, extras = self.repertoire.perform(skill, percept, action_key)
        return action, jnp.stack([skill, steps + int(self.period > 0)]), {**extras, "skill": skill}


class ManagerActor(eqx.Module):
    """Picks a skill every `period` steps. Its extras count only on those."""

    manager: Actor
    repertoire: Repertoire
    period: int = eqx.field(static=True)

    def constant_among(self, columns: Sequence[int]) -> set[int]:
        body = self.repertoire.body.columns
        used_by_skills = set(body) - constant_among(body, self.repertoire)
        return constant_among(columns, self.manager) - used_by_skills

    def initial_memory(self) -> Int[Array, " 2"]:
        return jnp.zeros(2, jnp.int32)

    def act(
        self, memory: Int[Array, " 2"], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Int[Array, " 2"], Extras]:
        skill_key, action_key = jax.random.split(key)
        picked, _, extras = self.manager.act(None, Percept(*percept[:3]), skill_key)
        skill, steps = _held(memory, picked[0], percept, self.period)
        action, _ = self.repertoire.perform(skill, percept, action_key)
        return action, jnp.stack([skill, steps + 1]), {**extras, "skill": skill}


def _held(
    memory: Int[Array, " 2"], new: Int[Array, ""], percept: Percept, period: int
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    changes = percept.first | ((memory[1] == period) & (period > 0))
    return jnp.where(changes, new, memory[0]), jnp.where(changes, 0, memory[1])


# What skills and their manager share: TRPO on whole episodes, of a problem that they rewrite.


def plan(trpo: TRPO, spec: Spec, inner: Spec) -> Plan:
    rows = trpo.num_envs * spec.horizon
    needed = max(memory_bytes(trpo, each, rows) for each in (spec, inner))
    return Plan(trpo.num_envs, 1, 0, needed)


def iterate(
    trpo: TRPO,
    state: on_policy.State,
    collect: Collect,
    key: PRNGKeyArray,
    inner: Spec,
    wrapped: Callable[[Actor], Actor],
    rewritten: Callable[[Rollout], Rollout],
) -> tuple[on_policy.State, Metrics]:
    """`wrapped` lets TRPO's actor act in the environment, and `rewritten` shows TRPO the result."""
    scores: Metrics = {}

    def rows(actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray, **sizes: int) -> Rollout:
        rollout = collect.episodes(wrapped(actor), tasks, key, slots=1)
        scores.update(episode_metrics(rollout, collect.spec.action))
        return rewritten(rollout)._replace(memory=None)

    view = _View(inner, collect.draw, rows)
    state, metrics = trpo.iterate(state, view, key)  # type: ignore[arg-type]
    own = {name: x for name, x in metrics.items() if name not in ("success", "episode_length")}
    return state, own | scores


class _View(NamedTuple):
    spec: Spec
    draw: Callable[..., list[Task]]
    rows: Callable[..., Rollout]
