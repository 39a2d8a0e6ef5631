"""A buffer of the episodes with the highest returns so far on a task."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Shaped

from quickstudy.core.spaces import without_mask
from quickstudy.core.types import AnyArray, Rollout, Spec


class BestEpisodes(NamedTuple):
    """In raw units. A place with no valid row is empty."""

    obs: Float[AnyArray, "*tasks episodes time obs"]
    action: Shaped[AnyArray, "*tasks episodes time action"]
    reward: Float[AnyArray, "*tasks episodes time"]
    valid: Bool[AnyArray, "*tasks episodes time"]

    @property
    def rows(self) -> int:
        """Of one task."""
        return self.valid.shape[-2] * self.valid.shape[-1]

    @classmethod
    def empty(cls, spec: Spec, size: int) -> "BestEpisodes":
        shape, (action_shape, action_dtype) = (size, spec.horizon), spec.action.policy_action
        return cls(
            np.zeros((*shape, without_mask(spec.observation).size), np.float32),
            np.zeros((*shape, *action_shape), action_dtype),
            np.zeros(shape, np.float32),
            np.zeros(shape, bool),
        )

    def merged(self, rollout: Rollout) -> "BestEpisodes":
        """Both have a leading axis of tasks."""
        obs = rollout.obs[..., : self.obs.shape[-1]]  # less a mask that came apart
        new = BestEpisodes(obs, rollout.action, rollout.reward, rollout.valid)
        rows = rollout.valid.shape[2]  # another simulator may have another horizon
        both = jax.tree.map(lambda a, b: np.concatenate([_with_rows(a, rows), b], 1), self, new)
        returns = np.where(both.valid[..., 0], both.reward.sum(axis=-1), -np.inf)
        best = np.argsort(-returns, axis=1, kind="stable")[:, : self.valid.shape[1]]
        return jax.tree.map(lambda x: x[np.arange(len(best))[:, None], best], both)


def _with_rows(array: np.ndarray, rows: int) -> np.ndarray:
    resized = np.zeros((*array.shape[:2], rows, *array.shape[3:]), array.dtype)
    resized[:, :, : array.shape[2]] = array[:, :, :rows]
    return resized
