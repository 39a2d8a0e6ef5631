"""Share a study's minutes between training and proof."""

import json
import math
import time
from collections.abc import Sequence

from quickstudy.belief.algorithm import Belief
from quickstudy.belief.trials import Schedule
from quickstudy.core import activity
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.files import read_json, write_atomically
from quickstudy.core.machine import usable_cores
from quickstudy.plants.checks.timing import time_episodes
from quickstudy.proof.baselines.baseline import Baseline
from quickstudy.runs.forecast import contention
from quickstudy.runs.storage.folder import STUDY_FILE, RunFolder
from quickstudy.sampling.layout import Layout

TASKS = (100, 80, 60, 40, 20, 10, 5)  # to score, by the time that there is

_SHORTEST_SECONDS = 60.0  # under this, starting and compiling alone could take it all
_FIXED_SECONDS = 18.0  # of the proof: compiling, exporting and the page
_COMPILING_SHARE = 0.7  # what that takes on a slow machine, of the time that belief compiled for
_OVERHEAD_SECONDS = 3e-5  # of a step, outside the simulator
_UPDATE_SECONDS, _SLOW_STEP_SECONDS = 3e-3, 2e-3
_PROOF_SHARE, _TIMING_SECONDS = 0.3, 0.5
_FEWEST_ASIDE, _MOST_ASIDE = 5, 20  # tasks, in each measurement besides the comparison
# For each task, without a baseline's: of the comparison, and of those measurements together.
_SCORED_EPISODES, _EPISODES_ASIDE = 6, 46


class Clock:
    """Minutes are a total for the folder, so a study that is repeated takes only the rest.

    `training_ends` is when to begin no more iterations, and `ends` when all should be done. Only
    the comparison may go on until the `last_moment`.
    """

    def __init__(
        self,
        minutes: float | None,
        started: float,
        family: Family,
        layout: Layout,
        belief: Belief,
        baselines: Sequence[Baseline],
    ) -> None:
        """It times the simulator, so that too few minutes are refused before any other check."""
        self._minutes, self._started, self._spent = minutes, started, 0.0
        self._baselines = len(baselines)
        self._scored_episodes = _SCORED_EPISODES + len(baselines)
        self._episodes_aside = _EPISODES_ASIDE * (1 + len(baselines) / 2)
        self._contention, self._step, self._start = 1.0, 2 * _OVERHEAD_SECONDS, 0.0
        self.training_ends = self.tuning_ends = self.ends = self.last_moment = math.inf
        if minutes is not None and family.has_instances:
            self._time(family, layout)
        self._spec, self._belief = family.spec, belief
        if minutes is not None:
            self._contention = contention()
            self.require_enough()

    def start(self, folder: RunFolder) -> None:
        self._file = folder.path / STUDY_FILE
        recorded = read_json(self._file) if self._file.exists() else {"seconds": 0}
        if not (isinstance(recorded, dict) and isinstance(recorded.get("seconds"), int | float)):
            raise InputError(f"{self._file} is damaged: it lacks its seconds. Delete it.")
        self._spent = recorded["seconds"]
        self._write(self._spent)
        if self._minutes is not None:
            total = 60 * self._minutes
            proof = self._proof(self._tasks_within(_PROOF_SHARE * total))
            self.training_ends = self._started + total - self._spent - min(proof, total / 2)
            # Proof that was cut off begins again, so it needs its whole time again.
            left = max(total - self._spent, 1.5 * proof)
            self.ends = self._started + max(min(left, total), _SHORTEST_SECONDS)
            self.tuning_ends = self.training_ends + (self.ends - self.training_ends) / 3
            self.last_moment = self.ends + max(total, _SHORTEST_SECONDS) / 20

    def note(self) -> None:
        self._write(self._spent + time.monotonic() - self._started)

    def note_trained(self, by_time: bool) -> None:
        """If the minutes ended it, the same minutes train no further."""
        if by_time and self._minutes is not None:
            self._write(max(self._spent, 60 * self._minutes))

    def more_for_proof(self, compiling: float) -> float:
        """The seconds that it needs beyond those kept for it, if belief compiled for so long."""
        return max(_COMPILING_SHARE * compiling - self._contention * _FIXED_SECONDS, 0)

    def tasks(self) -> int:
        """The most that there is time for."""
        return self._tasks_within(self.ends - time.monotonic())

    def tasks_aside(self, scored: int, scoring_seconds: float) -> int:
        """For each picture, at the pace at which so many tasks were scored."""
        left = self.ends - time.monotonic() - self._contention * _FIXED_SECONDS / 2
        episode = max(scoring_seconds, 1e-3) / scored / self._scored_episodes
        affordable = left / (episode * self._episodes_aside)
        return int(max(min(affordable, scored // 5, _MOST_ASIDE), _FEWEST_ASIDE))

    def episode_seconds(self) -> float:
        return self._contention * (self._spec.horizon * self._step + self._start)

    def _tasks_within(self, seconds: float) -> int:
        enough = (n for n in TASKS if self._proof(n) <= max(seconds, self._proof(0) * 1.25))
        return next(enough, TASKS[-1])

    def _proof(self, tasks: int) -> float:
        episodes = tasks * (self._scored_episodes + self._episodes_aside / 5)
        return self._contention * _FIXED_SECONDS + episodes * self.episode_seconds()

    def require_enough(self) -> None:
        if self._minutes is None:
            return
        schedule = Schedule.of(self._belief.iteration_steps, self._spec.horizon)
        plan, learners = self._belief.plan(self._spec), 3 + self._baselines
        rounds = 1 + plan.warm_up_episodes / (plan.tasks * plan.rounds)
        episodes = rounds * (schedule.trials * schedule.quota + schedule.short_trials)
        steps = rounds * (schedule.trials * schedule.rows + schedule.short_steps)
        update = _UPDATE_SECONDS / min(usable_cores(), learners)
        first = learners * (steps * (self._step + update) + episodes * self._start)
        needed = time.monotonic() - self._started + first + self._proof(TASKS[-1])
        is_slow = first + self._proof(TASKS[-1]) - self._proof(0) > _FIXED_SECONDS
        if needed > max(60 * self._minutes, _SHORTEST_SECONDS) and is_slow:
            raise InputError(
                f"--minutes {self._minutes:g} is too short: the first iteration of each learner "
                f"takes about {activity.in_words(first)} in all, at "
                f"{activity.in_words(self.episode_seconds())} an episode. With the proof, the "
                f"least that would do is --minutes {math.ceil(1.3 * needed / 60)}."
            )

    def _time(self, family: Family, layout: Layout) -> None:
        with activity.doing(f"timing {family.name}"):
            timing = layout.isolating().probed(time_episodes, family.plain, _TIMING_SECONDS)
        if timing is not None:  # only a slow simulator gains more from workers than they cost
            start = timing.reset + timing.assign
            is_slow = timing.step + start / family.spec.horizon > _SLOW_STEP_SECONDS
            speed_up = min(usable_cores(), 4) ** 0.7 if is_slow else 1
            self._step, self._start = _OVERHEAD_SECONDS + timing.step / speed_up, start / speed_up

    def _write(self, seconds: float) -> None:
        text = json.dumps({"format_version": 1, "seconds": seconds})
        write_atomically(self._file, f"{text}\n".encode())
