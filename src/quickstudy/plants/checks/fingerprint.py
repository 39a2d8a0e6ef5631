"""Tell whether a simulator is still the one that a folder's work was done on."""

import inspect
import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quickstudy.core.errors import InputError, warn
from quickstudy.core.family import Family
from quickstudy.core.files import read_arrays, write_arrays
from quickstudy.core.user_code import source_digest
from quickstudy.plants.adapters.host.comparing import seeded_entropy
from quickstudy.plants.keys.parameters import numbers_in
from quickstudy.plants.recording import Episode, Player, usual_episodes, usual_tasks
from quickstudy.plants.wrappers import seed_own_generators

_FILE = "fingerprint.safetensors"
_SECONDS, _MOST_STEPS, _MOST_COLUMNS = 1.0, 2000, 16
# Single precision amplifies rounding, so a compiled simulator is compared over few steps.
_COMPILED_STEPS = 40
_ROUNDING, _OF_THE_SPREAD = 1e-6, 1e-4


class Fingerprint(NamedTuple):
    rows: np.ndarray  # of seeded random episodes: the observation, the reward and whether it ended
    source: np.ndarray  # a digest of its code
    numbers: dict[str, float]  # a new instance's, as totals; random play may not show a change
    is_whole: bool  # an episode reached the horizon

    @classmethod
    def of(cls, family: Family) -> "Fingerprint":
        return cls.recorded(family, _SECONDS, _most_steps(family))[0]

    @classmethod
    def recorded(
        cls, family: Family, seconds: float, steps: float = math.inf
    ) -> tuple["Fingerprint", list[Episode]]:
        """The fingerprint, and the usual episodes that it is cut from, for other checks."""
        for owner in (inspect.getmodule(family.env_class), family.env_class):
            seed_own_generators(owner, 0)
        with seeded_entropy():
            numbers, episodes = _numbers_of(family), usual_episodes(family, seconds, steps)
        # Sums stand in for a wide observation, which would make the file large.
        groups = np.array_split(np.arange(family.spaces[0].size), _MOST_COLUMNS)
        rows = [np.zeros((0, _MOST_COLUMNS + 2))]
        left, is_whole = _most_steps(family) + 1, False
        for each in episodes:
            ends = (np.arange(len(each.obs)) == each.steps) * each.terminated
            sums = [each.obs[:, columns].sum(axis=1, dtype=float) for columns in groups]
            rows.append(np.column_stack([*sums, each.rewards, ends])[:left])
            left -= len(rows[-1])
            reached_limit = each.truncated or each.steps == family.spec.horizon
            is_whole |= reached_limit and len(rows[-1]) > each.steps
        used = [n for n, each in enumerate(groups) if each.size] + [-2, -1]
        digest = np.frombuffer(source_digest(family.env_class), np.uint8)
        kept = np.concatenate(rows)[:, used].astype(np.float32)
        return cls(kept, digest, numbers, is_whole), episodes

    def save(self, folder: Path) -> None:
        arrays = {"rows": self.rows, "source": self.source}
        write_arrays(folder / _FILE, arrays, json.dumps(self.numbers))

    def plays_like(self, other: "Fingerprint") -> bool:
        """Whether the rows agree, as far as both had time to play."""
        count = min(len(self.rows), len(other.rows))
        ours, theirs = self.rows[:count], other.rows[:count]
        if not count or ours.shape != theirs.shape:
            return ours.shape == theirs.shape
        allowed = _ROUNDING * np.abs(ours) + _OF_THE_SPREAD * np.abs(ours - np.median(ours, axis=0))
        return bool((np.abs(ours - theirs) <= allowed + np.median(allowed, axis=0)).all())

    def _differing_numbers(self, other: "Fingerprint") -> set[str]:
        """Integers are ignored: they may be a port, a process or a count."""
        pairs = {k: (x, other.numbers[k]) for k, x in self.numbers.items() if k in other.numbers}
        return {k for k, (x, y) in pairs.items() if (x % 1 or y % 1) and not math.isclose(x, y)}

    def departs_from(self, folder: Path, again: Callable[[], "Fingerprint"]) -> bool | None:
        """Whether it differs from the folder's. None if that has none, as before format 3."""
        if not (folder / _FILE).exists():
            return None
        try:
            arrays, text = read_arrays(folder / _FILE)
            saved = Fingerprint(**arrays, numbers=dict(json.loads(text or "{}")), is_whole=False)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{folder / _FILE} is damaged: {error}. If the simulator is as it was, delete it."
            ) from error
        is_edited = not np.array_equal(saved.source, self.source)
        if not saved.plays_like(self):
            # If the episodes never repeat, only the code can tell whether the simulator changed.
            return is_edited or self.plays_like(again())
        # A number that differs between two new instances, such as a duration, is no setting.
        if changed := self._differing_numbers(saved):
            others = again().numbers
            if any(others.get(name) == self.numbers[name] for name in changed):
                return True
        if is_edited and not self.is_whole:  # what happens late in an episode was never seen
            return True
        if is_edited:
            warn("The simulator's code was edited. It plays as it did, so the training is kept.")
        return False


def _most_steps(family: Family) -> int:
    return _COMPILED_STEPS if family.is_compiled else _MOST_STEPS


def _is_a_time(value: float) -> bool:
    """Whether the value is a recent reading of a clock, as a module may note at import."""
    return any(0.99 * now < value <= now for now in (time.time(), time.monotonic()))


def _numbers_of(family: Family) -> dict[str, float]:
    if not family.has_instances:
        return {}
    task = usual_tasks(family)[0]
    with suppress(Exception), Player.seeded(family, task) as player:
        found = numbers_in(player.core)
        totals = {name: float(np.sum(x, dtype=float)) for name, x in found.items()}
        return {k: x for k, x in totals.items() if math.isfinite(x) and not _is_a_time(x)}
    return {}
