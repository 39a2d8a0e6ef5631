"""What MAML's family and TESP share. A round is some episodes on each of some tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from quickstudy.core.episodes import episode_metrics, mean_return
from quickstudy.core.options import option
from quickstudy.core.types import Metrics, Rollout, Spec
from quickstudy.learning.arrays import masked_mean, standardize
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Policy, policy_inputs
from quickstudy.methods.options import PolicyOptions
from quickstudy.methods.policy_gradient import Batch, discounted_sums, episode_advantages

_RIDGE = 1e-5
_FLOAT32_RESOLUTION = 1e-7


@dataclass(frozen=True, kw_only=True)
class RoundOptions(PolicyOptions):
    meta_batch_size: int = option(20, "tasks in each iteration", at_least=1)
    fast_batch_size: int = option(20, "episodes on each task for each gradient step", at_least=1)
    inner_steps: int = option(
        1, "gradient steps of adaptation in training", at_least=1, at_most=100
    )


def linear_baseline(
    obs: Float[Array, "episodes time obs"],
    returns: Float[Array, "episodes time"],
    valid: Bool[Array, "episodes time"],
) -> Float[Array, "episodes time"]:
    """Least-squares fit of `returns` on [o, o², t, t², t³, 1] (Duan et al. 2016)."""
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
    obs: Array, rewards: Array, valid: Array, gamma: float, gae_lambda: float
) -> Array:
    def one_task(task: tuple[Array, Array, Array]) -> Float[Array, "episodes time"]:
        obs, rewards, valid = task
        rewards = jnp.where(valid, rewards, 0).astype(jnp.float64)
        returns = jax.vmap(discounted_sums)(rewards, jnp.full_like(rewards, gamma))
        values = linear_baseline(obs.astype(jnp.float64), returns, valid)
        # The baseline sees time, so the horizon counts as a true end.
        advantages = episode_advantages(rewards, values, valid, gamma, gae_lambda)
        noise_floor = _FLOAT32_RESOLUTION * masked_mean(jnp.abs(returns), valid)
        return standardize(advantages, valid, noise_floor)

    return jax.lax.map(one_task, (obs, rewards, valid)).astype(rewards.dtype)


class Round(NamedTuple):
    """All arrays have a leading axis of tasks."""

    policy: Policy  # that sampled it
    rollout: Rollout
    batch: Batch
    gradient: Policy | None = None  # of the inner loss, if a step was taken on it


_policy_inputs = jax.jit(policy_inputs, static_argnums=2)


def batch_of(
    options: PolicyOptions, rollout: Rollout, policy: Policy, normalizer: Normalizer
) -> Batch:
    """Each task's steps, one episode after another."""
    advantages = standardized_advantages(
        rollout.obs, rollout.reward, rollout.valid, options.gamma, options.gae_lambda
    )
    obs = _policy_inputs(normalizer, rollout.obs, policy.mask_span)
    fields = (obs, rollout.action, rollout.extras["log_prob"], advantages, rollout.valid)
    return Batch(*(np.asarray(x).reshape(len(x), -1, *x.shape[3:]) for x in fields))


def trial_metrics(rollouts: Sequence[Rollout], spec: Spec) -> Metrics:
    """The last round's metrics, and the first round's return."""
    return episode_metrics(rollouts[-1], spec.action) | {"return_before": mean_return(rollouts[0])}


def trial_bytes(sizes: Sequence[int], rounds: int, tasks: int, rows: int, kept_share: float) -> int:
    """The memory to learn from rounds, for a network with layers of these `sizes`.

    `kept_share` of each task's `rows` also keep their activations, for Fisher-vector products.
    """
    parameters = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    row_floats = 5 * (sizes[0] + sizes[-1]) + 16 + 4 * kept_share * sum(sizes)
    round_floats = tasks * (rows * row_floats + 8 * parameters) + 24 * rows * sum(sizes)
    return int(4 * rounds * round_floats)
