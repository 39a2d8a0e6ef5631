"""PPO, TRPO and A2C."""

import dataclasses
import functools
import threading

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import assert_same, key, line_tasks, read_metrics, without_times
from simulators import ACTION_SPACES, Cue, Guess, Line, Paid

import quickstudy as qs
from quickstudy.learning.arrays import flatten
from quickstudy.learning.distributions import kl_by_row, log_prob_by_row
from quickstudy.methods import a2c, on_policy, trpo
from quickstudy.methods.actor_critic import distributions

BASE = {"num_envs": 8, "rollout_steps": 36, "hidden_sizes": (8,)}
METHODS = {
    "ppo": qs.PPO(**BASE, minibatch_size=72, learning_rate=0.01),
    "trpo": qs.TRPO(**BASE),
    "a2c": qs.A2C(**BASE, updates=3, learning_rate=0.01),
}
VARIANTS = {
    **METHODS,
    "recurrent": dataclasses.replace(METHODS["ppo"], recurrent=True, memory_size=8),
    "lbfgs": dataclasses.replace(METHODS["trpo"], critic_optimizer="lbfgs"),
    "asynchronous": dataclasses.replace(METHODS["a2c"], asynchronous=True),
}


def trained(algorithm, tasks=None, iterations=2):
    with qs.Sampler(tasks or qs.tasks(Line), workers=0) as sampler:
        state = algorithm.init(sampler.spec, key())
        for number in range(iterations):
            state, _ = algorithm.iterate(state, sampler, key(number))
    return state


baseline = functools.cache(trained)


def next_batch(algorithm, state, **how):
    """From the middle of a stream, so that episodes and memories are under way."""
    with qs.Sampler(qs.tasks(Line), workers=0) as sampler:
        for number in range(2):
            rollout = on_policy.sample(algorithm, state, sampler, [{}] * 8, key(number))
    return rollout, on_policy.batch_of(algorithm, state, rollout, **how)[1]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.learns("ppo", "trpo", "a2c")] * (x in METHODS))
        for x in VARIANTS
    ],
)
def test_it_learns(name):
    tasks = qs.tasks(Line)
    early, late = (qs.train(VARIANTS[name], tasks, iterations=n, workers=0) for n in (1, 40))
    early, late = (qs.evaluate(agent, tasks, episodes=50).curve for agent in (early, late))
    assert len(late) == 1 and late[0].returns.low > max(early[0].returns.high, -3.5)


@pytest.mark.parametrize(
    ("method", "kind"),
    [*(("ppo", kind) for kind in ACTION_SPACES), ("trpo", "multi_discrete"), ("a2c", "discrete")],
)
def test_every_action_space_is_learned(method, kind):
    tasks = qs.tasks(Guess, env_args={"kind": kind})
    agent = qs.train(METHODS[method], tasks, iterations=15, workers=0)
    assert qs.evaluate(agent, tasks, deterministic=True).curve[0].returns.mean > -0.1


def test_a_recurrent_policy_remembers_within_an_episode_only():
    tasks = qs.tasks(Cue)
    agent = qs.train(VARIANTS["recurrent"], tasks, iterations=19, workers=0)
    assert qs.evaluate(agent, tasks).curve[0].returns.mean > 0.9  # without a memory, 0.5
    actor = agent.algorithm.actor(agent.state)
    percept = qs.Percept(np.ones(1, np.float32), np.float32(0), np.True_)
    assert_same(*(actor.act(np.full(8, x, np.float32), percept, key()) for x in (0, 1)))


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"),
    [(False, True, 3.7), (True, True, 1), (False, False, 3.7)],
)
def test_a_time_limit_bootstraps_from_the_true_last_observation(terminated, truncated, target):
    options = qs.PPO(gamma=0.9, hidden_sizes=(), normalize_observations=False)
    learner = options.init(qs.tasks(Line).spec, key()).learner
    learner = eqx.tree_at(  # V(s) = s
        lambda x: x.critic.parameters.head.network.weights[0], learner, np.ones((1, 1), "f4")
    )
    obs, last = np.float32([[[0], [1], [2], [0]]]), np.arange(4)[None] == 2
    reward = np.float32([[1, 1, 1, 1e6 * truncated - 0.9]])  # the next episode's must not leak
    flags = (last & terminated, last & truncated, obs[..., 0] == 0, last | True)
    rollout = qs.Rollout(obs, obs, reward, obs + 1, *flags, None, {"log_prob": reward}, {}, None)
    normalizer, decays = learner.returns, np.float32([0.9, 0.95])
    batch, _ = on_policy._advantages(learner, normalizer, None, rollout, decays, False)
    assert batch.target[0, 2] == pytest.approx(target, abs=1e-5)


@pytest.mark.parametrize("name", ["ppo", "recurrent"])
def test_the_learner_sees_what_the_actor_saw(name):
    state = baseline(VARIANTS[name])
    rollout, batch = next_batch(VARIANTS[name], state)
    assert (abs(rollout.action) > 1).any() and not rollout.first[:, 0].any()
    found = log_prob_by_row(
        distributions(state.learner.policy.parameters, batch), batch.rows().action
    )
    np.testing.assert_allclose(found, batch.rows().log_prob, atol=1e-4)


