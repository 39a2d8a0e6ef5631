"""What a round of updates works with: the user's options, and the defaults of all others."""

from typing import NamedTuple

import numpy as np

from quickstudy.belief.networks import Features
from quickstudy.belief.trials import Steps


class Settings(NamedTuple):
    """The updates are compiled for these."""

    learning_rate: float
    batch_size: int
    smoothness: float
    rollout_steps: int  # of an imagined rollout
    windows: int  # in an update of the estimator


class Round(NamedTuple):
    """Replayed steps, and the updates to take on them. The three learners share it."""

    steps: Steps
    rows: int  # so many of the steps are distinct; the rest repeat them
    chances: np.ndarray | None  # of sampling each of those, if not equal
    features: Features
    updates: int
    trials: int  # played so far
    numbers: int  # in θ, or in the code that stands in for it
