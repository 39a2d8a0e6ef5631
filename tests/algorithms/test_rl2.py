import dataclasses
import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import GOALS, assert_same, differ, key, line_tasks, simulator
from simulators import Guess, Line, Paid

import quickstudy as qs
from quickstudy.learning.arrays import as_rows
from quickstudy.learning.distributions import log_prob_by_row
from quickstudy.methods.actor_critic import distributions
from quickstudy.methods.meta import rl2

ALGORITHM = qs.RL2(trial_episodes=3, meta_batch_size=32, memory_size=16, hidden_sizes=(16,))


@functools.cache
def agent():
    return qs.train(ALGORITHM, line_tasks(), iterations=60, workers=0, num_envs=32)


@pytest.fixture(scope="module")
def sampler():
    with qs.Sampler(line_tasks(), workers=0, num_envs=32) as opened:
        yield opened


def trials(sampler, actor, quota=3):
    rollout = sampler.episodes(actor, sampler.draw(32, key()), key(), slots=1, quota=quota)
    return as_rows(rollout._replace(memory=None))


def batch_of(rollout, gae_lambda=1):
    return rl2.trial_batch(agent().state, rollout, 0.9, gae_lambda)


@pytest.mark.learns("rl2")
def test_later_episodes_use_what_the_first_found():
    result = qs.evaluate(agent(), line_tasks(), num_tasks=64, workers=0)
    assert result.gain.low > 0 and result.curve[-1].returns.low > -2.5  # standing still scores -4
    assert [(each.stage, each.env_steps) for each in result.curve] == [(0, 0), (1, 8), (2, 16)]
    total = sum(each.returns.mean for each in result.curve)
    assert result.to_dict()["trial_return"]["mean"] == pytest.approx(total)


def test_it_learns_to_beat_thompson_sampling_on_a_bandit():
    algorithm = dataclasses.replace(
        ALGORITHM, trial_episodes=10, meta_batch_size=256, minibatch_trials=128, learning_rate=0.01
    )
    trained = qs.train(algorithm, qs.tasks("bandit"), iterations=60)
    result = qs.evaluate(trained, qs.tasks("bandit"), num_tasks=2560, episodes=1)
    assert 6.2 < result.trial_return.mean < 6.8  # Thompson scores 5.7, and the optimum 6.66
    assert result.curve[0].returns.low < 0.5 < result.curve[0].returns.high  # nothing leaks


def test_the_papers_gru_learns_a_small_bandit():
    algorithm = dataclasses.replace(
        ALGORITHM,
        memory="gru",
        trial_episodes=5,
        meta_batch_size=256,
        minibatch_trials=128,
        learning_rate=0.02,
    )
    tasks = qs.tasks("bandit", env_args={"arms": 2})
    result = qs.evaluate(
        qs.train(algorithm, tasks, iterations=50), tasks, num_tasks=2560, episodes=1
    )
    # A pull pays 1/2 to a policy that does not adapt, and 2/3 to one that knows the better arm.
    assert result.curve[0].returns.low < 0.5 and result.curve[-1].returns.low > 0.56


def test_a_comparison_from_before_the_choice_of_memory_goes_on(cli):
    options = "--steps 32 --seeds 1 --tasks 2 --episodes 1 --workers 0 --no-oracle --out both"
    command = ("compare rl2", simulator("Line"), GOALS, "--set rl2.meta_batch_size=2", options)
    assert cli(*command).status == 0
    file = Path("both/rl2/seed-0/config.json")
    config = json.loads(file.read_text())
    del config["options"]["memory"]
    file.write_text(json.dumps(config))
    assert cli(*command).status == 0
    assert cli(*command, "--set rl2.memory=gru").status != 0


def test_actions_with_several_parts_are_learned():
    tasks = qs.tasks(Guess, env_args={"kind": "multi_discrete"}, vary={"side": qs.choice(0, 1)})
    algorithm = dataclasses.replace(ALGORITHM, learning_rate=0.01)
    trained = qs.train(algorithm, tasks, iterations=60, workers=0)
    result = qs.evaluate(trained, tasks, num_tasks=32, episodes=1, workers=0)
    assert result.curve[-1].returns.mean > -0.3  # ignoring the task scores -0.5 at best


def test_the_previous_step_crosses_episode_ends_and_a_trial_starts_blank(sampler):
    rollout = trials(sampler, ALGORITHM.actor(agent().state))
    seen = rollout.extras
    assert not any(seen[name][:, 0].any() for name in ("obs", "action", "reward", "clock"))
    np.testing.assert_array_equal(seen["reward"][:, 1:, 0], rollout.reward[:, :-1])
    np.testing.assert_array_equal(seen["obs"][:, 1:], rollout.obs[:, :-1])
    np.testing.assert_array_equal(seen["action"][:, 1:], rollout.action[:, :-1].clip(-1, 1))
    np.testing.assert_allclose(seen["clock"][0], [(e / 3, t / 8) for e, t in np.ndindex(3, 8)])


def test_the_learner_sees_what_the_actor_saw(sampler):
    batch = batch_of(trials(sampler, ALGORITHM.actor(agent().state)))
    replayed = distributions(agent().state.learner.policy.parameters, batch)
    found = log_prob_by_row(replayed, batch.rows().action)
    np.testing.assert_allclose(found, batch.rows().log_prob, atol=1e-4)


