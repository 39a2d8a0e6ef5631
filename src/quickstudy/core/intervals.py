"""A mean with its 95% interval. SciPy is imported late, as that is slow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

# The sample counts to bootstrap. With fewer it covers far less than 95%, and with more it agrees
# with Student's interval.
_BOOTSTRAPPED = range(10, 1001)
_RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    """`low` and `high` bound a 95% interval of the mean. One sample gives none.

    Scores are [tasks, episodes]. The samples are the tasks, or the episodes of a single task.
    """

    mean: float
    low: float | None
    high: float | None
    std: float
    min: float
    max: float

    @classmethod
    def of(cls, scores: np.ndarray) -> "Estimate":
        """Student's interval, which suits paired differences."""
        from scipy.special import stdtrit

        samples = _samples(scores)
        mean, count = float(samples.mean()), len(samples)
        if count == 1:
            return cls(mean, None, None, 0.0, mean, mean)
        std = float(samples.std(ddof=1))
        margin = float(stdtrit(count - 1, 0.975)) * std / math.sqrt(count)
        ends = float(samples.min()), float(samples.max())
        return cls(mean, mean - margin, mean + margin, std, *ends)

    @classmethod
    def of_returns(cls, scores: np.ndarray) -> "Estimate":
        """A bootstrap's interval (BCa), since returns are often skewed and bounded on one side."""
        found, samples = cls.of(scores), _samples(scores)
        if len(samples) not in _BOOTSTRAPPED or found.std <= 1e-9 * abs(found.mean):
            return found.within(*sign_bounds(scores))
        from scipy import stats

        # Widened as Student's is (Hesterberg 2015), or small samples would be covered too seldom.
        count = len(samples)
        deviations = stats.t.ppf(0.975, count - 1) * math.sqrt(count / (count - 1))
        low, high = stats.bootstrap(
            (samples,),
            np.mean,
            n_resamples=_RESAMPLES,
            confidence_level=min(1 - 2 * stats.norm.sf(deviations), 0.999),
            random_state=np.random.default_rng(0),
        ).confidence_interval
        return replace(found, low=float(low), high=float(high))

    @classmethod
    def of_shares(cls, flags: np.ndarray) -> "Estimate":
        """Wilson's interval, with an effective sample size for episodes that share a task."""
        from scipy import stats

        found, count = cls.of(flags), len(_samples(flags))
        if found.std:
            count = round(
                np.clip(count * found.mean * (1 - found.mean) / found.std**2, count, flags.size)
            )
        low, high = stats.binomtest(round(found.mean * count), count).proportion_ci(method="wilson")
        return replace(found, low=min(float(low), found.mean), high=max(float(high), found.mean))

    @classmethod
    def of_difference(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Estimate":
        """Welch's interval, of the means of two methods' seeds."""
        first, second = (cls.of(np.array(x)[:, None]) for x in (ours, theirs))
        paired = cls.of(np.subtract(ours, theirs)[:, None])
        welch = first.less(second, len(ours))
        return replace(paired, low=welch.low, high=welch.high)

    def less(self, other: "Estimate", count: int) -> "Estimate":
        """The difference, with Welch's interval, where each is of `count` samples."""
        from scipy import stats

        mean, variance = self.mean - other.mean, self.std**2 + other.std**2
        low = high = None if count < 2 else mean
        if count > 1 and variance:
            # SciPy's test of summaries gives no interval, so it gets samples with these spreads.
            unit = stats.zscore(np.arange(count), ddof=1)
            test = stats.ttest_ind(self.std * unit, other.std * unit, equal_var=False)
            low, high = (mean + float(end) for end in test.confidence_interval())
        return Estimate(mean, low, high, variance**0.5, self.min - other.max, self.max - other.min)

    def within(self, least: float, most: float) -> "Estimate":
        if self.low is None or self.high is None:
            return self
        return replace(self, low=max(self.low, least), high=min(self.high, most))

    def sign(self, beyond: float = 0.0) -> int:
        """1 or -1 if the interval is above or below zero by more than `beyond`, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > beyond) - (self.high < -beyond)

    def __neg__(self) -> "Estimate":
        low, high = (None if x is None else -x for x in (self.high, self.low))
        return Estimate(-self.mean, low, high, self.std, -self.max, -self.min)

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"{figure(self.mean)} (no interval)"
        return f"{figure(self.mean)} ({figure(self.low)} to {figure(self.high)})"


def upper_bound(events: int, trials: int) -> float:
    """Of their probability, at 95% confidence, one-sided and exact (Clopper and Pearson 1934)."""
    from scipy.special import betaincinv

    return 1.0 if events >= trials else float(betaincinv(events + 1, trials - events, 0.95))


def sign_bounds(scores: np.ndarray) -> tuple[float, float]:
    """Bounds for an interval: if all scores have one sign, the mean is assumed to have it too."""
    return 0.0 if scores.min() >= 0 else -math.inf, 0.0 if scores.max() <= 0 else math.inf


def figure(value: float) -> str:
    """Two decimals, or three digits for a very small or very large value."""
    return f"{value + 0.0:.2f}" if not value or 0.1 <= abs(value) < 1e9 else f"{value:.3g}"


def _samples(scores: np.ndarray) -> np.ndarray:
    return scores.mean(axis=1) if len(scores) > 1 else np.asarray(scores[0], float)
