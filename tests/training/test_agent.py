"""Evaluating, adapting and deploying an agent."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import SMALL, assert_same, differ, line_tasks, run_script
from scipy import stats
from simulators import ACTION_SPACES, Guess, Line, OldGym, Probe, box

import quickstudy as qs
from quickstudy.core.intervals import Estimate
from quickstudy.runs.scoring import closing_size

HERE = {"workers": 0, "num_envs": 64}


@pytest.fixture(scope="module")
def agent():
    algorithm = qs.MAML(**{**SMALL, "fast_batch_size": 20}, inner_lr=0.3)
    return qs.train(algorithm, line_tasks(), iterations=20, **HERE)


def final_position(controller, env):
    obs, _ = env.reset(seed=0)
    for step in range(8):
        obs, reward, *_ = env.step(controller.act(obs))
        controller.observe(reward, step == 7)
    return obs[0]


def test_adapting_to_a_live_system_gives_a_new_agent_that_suits_it(agent):
    before = jax.tree.map(np.array, agent.state)
    systems = [Line(goal=goal) for goal in (-0.8, 0.8)]
    Line.clear_counts()
    adapted = [agent.adapt(system, stages=2) for system in systems]
    assert (Line.built, Line.alive, Line.steps_taken) == (0, 0, 2 * 2 * 20 * 8)
    for each, system in zip(adapted, systems, strict=True):
        position = final_position(each.controller(deterministic=True), system)
        assert position / system.goal > 0.5
    assert_same(agent.state, before)


def test_adapting_in_two_calls_equals_one_even_through_a_folder(agent):
    agent.adapt(line_tasks(), 1, task={"goal": 0.5}, **HERE).save("once")
    twice = qs.load("once").adapt(line_tasks(), 1, task={"goal": 0.5}, **HERE)
    assert_same(twice.state, agent.adapt(line_tasks(), 2, task={"goal": 0.5}, **HERE).state)

    result = qs.evaluate(twice, line_tasks(), **HERE)
    assert (result.tasks, result.episodes, result.split) == (1, 100, "adapted")
    assert [stage.env_steps for stage in result.curve] == [2 * 20 * 8]


def test_evaluation_repeats_and_leaves_the_agent_alone(agent):
    before = jax.tree.map(np.array, agent.state)
    first, again, other = (
        qs.evaluate(agent, line_tasks(), num_tasks=10, stages=2, seed=seed, **HERE)
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert_same(agent.state, before)
    assert [(stage.stage, stage.env_steps) for stage in first.curve] == [(0, 0), (1, 160), (2, 320)]
    assert first.held_out and first.curve[0].success is None and "gained" in str(first)

    notebook = []
    first._repr_pretty_(SimpleNamespace(text=notebook.append), cycle=False)
    assert notebook == [str(first)]


def test_scoring_takes_the_likeliest_actions_and_still_explores_while_adapting(agent):
    tasks = qs.tasks(Line, vary={"goal": qs.choice(0.7)}, reset_seed=0)
    result = qs.evaluate(agent, tasks, num_tasks=1, **HERE)
    assert [stage.returns.std for stage in result.curve] == pytest.approx([0, 0], abs=1e-5)
    assert result.gain.mean > 1
    sampled = qs.evaluate(agent, tasks, num_tasks=1, deterministic=False, **HERE)
    assert sampled.curve[0].returns.std > 0.1


def test_an_inner_rate_of_zero_gives_no_gain_and_says_so():
    agent = qs.train(qs.MAML(**SMALL, inner_lr=0), line_tasks(), iterations=1, **HERE)
    result = qs.evaluate(agent, line_tasks(), num_tasks=8, **HERE)
    assert abs(result.gain.mean) < 1e-6 and "no gain" in str(result)


def test_held_out_is_judged_by_the_values_that_training_saw():
    tasks = qs.tasks(Line, vary={"goal": qs.choice(-1, 1)}, vary_ood={"goal": qs.choice(2, 3)})
    qs.train(qs.MAML(**SMALL), tasks, iterations=3, out="run", **HERE)
    held_out = [
        qs.evaluate(qs.load("run"), tasks, num_tasks=4, split=split, **HERE).held_out
        for split in ("train", "test", "ood")
    ]
    assert held_out == [False, False, True]


def test_success_counts_at_any_step_and_short_episodes_get_no_more_weight():
    # Probe succeeds at its second step, so an episode of one step fails.
    tasks = qs.tasks(Probe, vary={"task": qs.choice(1.0, 1.0, 1.0, 4.0)}, horizon=5)
    agent = qs.train(qs.MAML(**SMALL), tasks, iterations=1, **HERE)
    success = qs.evaluate(agent, tasks, num_tasks=400, stages=0, **HERE).curve[0].success
    assert (success.min, success.max) == (0, 1)
    assert success.low < 0.25 < success.high


def test_intervals_match_scipy():
    scores = np.random.default_rng(0).normal(size=(7, 5))
    for given, samples in ((scores, scores.mean(axis=1)), (scores[:1], scores[0])):
        found, expected = Estimate.of(given), stats.ttest_1samp(samples, 0).confidence_interval()
        assert (found.low, found.high) == pytest.approx(tuple(expected))
    assert Estimate.of(scores[:1, :1]).low is None


def test_the_closing_evaluation_costs_a_tenth_of_the_training_and_the_swap(agent):
    tasks = closing_size(agent.algorithm.plan(agent.spec), line_tasks(), iterations=100).tasks
    spent = qs.evaluate(agent, line_tasks(), num_tasks=tasks, **HERE).total_env_steps
    assert 0.08 < spent / (100 * 2 * 4 * 20 * 8) <= 0.15


def test_a_new_process_acts_as_this_one_does():
    agent = qs.train(qs.MAML(**SMALL), line_tasks(offset=1000.0), iterations=2, out="run", **HERE)
    assert agent.state.normalizer.mean == pytest.approx(1000, abs=1)
    controller = agent.controller(deterministic=True)
    actions = [controller.act([x]).item() for x in (999.5, 1000.5, 999.5)]
    assert actions[0] == actions[2] != actions[1]
    result = run_script(
        "import quickstudy as qs\nprint(qs.load('run').controller(True).act([999.5]).item())"
    )
    assert float(result.stdout) == actions[0], result.stderr


@pytest.mark.parametrize("kind", ACTION_SPACES)
def test_a_loaded_controller_gives_legal_and_varied_actions(kind):
    tasks = qs.tasks(Guess, env_args={"kind": kind}, vary={"side": qs.choice(0, 1)})
    qs.train(qs.MAML(**SMALL), tasks, iterations=1, out="run", **HERE)
    controller = qs.load("run").controller()
    actions = [controller.act(np.zeros(1)) for _ in range(30)]
    assert all(ACTION_SPACES[kind][0].contains(action) for action in actions)
    assert len({str(action) for action in actions}) > 2


def test_wrong_input_from_python_is_refused(agent):
    class Wider(Line):
        observation_space = box(2)

    for call, words in (
        (lambda: agent.controller().act([1, 2]), "expected shape"),
        (lambda: agent.controller().act([np.nan]), "NaN"),
        (lambda: agent.adapt(Wider()), "same spaces"),
        (lambda: qs.evaluate(agent, "navigation"), "qs.tasks"),
        (lambda: qs.train(qs.MAML, line_tasks()), r"MAML\(\)"),
        (lambda: qs.tasks(Line()), "lambda"),
        (lambda: qs.tasks(Line, vary={"goal": (1, 2)}), "uniform"),
    ):
        with pytest.raises(qs.InputError, match=words):
            call()


def test_a_live_system_may_speak_old_gym(agent):
    system = OldGym()
    system.reset_task(0.5)
    assert differ(agent.adapt(system).state.policy, agent.state.policy)


def test_every_public_name_loads():
    assert all(getattr(qs, name).__doc__ for name in qs.__all__)
    assert {"train", "tasks", "evaluate", "load", "Sampler", "uniform"} < set(dir(qs))


def test_another_simulator_keeps_its_own_step_limit(agent):
    class Longer(Line):
        max_episode_steps = 11

    Line.clear_counts()
    assert agent.adapt(Longer()).spec.horizon == 11 and Line.steps_taken == 20 * 11
