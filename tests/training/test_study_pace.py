"""When a study's jobs go on, by a clock that the test sets."""

import math
from types import SimpleNamespace

import pytest

from quickstudy.core.errors import InputError
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.studies import lockstep, measuring
from quickstudy.studies.comparison import Learner
from quickstudy.studies.lockstep import Status, Tuning

OURS, BLIND = (Learner(name, None, None, RunFolder(name)) for name in ("belief", "blind"))
TUNING = Tuning(SimpleNamespace(name="PI"), None, None, None, 0)


@pytest.fixture
def ask(monkeypatch):
    """Training ends at second 100, and the proof has no time kept for compiling."""
    now = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(lockstep, "time", now)
    pace = lockstep.Pace([OURS, BLIND, TUNING], 10_000, 100, 0, lambda: None)

    def ask(second, job, done):
        now.monotonic = lambda: second
        pace.note(job.name, done)
        return pace.answer(job, done)

    ask.pace = pace
    return ask


@pytest.mark.parametrize(
    ("done", "goes_on"),
    [
        (Status(400, seconds=9), True),
        (Status(400, seconds=11), False),
        (Status(400, seconds=1, compiling=13), False),
        (Status(10_000, seconds=1), False),
    ],
)
def test_belief_stops_in_time_for_the_controls(ask, done, goes_on):
    assert ask(70, OURS, done) is goes_on


def test_one_slow_iteration_does_not_end_it(ask):
    assert ask(10, OURS, Status(400, seconds=2)) and ask(70, OURS, Status(800, seconds=60))


def test_a_control_waits_for_belief_and_takes_a_quarter_of_its_steps_if_there_is_time(ask):
    assert ask(10, OURS, Status(400, seconds=1)) and ask(10, BLIND, Status(0)) is None
    assert ask(80, OURS, Status(4000, seconds=1)) is False and ask(80, BLIND, Status(0)) is None
    ask.pace.note_end("belief")
    assert ask(90, BLIND, Status(800)) is True and ask(91, BLIND, Status(1000)) is False
    assert ask(101, BLIND, Status(0)) is True and ask(102, BLIND, Status(400)) is False


def test_tuning_gets_beliefs_steps_and_more_while_there_is_time(ask):
    assert ask(99, OURS, Status(1200, seconds=1)) is False
    assert ask(99, TUNING, Status(5000, wants_more=True)) is True
    assert ask(101, TUNING, Status(5000, wants_more=True)) is False
    assert ask(101, TUNING, Status(1000)) is True


def test_the_wait_for_belief_is_no_part_of_a_controls_first_iteration(monkeypatch):
    """Or no second one would ever seem to fit in the time that is left."""
    clock, reported = SimpleNamespace(now=0), []

    def ask(status):
        clock.now += 0 if status.steps else 150
        reported.append(status.seconds)
        return False

    def train_control(control, callback):
        clock.now += 2
        callback({"env_steps": 400})

    monkeypatch.setattr(lockstep, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(lockstep, "train_control", train_control)
    with pytest.raises(lockstep.StopTraining):
        lockstep._work(BLIND._replace(role="non-adapting"), ask)
    assert reported == pytest.approx([0, 2])


def test_measurements_are_named_as_missing_if_they_fail_or_the_time_is_already_over():
    def refuse():
        raise InputError("It cannot run on.")

    done = []
    parts = {"the long run": refuse, "the jump": lambda: done.append(1)}
    assert measuring.measure_each(parts, math.inf) == {"the long run": "It cannot run on."}
    late = measuring.measure_each(parts, 0)
    assert done == [1] and [x[:18] for x in late.values()] == ["There was no time "] * 2
