"""`adapts`, the worst case, limits, the long run and baselines."""

from pathlib import Path
from typing import NamedTuple

import helpers
import numpy as np
import pytest
from proof_plants import (
    Broken,
    Echo,
    Freezes,
    Push,
    Scheduled,
    Stops,
    Trips,
    proportional,
    steady,
    too_strong,
)

import quickstudy as qs
from quickstudy.belief.trials import Steps, row_chances
from quickstudy.learning.actors import RandomActor
from quickstudy.plants.checks.check import check
from quickstudy.proof.held_out import Fixed
from quickstudy.report.learning import History
from quickstudy.runs.storage.config import Progress
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import run_key

HERE = {"workers": 0}
GAIN, SIGN = {"gain": "uniform(1,2)"}, {"sign": "choice(-1.0,1.0)"}


class Proportional(NamedTuple):
    kp: object

    def initial_memory(self):
        return None

    def act(self, memory, percept, key):
        return (-self.kp * percept.obs[:1]).clip(-1, 1), None, {}


class Learns(Fixed):
    """It finds the motor's sign. Or else it only gets stronger, on any task, as training does."""

    def __init__(self, finds_sign):
        object.__setattr__(self, "finds_sign", finds_sign)

    def plan(self, spec):
        return qs.Plan(tasks=4, episodes=1, stages=1)

    def adapt(self, state, collect, tasks, key):
        gains = [task["sign"] if self.finds_sign else 1.0 for task in tasks]
        return Proportional(qs.PerTask(np.float32(gains)))


def agent_on(family, actor=None, algorithm=None):
    agent = helpers.agent_on(family, actor or Proportional(np.float32(0)))
    return qs.Agent(algorithm, agent._config, agent._checkpoint) if algorithm else agent


def test_a_gain_that_any_task_would_give_is_no_adaptation():
    family = qs.tasks(Push, vary={"gain": "uniform(0.5,0.5001)"})
    found = qs.evaluate(agent_on(family, None, Learns(False)), family, num_tasks=9, **HERE)
    assert found.gain.low > 1 and found.swap_gain.mean == 0 and found.adapts is False
    assert "no evidence" in str(found) and "Adapting gained" not in str(found)


def test_adapting_to_the_task_shows_in_the_swap():
    family = qs.tasks(Push, vary=SIGN)
    found = qs.evaluate(agent_on(family, None, Learns(True)), family, num_tasks=21, **HERE)
    assert found.adapts and found.swap_gain.max > 30 and found.swap_gain.min == 0
    alone = qs.evaluate(agent_on(family), family, num_tasks=4, **HERE)
    assert alone.adapts is None and alone.to_dict()["swap_gain"] is None


def test_the_worst_tasks_and_the_limits_are_those_of_the_episodes():
    family = qs.tasks(Echo, vary={"derived": "uniform(1,2)", **GAIN})
    limits = ["obs[0]<=1.5", "info.steps<6", "info.last <= 0.5", "action[0]>=-2"]
    found = qs.evaluate(agent_on(family), family, num_tasks=40, episodes=1, limit=limits, **HERE)
    with qs.Sampler(family) as sampler:
        tasks = sampler.draw(40, run_key(0, "evaluate", 0), "test")
    lowest = sorted(task["derived"] for task in tasks)
    assert found.curve[0].worst == pytest.approx(12 * np.mean(lowest[:2]))
    assert [each["task"]["derived"] for each in found.worst_tasks] == lowest[:5]
    above = np.mean([task["gain"] > 1.5 for task in tasks])
    assert [each.mean for each in found.limits.values()] == [above, 1, 1, 0]
    assert found.limits["action[0]>=-2"].high > 0.05


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("obs[0]", "not of the form"),
        ("obs[0]<=nan", "not of the form"),
        ("obs[3]<1", "from 0 to 2"),
        ("info.step<1", "Did you mean steps"),
        ("info.last>=1", "in the info of every step"),
    ],
)
def test_a_limit_that_cannot_be_checked_is_refused(limit, message):
    with pytest.raises(qs.InputError, match=message):
        qs.evaluate(agent_on(qs.tasks(Echo)), qs.tasks(Echo), limit=limit, **HERE)


def test_a_long_run_goes_past_the_limit_or_names_the_simulator():
    family = qs.tasks(Echo, vary=GAIN)
    agent = agent_on(family, RandomActor(family.spec))
    found = qs.evaluate(agent, family, num_tasks=20, episodes=1, run_for=300, **HERE).long_run
    assert found.reward == [2.0] * 10 and found.ended == 0
    assert found.action_change == pytest.approx([1 / 3] * 10, abs=0.04)  # of two uniform draws
    with pytest.raises(qs.InputError, match=r"Stops cannot run on: .* after 6 steps"):
        qs.evaluate(agent, qs.tasks(Stops, vary=GAIN), num_tasks=4, run_for=60, **HERE)
    with pytest.raises(qs.InputError, match="Freezes cannot run on: after 6 steps it stands still"):
        qs.evaluate(agent, qs.tasks(Freezes, vary=GAIN), num_tasks=4, run_for=60, **HERE)


