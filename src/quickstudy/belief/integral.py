"""Integral action, for `--track`: it shifts the set-point that the policy is shown.

A loop that roughly tracks has a gain near 1 from its set-point to its output. So this needs neither
the plant's gain nor its sign, and serves several loops at once. The estimator sees the true values.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from quickstudy.belief.networks import Features
from quickstudy.belief.tuning import TUNING
from quickstudy.core.types import AnyArray


class Integrator(NamedTuple):
    """All are in standard deviations of the tracked columns."""

    shift: Float[AnyArray, " tracked"]
    error: Float[AnyArray, " tracked"]  # a moving average
    older: Float[AnyArray, " tracked"]  # a moving average of that
    is_in_control: Bool[AnyArray, ""]  # the policy's last action reached the plant, unsaturated

    @classmethod
    def empty(cls, features: Features) -> "Integrator":
        zeros = np.zeros((3, len(features.specifications.tracked)), np.float32)
        return cls(zeros[0], zeros[1], zeros[2], np.zeros((), bool))

    def after(self, features: Features, obs: Float[Array, " obs"]) -> "Integrator":
        """It integrates an error only while that is steady, or each transient would wind it up."""
        tracked, obs = features.specifications.tracked, features.specifications.calibrated(obs)
        errors = jnp.stack([each.wanted(obs) - obs[each.column] for each in tracked])
        errors = jnp.clip(errors / _spreads(features), -3, 3)
        error = self.error + TUNING.error_filter_rate * (errors - self.error)
        older = self.older + TUNING.error_filter_rate * (error - self.older)
        unrest = (jnp.abs(error - older) + jnp.abs(errors - error) / 4) / TUNING.steady_share
        steadiness = error**2 / (error**2 + unrest**2 + 1e-12)
        taken = steadiness * jnp.clip(error, -TUNING.largest_error, TUNING.largest_error)
        shift = self.shift + features.integral_gain * self.is_in_control * taken
        most = TUNING.largest_shift
        return Integrator(jnp.clip(shift, -most, most), error, older, self.is_in_control)

    def shown(self, features: Features, obs: Float[Array, " obs"]) -> Float[Array, " obs"]:
        """Where the policy reads no set-point, the measurement is shifted the other way."""
        is_read = features.is_read()
        for (_, column, set_point, _), shift in zip(
            features.specifications.tracked, self.shift * _spreads(features), strict=True
        ):
            places = np.arange(len(obs))
            direction = -1.0 * (places == column)
            if set_point is not None:
                direction = jnp.where(is_read[set_point], 1.0 * (places == set_point), direction)
            obs += shift * direction
        return obs


def _spreads(features: Features) -> Float[Array, " tracked"]:
    return features.observations.std()[
        np.array([x.column for x in features.specifications.tracked])
    ]
