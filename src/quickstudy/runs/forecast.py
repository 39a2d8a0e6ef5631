"""The cost model of `train` and `study`: from a few timed steps, and then from the run itself."""

import math
import time
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from quickstudy.core import activity
from quickstudy.core.activity import in_words
from quickstudy.core.family import Family
from quickstudy.core.machine import usable_cores
from quickstudy.core.protocols import Algorithm
from quickstudy.core.types import Plan, Spec
from quickstudy.plants.checks.timing import Timing, time_episodes
from quickstudy.runs.scoring import scoring_batch
from quickstudy.runs.storage.config import Budget
from quickstudy.sampling.layout import Layout

_ROW_SECONDS = 3e-4  # to call the policy and wake a worker
_SLOW_STEP_SECONDS = 5e-4  # with its share of resets and builds
# Rough rates on a laptop. They stand in for the update only until one has been timed.
_UPDATE_BYTES_PER_SECOND, _REPLAY_UPDATE_SECONDS = 1e8, 4e-3
_SPIN_SECONDS, _PACING_SECONDS = 0.15, 0.3


class Forecast:
    """Estimates, in seconds. The constructor times the simulator for up to `patience` seconds.

    A compiled or MuJoCo family cannot be timed, so it costs nothing until an iteration is recorded.
    """

    def __init__(
        self, algorithm: Algorithm[Any], family: Family, layout: Layout, patience: float = 2.0
    ) -> None:
        self.plan, self.horizon = algorithm.plan(family.spec), family.spec.horizon
        timing, began = None, time.monotonic()
        if family.has_instances and layout.ray is None:
            timing = _timed(family, layout, patience)
        self.is_timed, self.timing = timing is not None, timing or Timing(step=1e-9)
        self.worker_start = max(time.monotonic() - began - self.timing.seconds, 0)
        self.length = self.timing.length or float(self.horizon)  # of an episode
        # A study's layout is not resolved yet. A slow simulator will get a worker on each core.
        self._workers = usable_cores() * self.is_slow if layout.workers is None else layout.workers
        self._max_envs, self._name = layout.max_envs or math.inf, family.name
        self._updates_per_step = getattr(algorithm, "updates_per_step", 0.0)
        self._correction = 1.0  # the measured time of sampling, over the modelled
        self._update: float | None = None
        self._longest, self._steps, self._episodes = 0.0, 0, 0

    @property
    def is_slow(self) -> bool:
        timing = self.timing
        return timing.step + (timing.reset + timing.assign / 2) / self.length > _SLOW_STEP_SECONDS

    @property
    def has_grown(self) -> bool:
        """Whether episodes have become clearly longer than random ones."""
        return self.length > 1.5 * (self.timing.length or self.horizon)

    def steps(self, warm_up: bool = False) -> float:
        return iteration_steps(self.plan, self.length, warm_up)

    def sampling(self, warm_up: bool = False, growth: float = 1) -> float:
        """The seconds that an iteration spends in the simulator."""
        plan, timing, slots = self.plan, self.timing, self.plan.tasks * self.plan.episodes
        if plan.rows:
            assign = timing.assign / max(self.horizon, plan.rows)
            row = (
                slots * (timing.step + timing.reset / self.length + assign) / self._speed_up(slots)
            )
            return self._correction * plan.rows * (row + self.is_timed * _ROW_SECONDS)
        rounds = plan.rounds or plan.stages + 1
        whole = self.playing(plan.tasks, plan.episodes, rounds, growth * self.length)
        return whole * self.steps(warm_up) / (slots * rounds * self.length)

    def update(self, warm_up: bool = False) -> float:
        if self._update is not None:
            return self._update
        replayed = self._updates_per_step * self.steps(warm_up) * _REPLAY_UPDATE_SECONDS
        rate = _UPDATE_BYTES_PER_SECOND * max(usable_cores() / 4, 1)
        return replayed + self.plan.memory_bytes / rate

    def opening(self, slots: int | None = None) -> float:
        """To build the environments for so many slots, or by default for a training batch."""
        timing, is_stream = self.timing, slots is None and self.plan.rows > 0
        live = min(slots or self.plan.tasks * self.plan.episodes, self._max_envs)
        each = timing.build + timing.reset if is_stream else max(timing.build - timing.assign, 0)
        return live * each / self._speed_up(live)

    def scoring(self, tasks: int, episodes: int, rounds: int, growth: float = 1) -> float:
        """To adapt to the tasks, and score so many rounds, if episodes grew by this factor."""
        plan, length = self.plan, min(growth * self.length, self.horizon)
        size = min(scoring_batch(plan), tasks)
        batch = self.playing(size, episodes, rounds, length)
        batch += self.playing(size, plan.episodes, plan.stages, length)
        # A gradient method's inner steps are about half of its update.
        inner_steps = (self._update or 0) / 2 / plan.tasks * (plan.episodes > 1)
        return tasks * (batch / size + inner_steps)

    def playing(self, tasks: int, slots: int, rounds: int, length: float) -> float:
        """To play `rounds` episodes of this length in each of the tasks' slots."""
        timing, count = self.timing, tasks * slots
        live = min(count, self._max_envs)
        # Instances keep their tasks from one round to the next, unless tasks take turns on them.
        assigns = live if tasks <= live else tasks * (1 if self.plan.trial else rounds)
        simulator = count * rounds * (length * timing.step + timing.reset)
        simulator += bool(rounds) * assigns * timing.assign
        rows = self.is_timed * math.ceil(count / live) * rounds * length
        return self._correction * (simulator / self._speed_up(live) + rows * _ROW_SECONDS)

    def record(
        self, sampling: float, update: float, steps: int, episodes: int, warm_up: bool
    ) -> None:
        """Calibrate on an iteration: its seconds without compiling, its steps, and its episodes."""
        self._note_lengths(steps, episodes)
        self._correction = 1.0
        # This iteration's episodes may have been shorter than the longest.
        modelled = self.sampling(warm_up, growth=steps / self.steps(warm_up))
        if self._update is None:  # the first also started the workers and built the environments
            sampling -= min(self.worker_start, sampling / 2)
            modelled += self.opening()
        self._correction, self._update = sampling / max(modelled, 1e-12), update

    def in_words(self, warm_up: bool) -> str:
        timing, workers = self.timing, self._workers
        where = f"in {workers} worker{'s' * (workers != 1)}" if workers else "in this process"
        parts = {"reset": timing.reset, "change of task": timing.assign}
        others = (f", {in_words(x)} a {k}" for k, x in parts.items() if x > max(timing.step, 1e-3))
        text = (
            f"An iteration will take about {in_words(self.sampling())} in {self._name}, apart from "
            f"its update: {self.steps():,.0f} steps {where}, at {in_words(timing.step)} a step"
            f"{''.join(others)}"
        )
        if timing.length is None and not self.plan.rows:
            text += f", if episodes last all their {self.horizon:,} steps"
        extra = self.opening() + self.sampling(warm_up) - self.sampling()
        return text + (f". The first takes {in_words(extra)} more." if extra >= 1 else ".")

    def _note_lengths(self, steps: int, episodes: int) -> None:
        """Keep the longest mean so far, since any checkpoint may be the one that is evaluated.
        An episode that outlasts the iteration counts for as long as it has run."""
        self._steps, self._episodes = self._steps + steps, self._episodes + episodes
        slots = self.plan.tasks * self.plan.episodes
        mean = min(self._steps / max(self._episodes, slots), self.horizon)
        if self._episodes >= slots:
            self.length = self._longest = max(self._longest, mean, 1)
            self._steps = self._episodes = 0
        else:
            self.length = max(self.length, mean)

    def _speed_up(self, slots: float) -> float:
        """The busiest worker sets the pace, and workers that compute share the cores."""
        even = slots / math.ceil(slots / max(self._workers, 1))
        return min(even, usable_cores() / max(self.timing.busy_share, 1e-9))