def test_the_scale_of_the_rewards_changes_nothing():
    # Powers of two, so that rounding is the same.
    policies = [
        trained(METHODS["ppo"], qs.tasks(Paid, env_args={"scale": scale}), 3).learner.policy
        for scale in (2.0**-4, 2.0**20)
    ]
    assert_same(*policies, atol=1e-3)


def test_trpo_curvature_is_the_second_derivative_of_the_kl():
    state = baseline(METHODS["trpo"])
    _, batch = next_batch(METHODS["trpo"], state)
    batch, (vector, layout) = on_policy.single_rows(batch), flatten(state.learner.policy.parameters)
    direction = np.random.default_rng(0).normal(size=len(vector)).astype(np.float32)
    product = trpo._fisher_product(layout, vector, direction, batch, np.arange(len(batch.valid)))
    old, *moved = (
        distributions(layout.unflatten(vector + step * direction), batch)
        for step in (0, 0.01, -0.01)
    )
    curvature = sum(kl_by_row(old, new).mean() for new in moved) / 0.01**2
    assert direction @ product == pytest.approx(float(curvature), rel=0.01)


def test_asynchronous_a2c_samples_during_the_update_and_one_update_behind(monkeypatch):
    algorithm, used, made = VARIANTS["asynchronous"], [], []
    sampling, sample, step = threading.Semaphore(0), on_policy.sample, a2c._step

    def noted_sample(options, state, *rest):
        used.append(state.learner.policy)
        if len(used) > 1:
            sampling.release()
        return sample(options, state, *rest)

    def waiting_step(*arguments):
        assert len(made) == 2 or sampling.acquire(timeout=60), "no sampling began"
        made.append(step(*arguments))
        return made[-1]

    monkeypatch.setattr(on_policy, "sample", noted_sample)
    monkeypatch.setattr(a2c, "_step", waiting_step)
    trained(algorithm, iterations=1)
    assert_same(used[1], used[0])
    assert_same(used[2].adam, made[0][0].policy.adam)


def test_lagged_rows_are_weighted_by_truncated_ratios():
    algorithm = dataclasses.replace(METHODS["a2c"], gae_lambda=0)
    state = baseline(METHODS["a2c"])
    rollout, _ = next_batch(algorithm, state)
    shift = np.random.default_rng(0).normal(size=rollout.valid.shape).astype(np.float32)
    older = rollout._replace(extras={"log_prob": rollout.extras["log_prob"] + shift})
    learner, decays = state.learner, np.float32([0.9, 0])
    plain, weighted = (
        on_policy._advantages(learner, state.normalizer, None, older, decays, lagged)[0].advantage
        for lagged in (False, True)
    )
    np.testing.assert_allclose(weighted, plain * np.minimum(np.exp(-shift), 1), atol=1e-3)


@pytest.mark.parametrize("name", ["recurrent", "asynchronous"])
def test_a_compiled_stream_is_not_disturbed_by_resuming_or_validating(name):
    tasks, algorithm = qs.tasks("navigation", horizon=400), VARIANTS[name]
    qs.train(algorithm, tasks, iterations=4, out="whole")
    qs.train(algorithm, tasks, iterations=2, out="parts", validate_every=1)
    qs.resume("parts", tasks, iterations=4)
    assert_same(*(qs.load(run, checkpoint="last").state for run in ("whole", "parts")))
    whole, parts = (without_times(read_metrics(run)) for run in ("whole", "parts"))
    assert [line["return"] for line in whole] == [line["return"] for line in parts]


def test_tasks_are_held_for_a_whole_episode_and_then_redrawn():
    algorithm = METHODS["ppo"]
    with qs.Sampler(qs.tasks("navigation")) as sampler:
        state, plan = algorithm.init(sampler.spec, key()), algorithm.plan(sampler.spec)
        goals = [
            on_policy.current_tasks(state._replace(iteration=i), sampler, plan, key(i))[0]["goal"][
                0
            ]
            for i in range(7)
        ]
    assert np.flatnonzero(np.diff(goals)).tolist() == [2, 5]  # 3 × 36 rows cover 100 steps


def test_num_envs_is_the_batch_width_and_caps_the_live_instances():
    tasks = line_tasks()
    simulator = tasks.blueprint.build.creator
    simulator.clear_counts()
    agent = qs.train(METHODS["ppo"], tasks, iterations=3, workers=0, num_envs=4, validate_every=1)
    assert agent.algorithm.num_envs == simulator.most_alive == 4


def test_validating_too_often_to_finish_an_episode_gets_a_warning():
    tasks = qs.tasks(Line, horizon=80)
    with pytest.warns(qs.QuickstudyWarning, match="past step 72 of 80"):
        qs.train(METHODS["ppo"], tasks, iterations=1, workers=0, validate_every=2)


@pytest.mark.parametrize("name", METHODS)
def test_nothing_recompiles(name, caplog):
    algorithm = METHODS[name]
    with qs.Sampler(line_tasks(), workers=0) as sampler:
        state = algorithm.init(sampler.spec, key())
        for number in range(4):
            caplog.clear()
            with jax.log_compiles():
                state, _ = algorithm.iterate(state, sampler, key(number))
            assert number < 2 or "Compiling" not in caplog.text
