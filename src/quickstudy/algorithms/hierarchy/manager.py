"""A manager of frozen skills (Florensa et al. 2017, arXiv 1704.03012).

It sees the whole observation, and picks the skill that acts for the next few steps. To TRPO that
is one step, with their discounted rewards, and γ to the power of their number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.actors.skills import Body, ManagerActor, Repertoire
from quickstudy.algorithms.actor_critic import on_policy
from quickstudy.algorithms.actor_critic.trpo import TRPO, TRPOOptions, trpo_of
from quickstudy.algorithms.hierarchy import episodic
from quickstudy.algorithms.hierarchy.skills import skill_spec
from quickstudy.core.capabilities import Capabilities
from quickstudy.core.masks import flag_span
from quickstudy.core.options import derived, option, with_default
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.spaces import Choices, vector_space, without_mask
from quickstudy.core.types import Metrics, Plan, Rollout, Spec, Task
from quickstudy.nets.mlp import Activation


class State(NamedTuple):
    trpo: on_policy.State
    skills: Any  # their actor, with the arrays of the run that --skills names
    body: Body


@dataclass(frozen=True, kw_only=True)
class Manager(TRPOOptions):
    """Learns which of another run's skills to use when. It does not adapt."""

    capabilities = Capabilities(images=False, masks=True, starts_from="skills")

    batch_episodes: int = option(60, "episodes in an iteration", at_least=1, at_most=100_000)
    period: int = option(10, "steps for which a skill acts", at_least=1, at_most=1_000_000)
    gamma: float = with_default(TRPOOptions, "gamma", 0.995)
    max_kl: float = with_default(TRPOOptions, "max_kl", 0.03)
    # Of the skills, so that the run opens without theirs. Its own actions have no spread.
    initial_std: float = derived(TRPOOptions.initial_std)
    min_std: float = derived(TRPOOptions.min_std)
    num_skills: int = derived(2)
    skill_body: tuple[int, ...] = derived(())
    skill_sizes: tuple[int, ...] = derived(())
    skill_activation: Activation = derived("tanh")

    def plan(self, spec: Spec) -> Plan:
        return episodic.plan(self._trpo(self._inner(spec)), spec, self._inner(spec))

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        inner, own = self._inner(spec), skill_spec(spec, len(self.skill_body), self.num_skills)
        shape = replace(self, hidden_sizes=self.skill_sizes, activation=self.skill_activation)
        blank = on_policy.actor(shape._trpo(own).init(own, key))
        body = Body(self.skill_body, flag_span(spec.observation, spec.action))
        return State(self._trpo(inner).init(inner, key), blank, body)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        wrapped, inner = partial(self._actor, state.skills, state.body), self._inner(collect.spec)
        rewritten = partial(decisions, period=self.period, gamma=self.gamma)
        learned, metrics = episodic.iterate(
            self._trpo(inner), state.trpo, collect, key, inner, wrapped, rewritten
        )
        return state._replace(trpo=learned), metrics

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        skills = replace(state.skills, deterministic=deterministic)
        return self._actor(skills, state.body, on_policy.actor(state.trpo, deterministic))

    def _started_from(self, state: State, skills: Actor) -> State:
        # The arrays alone, as only one of the two environments may have masks.
        own = jax.tree.unflatten(jax.tree.structure(state.skills), jax.tree.leaves(skills))
        return state._replace(skills=own)

    def _trpo(self, inner: Spec) -> TRPO:
        return trpo_of(self, self.batch_episodes, inner.horizon)

    def _inner(self, spec: Spec) -> Spec:
        choice = Choices("Discrete", (), (self.num_skills,), (0,), "int64")
        seen = vector_space(without_mask(spec.observation).size)  # a mask bars no skill
        return Spec(seen, choice, -(-spec.horizon // self.period))

    def _actor(self, skills: Actor, body: Body, manager: Actor) -> Actor:
        repertoire = Repertoire(skills, body, self.num_skills)
        return ManagerActor(manager, repertoire, self.period)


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
