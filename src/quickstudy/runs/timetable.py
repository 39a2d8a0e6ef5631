"""Fit a whole command into its minutes, or refuse it at the start.

`train` and `study` each have one `Deadline` and one `Forecast`. Another iteration begins only if it
and a reserve for scoring are forecast to fit, and work that overruns is stopped at the deadline.
No iteration computes anything different, so a run that ends by its steps is unaffected.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from quickstudy.core import activity
from quickstudy.core.errors import InputError, RunError
from quickstudy.core.family import Family
from quickstudy.core.options import flag
from quickstudy.core.protocols import Algorithm
from quickstudy.learning.registry import capabilities_of
from quickstudy.runs import scoring
from quickstudy.runs.forecast import Forecast, contention
from quickstudy.runs.scoring import Size
from quickstudy.runs.storage.config import Config, Progress, limits_minutes
from quickstudy.sampling.jax_setup import compile_seconds

Scores = TypeVar("Scores", bound=Any)  # with `tasks`, `episodes` and `total_env_steps`

_SHORTEST_SECONDS = 60.0  # under this, starting and compiling alone could take it all
_HOPELESS_SECONDS = (
    10.0  # a command that needs less than this in the simulator is not refused for it
)
_COMPILE_SECONDS, _CLOSING_START_SECONDS = 10.0, 3.0
_MOST_TIMING_SECONDS = 10.0
_MARGIN = 1.1  # on the next iteration, which is wasted if it has to be stopped
_CLOSING_SHARE, _MOST_CLOSING_SHARE = 0.1, 0.4  # of the minutes, for the closing evaluation
_SIZE_OPTIONS = (
    "meta_batch_size",
    "fast_batch_size",
    "trial_episodes",
    "train_tasks",
    "batch_episodes",
    "rollout_steps",
    "iteration_steps",
)


class Deadline:
    """`minutes` are a total for the folder, of which earlier commands have `spent` some seconds.

    `end` is when the minutes run out. `latest` is the same, but at least a minute or `least`
    seconds after the start, so that scoring can finish. `cutoff` stops it a `grace` later.
    """

    def __init__(
        self, minutes: float | None, started: float, spent: float = 0.0, least: float = 0.0
    ) -> None:
        self.minutes, self.started, self.spent = minutes or math.inf, started, spent
        self.left = 60 * self.minutes - spent
        span = max(self.left, least, _SHORTEST_SECONDS)
        self.end, self.latest, self.grace = started + self.left, started + span, span / 20
        self.cutoff = self.latest + self.grace

    def used(self, ran_out: bool = False) -> float:
        """The seconds to record. All count if time `ran_out`, so that a repeat trains no more."""
        used = self.spent + time.monotonic() - self.started
        return max(used, 60 * self.minutes + 1e-3) if ran_out else used

    def fits(self, simulator: float, others: float) -> bool:
        """Whether there is room for so many more seconds in the simulator, and elsewhere."""
        if simulator > max(1.1 * self.left, _HOPELESS_SECONDS):
            return False
        needed = time.monotonic() - self.started + simulator + others
        return 60 * self.minutes < _SHORTEST_SECONDS or needed <= max(self.left, _SHORTEST_SECONDS)

    def refusal(self, simulator: float, others: float, cost: str, advice: str = "") -> InputError:
        """Suggests minutes with a margin, since the next command's timings will differ."""
        least = self.used() + 1.2 * simulator + 2 * others
        least = math.ceil(least / 6) / 10 if least < 600 else math.ceil(least / 60)
        spent = f", of which the run has used {self.spent / 60:.1f}," if self.spent else ""
        return InputError(
            f"--minutes {self.minutes:g}{spent} is too short. {cost}, the least that would do is "
            f"--minutes {least:.12g}.{advice}"
        )


