"""Policy losses on rows that another policy sampled."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from quickstudy.ops.masked import masked_mean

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
