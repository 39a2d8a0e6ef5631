"""Limits of minutes, on a clock that moves only while a simulator sleeps."""

import re
import time
from pathlib import Path

import pytest
from helpers import GOALS, SMALL, SMALL_FLAGS, assert_same, read_metrics
from sleepers import Sleeper

import quickstudy as qs
from quickstudy.cli import display
from quickstudy.cli.progress import training_progress
from quickstudy.core import activity
from quickstudy.runs.storage.config import Budget
from quickstudy.sampling import jax_setup

SLEEPER = Path(f"{Path(__file__).parents[1] / 'sleepers.py'}:Sleeper")
HERE = {"workers": 0, "num_envs": 64}
ITERATION_STEPS = 2 * 4 * 5 * 8  # rounds, tasks, episodes and steps


class Clock:
    now = 1.0

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "sleep", clock.sleep)
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock.now)
    monkeypatch.setattr(jax_setup, "_compile_clock", jax_setup._CompileClock())
    return clock


@pytest.fixture
def timed(cli, clock):
    def command(*parts):
        start = clock.now
        return cli(*parts), clock.now - start

    return command


def train(plant, options, algorithm=f"maml {SMALL_FLAGS} --num-envs 64"):
    name, _, sizes = algorithm.partition(" ")
    settings = " ".join(f"--env-arg {each}" for each in plant.split())
    return f"train {name}", SLEEPER, f"{GOALS} {sizes} {settings} --workers 0 --out run {options}"


def sleepers(horizon=None, **arguments):
    return qs.tasks(Sleeper, vary={"goal": qs.uniform(-1, 1)}, env_args=arguments, horizon=horizon)


def least_minutes(text):
    return float(re.search(r"would do is --minutes ([\d.]*\d)", str(text))[1])


@pytest.mark.parametrize("plant", ["step=0.01", "step=0.001 reset=0.05", "step=0.002 build=0.1"])
def test_the_whole_command_fills_its_minutes_and_the_last_iteration_is_validated(timed, plant):
    result, seconds = timed(*train(plant, "--minutes 2 --validate-every 5 --json"))
    assert result.json["tasks"] >= 5 and 96 < seconds <= 132
    lines = read_metrics("run")
    assert "validation_return" in lines[4] and "validation_return" in lines[-1]


def test_the_announced_cost_is_that_of_an_iteration(cli):
    result = cli(*train("step=0.05 reset=0.2 build=0.5", "--iterations 2"))
    # 320 steps, 40 resets, and 20 instances that are rebuilt for their new tasks.
    assert read_metrics("run")[1]["environment_seconds"] == pytest.approx(16 + 8 + 10)
    assert "An iteration will take about 34 s" in result.err and "320 steps" in result.err


@pytest.mark.parametrize(
    ("algorithm", "plant", "minutes"),
    [
        (f"maml {SMALL_FLAGS} --num-envs 64", "step=0.1", 0.1),
        (f"maml {SMALL_FLAGS} --num-envs 64", "step=0.001 reset=1.5", 1),
        ("ppo --num-envs 4 --rollout-steps 8 --horizon 1000", "step=0.02", 1),
    ],
)
def test_a_refusal_names_a_budget_that_is_accepted_and_kept(timed, algorithm, plant, minutes):
    refused, _ = timed(*train(plant, f"--minutes {minutes}", algorithm))
    assert refused.status == 2 and "--horizon" in refused.err and not Path("run").exists()
    least = least_minutes(refused.err)
    result, seconds = timed(*train(plant, f"--minutes {least} --json", algorithm))
    assert result.json["curve"] and 30 * least < seconds <= 66 * least


@pytest.mark.parametrize(
    ("algorithm", "words"),
    [
        ("rl2", "1,024 steps"),  # 64 trials of two episodes
        ("reptile", "9,600 steps"),  # three rounds of 20 episodes on 20 tasks, and no query
        ("sac", "1,000 steps"),
        ("pearl", "384 steps"),  # three episodes on 16 tasks
        ("pearl", "first takes 8.5 minutes more"),  # one on each of 64
    ],
)
def test_each_method_is_forecast_by_its_own_batch(cli, algorithm, words):
    refused = cli(*train("step=1", "--minutes 1", algorithm))
    assert refused.status == 2 and words in refused.err


def test_episodes_that_end_long_before_the_horizon_are_no_reason_to_refuse(timed):
    algorithm = "ppo --num-envs 4 --rollout-steps 8 --horizon 10000"
    result, seconds = timed(*train("step=0.05 length=60", "--minutes 1 --json", algorithm))
    assert result.json["curve"] and seconds <= 66


def test_an_iteration_whose_episodes_have_grown_is_dropped(timed):
    plant = "step=0.05 length=4 later_length=40 change_at=90"
    result, seconds = timed(*train(plant, "--minutes 2 --horizon 40 --json"))
    assert result.status == 0 and seconds <= 132
    assert {line["episode_length"] for line in read_metrics("run")[:-1]} == {4}
    assert qs.load("run", checkpoint="last").state.iteration == len(read_metrics("run"))