class Timetable:
    """Keeps one run to its deadline. Create it as the command begins, and `start` it to train.

    `asked` says that the user gave the minutes, even if they equal the default. `closes` says that
    a closing evaluation follows the training.
    """

    _forecast: Forecast  # set by `start`, and always there if there is a deadline

    def __init__(self, *, asked: bool = False, closes: bool = False) -> None:
        self._asked, self._closes, self._compiled_before = asked, closes, compile_seconds()
        self._deadline = Deadline(None, activity.command_started())
        self._iterations = 0  # of this command
        self._expected_steps = self._measured_validation = 0.0

    def start(
        self, algorithm: Algorithm[Any], config: Config, family: Family, progress: Progress
    ) -> None:
        """Say what an iteration will cost, and refuse minutes that cannot hold one."""
        self._algorithm, self._config, self._family = algorithm, config, family
        self._progress, self._plan = progress, algorithm.plan(config.spec)
        asked = self._asked or limits_minutes(config.budget, self._plan)
        minutes = config.budget.minutes if asked else None
        is_over = config.budget.share_used(progress) >= 1
        if minutes is None and (is_over or not activity.has_listener()):
            return
        self._time_simulator()
        # A fast simulator's budget of under a minute counts the training alone.
        if minutes and (60 * minutes >= _SHORTEST_SECONDS or self._forecast.is_slow):
            # A first iteration is always tried, and a run that is over still has its evaluation.
            spent = 60 * progress.minutes if progress.iteration and not is_over else 0
            self._deadline = Deadline(minutes, self._deadline.started, spent)
            if 60 * minutes < _SHORTEST_SECONDS:
                self._deadline.cutoff = math.inf
            self._contention = contention()
            if self._forecast.is_timed and not is_over:
                self._require_enough()
        self._expected_steps = self._forecast.steps(self._warms_up)
        if self._forecast.is_timed and not is_over:
            activity.tell(self._forecast.in_words(self._warms_up))

    def seconds_left(self) -> float:
        return max(self._deadline.end - time.monotonic(), 0)

    @contextmanager
    def training(self, text: str, *, is_iteration: bool = False) -> Iterator[None]:
        """Around an iteration or a validation, which raises OutOfTime if it runs too long."""
        stop, steps = self._deadline.cutoff, self._expected_steps * is_iteration
        if self._has_deadline and self._iterations:
            stop = self._deadline.end + self._deadline.grace - self._least_reserve()
            # One compiled update follows the last step, and cannot be stopped.
            stop -= self._forecast.update() * (is_iteration and not self._plan.replay_bytes)
        began = time.monotonic() - compile_seconds()
        with activity.doing(text, expected_steps=steps, deadline=stop) as own:
            own.overdue = (
                self._no_iteration() if self._has_deadline and not self._iterations else ""
            )
            yield
        if not is_iteration and self._iterations:
            self._measured_validation = time.monotonic() - compile_seconds() - began

    def record_iteration(self, sampling: float, update: float, steps: int, episodes: int) -> None:
        if self._has_deadline:
            self._forecast.record(sampling, update, steps, episodes, self._warms_up)
        self._iterations, self._expected_steps = self._iterations + 1, steps

    def has_room(self, progress: Progress, validations: int) -> bool:
        """Whether another iteration and these validations fit before the closing evaluation."""
        if not self._has_deadline:
            return True
        usual = self._closing(scoring.closing_size(self._plan, self._family, progress.iteration))
        most = self._closing_start() + _CLOSING_SHARE * self._deadline.left
        reserve = max(self._least_reserve(), min(usual, most) * self._closes)
        iteration = _MARGIN * (self._forecast.sampling() + self._forecast.update())
        return iteration + validations * self._validation() + reserve <= self.seconds_left()

    def with_time_spent(self, progress: Progress, *, ran_out: bool) -> Progress:
        """The progress, with all the time that counts towards the minutes."""
        if not self._has_deadline:
            return progress
        if not self._iterations:
            raise RunError(self._no_iteration())
        return replace(progress, overhead_seconds=self._deadline.used(ran_out) - progress.seconds)

    def closing(self, evaluate: Callable[[Size], Scores], iterations: int) -> Scores | None:
        """The largest evaluation that there is time for, or None if even the least ran out."""
        sizes = list(scoring.closing_sizes(self._plan, self._family, iterations))
        if not self._has_deadline:
            return evaluate(sizes[0])
        forecast, plan, result = self._forecast, self._plan, None
        with (
            suppress(activity.OutOfTime),
            activity.doing("closing", deadline=self._deadline.cutoff),
        ):
            # If episodes have grown, first take a size that fits even at the full horizon.
            size = self._affordable(sizes, math.inf if forecast.has_grown else 1.5)
            result = evaluate(size)
            if forecast.has_grown:
                each = scoring.scored_rounds(plan) * result.episodes + plan.stages * plan.episodes
                forecast.length = max(forecast.length, result.total_env_steps / result.tasks / each)
                if math.prod(larger := self._affordable(sizes, 1.5)) > math.prod(size):
                    result = evaluate(larger)
        return result

    @property
    def _has_deadline(self) -> bool:
        return self._deadline.end < math.inf

    @property
    def _warms_up(self) -> bool:
        return not self._iterations and not self._progress.iteration

    def _time_simulator(self, *patience: float) -> None:
        forecast = Forecast(self._algorithm, self._family, self._config.layout, *patience)
        if self._progress.iteration and not self._plan.rows:  # trained episodes may be longer
            growth = self._progress.env_steps / self._progress.iteration / forecast.steps()
            forecast.length = min(forecast.length * max(growth, 1), forecast.horizon)
        self._forecast = forecast

    def _require_enough(self) -> None:
        deadline, forecast, (simulator, others) = self._deadline, self._forecast, self._needs()
        if not deadline.fits(simulator, others) and forecast.timing.length is None:
            # No timed episode ended, yet they may end well before the horizon. Time for longer.
            patience = deadline.left * forecast.horizon * forecast.timing.step / simulator
            if patience > forecast.timing.seconds:
                self._time_simulator(min(patience, _MOST_TIMING_SECONDS))
                forecast, (simulator, others) = self._forecast, self._needs()
        if not deadline.fits(simulator, others):
            sizes = [flag(name) for name in _SIZE_OPTIONS if hasattr(self._algorithm, name)]
            sizes += ["--num-envs"] * (self._plan.rows > 0) + ["--horizon"]
            cost = f"{forecast.in_words(self._warms_up)} With starting"
            cost += " and the closing evaluation" * self._closes
            if (
                forecast.length < forecast.horizon
            ):  # the few timed episodes may have been unusually short
                simulator *= 1.2
            advice = f" Or raise --workers, or lower {', '.join(sizes)}."
            raise deadline.refusal(simulator, others, cost, advice)

    def _needs(self) -> tuple[float, float]:
        """Seconds in the simulator and elsewhere, for one iteration and the smallest evaluation."""
        forecast = self._forecast
        simulator = forecast.opening() + forecast.sampling(self._warms_up)
        if self._progress.best_return is not None:  # a resumed run validates its best and its last
            simulator += 2 * self._validation()
        others = self._contention * (_COMPILE_SECONDS + forecast.update(self._warms_up))
        if self._closes:
            simulator += self._closing(scoring.fewest_closing(self._family)) - self._closing_start()
            others += self._closing_start()
        return simulator, others + forecast.worker_start

    def _validation(self) -> float:
        tasks, episodes = self._config.run.validation_tasks, scoring.validation_episodes(self._plan)
        return self._measured_validation or self._forecast.scoring(tasks or 1, episodes, rounds=1)

    def _affordable(self, sizes: list[Size], growth: float) -> Size:
        """The largest size that fits in two thirds of the time left. An overrun would lose it."""
        start, left = self._closing_start(), self._deadline.end - time.monotonic()
        room = start + max((left + self._deadline.grace - start) * 2 / 3, 1)
        return next((each for each in sizes if self._closing(each, growth) <= room), sizes[-1])

    def _least_reserve(self) -> float:
        """Seconds for the smallest closing evaluation, allowing for episodes that grow longer."""
        seconds = self._closing(scoring.fewest_closing(self._family), growth=3)
        if self._forecast.has_grown:
            *_, smallest = scoring.closing_sizes(self._plan, self._family, 1)
            most = _MOST_CLOSING_SHARE * self._deadline.left
            seconds = max(seconds, min(1.2 * self._closing(smallest, math.inf), most))
        return seconds * self._closes

    def _closing(self, size: Size, growth: float = 1) -> float:
        forecast, plan = self._forecast, self._plan
        seconds = forecast.scoring(*size, scoring.scored_rounds(plan), growth)
        if capabilities_of(type(self._algorithm)).learns_skills:
            each = scoring.episodes_of_a_skill(self._algorithm, math.prod(size))
            seconds += vars(self._algorithm)["num_skills"] * forecast.scoring(each, 1, 1, growth)
        slots = max(size.episodes, plan.episodes if plan.stages else 1)
        live = min(size.tasks, scoring.scoring_batch(plan)) * slots
        return self._closing_start() + forecast.opening(live) + seconds

    def _closing_start(self) -> float:
        """The closing evaluation starts workers of its own, and compiles for its own shapes."""
        compiling = (compile_seconds() - self._compiled_before) / 3
        return self._forecast.worker_start + max(
            compiling, self._contention * _CLOSING_START_SECONDS
        )

    def _no_iteration(self) -> str:
        return (
            f"No iteration ended within --minutes {self._deadline.minutes:g}: its steps, its "
            "update or compiling took longer than foreseen. Resume the run with more, such as "
            f"--minutes {3 * self._deadline.minutes:g}, or start one with a smaller batch or "
            "--horizon."
        )
