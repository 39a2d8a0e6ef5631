"""A round is some episodes on each of some tasks: its rows, and policy-gradient losses on them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from quickstudy.core.episodes import episode_metrics, mean_return
from quickstudy.core.types import AnyArray, Metrics, Rollout, Spec
from quickstudy.learning.arrays import masked_mean, standardize
from quickstudy.learning.distributions import Distribution, kl_by_row, log_prob_by_row
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Policy, observed, policy_inputs
from quickstudy.methods.policy_gradient import (
    discounted_sums,
    generalized_advantages,
    importance_ratios,
    surrogate,
)

# Advantages from the linear feature baseline (Duan et al. 2016), fitted afresh to each batch.

_RIDGE = 1e-5
_FLOAT32_RESOLUTION = 1e-7


def linear_baseline(
    obs: Float[Array, "episodes time obs"],
    returns: Float[Array, "episodes time"],
    valid: Bool[Array, "episodes time"],
) -> Float[Array, "episodes time"]:
    """Least-squares fit of `returns` on [o, o², t, t², t³, 1]."""
    time = jnp.broadcast_to(jnp.arange(valid.shape[1], dtype=obs.dtype), valid.shape)[..., None]
    mask = valid.reshape(-1)
    columns = jax.vmap(standardize, in_axes=(1, None), out_axes=1)
    # Standardized columns span the same space, and keep the solve well posed in any units.
    linear = columns(jnp.concatenate([obs, time], axis=-1).reshape(mask.size, -1), mask)
    powers = columns(jnp.concatenate([linear**2, linear[:, -1:] ** 3], axis=-1), mask)
    features = jnp.concatenate([linear, powers], axis=-1)

    mean = masked_mean(returns, valid)
    gram = features.T @ features + _RIDGE * jnp.eye(features.shape[1], dtype=obs.dtype)
    targets = jnp.where(valid, returns - mean, 0).reshape(-1)
    weights = jnp.linalg.solve(gram, features.T @ targets)
    return mean + (features @ weights).reshape(valid.shape)


def standardized_advantages(
    obs: Float[Array, "tasks episodes time obs"],
    rewards: Float[Array, "tasks episodes time"],
    valid: Bool[Array, "tasks episodes time"],
    gamma: float,
    gae_lambda: float,
) -> Float[Array, "tasks episodes time"]:
    """GAE for one episode in each slot, standardized within each task.

    The features are often collinear (a one-hot equals its square), so this works in float64.
    """
    with jax.enable_x64(True):
        return _for_each_task(obs, rewards, valid, gamma, gae_lambda)


@jax.jit
def _for_each_task(
    obs: Float[Array, "tasks episodes time obs"],
    rewards: Float[Array, "tasks episodes time"],
    valid: Bool[Array, "tasks episodes time"],
    gamma: float,
    gae_lambda: float,
) -> Float[Array, "tasks episodes time"]:
    def one_task(task: tuple[Array, Array, Array]) -> Float[Array, "episodes time"]:
        obs, rewards, valid = task
        rewards = jnp.where(valid, rewards, 0).astype(jnp.float64)
        returns = jax.vmap(discounted_sums)(rewards, jnp.full_like(rewards, gamma))
        values = linear_baseline(obs.astype(jnp.float64), returns, valid)
        # The baseline sees time, so the horizon counts as a true end.
        last = ~jnp.pad(valid[:, 1:], ((0, 0), (0, 1)))
        advantages = jax.vmap(generalized_advantages, in_axes=(0,) * 6 + (None, None))(
            rewards, values, jnp.roll(values, -1, axis=1), last, last, valid, gamma, gae_lambda
        )
        noise_floor = _FLOAT32_RESOLUTION * masked_mean(jnp.abs(returns), valid)
        return standardize(advantages, valid, noise_floor)

    return jax.lax.map(one_task, (obs, rewards, valid)).astype(rewards.dtype)


# A round is some episodes on each of some tasks: its rows, and policy-gradient losses on them.


class Batch(NamedTuple):
    """A round's steps, one episode after another. A loss takes one task's."""

    obs: Float[AnyArray, "*tasks rows inputs"]  # as `policy_inputs` gives them
    action: Shaped[AnyArray, "*tasks rows action"]
    log_prob: Float[AnyArray, "*tasks rows"]  # when it was sampled
    advantage: Float[AnyArray, "*tasks rows"]
    valid: Bool[AnyArray, "*tasks rows"]

    @property
    def rows(self) -> int:
        return self.valid.shape[-1]


class Round(NamedTuple):
    """All arrays have a leading axis of tasks."""

    policy: Policy  # that sampled it
    rollout: Rollout
    batch: Batch
    gradient: Policy | None = None  # of the inner loss, if a step was taken on it


_policy_inputs = jax.jit(policy_inputs, static_argnums=2)


def batch_of(
    rollout: Rollout, policy: Policy, normalizer: Normalizer, gamma: float, gae_lambda: float
) -> Batch:
    """The advantages are GAE's on a linear baseline, standardized within each task."""
    advantages = standardized_advantages(
        rollout.obs, rollout.reward, rollout.valid, gamma, gae_lambda
    )
    obs = _policy_inputs(normalizer, rollout.obs, policy.mask_span)
    fields = (obs, rollout.action, rollout.extras["log_prob"], advantages, rollout.valid)
    return Batch(*(np.asarray(x).reshape(len(x), -1, *x.shape[3:]) for x in fields))


def reinforce(distributions: Distribution, batch: Batch) -> Float[Array, ""]:
    """−mean log π(a | s) A. A mean over steps, so that the horizon does not scale the gradient."""
    log_probs = log_prob_by_row(distributions, batch.action)
    return -masked_mean(log_probs * batch.advantage, batch.valid)


def ratios(distributions: Distribution, batch: Batch) -> Float[Array, " rows"]:
    """Of each action's probability now to its probability when it was sampled."""
    log_probs = log_prob_by_row(distributions, batch.action)
    return importance_ratios(log_probs, batch.log_prob, batch.valid)


def importance_weighted(distributions: Distribution, batch: Batch) -> Float[Array, ""]:
    """−mean π(a | s) / π_old(a | s) A. At π = π_old it has REINFORCE's gradient."""
    return surrogate(ratios(distributions, batch), batch.advantage, batch.valid)


def mean_kl(old: Distribution, new: Distribution, batch: Batch) -> Float[Array, ""]:
    return masked_mean(kl_by_row(old, new), batch.valid)


def updated_normalizer(normalizer: Normalizer, rollouts: Sequence[Rollout]) -> Normalizer:
    for rollout in rollouts:
        normalizer = normalizer.updated(observed(normalizer, rollout.obs), rollout.valid)
    return normalizer


def trial_metrics(rollouts: Sequence[Rollout], spec: Spec) -> Metrics:
    """Of the last round, with the first one's return."""
    return episode_metrics(rollouts[-1], spec.action) | {"return_before": mean_return(rollouts[0])}


def trial_bytes(sizes: Sequence[int], rounds: int, tasks: int, rows: int, kept_share: float) -> int:
    """The memory to learn from rounds, for a network with layers of these `sizes`.

    `kept_share` of each task's `rows` also keep their activations, for Fisher-vector products.
    """
    parameters = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    row_floats = 5 * (sizes[0] + sizes[-1]) + 16 + 4 * kept_share * sum(sizes)
    round_floats = tasks * (rows * row_floats + 8 * parameters) + 24 * rows * sum(sizes)
    return int(4 * rounds * round_floats)
