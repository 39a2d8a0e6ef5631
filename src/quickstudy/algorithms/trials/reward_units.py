"""Rewards and values in units that suit a critic, whatever units the plant pays in.

A plant that runs away costs thousands of times what a good controller leaves to gain. So the units
follow the latest trials as those improve, and far below zero a critic gives a value's logarithm.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from quickstudy.core.types import AnyArray, Rollout

_GOOD, _USUAL = 0.9, 0.6  # quantiles: of the reward, and of its distance from zero
_ZERO_RATE, _SIZE_RATE = 0.1, 0.15  # the share of the way that an iteration goes
_USUAL_VALUE = 4  # of that distance at every step
_LEAST_SIZE = 0.03  # of the first; under it, exploring costs many units, and learning cycles
_LOWEST_OUTPUT = -30  # sinh would soon overflow


class RewardUnits(NamedTuple):
    """Zero is a good step's reward, so values are small where the policy has to be precise."""

    zero: Float[AnyArray, ""]
    size: Float[AnyArray, ""]  # 0 until rewards differ
    first_size: Float[AnyArray, ""]
    best: Float[AnyArray, ""]  # of all rewards so far

    @classmethod
    def empty(cls) -> "RewardUnits":
        return cls(*(np.zeros((), np.float32) for _ in cls._fields))

    def after(self, rollout: Rollout, gamma: float) -> "RewardUnits":
        rewards = rollout.reward[rollout.valid].astype(float)
        zero, best = np.quantile(rewards, _GOOD, method="nearest"), rewards.max()
        if self.size:
            zero, best = self.zero + _ZERO_RATE * (zero - self.zero), max(best, self.best)
        distances = np.abs(_shifted(rewards, rollout.terminated[rollout.valid], zero, gamma))
        usual = np.quantile(distances, _USUAL) or distances.mean()
        size = usual / (1 - gamma) / _USUAL_VALUE or self.size
        # Values above zero are not compressed, so a rare prize must stay within the unit.
        size = max(size, best - zero, _LEAST_SIZE * self.first_size)
        if self.size:
            size = self.size * (size / self.size) ** _SIZE_RATE
        return RewardUnits(
            *(np.array(x, "f4") for x in (zero, size, self.first_size or size, best))
        )

    def __call__(
        self, reward: Float[Array, " rows"], terminated: Bool[Array, " rows"], gamma: float
    ) -> Float[Array, " rows"]:
        return _shifted(reward, terminated, self.zero, gamma) / jnp.where(self.size, self.size, 1)


def value_of(output: Float[Array, "*rows"]) -> tuple[Float[Array, "*rows"], Float[Array, "*rows"]]:
    """The value that a critic's output stands for, and its slope there."""
    below = jnp.where(output > 0, 0, jnp.maximum(output, _LOWEST_OUTPUT))
    return jnp.where(output > 0, output, jnp.sinh(below)), jnp.cosh(below)


def _shifted(reward: AnyArray, terminated: AnyArray, zero: AnyArray, gamma: float) -> AnyArray:
    """The endless zeros after a termination are shifted too, so no policy gains by the shift."""
    return reward - zero - terminated * zero * gamma / (1 - gamma)
