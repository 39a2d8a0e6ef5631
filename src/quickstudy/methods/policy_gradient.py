"""Returns, advantages and surrogate losses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from quickstudy.learning.arrays import masked_mean

# Returns and advantages for one sequence of rows. Callers apply `vmap`.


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


# Policy losses on rows that another policy sampled.

# Beyond this a ratio says nothing more, and its exponential would overflow.
_LARGEST_LOG_RATIO = 20.0


def importance_ratios(
    log_probs: Float[Array, "*rows"],
    sampled_log_probs: Float[Array, "*rows"],
    valid: Bool[Array, "*rows"],
) -> Float[Array, "*rows"]:
    log_ratios = jnp.where(valid, log_probs - sampled_log_probs, 0)
    return jnp.exp(jnp.minimum(log_ratios, _LARGEST_LOG_RATIO))


def surrogate(
    ratios: Float[Array, "*rows"], advantages: Float[Array, "*rows"], valid: Bool[Array, "*rows"]
) -> Float[Array, ""]:
    return -masked_mean(ratios * advantages, valid)


def clipped_surrogate(
    ratios: Float[Array, "*rows"],
    advantages: Float[Array, "*rows"],
    valid: Bool[Array, "*rows"],
    clip_range: Float[Array, ""] | float,
) -> Float[Array, ""]:
    """PPO's (Schulman et al. 2017, eq. 7): no gain from moving a ratio past the clip range."""
    clipped = jnp.clip(ratios, 1 - clip_range, 1 + clip_range)
    return -masked_mean(jnp.minimum(ratios * advantages, clipped * advantages), valid)
