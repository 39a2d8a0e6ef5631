"""Returns and advantages for one sequence of rows, [T]. Callers apply `vmap`."""

import jax
import jax.numpy as jnp
from jax import Array


def discounted_sums(values: Array, discounts: Array) -> Array:
    """y[t] = values[t] + discounts[t] * y[t + 1], with nothing after the last row."""

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * later
        return total, total

    return jax.lax.scan(step, jnp.zeros((), values.dtype), (values, discounts), reverse=True)[1]


def generalized_advantages(
    rewards: Array,
    values: Array,
    final_values: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    discount: Array | float,
    gae_lambda: Array | float,
    weights: Array | float = 1.0,
) -> Array:
    """GAE (Schulman et al. 2016, eq. 16). `discount` and `gae_lambda` may differ by row.

    `final_values` are those of each row's true successor. Only termination zeroes that bootstrap;
    either kind of ending cuts the trace. With truncated importance ratios for `weights`, this is
    V-trace (Espeholt et al. 2018, eq. 1).
    """
    errors = weights * (rewards + discount * jnp.where(terminated, 0, final_values) - values)
    continues = valid & ~terminated & ~truncated
    traces = jnp.where(continues, weights * discount * gae_lambda, 0).astype(errors.dtype)
    return discounted_sums(jnp.where(valid, errors, 0), traces)
