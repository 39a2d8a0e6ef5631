"""Advantages from the linear feature baseline (Duan et al. 2016), fitted afresh to each batch."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from quickstudy.ops.masked import masked_mean, standardize
from quickstudy.ops.returns import discounted_sums, generalized_advantages
from quickstudy.traces import kept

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
@kept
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
