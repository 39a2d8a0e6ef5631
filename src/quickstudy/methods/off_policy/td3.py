"""Twin delayed DDPG (Fujimoto et al. 2018, arXiv 1802.09477)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import Metrics, Plan, Spec
from quickstudy.learning.updates import Report
from quickstudy.methods.off_policy import ddpg, loop
from quickstudy.methods.off_policy.batches import Batch
from quickstudy.methods.off_policy.ddpg import Learner
from quickstudy.methods.off_policy.loop import State
from quickstudy.methods.off_policy.options import OffPolicyOptions


@dataclass(frozen=True, kw_only=True)
class TD3(OffPolicyOptions):
    """DDPG with three guards against overrated actions: two critics, blurred targets, a delay."""

    capabilities = Capabilities(actions="continuous", squashes=True, masks=True, samples=False)

    noise: Literal["gaussian", "ou"] = option("gaussian", "in training; ou is Ornstein-Uhlenbeck")
    noise_std: float = option(0.1, "of each step's new noise; the bounds are ±1", at_least=0)
    policy_delay: int = option(2, "updates of the critics for each of the policy", at_least=1)
    target_noise: float = option(0.2, "spread of the noise on a target's action", at_least=0)
    target_noise_clip: float = option(0.5, "the most of that noise", at_least=0)

    def plan(self, spec: Spec) -> Plan:
        return loop.plan(self, spec)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        return ddpg.initial_state(self, spec, key, critic_count=2)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        explorer = partial(ddpg.noisy_actor, self.noise, self.noise_std, collect.spec)
        return loop.iterate(self, state, collect, key, explorer, update)

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return ddpg.actor(state)


def update(options: TD3, learner: Learner, batch: Batch) -> tuple[Learner, Report]:
    limit = options.target_noise_clip
    noise = jnp.clip(options.target_noise * batch.noise[:, 0], -limit, limit)
    next_action = jnp.clip(jnp.tanh(learner.target_policy.by_row(batch.successors)) + noise, -1, 1)
    learner, report = ddpg.with_fitted_critics(options, learner, batch, next_action)
    learner = jax.lax.cond(
        learner.updates % options.policy_delay == 0,
        lambda: ddpg.with_improved_policy(options, learner, batch),
        lambda: learner,
    )
    return learner, report
