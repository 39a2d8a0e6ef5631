"""PPO's update (Schulman et al. 2017, arXiv 1707.06347), which RL² shares."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.algorithms.actor_critic.learner import Batch, Learner, distributions, fit_critic
from quickstudy.algorithms.options import AdamOptions, PolicyOptions
from quickstudy.core.options import option
from quickstudy.core.types import Array, Key, Metrics
from quickstudy.nets.distributions import entropy_by_row, log_prob_by_row
from quickstudy.ops.descent import TrainState, annealed, descend, minibatch_order
from quickstudy.ops.masked import masked_mean
from quickstudy.ops.surrogates import clipped_surrogate, importance_ratios
from quickstudy.ops.task_groups import in_background


@dataclass(frozen=True, kw_only=True)
class ClippedOptions(AdamOptions, PolicyOptions):
    clip_range: float = option(0.2, "how far from 1 a probability ratio may gain", above=0)
    anneal_clip_range: bool = option(False, "let the clip range fall with the rate")
    epochs: int = option(10, "passes over each batch", at_least=1, at_most=1000)


def clipped_update(
    options: ClippedOptions, learner: Learner, batch: Batch, size: int, iteration: Array, key: Key
) -> tuple[Learner, Metrics]:
    """Several epochs on minibatches of `size` sequences."""
    share = annealed(iteration, options.anneal_iterations)
    rate, entropy_weight = options.learning_rate * share, options.entropy_weight * share
    clip_range = options.clip_range * (share if options.anneal_clip_range else 1)
    order = minibatch_order(key, len(batch.valid), size, options.epochs)
    steps = (batch, order, np.float32(rate), np.float32(options.max_grad_norm))

    fitting = in_background(fit_critic, learner.critic, *steps)
    policy, report = _fit_policy(
        learner.policy, *steps, *np.array([clip_range, entropy_weight], np.float32)
    )
    critic, critic_report = fitting.result()
    metrics = {name: float(value) for name, value in (report | critic_report).items()}
    learner = learner._replace(policy=policy, critic=critic).with_std_floor()
    return learner, metrics | {"learning_rate": rate, "clip_range": clip_range}


@jax.jit
def _fit_policy(
    policy: TrainState[Any],
    batch: Batch,
    order: Array,
    rate: Array,
    max_grad_norm: Array,
    clip_range: Array,
    entropy_weight: Array,
) -> tuple[TrainState[Any], dict[str, Array]]:
    def loss(tower: Any, minibatch: Batch) -> tuple[Array, dict[str, Array]]:
        current, rows = distributions(tower, minibatch), minibatch.rows()
        ratios = importance_ratios(log_prob_by_row(current, rows.action), rows.log_prob, rows.valid)
        entropy = masked_mean(entropy_by_row(current), rows.valid)
        total = clipped_surrogate(ratios, rows.advantage, rows.valid, clip_range)
        kl = masked_mean(ratios - 1 - jnp.log(ratios + 1e-30), rows.valid)
        return total - entropy_weight * entropy, {"kl": kl, "entropy": entropy}

    return descend(loss, policy, batch, order, rate, max_grad_norm)
