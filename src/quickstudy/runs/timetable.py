"""Fit a whole command into its minutes, or refuse it at the start.

Forecasts decide what is begun, and deadlines stop what they got wrong. Neither changes what an
iteration computes, so a run that ends by its iterations or steps is the same with or without them.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from quickstudy.core import activity, watchdog
from quickstudy.core.activity import OutOfTime, in_words
from quickstudy.core.errors import InputError, RunError
from quickstudy.core.family import Family
from quickstudy.core.options import flag
from quickstudy.core.protocols import Algorithm
from quickstudy.learning.registry import capabilities_of
from quickstudy.plants.checks.timing import Timing, time_episodes
from quickstudy.runs.closing_sizes import Size, closing_sizes, fewest_closing
from quickstudy.runs.forecast import Forecast, Measured, contention
from quickstudy.runs.scoring import episodes_of_a_skill, scoring_batch, validation_episodes
from quickstudy.runs.storage.config import Config, Progress, limits_minutes
from quickstudy.sampling.jax_setup import compile_seconds
from quickstudy.sampling.process import call_isolated

Scores = TypeVar("Scores", bound=Any)  # with `tasks`, `episodes` and `total_env_steps`

_SHORTEST_KEPT_SECONDS = 60.0  # under this, starting and compiling alone could take it all
_HOPELESS_SECONDS = 10.0
_SLOW_STEP_SECONDS = 5e-4  # with its share of resets and builds
_COMPILE_SECONDS = 10.0
_CLOSING_START_SECONDS = 3.0
_STOP_SECONDS, _EXIT_SECONDS = 2.0, 1.0  # to stop busy workers, and to save and leave
_SLIGHT_SECONDS = 1.0
_MARGIN = 1.1  # on the next iteration, which is wasted if it has to be stopped
_CLOSING_SHARE, _MOST_CLOSING_SHARE = 0.1, 0.4
_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 2.0, 10.0
_SIZE_OPTIONS = (
    "meta_batch_size",
    "fast_batch_size",
    "trial_episodes",
    "train_tasks",
    "batch_episodes",
    "rollout_steps",
    "iteration_steps",
)


class Timetable:
    """Make it as the command begins. Until it is drawn up, it allows everything.

    `asked` says that a limit of minutes is the user's own even if the budget equals the default,
    and `closes` that an evaluation follows.
    """

    def __init__(self, *, asked: bool = False, closes: bool = False) -> None:
        self._asked, self._closes = asked, closes
        self._started, self._compiled_before = activity.command_started(), compile_seconds()
        self._forecast: Forecast | None = None
        self._worker_seconds = 0.0  # to start one
        self._validation_correction = self._contention = 1.0
        self._iterations = 0  # of this command
        self._end = self._limit = self._last_moment = math.inf

    def draw_up(
        self, algorithm: Algorithm[Any], config: Config, family: Family, progress: Progress
    ) -> None:
        """Say what an iteration will cost, and refuse minutes that cannot hold one."""
        asked = self._asked or limits_minutes(config.budget, algorithm.plan(config.spec))
        minutes = config.budget.minutes if asked else None
        if minutes is None and not activity.has_listener():
            return
        self._algorithm, self._config, self._family = algorithm, config, family
        self._progress = progress
        self._spent = 60 * progress.minutes
        is_over = config.budget.share_used(progress) >= 1
        if is_over and minutes is None:
            return

        timing = self._time(_PATIENCE_SECONDS)
        if minutes is not None:
            # A first iteration is always tried, and a run that is over still has its evaluation.
            left = 60 * minutes - (0 if is_over or not progress.iteration else self._spent)
            self._spent = 60 * minutes - left
            self._contention = contention()
            if timing and not is_over:
                self._require_enough(minutes, left)
            self._bind(minutes, left, timed=timing is not None)
        if timing and not is_over:
            activity.tell(self._cost_in_words())

    def seconds_left(self) -> float | None:
        return max(self._end - time.monotonic(), 0) if self._is_bound else None

    @contextmanager
    def training(self, text: str, *, is_iteration: bool = False) -> Iterator[None]:
        """Around an iteration or a validation, which raises OutOfTime if it runs too long."""
        deadline, forecast = self._last_moment, self._forecast
        if self._is_bound and self._iterations:
            deadline = self._limit - self._least_closing()
            # One compiled update follows the last step, and cannot be stopped.
            if is_iteration and not self._known.plan.replay_bytes:
                deadline -= self._known.update()
        steps = forecast.steps(self._warms_up) if forecast and is_iteration else 0
        with activity.doing(text, expected_steps=steps, deadline=deadline) as own:
            if self._is_bound and not self._iterations:
                own.overdue = self._too_short()
            yield

    def record_iteration(self, measured: Measured) -> None:
        if self._forecast is not None:
            start = (
                0 if self._iterations else min(self._worker_seconds, measured.sampling_seconds / 2)
            )
            measured = measured._replace(
                seconds=measured.seconds - start, sampling_seconds=measured.sampling_seconds - start
            )
            self._forecast.record(measured, self._warms_up)
        self._iterations += 1

    def record_validation(self, seconds: float) -> None:
        if self._is_bound and self._iterations:
            self._validation_correction *= max(seconds, 1e-6) / self._validation()

    def has_room(self, progress: Progress, validations: int) -> bool:
        """For another iteration and these validations, before the closing evaluation."""
        if not self._is_bound:
            return True
        closing = self._least_closing()
        if self._closes:
            usual = self._closing(next(self._closing_sizes(progress.iteration)))
            closing = max(
                closing,
                min(usual, self._closing_start() + _CLOSING_SHARE * (self._end - self._started)),
            )
        needed = _MARGIN * self._known.iteration() + validations * self._validation() + closing
        return time.monotonic() + needed <= self._end

    def charged(self, progress: Progress, *, ends: bool) -> Progress:
        """With all the command's time so far or, if it `ends` for lack of time, all that it had."""
        if not self._is_bound:
            return progress
        total = self._spent + time.monotonic() - self._started
        if ends:  # and a little more, which no rounding can undo
            total = max(total, 60 * (self._config.budget.minutes or 0) + 1e-3)
        return dataclasses.replace(progress, overhead_seconds=total - progress.seconds)

    def cut_short(self, progress: Progress) -> Progress:
        """After an iteration ran out of time."""
        if not self._iterations:
            raise RunError(self._too_short())
        return self.charged(progress, ends=True)

    def closing(self, evaluate: Callable[[Size | None], Scores], iterations: int) -> Scores | None:
        """The largest evaluation that there is time for, or without a limit the usual one."""
        if not self._is_bound:
            return evaluate(None)
        forecast, result = self._known, None
        with suppress(OutOfTime), activity.doing("closing", deadline=self._last_moment):
            wanted = self._affordable(iterations, growth=1.5)
            # Episodes that have grown may be far longer still, so a sure result comes first.
            sure = self._affordable(iterations, math.inf) if forecast.has_grown else wanted
            result = evaluate(sure)
            if sure != wanted:
                forecast.record_scoring(result.tasks, result.episodes, result.total_env_steps)
                wanted = self._affordable(iterations, growth=1.5)
                if _episodes(wanted) > _episodes(sure):
                    result = evaluate(wanted)
        return result

    @property
    def _is_bound(self) -> bool:
        return self._end < math.inf

    @property
    def _known(self) -> Forecast:
        assert self._forecast is not None
        return self._forecast

    @property
    def _warms_up(self) -> bool:
        return not self._iterations and not self._progress.iteration

    def _time(self, patience: float) -> Timing | None:
        family, layout, timing = self._family, self._config.layout, None
        if family.has_instances and layout.ray is None:
            with activity.doing(f"timing {family.name}") as own:
                if layout.workers:
                    timing = call_isolated(time_episodes, family, patience, timeout=layout.timeout)
                else:
                    with watchdog.Watched(family.name):
                        timing = time_episodes(family, patience)
                if timing and layout.workers:
                    self._worker_seconds = max(time.monotonic() - own.started - timing.seconds, 0)
        plan, progress = self._algorithm.plan(family.spec), self._progress
        workers, max_envs = (layout.workers or 0, layout.max_envs or 1) if timing else (0, 2**30)
        updates = getattr(self._algorithm, "updates_per_step", 0.0)
        self._forecast = forecast = Forecast(
            plan, family.spec.horizon, timing, workers, max_envs, updates
        )
        if progress.iteration and not plan.rows:  # a trained policy's episodes may be longer
            growth = progress.env_steps / progress.iteration / forecast.steps()
            forecast.length = min(forecast.length * max(growth, 1), forecast.horizon)
        return timing

    def _bind(self, minutes: float, left: float, timed: bool) -> None:
        """A fast simulator's budget of under a minute is one of training alone."""
        is_kept = 60 * minutes >= _SHORTEST_KEPT_SECONDS
        if is_kept or (timed and self._is_slow()):
            span = max(left, _SHORTEST_KEPT_SECONDS)
            slack = span / 10 - _STOP_SECONDS - self._contention * _EXIT_SECONDS
            self._limit = self._started + left + slack
            self._end = min(self._started + left, self._limit - _SLIGHT_SECONDS)
            self._last_moment = self._started + span + slack if is_kept else math.inf

    def _is_slow(self) -> bool:
        timing, length = self._known.timing, self._known.length
        return timing.step + (timing.reset + timing.assign / 2) / length > _SLOW_STEP_SECONDS

    def _fits(self, minutes: float, left: float) -> bool:
        if self._is_slow() and self._simulator_needs() > max(1.1 * left, _HOPELESS_SECONDS):
            return False
        is_kept = 60 * minutes >= _SHORTEST_KEPT_SECONDS
        return not is_kept or sum(self._needs()) <= max(left, _SHORTEST_KEPT_SECONDS)

    def _require_enough(self, minutes: float, left: float) -> None:
        forecast = self._known
        if not self._fits(minutes, left) and forecast.timing.length is None:
            # The horizon may be far beyond any episode's end, so wait for one that could still fit.
            episode = forecast.horizon * forecast.timing.step
            patience = min(left * episode / self._simulator_needs(), _MOST_PATIENCE_SECONDS)
            if patience > _PATIENCE_SECONDS:
                self._time(patience)
        if self._fits(minutes, left):
            return

        # With margins, so that the same command is accepted although its timings will differ.
        simulator, others = self._needs()
        ends_early = self._known.length < self._known.horizon
        least = self._spent + (1.4 if ends_early else 1.1) * simulator + 1.5 * others
        least += self._contention * (self._known.update(self._warms_up) + _COMPILE_SECONDS / 2)
        least = math.ceil(least / 6) / 10 if least < 600 else math.ceil(least / 60)
        sizes = [flag(name) for name in _SIZE_OPTIONS if hasattr(self._algorithm, name)]
        sizes += ["--num-envs"] * (self._known.plan.rows > 0) + ["--horizon"]
        spent = f", of which the run has used {self._spent / 60:.1f}," if self._spent else ""
        raise InputError(
            f"--minutes {minutes:g}{spent} is too short. {self._cost_in_words()} With starting"
            f"{' and the closing evaluation' * self._closes}, the least that would do is "
            f"--minutes {least:.12g}. Or raise --workers, or lower {', '.join(sizes)}."
        )

    def _needs(self) -> tuple[float, float]:
        """For one iteration: the seconds in the simulator, and all others, which vary more."""
        others = time.monotonic() - self._started + self._worker_seconds
        others += self._contention * (_COMPILE_SECONDS + self._known.update(self._warms_up))
        others += self._closes * self._closing_start()
        return self._simulator_needs(), others

    def _simulator_needs(self) -> float:
        forecast = self._known
        # A resumed run scores its best again, and then its last.
        validations = 0 if self._progress.best_return is None else 2
        seconds = forecast.opening() + forecast.sampling(self._warms_up)
        if self._closes:
            seconds += self._closing(fewest_closing(self._family)) - self._closing_start()
        return seconds + validations * self._validation()

    def _validation(self) -> float:
        tasks, forecast = self._config.run.validation_tasks or 1, self._known
        seconds = forecast.scoring(tasks, validation_episodes(forecast.plan), every_stage=False)
        return max(self._validation_correction * seconds, 1e-9)

    def _closing_sizes(self, iterations: int) -> Iterator[Size]:
        return closing_sizes(self._known.plan, self._family, iterations)

    def _affordable(self, iterations: int, growth: float) -> Size:
        """Its episodes take at most two thirds of their time, since an overrun loses them all."""
        start = self._closing_start()
        left = start + max((self._limit - time.monotonic() - start) * 2 / 3, _SLIGHT_SECONDS)
        sizes = list(self._closing_sizes(iterations))
        return next((each for each in sizes if self._closing(each, growth) <= left), sizes[-1])

    def _least_closing(self) -> float:
        """With room for episodes to grow as the policy learns."""
        if not self._closes:
            return 0.0
        seconds = self._closing(fewest_closing(self._family), growth=3)
        if self._known.has_grown:
            *_, smallest = self._closing_sizes(1)
            most = _MOST_CLOSING_SHARE * (self._end - self._started)
            seconds = max(seconds, min(1.2 * self._closing(smallest, math.inf), most))
        return seconds

    def _closing(self, options: Size, growth: float = 1) -> float:
        forecast, plan = self._known, self._known.plan
        tasks, episodes = options.tasks or 1, options.episodes or 1
        seconds = forecast.scoring(tasks, episodes, every_stage=True, growth=growth)
        algorithm: Any = self._algorithm
        if capabilities_of(type(algorithm)).learns_skills:
            each = episodes_of_a_skill(algorithm, tasks * episodes)
            seconds += algorithm.num_skills * forecast.scoring(
                each, 1, every_stage=True, growth=growth
            )
        slots = max(episodes, plan.episodes if plan.stages else 1)
        return (
            self._closing_start()
            + forecast.opening(min(tasks, scoring_batch(plan)), slots)
            + seconds
        )

    def _closing_start(self) -> float:
        """It has workers of its own, and compiles for its own shapes."""
        compiled = compile_seconds() - self._compiled_before
        return self._worker_seconds + max(compiled / 3, self._contention * _CLOSING_START_SECONDS)

    def _too_short(self) -> str:
        minutes = self._config.budget.minutes or 0
        return (
            f"No iteration ended within --minutes {minutes:g}: its steps, its update or compiling "
            "took longer than foreseen. Resume the run with more, such as --minutes "
            f"{3 * minutes:g}, or start one with a smaller batch or --horizon."
        )

    def _cost_in_words(self) -> str:
        forecast, timing, workers = self._known, self._known.timing, self._config.layout.workers
        where = f"in {workers} worker{'s' * (workers != 1)}" if workers else "in this process"
        parts = {"reset": timing.reset, "change of task": timing.assign}
        others = "".join(
            f", {in_words(x)} a {name}" for name, x in parts.items() if x > max(timing.step, 1e-3)
        )
        text = (
            f"An iteration will take about {in_words(forecast.sampling())} in {self._family.name}, "
            f"apart from its update: {forecast.steps():,.0f} steps {where}, at "
            f"{in_words(timing.step)} a step{others}"
        )
        if timing.length is None and not forecast.plan.rows:
            text += f", if episodes last all their {forecast.horizon:,} steps"
        extra = forecast.opening() + forecast.sampling(self._warms_up) - forecast.sampling()
        return text + (f". The first takes {in_words(extra)} more." if extra >= 1 else ".")


def _episodes(options: Size) -> int:
    return (options.tasks or 1) * (options.episodes or 1)
