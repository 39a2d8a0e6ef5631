import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, assert_same, differ, line_tasks, read_metrics, without_times
from simulators import Line
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import quickstudy as qs

MAML = qs.MAML(**SMALL)
HERE = {"workers": 0, "num_envs": 64}


def last_state(run):
    return qs.load(run, checkpoint="last").state


@pytest.mark.parametrize(
    ("cls", "family", "layout"),
    [
        (qs.MAML, lambda: qs.tasks("navigation"), {}),
        (qs.MetaSGD, line_tasks, {"workers": 2}),
        (qs.Reptile, line_tasks, HERE),
    ],
)
def test_resuming_is_exact(cls, family, layout):
    qs.train(cls(**SMALL), family(), iterations=6, out="whole", validate_every=3, **layout)
    qs.train(cls(**SMALL), family(), iterations=3, out="first half", validate_every=3, **layout)
    shutil.move("first half", "moved")
    qs.resume("moved", family(), iterations=6)
    assert_same(last_state("moved"), last_state("whole"))
    assert_same(qs.load("moved").state, qs.load("whole").state)
    assert without_times(read_metrics("moved")) == without_times(read_metrics("whole"))
    assert (np.diff([line["seconds"] for line in read_metrics("moved")]) > 0).all()


def test_seeds_differ_and_validation_does_not_disturb_training():
    for out, seed, every in (("a", 0, 1), ("b", 0, 99), ("c", 1, 99)):
        qs.train(MAML, line_tasks(), iterations=3, seed=seed, out=out, validate_every=every, **HERE)
    assert_same(last_state("a"), last_state("b"))
    assert differ(last_state("b"), last_state("c"))


def test_every_step_is_counted():
    tasks, lines = qs.tasks(Line, vary={"goal": qs.uniform(-1, 1)}), []

    def note(metrics):
        lines.append((metrics["env_steps"] + metrics["validation_steps"], Line.steps_taken))

    agent = qs.train(MAML, tasks, steps=900, validate_every=2, callback=note, **HERE)
    reported, counted = np.diff(lines, axis=0).T
    assert len(lines) == 3 and lines[0][0] == 2 * 4 * 5 * 8
    np.testing.assert_array_equal(reported, counted)
    Line.clear_counts()
    assert (
        qs.evaluate(agent, tasks, num_tasks=6, stages=2, **HERE).total_env_steps == Line.steps_taken
    )


def test_the_best_checkpoint_is_the_one_that_validated_best():
    wild = qs.Reptile(**SMALL, learning_rate=30, inner_lr=0.5)
    agent = qs.train(
        wild, line_tasks(), iterations=8, out="run", validate_every=1, keep_every=1, **HERE
    )
    best = max(read_metrics("run"), key=lambda line: line["validation_return"])["iteration"]
    assert best < 8
    assert_same(qs.load("run").state, qs.load("run", checkpoint=best).state)
    assert_same(agent.state, qs.load("run").state)
    assert_same(last_state("run"), qs.load("run", checkpoint=8).state)


def test_a_fast_simulators_budget_of_under_a_minute_stops_at_the_first_iteration_past_it():
    qs.train(MAML, line_tasks(), minutes=0.02, out="run", **HERE)
    seconds = [0, *(line["seconds"] for line in read_metrics("run"))]
    assert seconds[-2] < 1.2 <= seconds[-1]


def test_tensorboard_and_metrics_agree_after_going_back_to_a_checkpoint():
    qs.train(MAML, line_tasks(), iterations=4, out="run", keep_every=2, **HERE)
    expected = without_times(read_metrics("run"))
    shutil.copy("run/checkpoints/2.safetensors", "run/checkpoints/last.safetensors")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"iteration": 5, "env_st')
    qs.resume("run", line_tasks())

    assert without_times(read_metrics("run")) == expected
    events = EventAccumulator("run/tensorboard").Reload().Scalars("return")
    assert [event.step for event in events] == [line["env_steps"] for line in expected]
    assert [event.value for event in events] == pytest.approx([line["return"] for line in expected])
    assert {"return_before", "clipped_share"} < expected[0].keys() and "success" not in expected[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_saves_even_if_it_is_swallowed(number):
    def interrupt(metrics):
        if metrics["iteration"] == 3:
            with pytest.raises(KeyboardInterrupt):
                os.kill(os.getpid(), number)

    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        qs.train(MAML, line_tasks(), iterations=99, out="run", callback=interrupt, **HERE)
    assert last_state("run").iteration == len(read_metrics("run")) == 4
    assert signal.getsignal(number) is handler


def test_a_failure_keeps_every_finished_iteration():
    tasks = line_tasks("Faulty", fault="nan_obs", trigger="trigger")

    def arm(metrics):
        if metrics["iteration"] == 3:
            Path("trigger").touch()

    with pytest.raises(qs.RunError, match="step 7"):
        qs.train(MAML, tasks, iterations=9, out="run", callback=arm, **HERE)
    assert last_state("run").iteration == 3
    assert np.isfinite(last_state("run").normalizer.mean).all()


def test_a_diverged_update_is_never_saved():
    with pytest.raises(qs.RunError, match="NaN or infinity"), np.errstate(all="ignore"):
        qs.train(
            qs.Reptile(**SMALL, learning_rate=1e300), line_tasks(), iterations=3, out="run", **HERE
        )
    assert last_state("run").iteration == 0


def test_one_writer_at_a_time_and_no_overwriting():
    def intrude(metrics):
        with pytest.raises(qs.InputError, match="Another command"):
            qs.resume("run", line_tasks(), iterations=5)

    qs.train(MAML, line_tasks(), iterations=1, out="run", callback=intrude, **HERE)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(qs.InputError, match="never overwritten"):
        qs.train(MAML, line_tasks(), iterations=1, out="run", **HERE)
    assert before == {path: path.read_bytes() for path in before}


def test_a_run_killed_before_its_first_checkpoint_starts_again_but_a_gutted_one_does_not():
    qs.train(MAML, line_tasks(), iterations=2, out="run", **HERE)
    expected = last_state("run")
    shutil.rmtree("run/checkpoints")
    with pytest.raises(qs.InputError, match="no checkpoint"):
        qs.resume("run", line_tasks())
    Path("run/metrics.jsonl").unlink()
    assert_same(qs.resume("run", line_tasks()).state, expected)


def test_resuming_on_other_tasks_measures_the_best_again():
    qs.train(MAML, line_tasks(), iterations=1, out="run", validate_every=1, **HERE)
    far = qs.tasks(Line, vary={"goal": qs.uniform(5, 6)})
    assert qs.resume("run", far, iterations=6).state.iteration > 1
