"""What a round of updates works with: the user's options, and the defaults of all others."""

from typing import NamedTuple

import numpy as np

from quickstudy.belief.constraints import Prices
from quickstudy.belief.networks import Features, Reach
from quickstudy.belief.trials import Steps
from quickstudy.belief.tuning import Defaults
from quickstudy.core.specifications import Envelope


class Settings(NamedTuple):
    """The updates are compiled for these."""

    learning_rate: float
    batch_size: int
    smoothness: float
    rollout_steps: int  # of an imagined rollout
    defaults: Defaults
    envelope: Envelope | None
    reward_unit: float  # a typical reward, as the critics are given it


class Round(NamedTuple):
    """Replayed steps, and the updates to take on them. The three learners share it."""

    steps: Steps
    rows: int  # so many of the steps are distinct; the rest repeat them
    chances: np.ndarray | None  # of sampling each of those, if not equal
    features: Features
    updates: int
    trials: int  # played so far
    numbers: int  # in θ, or in the code that stands in for it
    prices: Prices | None  # of the limits
    reach: Reach | None = None
    listed: int = 0  # the length of the list that the steps' tasks come from, if they recur
    recorded: Steps | None = None  # for the model, if `steps` were moved to new tasks

    def episode_ends(self) -> np.ndarray:
        """For each row, the last one of its episode. A short trial is cut off in mid-episode."""
        begins, places = np.asarray(self.steps.begins), np.arange(len(self.steps.begins))
        is_last = np.asarray(self.steps.transition.ended) | np.append(begins[1:], True)
        return np.minimum.accumulate(np.where(is_last, places, len(places))[::-1])[::-1]