def test_credit_runs_through_the_whole_trial_and_stops_at_its_end(sampler):
    rollout = trials(sampler, ALGORITHM.actor(agent().state))
    rollout = rollout._replace(valid=rollout.valid & (np.arange(24) < 20))
    rewards = np.where(rollout.valid, rollout.reward, 0)
    expected = [(rewards[:, t:] * 0.9 ** np.arange(24 - t)).sum(axis=1) for t in range(20)]
    np.testing.assert_allclose(batch_of(rollout).target[:, :20].T, expected, atol=1e-4)


def test_past_the_trained_trial_each_episode_starts_as_the_last_trained_one(sampler):
    actor = dataclasses.replace(ALGORITHM.actor(agent().state), records_state=True)
    beliefs = trials(sampler, actor, quota=5).extras
    assert beliefs["episode"][0, ::8].tolist() == [0, 1, 2, 2, 2]
    np.testing.assert_array_equal(beliefs["reward"][:, 32], beliefs["reward"][:, 16])
    assert differ(beliefs["reward"][:, 16], beliefs["reward"][:, 8])


def test_adapting_stores_the_memory_that_a_controller_would_have():
    class Recorded(Line):
        def reset(self, **options):
            log.append([super().reset(**options)[0]])
            return log[-1][0], {}

        def step(self, action):
            log[-1].append(super().step(action))
            return log[-1][-1]

    log = []
    greedy = dataclasses.replace(ALGORITHM.actor(agent().state), deterministic=True)

    class Greedy(qs.RL2):
        def actor(self, state, deterministic=False):
            return dataclasses.replace(greedy, start=state.start)

    with qs.Sampler(qs.tasks(Recorded), workers=0, num_envs=1) as recorder:
        algorithm, state = Greedy(**dataclasses.asdict(ALGORITHM)), agent().state
        for stage in range(4):
            state = algorithm.adapt(state, recorder, [{}], key(stage))
    log = log[-2:]
    assert recorder.usage.env_steps == 16  # a third episode could change nothing
    controller = agent().controller(deterministic=True)
    for obs, *steps in log:
        for number, (next_obs, reward, *_) in enumerate(steps):
            controller.act(obs)
            controller.observe(reward, number == 7)
            obs = next_obs
    start = jax.tree.map(lambda x: x[0], state.start.value)
    actor = dataclasses.replace(greedy, start=start)
    stored = qs.Controller(actor, agent().spec, key())
    np.testing.assert_allclose(stored.act([0.05]), controller.act([0.05]), atol=1e-5)


def test_an_adapted_agent_is_saved_and_its_controller_resets_to_it():
    for goal in (-0.9, 0.9):
        agent().adapt(Line(goal)).save(str(goal))
        controller = qs.load(str(goal)).controller(deterministic=True)
        first = controller.act([0.0])
        controller.observe(-5, False)
        assert first * goal > 0.05 and controller.act([0.0]) != first
        controller.reset()
        assert controller.act([0.0]) == first


def test_adapting_past_the_trial_is_never_reported_as_done():
    with pytest.warns(qs.QuickstudyWarning, match="2 of 5"):
        adapted = agent().adapt(Line(0.9), stages=5)
    with pytest.raises(qs.InputError, match="the run that it came from"):
        adapted.adapt(Line(-0.9))


def test_the_trial_total_is_of_the_trained_length():
    short, long = (
        qs.evaluate(agent(), line_tasks(), num_tasks=2, episodes=1, stages=n, workers=0)
        for n in (0, 3)
    )
    assert short.trial_return is None
    assert long.trial_return.mean == pytest.approx(sum(s.returns.mean for s in long.curve[:3]))


def test_scoring_plays_the_trial_of_the_exported_controller():
    tasks = qs.tasks(Line, vary={"goal": qs.choice(0.7)}, reset_seed=0)
    result = qs.evaluate(agent(), tasks, num_tasks=1, episodes=2, workers=0)
    controller, plant, returns = agent().controller(deterministic=True), Line(0.7), [0, 0]
    for episode in range(2):
        obs = plant.reset(seed=0)[0]
        for step in range(8):
            obs, reward, *_ = plant.step(controller.act(obs))
            controller.observe(reward, step == 7)
            returns[episode] += reward
    assert [stage.returns.mean for stage in result.curve[:2]] == pytest.approx(returns, abs=1e-4)


def test_waves_and_the_scale_of_the_rewards_change_nothing():
    def policy(scale, num_envs):
        tasks = qs.tasks(Paid, env_args={"scale": scale}, vary={"goal": qs.uniform(-1, 1)})
        trained = qs.train(ALGORITHM, tasks, iterations=3, workers=0, num_envs=num_envs)
        return trained.state.learner.policy.parameters

    assert_same(policy(2.0**-4, 32), policy(2.0**20, 5), atol=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        {"gamma": 0.5},
        {"gae_lambda": 0.5},
        {"normalize_observations": False},
        {"minibatch_trials": 32},
    ],
)
def test_its_own_use_of_each_option_changes_the_result(change, sampler):
    first, second = (
        each.iterate(agent().state, sampler, key())[0]
        for each in (ALGORITHM, dataclasses.replace(ALGORITHM, **change))
    )
    assert differ(first, second)
