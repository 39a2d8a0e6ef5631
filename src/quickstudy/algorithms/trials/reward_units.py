"""Rewards in units that suit a critic, whatever units the plant pays in."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from quickstudy.core.types import AnyArray, Rollout

_GOOD, _FOLLOWING = 0.9, 0.1  # a quantile; and the share of the way to it that an iteration goes


class RewardUnits(NamedTuple):
    """Zero is a good step's reward, so values are small where the policy has to be precise."""

    zero: Float[AnyArray, ""]
    size: Float[AnyArray, ""]  # fixed by the first rewards that differ, and 0 until then

    @classmethod
    def empty(cls) -> "RewardUnits":
        return cls(np.zeros((), np.float32), np.zeros((), np.float32))

    def after(self, rollout: Rollout, gamma: float) -> "RewardUnits":
        rewards, terminated = rollout.reward[rollout.valid], rollout.terminated[rollout.valid]
        good = np.quantile(rewards, _GOOD, method="nearest")
        if self.size:
            return self._replace(zero=np.array(self.zero + _FOLLOWING * (good - self.zero), "f4"))
        shifted = _shifted(rewards.astype(float), terminated, float(good), gamma)
        return RewardUnits(np.array(good, "f4"), np.array(np.sqrt(np.mean(shifted**2)), "f4"))

    def __call__(
        self, reward: Float[Array, " rows"], terminated: Bool[Array, " rows"], gamma: float
    ) -> Float[Array, " rows"]:
        return _shifted(reward, terminated, self.zero, gamma) / jnp.where(self.size, self.size, 1)


def _shifted(reward: AnyArray, terminated: AnyArray, zero: AnyArray, gamma: float) -> AnyArray:
    """The endless zeros after a termination are shifted too, so no policy gains by the shift."""
    return reward - zero - terminated * zero * gamma / (1 - gamma)
