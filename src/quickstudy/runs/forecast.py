"""How long a run's parts will take: from a few timed steps, and then from the run itself."""

import time
from functools import lru_cache
from typing import NamedTuple

from quickstudy.core.machine import usable_cores
from quickstudy.core.types import Plan
from quickstudy.plants.checks.timing import Timing
from quickstudy.runs.scoring import scored_rounds, scoring_batch
from quickstudy.sampling.waves import plan_waves

_ROW_SECONDS = 3e-4  # to call the policy and wake a worker
# Rough rates on a laptop. They stand in for the update only until one has been timed.
_UPDATE_BYTES_PER_SECOND = 1e8
_REPLAY_UPDATE_SECONDS = 4e-3
_SPIN_SECONDS = 0.15


class Measured(NamedTuple):
    """One iteration. Its times leave out compiling."""

    seconds: float
    sampling_seconds: float
    steps: int
    episodes: int  # that ended


class _Share(NamedTuple):
    """The busiest shard's part of a collection."""

    slots: int
    num_envs: int
    waves: int
    task_blocks: int
    shards: int


class Forecast:
    """Without a timing, as for a compiled family, it knows only how the parts compare until an
    iteration has been recorded."""

    def __init__(
        self,
        plan: Plan,
        horizon: int,
        timing: Timing | None,
        workers: int,
        max_envs: int,
        updates_per_step: float = 0.0,
    ) -> None:
        self.plan, self.horizon, self.timing = plan, horizon, timing or Timing(step=1e-9)
        self.length = self.timing.length or float(horizon)
        self._shards, self._max_envs = max(workers, 1), max_envs
        self._cores = usable_cores()
        self._row_seconds = _ROW_SECONDS if timing else 0.0
        self._updates_per_step = updates_per_step
        self._correction, self._update_seconds = 1.0, 0.0
        self._recorded, self._longest = 0, 0.0
        self._steps = self._episodes = 0  # since the length was last worked out

    @property
    def has_grown(self) -> bool:
        """Whether episodes have become clearly longer than random ones."""
        return self.length > 1.5 * (self.timing.length or self.horizon)

    def steps(self, warm_up: bool = False) -> float:
        """Of an iteration."""
        return self._episode_steps(warm_up) * self._excess()

    def _excess(self) -> float:
        """How many times the steps of its usual episodes an iteration takes."""
        usual = self._episode_steps(warm_up=False)
        return max(usual + self.plan.other_steps, self.plan.fewest_steps) / usual

    def _episode_steps(self, warm_up: bool) -> float:
        plan = self.plan
        each = plan.rows or (plan.rounds or plan.stages + 1) * self.length
        return plan.tasks * plan.episodes * each + warm_up * plan.warm_up_episodes * self.length

    def sampling(self, warm_up: bool = False, growth: float = 1) -> float:
        """The simulator's part of an iteration."""
        plan, timing, rounds = self.plan, self.timing, self.plan.rounds or self.plan.stages + 1
        if plan.rows:
            share = self._share(plan.tasks, plan.episodes, at_once=True)
            each = (
                timing.step
                + timing.reset / self.length
                + timing.assign / max(self.horizon, plan.rows)
            )
            seconds = plan.rows * (share.slots * each * self._crowding(share) + self._row_seconds)
            return self._correction * seconds
        seconds = self._collections(plan.tasks, plan.episodes, rounds, growth * self.length)
        if warm_up:
            seconds += self._collections(plan.warm_up_episodes, 1, 1, growth * self.length)
        return self._correction * self._excess() * seconds

    def opening(self, tasks: int | None = None, slots: int | None = None) -> float:
        """To build the environments of a collection, by default one of training's."""
        timing, is_stream = self.timing, tasks is None and self.plan.rows > 0
        share = self._share(tasks or self.plan.tasks, slots or self.plan.episodes, is_stream)
        each = timing.build + timing.reset if is_stream else max(timing.build - timing.assign, 0)
        return share.num_envs * each * self._crowding(share)

    def update(self, warm_up: bool = False) -> float:
        if self._recorded:
            return self._update_seconds
        replayed = self._updates_per_step * self.steps(warm_up) * _REPLAY_UPDATE_SECONDS
        return replayed + self.plan.memory_bytes / _UPDATE_BYTES_PER_SECOND / max(
            self._cores / 4, 1
        )

    def iteration(self) -> float:
        return self.sampling() + self.update()

    def scoring(self, tasks: int, episodes: int, *, every_stage: bool, growth: float = 1) -> float:
        """An evaluation of `every_stage`, or a validation, if episodes were to grow so."""
        plan, length = self.plan, min(growth * self.length, self.horizon)

        def batch(size: int) -> float:
            scored, adapting = (plan.stages + 1, 0) if plan.trial else (1, plan.stages)
            if every_stage:
                scored, adapting = scored_rounds(plan), plan.stages
            return self._collections(size, episodes, scored, length) + self._collections(
                size, plan.episodes, adapting, length
            )

        size = scoring_batch(plan) if every_stage else plan.tasks
        seconds = self._correction * (tasks // size * batch(size) + batch(tasks % size))
        if self._recorded and plan.episodes > 1:  # its inner steps are a good part of its update
            seconds += self._update_seconds * tasks / plan.tasks / 2
        return seconds

    def record(self, measured: Measured, warm_up: bool) -> None:
        self._note_lengths(measured)
        self._correction = 1.0
        # This iteration's episodes may have been shorter than the longest.
        reckoned = self.sampling(warm_up, growth=measured.steps / self.steps(warm_up))
        reckoned += 0 if self._recorded else self.opening()
        self._correction = measured.sampling_seconds / max(reckoned, 1e-12)
        self._update_seconds = measured.seconds - measured.sampling_seconds
        self._recorded += 1

    def record_scoring(self, tasks: int, episodes: int, steps: int) -> None:
        plan = self.plan
        played = tasks * (scored_rounds(plan) * episodes + plan.stages * plan.episodes)
        self.length = min(max(self.length, steps / played), self.horizon)

    def _note_lengths(self, measured: Measured) -> None:
        """The longest mean so far, because any checkpoint may be the one that is evaluated.
        Episodes that outlast an iteration count for as long as they have run."""
        self._steps += measured.steps
        self._episodes += measured.episodes
        slots = self.plan.tasks * self.plan.episodes
        mean = min(self._steps / max(self._episodes, slots), self.horizon)
        if self._episodes >= slots:
            self.length = self._longest = max(self._longest, mean, 1)
            self._steps = self._episodes = 0
        else:
            self.length = max(self.length, mean)

    def _collections(self, tasks: int, slots: int, episodes: int, length: float) -> float:
        if not tasks or not episodes:
            return 0.0
        timing, share = self.timing, self._share(tasks, slots)
        # Instances keep their tasks from one round to the next, unless they take turns on them.
        turns = share.task_blocks * (
            episodes if share.task_blocks > 1 and not self.plan.trial else 1
        )
        playing = share.slots * episodes * (length * timing.step + timing.reset)
        simulator = (playing + share.num_envs * turns * timing.assign) * self._crowding(share)
        return simulator + share.waves * episodes * length * self._row_seconds

    def _share(self, tasks: int, slots: int, at_once: bool = False) -> _Share:
        max_envs = tasks * slots * self._shards if at_once else self._max_envs
        return _busiest(tasks, slots, self._shards, max_envs)

    def _crowding(self, share: _Share) -> float:
        return max(share.shards * self.timing.busy_share / self._cores, 1)


def contention() -> float:
    """How many times longer computing takes just now than on a core of its own."""
    start, busy = time.monotonic(), time.thread_time()
    while time.thread_time() - busy < _SPIN_SECONDS:
        pass
    return max((time.monotonic() - start) / _SPIN_SECONDS, 1)


@lru_cache(maxsize=256)
def _busiest(tasks: int, slots: int, shards: int, max_envs: int) -> _Share:
    plan = plan_waves(tasks, slots, shards, max_envs)
    sizes = [wave.real_tasks * wave.real_slots for wave in plan[0]]
    blocks = len({int(wave.tasks[0]) for wave in plan[0]})
    return _Share(sum(sizes), max(sizes), len(sizes), blocks, len(plan))
