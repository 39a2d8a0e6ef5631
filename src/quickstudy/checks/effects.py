"""Tell whether a key changes a simulator's episodes, without being fooled by its own randomness."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quickstudy.core.types import Task
from quickstudy.envs.adapters.host import probes
from quickstudy.envs.adapters.host.comparing import seeded_entropy
from quickstudy.envs.adapters.host.family import HostFamily
from quickstudy.envs.adapters.host.probes import Row, Trial, alike, first_difference

# Held actions reach speeds and limits that jittering ones never do.
_TRIALS = (Trial(0, 0), Trial(1, 1, hold=10), Trial(2, 2, hold=100))
_SECONDS = 4.0
_GLANCE = 4  # steps, which are enough for most keys
_NOISY_STEPS = 50
_REPEATS = (8, 24, 96)  # of each of two tasks
_SHUFFLES = 1999
_CHANCE = 0.001  # of seeing an effect where there is none, at each look


class EffectTest(NamedTuple):
    family: HostFamily
    steps: int  # of the longest episodes that it can afford
    pulse: probes.Pulse

    def differ(self, groups: Sequence[Sequence[Task]], reproducible: bool) -> bool:
        """A group's tasks differ in one key alone, and its first two differ most."""
        deadline = time.monotonic() + _SECONDS
        with seeded_entropy():  # which makes most unseeded simulators repeat
            repeats = reproducible or self._repeats(groups[0][0])
            exact = self._differ_exactly(groups, deadline) if repeats else None
        if exact is None:
            return self._differ_beyond_noise(groups[0][:2], time.monotonic() + _SECONDS)
        return exact

    def _trace(self, task: Task, trial: Trial, steps: int) -> list[Row]:
        return probes.trace(self.family, task, trial, steps, self.pulse)

    def _repeats(self, task: Task) -> bool:
        first, *others = (
            self._trace(task, _TRIALS[0], min(self.steps, _NOISY_STEPS)) for _ in range(4)
        )
        return all(alike(first, rows) for rows in others)

    def _differ_exactly(self, groups: Sequence[Sequence[Task]], deadline: float) -> bool | None:
        """None if a difference does not repeat, and so was noise after all."""
        rounds = [(groups[0][:2], _TRIALS[0], min(_GLANCE, self.steps))]
        rounds += [
            (tasks[:2], trial, self.steps) for tasks, trial in zip(groups, _TRIALS, strict=False)
        ]
        rounds += [([groups[0][0], *groups[0][2:]], _TRIALS[0], self.steps)]
        for (first, *others), trial, steps in rounds:
            reference = self._trace(first, trial, steps) if others else []
            for task in others:
                rows = self._trace(task, trial, steps)
                if (step := first_difference(reference, rows)) is not None:
                    pairs = ((first, reference), (task, rows))
                    repeats = all(alike(own, self._trace(x, trial, step)) for x, own in pairs)
                    return True if repeats else None
                if steps == self.steps and time.monotonic() > deadline:
                    return False
        return False

    def _differ_beyond_noise(self, pair: Sequence[Task], deadline: float) -> bool:
        """Play both many times with the same actions, and try to tell their episodes apart."""
        steps = min(self.steps, _NOISY_STEPS)
        episodes: list[list[Row]] = []
        for repeats in _REPEATS:
            start = time.monotonic()
            while len(episodes) < 2 * repeats:
                episodes += [self._trace(task, _TRIALS[1], steps) for task in pair]
            if _chance_of_such_a_split(_features(episodes)) <= _CHANCE:
                return True
            if time.monotonic() + 3 * (time.monotonic() - start) > deadline:
                break
        return False


def _features(episodes: list[list[Row]]) -> np.ndarray:
    """[episodes, features]: the values, and their changes, which depend less on the start."""
    shortest = min(map(len, episodes))
    values = np.array(
        [[[*row.obs[:256], row.reward] for row in rows[:shortest]] for rows in episodes]
    )
    parts = [values[:, :: max(shortest // 10, 1)], values.mean(axis=1)]
    for order in range(1, min(shortest, 3)):
        changes = np.diff(values, order, axis=1)
        parts += [changes, changes.mean(axis=1), np.abs(changes).mean(axis=1)]
    if shortest > 1 and 2 * values.shape[2] < len(episodes):
        parts.append(_surprises(values))
    lengths = [[len(rows)] for rows in episodes]
    return np.hstack([lengths, *(part.reshape(len(episodes), -1) for part in parts)])


def _surprises(values: np.ndarray) -> np.ndarray:
    """What a linear fit over all episodes leaves of each step, so that a random start drops out."""
    steps = np.swapaxes(values - values.mean(axis=0), 0, 1).astype(float)
    seen = steps[:-1, :, :-1]  # without the reward
    fitted = seen @ (np.linalg.pinv(seen, 1e-5) @ steps[1:])
    return np.swapaxes(steps[1:] - fitted, 0, 1)


def _chance_of_such_a_split(features: np.ndarray) -> float:
    """A permutation test of even rows against odd ones, on the feature that parts them most."""
    features = features[:, np.ptp(features, axis=0) > 0]
    if not features.size:
        return 1.0
    standard = (features - features.mean(axis=0)) / features.std(axis=0)
    signs = np.resize([1.0, -1.0], len(features))
    shuffled = np.random.default_rng(0).permuted(np.tile(signs, (_SHUFFLES, 1)), axis=1)
    gaps = np.abs(np.vstack([signs, shuffled]) @ standard).max(axis=1)
    return float(np.mean(gaps >= gaps[0] - 1e-9))
