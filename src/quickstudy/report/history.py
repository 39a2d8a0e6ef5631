"""A run's `metrics.jsonl`, as far as it can be read."""

import json
from typing import Any, NamedTuple

import numpy as np

from quickstudy.storage.folder import RunFolder

_LARGEST = 1e100  # so that no sum or range overflows
_FEW_ITERATIONS, _NOTABLE_RISE = 8, 0.05  # the second is a share of the whole curve's range


class History(NamedTuple):
    lines: list[dict[str, float]]
    unreadable: int  # lines that were left out

    def has(self, name: str) -> bool:
        return any(name in line for line in self.lines)

    def series(self, name: str, against: str = "env_steps") -> tuple[np.ndarray, np.ndarray]:
        pairs = [(line[against], line[name]) for line in self.lines if name in line]
        x, y = np.array(pairs, float).reshape(-1, 2).T
        return x, y

    def total(self, name: str) -> float:
        return sum(line.get(name, 0) for line in self.lines)

    def climbing(self) -> str | None:
        """A warning, if the return was still rising when training stopped."""
        from scipy import stats  # slow to import

        steps, returns = self.series("return", "iteration")
        if len(returns) < 2 or self.last("stopped_early"):
            return None
        if len(returns) < _FEW_ITERATIONS:
            is_rising = returns[-1] > returns[0]
        else:
            late = slice(len(returns) // 2, None)
            fit = stats.linregress(steps[late], returns[late], alternative="greater")
            rise = fit.slope * np.ptp(steps[late])
            is_rising = fit.pvalue < 0.05 and rise > _NOTABLE_RISE * np.ptp(returns)
        if not is_rising:
            return None
        return (
            f"It is undertrained: the return was still rising after {steps[-1]:,.0f} iterations, "
            "so more training should help."
        )

    def last(self, name: str) -> float:
        return self.lines[-1].get(name, 0) if self.lines else 0


def read_history(folder: RunFolder) -> History:
    file = folder.path / "metrics.jsonl"
    try:
        texts = file.read_bytes().splitlines() if file.is_file() else []
    except OSError:
        texts = []
    read = [_numbers(text) for text in texts if text.strip()]
    lines = [line for line in read if {"iteration", "env_steps"} <= line.keys()]
    return History(lines, len(read) - len(lines))


def is_drawable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def _numbers(text: bytes) -> dict[str, float]:
    try:
        return {name: x for name, x in json.loads(text).items() if is_drawable(x)}
    except (ValueError, AttributeError, RecursionError):  # a kill may have cut it short
        return {}
