"""Advantages, and the policy-gradient losses on a batch of sampled steps."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from quickstudy.core.types import AnyArray
from quickstudy.learning.arrays import masked_mean
from quickstudy.learning.distributions import Distribution, kl_by_row, log_prob_by_row

# Beyond this a ratio says nothing more, and its exponential would overflow.
_LARGEST_LOG_RATIO = 20.0


def discounted_sums(
    values: Float[Array, " time"], discounts: Float[Array, " time"]
) -> Float[Array, " time"]:
    """y[t] = values[t] + discounts[t] * y[t + 1], with nothing after the last row."""

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * later
        return total, total

    return jax.lax.scan(step, jnp.zeros((), values.dtype), (values, discounts), reverse=True)[1]


def generalized_advantages(
    rewards: Float[Array, " time"],
    values: Float[Array, " time"],
    final_values: Float[Array, " time"],
    terminated: Bool[Array, " time"],
    truncated: Bool[Array, " time"],
    valid: Bool[Array, " time"],
    discount: Float[Array, "*#time"] | float,
    gae_lambda: Float[Array, "*#time"] | float,
    weights: Float[Array, "*#time"] | float = 1.0,
) -> Float[Array, " time"]:
    """GAE (Schulman et al. 2016, eq. 16). `discount` and `gae_lambda` may differ by row.

    `final_values` are those of each row's true successor. Only termination zeroes that bootstrap;
    either kind of ending cuts the trace. With truncated importance ratios for `weights`, this is
    V-trace (Espeholt et al. 2018, eq. 1).
    """
    errors = weights * (rewards + discount * jnp.where(terminated, 0, final_values) - values)
    continues = valid & ~terminated & ~truncated
    traces = jnp.where(continues, weights * discount * gae_lambda, 0).astype(errors.dtype)
    return discounted_sums(jnp.where(valid, errors, 0), traces)


def episode_advantages(
    rewards: Float[Array, "episodes time"],
    values: Float[Array, "episodes time"],
    valid: Bool[Array, "episodes time"],
    gamma: float,
    gae_lambda: float,
) -> Float[Array, "episodes time"]:
    """GAE where each sequence's last valid row is terminal."""
    last = ~jnp.pad(valid[:, 1:], ((0, 0), (0, 1)))
    gae = jax.vmap(partial(generalized_advantages, discount=gamma, gae_lambda=gae_lambda))
    return gae(rewards, values, jnp.roll(values, -1, axis=1), last, last, valid)


class Batch(NamedTuple):
    """Sampled steps. The losses below take those of one task."""

    obs: Float[AnyArray, "*tasks rows inputs"]  # as the policy takes them
    action: Shaped[AnyArray, "*tasks rows action"]
    log_prob: Float[AnyArray, "*tasks rows"]  # when it was sampled
    advantage: Float[AnyArray, "*tasks rows"]
    valid: Bool[AnyArray, "*tasks rows"]

    @property
    def rows(self) -> int:
        return self.valid.shape[-1]


def reinforce(distributions: Distribution, batch: Batch) -> Float[Array, ""]:
    """−mean log π(a | s) A. A mean over steps, so that the horizon does not scale the gradient."""
    log_probs = log_prob_by_row(distributions, batch.action)
    return -masked_mean(log_probs * batch.advantage, batch.valid)


def ratios(distributions: Distribution, batch: Batch) -> Float[Array, " rows"]:
    """The importance ratios π(a | s) / π_old(a | s)."""
    log_probs = log_prob_by_row(distributions, batch.action)
    log_ratios = jnp.where(batch.valid, log_probs - batch.log_prob, 0)
    return jnp.exp(jnp.minimum(log_ratios, _LARGEST_LOG_RATIO))


def importance_weighted(distributions: Distribution, batch: Batch) -> Float[Array, ""]:
    """−mean π(a | s) / π_old(a | s) A. At π = π_old it has REINFORCE's gradient."""
    return -masked_mean(ratios(distributions, batch) * batch.advantage, batch.valid)


def mean_kl(old: Distribution, new: Distribution, batch: Batch) -> Float[Array, ""]:
    return masked_mean(kl_by_row(old, new), batch.valid)


def clipped_surrogate(
    ratios: Float[Array, "*rows"],
    advantages: Float[Array, "*rows"],
    valid: Bool[Array, "*rows"],
    clip_range: Float[Array, ""] | float,
) -> Float[Array, ""]:
    """PPO's loss (Schulman et al. 2017, eq. 7): a ratio gains nothing past the clip range."""
    clipped = jnp.clip(ratios, 1 - clip_range, 1 + clip_range)
    return -masked_mean(jnp.minimum(ratios * advantages, clipped * advantages), valid)
