"""A round is some episodes on each of some tasks. Methods that adapt by rounds share this."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from quickstudy.algorithms.options import PolicyOptions
from quickstudy.core.masks import Span
from quickstudy.core.options import option
from quickstudy.core.types import Array, Rollout
from quickstudy.nets.distributions import Distribution, log_prob_by_row
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.policy import policy_inputs
from quickstudy.ops.baseline import standardized_advantages
from quickstudy.ops.masked import masked_mean
from quickstudy.ops.surrogates import importance_ratios


@dataclass(frozen=True, kw_only=True)
class RoundOptions(PolicyOptions):
    meta_batch_size: int = option(20, "tasks in each iteration", at_least=1)
    fast_batch_size: int = option(20, "episodes on each task for each gradient step", at_least=1)
    inner_steps: int = option(
        1, "gradient steps of adaptation in training", at_least=1, at_most=100
    )
    inner_lr: float = option(0.1, "size of an adaptation step", at_least=0)


class Batch(NamedTuple):
    """One round of one task, as rows. A leading axis of tasks is mapped away before use."""

    obs: Array  # as `policy_inputs` gives them
    action: Array
    log_prob: Array  # when it was sampled
    advantage: Array
    valid: Array


def batch_of(
    options: RoundOptions, normalizer: Normalizer, rollout: Rollout, mask_span: Span | None = None
) -> Batch:
    advantages = standardized_advantages(
        rollout.obs, rollout.reward, rollout.valid, options.gamma, options.gae_lambda
    )
    obs = _policy_inputs(normalizer, rollout.obs, mask_span)
    fields = (obs, rollout.action, rollout.extras["log_prob"], advantages, rollout.valid)
    return Batch(*(np.asarray(x).reshape(len(x), -1, *x.shape[3:]) for x in fields))


def reinforce(distributions: Distribution, batch: Batch) -> Array:
    """A mean over steps, so that the horizon does not scale the gradient."""
    log_probs = log_prob_by_row(distributions, batch.action)
    return -masked_mean(log_probs * batch.advantage, batch.valid)


def ratios(distributions: Distribution, batch: Batch) -> Array:
    """Of each action's probability now to its probability when it was sampled."""
    log_probs = log_prob_by_row(distributions, batch.action)
    return importance_ratios(log_probs, batch.log_prob, batch.valid)


_policy_inputs = jax.jit(policy_inputs, static_argnums=2)
