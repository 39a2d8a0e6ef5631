"""The actors of skills and of their manager (Florensa et al. 2017, arXiv 1704.03012)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from quickstudy.actors.basic import Action, Extras
from quickstudy.core.masks import Span
from quickstudy.core.protocols import Actor
from quickstudy.core.types import AnyArray, Percept
from quickstudy.nets.normalizer import Normalizer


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
