"""Learning to keep each `--limit` on what the plant does.

Coming near a limit has a price, which rises until real trials keep it, as a Lagrange multiplier
does. So does the distance that counts as near, since noise needs room.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from quickstudy.belief.tuning import TUNING
from quickstudy.core.limits import Limit
from quickstudy.core.specifications import Specifications
from quickstudy.core.types import AnyArray, Rollout
from quickstudy.learning.normalizer import Normalizer


class Multipliers(NamedTuple):
    margins: Normalizer  # for their scale
    pressure: Float[AnyArray, " limits"]  # from 0 to 1

    @classmethod
    def empty(cls, specifications: Specifications) -> "Multipliers | None":
        count = len(specifications.soft_limits)
        return (
            cls(Normalizer.empty(count), np.full(count, TUNING.first_pressure, np.float32))
            if count
            else None
        )

    def scaled(self, trials: Rollout) -> "Multipliers":
        return self._replace(margins=self.margins.updated(trials.info["margin"], trials.valid))

    def after(self, trials: Rollout, risk: float) -> "Multipliers":
        """By the whole trials that had no noise, as those are like deployment."""
        is_quiet = trials.extras["is_noise_free"][:, 0]
        is_broken = trials.valid[..., None] & (trials.info["margin"] < 0)
        # No controller can help a breach that the plant starts in.
        is_new = is_broken[:, 1:] & ~is_broken[:, :-1] & ~trials.first[:, 1:, None]
        excess = is_new[is_quiet].any(axis=1) - TUNING.aimed_risk_share * risk
        step = TUNING.pressure_rate * np.minimum(excess.sum(axis=0), 2)
        return self._replace(pressure=np.clip(self.pressure + step, 0, 1).astype(np.float32))

    def focused(self, chances: np.ndarray | None, margins: Float[np.ndarray, "rows limits"]) -> Any:
        """The chances of sampling each row, with more for those that come near a limit.

        Such rows are few, and a gradient is clipped, so no price alone could make them count.
        """
        chances = np.full(len(margins), 1 / len(margins)) if chances is None else chances
        nears = (margins < TUNING.rooms[1]) & (margins > -TUNING.rooms[1])
        shares = TUNING.focus * self.pressure * nears.any(axis=0) / len(self.pressure)
        found = (1 - shares.sum()) * chances + nears / np.maximum(nears.sum(axis=0), 1) @ shares
        return found / found.sum()

    def prices(self) -> "Prices":
        weight, room = (a * (b / a) ** self.pressure for a, b in (TUNING.prices, TUNING.rooms))
        return Prices(np.asarray(self.margins.std()), weight, room)


class Prices(NamedTuple):
    unit: Float[AnyArray, " limits"]  # of a margin
    weight: Float[AnyArray, " limits"]  # in typical rewards, for each unit of shortfall
    room: Float[AnyArray, " limits"]  # the margin that costs nothing, in that unit

    def cost(self, margins: Float[Array, "*rows limits"]) -> Float[Array, "*rows"]:
        """Of margins in `unit`. It is concave, so that a breach which nothing could prevent does
        not outweigh all else."""
        weight, room = (jnp.broadcast_to(x, margins.shape) for x in (self.weight, self.room))
        shortfall = room * jax.nn.softplus(4 * (1 - margins / room)) / 4
        return (weight * TUNING.rooms[1] * jnp.log1p(shortfall / TUNING.rooms[1])).sum(axis=-1)


def margins(limits: tuple[Limit, ...], trials: Rollout) -> Float[np.ndarray, "trials rows limits"]:
    return np.stack(
        [each.margin(each.values(trials.final_obs, trials.info)) for each in limits], axis=-1
    )