@pytest.mark.parametrize("env", [Push, "navigation", "cheetah-vel"])
def test_a_baseline_meets_the_very_same_episodes(env):
    family = qs.tasks(env, horizon=5, sensor_noise=0.1, vary=SIGN if env is Push else {})
    action = family.spec.action

    class Same(Proportional):
        def act(self, memory, percept, key):
            return np.ones(action.size, "f4") * super().act(memory, percept, key)[0], None, {}

    def same(observation):
        return action.legal(np.full((1, action.size), np.clip(-observation[0], -1, 1)))[0]

    agent = agent_on(family, Same(np.float32(1)))
    found = qs.evaluate(agent, family, num_tasks=4, episodes=2, baseline=same, run_for=10, **HERE)
    assert max(-found.versus["same"].min, found.versus["same"].max) < 1e-4
    assert found.curve[0].returns.std > 0.01
    assert found.baselines[0].long_run.reward == pytest.approx(found.long_run.reward, abs=1e-3)


def test_a_baseline_is_called_as_a_control_loop_would():
    calls = []

    class Logged:
        def reset(self):
            calls.append("reset")

        def act(self, observation):
            calls.append("act")
            return 0

        def observe(self, reward, done):
            calls.append((reward, done))

    family = qs.tasks(Echo)
    qs.evaluate(agent_on(family), family, episodes=1, baseline=Logged, **HERE)
    assert calls[-13:] == ["reset", *["act", (2, False)] * 5, "act", (2, True)]


def test_tuning_finds_the_deadbeat_gain_with_at_least_the_learners_steps():
    family = qs.tasks(Push, vary={"gain": "uniform(1.99,2.01)"})
    agent = agent_on(family)
    progress = Progress(env_steps=9000)
    agent._checkpoint = agent._checkpoint._replace(progress=progress)
    tuned = {"baseline": proportional, "baseline_arg": {"kp": "loguniform(0.001,3)"}}
    found = qs.evaluate(agent, family, num_tasks=8, **tuned, **HERE)
    assert found.baselines[0].arguments["kp"] == pytest.approx(0.5, rel=0.05)
    assert found.baselines[0].trained_steps >= 9000 and "clearly below proportional" in str(found)


def test_tuning_stops_short_of_an_edge_that_few_tasks_show():
    """The best effort is the lowest limit. Past it, a unit more earns 1 and costs 5 on average."""
    tuned, losses = {"baseline": steady, "baseline_arg": {"effort": "uniform(0,2)"}}, []
    for lowest in np.linspace(0.1, 0.9, 21):
        family = qs.tasks(Trips, vary={"limit": f"uniform({lowest},{lowest + 1})"})
        found = qs.evaluate(agent_on(family), family, num_tasks=4, **tuned, **HERE)
        excess = found.baselines[0].arguments["effort"] - lowest
        losses.append(max(4 * excess, -excess))
    assert np.mean(losses) < 0.25


@pytest.mark.parametrize(
    ("baseline", "arguments", "error", "message"),
    [
        (Broken, {}, qs.RunError, r"(?s)Broken\(\) failed to act.*proof_plants.*ZeroDivision"),
        (too_strong, {}, qs.RunError, r"proof_plants.py, line .* illegal action \[3.0\].*clip it"),
        (lambda x: [np.nan], {}, qs.RunError, "1 finite number"),
        (lambda x, kp: 0, {}, qs.InputError, "needs kp"),
        (proportional, {"kpp": 1}, qs.InputError, "Did you mean kp"),
        (proportional, {"kp": "scale(1,2)"}, qs.InputError, "To tune kp"),
        (Path, {}, qs.InputError, "a method act"),
        (None, {"kp": 1}, qs.InputError, "needs a --baseline"),
    ],
)
def test_a_faulty_baseline_gets_one_message(baseline, arguments, error, message):
    family = qs.tasks(Push)
    with pytest.raises(error, match=message):
        qs.evaluate(agent_on(family), family, baseline=baseline, baseline_arg=arguments, **HERE)


def test_check_finds_a_scenario_that_could_be_learned_by_heart():
    def seeding(env):
        return check(qs.tasks(env, vary=GAIN), Layout(0))["findings"][1]["message"]

    assert "same start. Every episode has the same schedule of obs[2]." in seeding(Scheduled)
    assert "by heart" not in seeding(Echo)


@pytest.mark.parametrize(
    ("returns", "is_climbing"),
    [([-9, -7, -8, -5], True), (np.arange(40.0), True), (np.minimum(np.arange(40.0), 12), False)],
)
def test_a_run_that_is_still_climbing_is_called_undertrained(returns, is_climbing):
    history = History([{"iteration": n, "return": x} for n, x in enumerate(returns, 1)], 0)
    assert bool(history.climbing()) == is_climbing


def test_the_worst_case_weights_tasks_and_not_luck():
    rng = np.random.default_rng(0)
    task = rng.uniform(-1, 1, (4000, 1))
    steps = Steps(*[None] * 3, rng.normal(size=4000) - 3 * task[:, 0] ** 2, None, task, None, None)
    chances = row_chances(steps, 4000, 0.1)
    assert chances.sum() == pytest.approx(1) and chances.min() == pytest.approx(0.5 / 4000)
    assert chances[np.abs(task[:, 0]) > 0.85].sum() == pytest.approx(0.575, abs=0.01)