@runtime_checkable
class Paced(Protocol):
    """An algorithm whose defaults follow the budget of steps, and what a step costs."""

    def paced(self, spec: Spec, steps: float, step_seconds: Callable[[], float]) -> Any: ...


def paced(algorithm: Any, family: Family, budget: Budget, layout: Layout) -> Any:
    """The simulator's speed counts only under a limit of minutes, which is also the default. A run
    of so many steps is then the same on every machine."""

    def step_seconds() -> float:
        if (budget and not budget.minutes) or not family.has_instances or layout.ray is not None:
            return 0.0
        timing = _timed(family, layout, _PACING_SECONDS) or Timing(step=0.0)
        return timing.step + timing.reset / (timing.length or family.spec.horizon)

    if not isinstance(algorithm, Paced):
        return algorithm
    return algorithm.paced(family.spec, budget.steps or math.inf, step_seconds)


def _timed(family: Family, layout: Layout, patience: float) -> Timing | None:
    with activity.doing(f"timing {family.name}"):
        return layout.isolating().probed(time_episodes, family, patience)


def iteration_steps(plan: Plan, length: float, warm_up: bool) -> float:
    """If episodes last `length` steps."""
    whole = plan.tasks * plan.episodes * (plan.rows or (plan.rounds or plan.stages + 1) * length)
    usual = max(whole + plan.other_steps, plan.fewest_steps)
    return usual * (1 + warm_up * plan.warm_up_episodes * length / whole)


def contention() -> float:
    """How many times longer computing takes just now than on a core of its own."""
    start, busy = time.monotonic(), time.thread_time()
    while time.thread_time() - busy < _SPIN_SECONDS:
        pass
    return max((time.monotonic() - start) / _SPIN_SECONDS, 1)