def test_episodes_that_outgrow_the_iterations_still_get_an_evaluation(timed):
    algorithm = "ppo --num-envs 4 --rollout-steps 8 --horizon 400 --validate-every 1000"
    result, seconds = timed(
        *train("step=0.025 length=4 change_at=30", "--minutes 1 --json", algorithm)
    )
    assert result.json["total_env_steps"] >= 800 and seconds <= 66


def test_an_evaluation_that_outlasts_the_minutes_is_left_to_eval(timed):
    plant = "step=0.05 length=2 change_at=40"
    result, seconds = timed(*train(plant, "--minutes 1 --horizon 400 --json"))
    assert result.json["curve"] == [] and "quickstudy eval run" in result.err and seconds <= 66


def test_a_first_iteration_that_outlasts_the_minutes_is_stopped(clock):
    tasks = sleepers(horizon=400, step=0.2, length=2, change_at=20)
    with pytest.raises(qs.RunError, match="No iteration ended"):
        qs.train(qs.MAML(**SMALL), tasks, minutes=1, out="run", **HERE)
    assert clock.now <= 67 and qs.resume("run", sleepers(), iterations=1).state.iteration == 1


def test_resuming_counts_the_whole_of_the_earlier_command(timed):
    timed(*train("step=0.03", "--minutes 1"))
    iterations = len(read_metrics("run"))
    again, seconds = timed("resume run")
    assert "already used" in again.err and seconds <= 66 and len(read_metrics("run")) == iterations

    refused, _ = timed("resume run --minutes 1.1")
    assert refused.status == 2 and least_minutes(refused.err) > 1.1
    result, seconds = timed("resume run --minutes 2")
    assert result.status == 0 and 45 < seconds <= 66 and len(read_metrics("run")) > iterations


def test_python_keeps_its_minutes_and_trains_as_it_would_without_them(clock):
    maml, tasks, start = qs.MAML(**SMALL), sleepers(step=0.02), clock.now
    limited = qs.train(maml, tasks, minutes=1, **HERE)
    assert 60 - 1.1 * 0.02 * ITERATION_STEPS <= clock.now - start <= 60
    counted = qs.train(maml, tasks, iterations=int(limited.state.iteration), **HERE)
    assert_same(limited.state, counted.state)
    with pytest.raises(qs.InputError, match="too short"):
        qs.train(maml, sleepers(step=0.5), minutes=1, **HERE)


def test_a_default_budget_is_never_refused(cli):
    assert cli(*train("step=2", "")).status == 0 and len(read_metrics("run")) == 1
    assert cli("resume run").status == 0


@pytest.mark.parametrize("plant", ["step=0.1", "step=0.01 reset=0.3 build=0.5"])
def test_a_study_keeps_the_minutes_that_its_refusal_names(timed, plant):
    settings = " ".join(f"--env-arg {each}" for each in plant.split())
    options = f"{GOALS} {settings} --give-reward --hidden-sizes 8 --iteration-steps 80 --workers 0"
    refused, waited = timed("study", SLEEPER, options, "--minutes 1 --out out")
    assert refused.status == 2 and waited < 10 and not Path("out").exists()
    least = least_minutes(refused.err)
    result, seconds = timed("study", SLEEPER, options, f"--minutes {least} --out out --json")
    assert result.json["methods"][0]["long_run"] and 20 * least < seconds <= 66 * least


def test_nested_and_concurrent_compilations_count_once():
    clock = jax_setup._CompileClock()
    for span in ((2, 3), (4, 5), (1, 6), (10, 12), (11, 14)):
        clock.note("/jax/core/compile/backend_compile_duration", *span)
    clock.note("/jax/other", 20, 30)
    assert clock.seconds == 5 + 4


def test_the_first_estimate_of_the_time_left_leaves_out_compiling(clock):
    with activity.doing("train") as root, training_progress(Budget(iterations=11)) as report:
        clock.sleep(32)
        jax_setup._compile_clock.note("/jax/core/compile/backend_compile_duration", 0, 30)
        report({"iteration": 1, "env_steps": 100, "seconds": 32.0, "return": 0.0})
        assert "50 steps/s  0:00:20 left" in display.status(root)[1]


def test_a_pipe_gets_a_line_every_ten_seconds_whatever_is_under_way(clock, capsys):
    with activity.doing("quickstudy check") as root:
        lines = display.Lines(root)
        for _ in range(10):
            clock.sleep(1), lines.draw()
        with activity.doing("iteration 1", expected_steps=500, deadline=clock.now + 10) as own:
            own.overdue = "too late"
            for _ in range(10):
                activity.advance(20), clock.sleep(1), lines.draw()
            assert not display.overdue(root)
            clock.sleep(2)
            assert display.overdue(root) == "too late"
    expected = ["quickstudy check: 5 s", "iteration 1: 100 of about 500 steps in 5 s"]
    assert capsys.readouterr().err.splitlines() == expected
