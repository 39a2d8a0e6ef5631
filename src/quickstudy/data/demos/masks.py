"""Demonstrations on an environment with action masks, which may have been recorded or not."""

import math
from collections.abc import Mapping

import numpy as np

from quickstudy.core.spaces import Masked, flat_parts
from quickstudy.data.demos.episodes import Observations, members


def split_masks(obs: Observations, space: Masked) -> tuple[Observations, np.ndarray]:
    """The masks are the member `action_mask`, or else any last columns beyond the observation."""
    given, (own, flags) = dict(members(obs)), space.members
    rows = len(next(iter(given.values())))
    if len(given) > 1 and given.get("action_mask", np.zeros(0)).size == rows * flags.size:
        masks = given.pop("action_mask").reshape(rows, -1) > 0
        return {key.removeprefix("observation/"): x for key, x in given.items()}, masks
    width = sum(math.prod(part.shape) for part in flat_parts(own))
    is_ordered = not isinstance(obs, Mapping) or "action_mask" not in obs
    if is_ordered and sum(x.size for x in given.values()) == rows * (width + flags.size):
        whole = np.hstack([x.reshape(rows, -1) for x in given.values()])
        if np.isin(whole[:, width:], (0, 1)).all():
            return whole[:, :width], whole[:, width:] > 0
    return obs, np.ones((rows, flags.size), bool)
