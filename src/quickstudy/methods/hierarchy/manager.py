"""A manager of frozen skills (Florensa et al. 2017, arXiv 1704.03012).

It sees the whole observation, and picks the skill that acts for the next few steps. To TRPO that
is one step, with their discounted rewards, and γ to the power of their number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from quickstudy.core.episodes import episode_metrics
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.masks import flag_span
from quickstudy.core.options import derived, option, with_default
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.spaces import Choices, vector_space, without_mask
from quickstudy.core.types import Metrics, Percept, Plan, Rollout, Spec
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.layers import Activation
from quickstudy.learning.normalizer import constant_among
from quickstudy.learning.registry import capabilities_of
from quickstudy.methods import on_policy
from quickstudy.methods.hierarchy.skills import (
    Body,
    EpisodeOptions,
    Repertoire,
    held_skill,
    plan,
    play,
    skill_spec,
    update,
)
from quickstudy.methods.trpo import TRPOOptions
from quickstudy.runs.agent import Agent


class ManagerActor(eqx.Module):
    """Picks a skill every `period` steps. The manager's extras are valid only on those steps."""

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
        skill, steps = held_skill(memory, picked[0], percept, self.period)
        action, _ = self.repertoire.perform(skill, percept, action_key)
        return action, jnp.stack([skill, steps + 1]), {**extras, "skill": skill}


class State(NamedTuple):
    trpo: on_policy.State
    skills: Any  # the skills' actor, with the weights of the run that --skills names
    body: Body


@dataclass(frozen=True, kw_only=True)
class Manager(EpisodeOptions):
    """Learns which of another run's skills to use when. It does not adapt."""

    capabilities = Capabilities(images=False, masks=True, starts_from="skills")

    period: int = option(10, "steps for which a skill acts", at_least=1, at_most=1_000_000)
    gamma: float = with_default(TRPOOptions, "gamma", 0.995)
    # These describe the skills, so that this run opens without the run that they came from.
    initial_std: float = derived(TRPOOptions.initial_std)
    min_std: float = derived(TRPOOptions.min_std)
    num_skills: int = derived(2)
    skill_body: tuple[int, ...] = derived(())
    skill_sizes: tuple[int, ...] = derived(())
    skill_activation: Activation = derived("tanh")

    def plan(self, spec: Spec) -> Plan:
        return plan(self, spec, self._inner(spec))

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        inner, own = self._inner(spec), skill_spec(spec, len(self.skill_body), self.num_skills)
        shape = replace(self, hidden_sizes=self.skill_sizes, activation=self.skill_activation)
        blank = on_policy.actor(on_policy.initial_state(shape, own, key, 1))
        body = Body(self.skill_body, flag_span(spec.observation, spec.action))
        return State(on_policy.initial_state(self, inner, key, self.batch_episodes), blank, body)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        rollout = play(self, state.trpo, self.actor(state), collect, key)
        rewritten = decisions(rollout, self.period, self.gamma)
        learned, metrics = update(self, state.trpo, rewritten, self._inner(collect.spec), key)
        return state._replace(trpo=learned), metrics | episode_metrics(rollout, collect.spec.action)

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        skills = replace(state.skills, deterministic=deterministic)
        repertoire = Repertoire(skills, state.body, self.num_skills)
        return ManagerActor(on_policy.actor(state.trpo, deterministic), repertoire, self.period)

    def _started_from(self, state: State, skills: Actor) -> State:
        # Take only the arrays, since one of the two environments may have masks and the other none.
        own = jax.tree.unflatten(jax.tree.structure(state.skills), jax.tree.leaves(skills))
        return state._replace(skills=own)

    def _inner(self, spec: Spec) -> Spec:
        choice = Choices("Discrete", (), (self.num_skills,), (0,), "int64")
        seen = vector_space(without_mask(spec.observation).size)  # a mask bars no skill
        return Spec(seen, choice, -(-spec.horizon // self.period))


def decisions(rollout: Rollout, period: int, gamma: float) -> Rollout:
    """From one episode in each slot, a row for each skill that was picked."""
    starts = np.arange(0, rollout.valid.shape[-1], period)
    lengths = np.add.reduceat(rollout.valid, starts, axis=-1, dtype=np.int64)
    weights = np.float32(gamma) ** (np.arange(rollout.valid.shape[-1]) % period).astype("f4")
    ends = starts + np.maximum(lengths, 1) - 1
    picked = jax.tree.map(lambda x: x[:, :, starts], rollout._replace(memory=None))
    return picked._replace(
        action=picked.extras["skill"][..., None],
        reward=np.add.reduceat(rollout.reward * weights, starts, axis=-1),
        final_obs=np.take_along_axis(rollout.final_obs, ends[..., None], axis=2),
        terminated=np.take_along_axis(rollout.terminated, ends, axis=2),
        truncated=np.take_along_axis(rollout.truncated, ends, axis=2),
        info={"discount": np.float32(gamma) ** lengths.astype("f4")},
    )


# `--skills`: what a manager takes from a run of skills.


def skill_settings(source: Agent) -> dict[str, Any]:
    skills: Any = source.algorithm
    if not capabilities_of(type(skills)).learns_skills:
        raise InputError(
            f"--skills names a run of {source._config.algorithm}. Give one that `quickstudy train "
            "skills` wrote."
        )
    shared = {name: getattr(skills, name) for name in ("num_skills", "initial_std", "min_std")}
    network = {"skill_sizes": skills.hidden_sizes, "skill_activation": skills.activation}
    return {**shared, **network, "skill_body": source.state.body.columns}


def frozen_skills(source: Agent, family: Family) -> Actor:
    """The task may add to the observation, after the columns that the skills were trained on."""
    (observation, action), trained = family.spaces, source.spec
    if action != trained.action or without_mask(observation).size <= max(
        source.state.body.columns, default=-1
    ):
        raise InputError(
            f"The skills were trained with observations {trained.observation} and actions "
            f"{trained.action}, but {family.name} has {observation} and {action}. It needs the "
            "same actions, and the body's observations in the same columns."
        )
    return on_policy.actor(source.state.trpo)
