"""A result is not held out on tasks whose recordings the run has learned from."""

import pytest
from helpers import REPOSITORY, line_tasks

import quickstudy as qs
from quickstudy.data.demos.task_marks import UNKNOWN_TASK, task_of

SAMPLES = REPOSITORY / "tests" / "samples"
NETWORK = {"hidden_sizes": (8,)}
STREAM = {**NETWORK, "num_envs": 8, "rollout_steps": 16}
CLONE = qs.BC(**NETWORK, updates=2)
TASKS = line_tasks()


def trained(algorithm, tasks=TASKS, **given):
    return qs.train(algorithm, tasks, iterations=1, workers=0, **given)


def is_held_out(agent, seed=0, tasks=TASKS):
    return qs.evaluate(agent, tasks, num_tasks=4, episodes=1, seed=seed, workers=0).held_out


@pytest.fixture
def record(cli):
    trained(qs.PPO(**STREAM), out="teacher")

    def to(out, flags=""):
        assert cli(f"demos record teacher --episodes 3 --workers 0 --out {out} {flags}").status == 0
        return out

    return to


def test_every_format_carries_its_tasks(record):
    for out in ("a.npz", "a.csv", "a.tsv", "a-v0"):
        clone = trained(CLONE, demos=record(out, "--split test"))
        assert not is_held_out(clone) and is_held_out(clone, seed=1)
    assert not is_held_out(trained(CLONE, demos=qs.read_episodes("a.csv")[1:]))


def test_the_test_tasks_are_not_recorded_unasked(record):
    usual, asked = (qs.read_episodes(x) for x in (record("a.npz"), record("b.npz", "--split test")))
    assert len(set(map(task_of, usual + asked))) == 6
    assert is_held_out(trained(CLONE, demos="a.npz"))


def test_seen_tasks_pass_on_to_a_resumed_run_and_to_one_started_from_it(record):
    trained(CLONE, demos=record("a.npz", "--split test"), out="clone")
    assert not is_held_out(qs.resume("clone", TASKS, iterations=2))
    started = trained(qs.PPO(**STREAM), init="clone")
    assert not is_held_out(started) and is_held_out(started, seed=1)
    assert not is_held_out(trained(qs.MCPO(**STREAM, recovery_steps=2), demos="a.npz"))


@pytest.mark.parametrize("name", ["demos.npz", "demos.csv", "demos-v0"])
def test_a_recording_that_names_no_tasks_could_be_of_any(name):
    assert set(map(task_of, qs.read_episodes(SAMPLES / "format-1" / name))) == {UNKNOWN_TASK}


def test_the_clone_of_such_a_recording_is_never_held_out():
    tasks = qs.tasks("Pendulum-v1", vary={"g": qs.uniform(8, 12)}, horizon=5)
    with pytest.warns(qs.QuickstudyWarning, match="does not say on which tasks"):
        clone = trained(CLONE, tasks, demos=SAMPLES / "format-1" / "demos.npz")
    assert not is_held_out(clone, seed=7, tasks=tasks)
    others = [qs.Episode(*each) for each in qs.read_episodes(SAMPLES / "format-1" / "demos.npz")]
    assert is_held_out(trained(CLONE, tasks, demos=others), tasks=tasks)
