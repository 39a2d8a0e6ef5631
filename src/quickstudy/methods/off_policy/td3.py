"""Twin delayed DDPG (Fujimoto et al. 2018, arXiv 1802.09477)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from quickstudy.core.options import option
from quickstudy.core.protocols import Collect
from quickstudy.core.types import Metrics, Spec
from quickstudy.learning.updates import Report
from quickstudy.methods.off_policy import ddpg, loop
from quickstudy.methods.off_policy.batches import Batch
from quickstudy.methods.off_policy.ddpg import Learner
from quickstudy.methods.off_policy.loop import State


@dataclass(frozen=True, kw_only=True)
class TD3(ddpg.Deterministic):
    """DDPG with three guards against overrated actions: two critics, blurred targets, a delay."""

    policy_delay: int = option(2, "updates of the critics for each of the policy", at_least=1)
    target_noise: float = option(0.2, "spread of the noise on a target's action", at_least=0)
    target_noise_clip: float = option(0.5, "the most of that noise", at_least=0)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        return ddpg.initial_state(self, spec, key, critic_count=2)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        return loop.iterate(self, state, collect, key, self._explorer, update)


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
