"""A result is not held out on tasks whose recordings the run has learned from."""

import pytest
from helpers import REPOSITORY, line_tasks
from simulators import Line

import quickstudy as qs
from quickstudy.extras.demos.episodes import task_of
from quickstudy.sampling.request import run_key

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
    tasks = qs.tasks("Pendulum-v1", vary={"g": qs.uniform(8, 12)}, horizon=5)
    logs = [qs.Episode(*each) for each in qs.read_episodes(SAMPLES / "format-1" / name)]
    for demos in (SAMPLES / "format-1" / name, logs):
        assert is_held_out(trained(CLONE, tasks, demos=demos), tasks=tasks) is None


def test_what_an_agent_has_adapted_to_is_not_held_out():
    agent = trained(qs.MAML(**NETWORK, meta_batch_size=2, fast_batch_size=2))
    with qs.Sampler(TASKS) as sampler:
        (scored,) = sampler.draw(1, run_key(0, "evaluate", 0), "test")

    def held_out(adapted, split="test"):
        return qs.evaluate(adapted, TASKS, num_tasks=4, episodes=1, split=split, workers=0).held_out

    elsewhere = agent.adapt(TASKS, task={"goal": 0.123})
    assert held_out(elsewhere) is True and held_out(elsewhere, None) is False
    assert held_out(there := agent.adapt(TASKS, task=scored)) is False
    assert held_out(there.adapt(TASKS, task={"goal": 0.123})) is None
    assert held_out(agent.adapt(Line())) is None
