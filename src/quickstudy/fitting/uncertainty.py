"""A fit's intervals, with errors that are correlated in time, and the sensors' noise."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from quickstudy.fitting.problem import EXACT, Point, Problem

_ORDERS = (1, 2, 4, 8, 16, 32)  # of the autoregression that stands for the errors
_NOT_SEEN = 3e-4  # a direction with less effect than this share is lost in the finite differences
_PRIOR = 12.0  # the precision of a uniform distribution between a key's bounds
_WIDEST = 0.25  # half an interval, as a share of the bounds, beyond which a key is not told


class Intervals(NamedTuple):
    """For each entry of `Point.shared`, on its scale."""

    low: np.ndarray
    high: np.ndarray
    identifiable: np.ndarray


def intervals(problem: Problem, point: Point, flaws: Collection[str]) -> Intervals:
    """95%, by the sandwich estimate with each column's spectrum in the middle.

    A key that the log cannot tell gets its bounds.
    """
    sigma, count = problem.typical_error(point), len(problem.model.keys.names)
    errors, free = problem.errors([point])[0] / sigma, problem.free(point, flaws)[0]
    slopes = problem.without_starts(*problem.jacobian(point, flaws, sigma, central=True))
    flat = slopes.reshape(-1, len(free))
    norms = np.maximum(np.linalg.norm(flat, axis=0), 1e-12)
    _, strengths, directions = np.linalg.svd(flat / norms, full_matrices=False)
    seen = directions[strengths > _NOT_SEEN * strengths[0]]
    slopes = (slopes / norms) @ seen.T @ seen * norms

    gram, middle, samples = np.einsum("rci,rcj->ij", slopes, slopes), 0.0, 0.0
    for own, error, is_read in zip(slopes.swapaxes(0, 1), errors.T, problem.is_read.T, strict=True):
        spectrum = _spectrum(error[is_read])
        waves = np.fft.fft(own[is_read], len(spectrum), axis=0)
        middle += (waves.conj().T * spectrum @ waves).real / len(spectrum)
        samples += is_read.sum() / max(spectrum[0], 1)
    # The fit has absorbed some of the error, most of all its slow part.
    starts = problem.free(point, flaws)[1]
    shrunk = max(1 - len(starts) * len(problem.stretches) / problem.is_read.sum(), 0.1)
    freedom = max(samples - len(seen) - min(len(starts), 1), 3)
    middle *= (freedom + len(seen)) / freedom / shrunk
    prior = np.diag([_PRIOR if entry < count else 1e-6 for entry in free])
    inverse = np.linalg.inv(gram + prior)
    from_log, from_prior = (np.abs(np.diag(inverse @ x @ inverse)) for x in (middle, prior))

    half, is_told = np.zeros(len(point.shared)), np.ones(len(point.shared), bool)
    half[free] = special.stdtrit(freedom, 0.975) * np.sqrt(from_log + from_prior)
    is_told[free] = (half[free] < _WIDEST) & ((from_prior < from_log) | (half[free] < EXACT))
    low, high = point.shared - half, point.shared + half
    low[:count] = np.where(is_told, low, 0)[:count].clip(0, 1)
    high[:count] = np.where(is_told, high, 1)[:count].clip(0, 1)
    return Intervals(low, high, is_told)


def independent_samples(problem: Problem, point: Point) -> float:
    """How many uncorrelated errors would say as much as these do."""
    errors = problem.errors([point])[0] / problem.typical_error(point)
    columns = (x[is_read] for x, is_read in zip(errors.T, problem.is_read.T, strict=True))
    return sum(len(x) / max(_spectrum(x)[0], 1) for x in columns)


def sensor_noise(values: np.ndarray) -> float:
    """The standard deviation of what is new in each reading, from second differences.

    The largest of those are left out, as they come from the plant's own turns.
    """
    bends = np.abs(np.diff(values[np.isfinite(values)], 2))
    if not len(bends):
        return 0.0
    kept = np.minimum(bends, 2 * np.percentile(bends, 90))
    return float(np.sqrt(np.mean(kept**2) / 6))


def resolution(values: np.ndarray) -> float:
    """The standard deviation of rounding to the sensor's usual smallest step."""
    gaps = np.diff(np.unique(values[np.isfinite(values)]))
    return float(np.median(gaps) / np.sqrt(12)) if 4 < len(gaps) < len(values) / 4 else 0.0


def _spectrum(errors: np.ndarray) -> np.ndarray:
    """Of an autoregression (Yule-Walker, order by AIC) with a variance of 1, at FFT frequencies."""
    count, size = len(errors), 2 * max(len(errors), 1)
    errors = errors.clip(-5, 5)  # as the robust loss has
    covariance = np.fft.irfft(np.abs(np.fft.rfft(errors, size)) ** 2, size)[: _ORDERS[-1] + 1]
    covariance = covariance / max(count, 1)
    covariance[0] = max(covariance[0], 1)  # what is below `EXACT` counts as white
    best = 0.0, np.zeros(0)
    for order in (x for x in _ORDERS if 10 * x < count):
        weights = linalg.solve_toeplitz(covariance[:order], covariance[1 : order + 1])
        left = max(1 - weights @ covariance[1 : order + 1] / covariance[0], 1e-12)
        if (criterion := count * np.log(left) + 2 * order) < best[0]:
            best = criterion, weights
    spectrum = 1 / np.abs(np.fft.fft(np.append(1, -best[1]), size)) ** 2
    return spectrum / spectrum.mean()
