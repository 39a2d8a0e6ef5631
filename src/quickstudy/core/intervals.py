"""A mean with its 95% interval."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Estimate:
    """`low` and `high` bound a 95% interval of the mean. One sample gives none."""

    mean: float
    low: float | None
    high: float | None
    std: float
    min: float
    max: float

    @classmethod
    def of(
        cls, scores: np.ndarray, bounds: tuple[float, float] = (-math.inf, math.inf)
    ) -> "Estimate":
        """Over the tasks of `scores` [tasks, episodes], or over the episodes of a single task."""
        from scipy.special import stdtrit  # slow to import

        samples = scores.mean(axis=1) if len(scores) > 1 else scores[0]
        mean, count = float(samples.mean()), len(samples)
        if count == 1:
            return cls(mean, None, None, 0.0, mean, mean)
        std = float(samples.std(ddof=1))
        margin = float(stdtrit(count - 1, 0.975)) * std / math.sqrt(count)
        low, high = max(mean - margin, bounds[0]), min(mean + margin, bounds[1])
        return cls(mean, low, high, std, float(samples.min()), float(samples.max()))

    def __str__(self) -> str:
        interval = "no interval" if self.low is None else f"{self.low:.2f} to {self.high:.2f}"
        return f"{self.mean:.2f} ({interval})"
