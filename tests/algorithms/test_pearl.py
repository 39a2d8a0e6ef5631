import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import GOALS, assert_same, differ, key, line_tasks, simulator
from hypothesis import given
from hypothesis import strategies as st
from simulators import Line

import quickstudy as qs
from quickstudy.methods.meta import pearl
from quickstudy.methods.meta.pearl import Belief

SIZES = {"train_tasks": 16, "meta_batch_size": 4, "batch_size": 16, "context_size": 8}
SMALL = qs.PEARL(
    **SIZES,
    hidden_sizes=(32,),
    encoder_sizes=(32,),
    updates_per_step=1,
    learning_rate=0.005,
    gamma=0.7,
)


def trained(algorithm=SMALL, iterations=1):
    with qs.Sampler(line_tasks(), workers=0) as sampler:
        state = algorithm.init(sampler.spec, key())
        for number in range(iterations):
            state, _ = algorithm.iterate(state, sampler, key(number))
    return state


baseline = functools.cache(trained)


@given(st.integers(0, 1000))
def test_the_belief_is_the_product_of_the_prior_and_the_factors(seed):
    rng, grid = np.random.default_rng(seed), np.linspace(-8, 8, 4001)
    factors, valid = rng.normal(size=(6, 2)).astype(np.float32), rng.random(6) < 0.6
    density = np.exp(-(grid**2) / 2)
    for mean, raw in factors[valid]:
        density *= np.exp(-np.log1p(np.exp(raw)) * (grid - mean) ** 2 / 2)
    mean = np.average(grid, weights=density)
    std = np.sqrt(np.average((grid - mean) ** 2, weights=density))

    prior = Belief.prior(1)
    in_parts = prior.given(factors[3:], valid[3:]).given(factors[:3], valid[:3])
    for found in (prior.given(factors, valid).gaussian(), in_parts.gaussian()):
        assert (found.mean[0], np.exp(found.log_std[0])) == pytest.approx((mean, std), abs=1e-4)
    assert_same(prior.given(factors, valid & False), prior)


def test_context_and_batch_are_of_one_task_and_context_is_recent_and_from_the_prior():
    algorithm = dataclasses.replace(SMALL, train_tasks=4)
    state = trained(algorithm, 6)
    sample = pearl.draw_samples(algorithm, state, 200, np.random.default_rng(0))
    for lane in range(4):
        # A random episode, and then six visits of three.
        episodes = state.replay.transitions(lane, np.arange(19 * 8)).reward.reshape(19, 8)
        own = np.isin(sample.steps.reward, episodes).all(axis=-1)
        in_context = np.isin(episodes, sample.context[own][..., 2]).all(axis=1)
        assert in_context.tolist() == [False] * 4 + [True, True, False] * 5
        assert np.isin(sample.context[own][..., 2], episodes).all()
        assert np.isin(episodes, sample.steps.reward[own]).all()


def test_a_small_buffer_still_gives_whole_contexts():
    algorithm = dataclasses.replace(SMALL, train_tasks=4, buffer_size=1)
    state = trained(algorithm, 2)
    rewards = pearl.draw_samples(algorithm, state, 50, np.random.default_rng(0)).context[..., 2]
    assert (np.ptp(rewards, axis=-1) > 0).all()


def test_the_encoder_learns_from_the_critics_and_not_from_the_policy():
    options, state = dataclasses.replace(SMALL, kl_weight=0), baseline()
    sample = jax.tree.map(
        lambda x: x[0], pearl.draw_samples(SMALL, state, 1, np.random.default_rng(0))
    )
    update = jax.jit(pearl.update, static_argnums=0)

    def with_other_noise(in_losses):
        changed = sample._replace(action_noise=sample.action_noise + np.float32(in_losses)[:, None])
        return update(options, state.learner, (state.scales, state.context_normalizer), changed)[0]

    usual, critics, policy = map(with_other_noise, ([0, 0], [1, 0], [0, 1]))
    assert differ(usual.encoder, critics.encoder) and differ(usual.sac.policy, policy.sac.policy)
    assert_same(usual.encoder, policy.encoder)


def test_the_kl_still_counts_when_every_reward_is_the_same():
    class Flat(Line):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, -0.3, *rest

    def kl(weight):
        algorithm = dataclasses.replace(SMALL, kl_weight=weight)
        with qs.Sampler(qs.tasks(Flat, vary={"goal": qs.uniform(-1, 1)}), workers=0) as sampler:
            return algorithm.iterate(algorithm.init(sampler.spec, key()), sampler, key())[1][
                "latent_kl"
            ]

    assert kl(1) < kl(0) / 2


def test_adapting_reads_no_replay_buffer():
    state = trained()
    with qs.Sampler(line_tasks(), workers=0) as sampler:
        tasks = sampler.draw(4, key())
        before = SMALL.adapt(state, sampler, tasks, key()).belief
        for name in ("obs", "reward"):
            state.replay.store._columns[name][:] = np.nan
        assert_same(SMALL.adapt(state, sampler, tasks, key()).belief, before)
        untrained = SMALL.adapt(SMALL.init(sampler.spec, key()), sampler, tasks, key())
    assert (untrained.belief.value.precision > 1).all()


@pytest.mark.learns("pearl")
def test_it_learns_to_adapt_and_its_belief_steers_it(cli):
    sizes = {"train_tasks": 32, "meta_batch_size": 16, "batch_size": 8, "context_size": 16}
    algorithm = dataclasses.replace(SMALL, **sizes, hidden_sizes=(32, 32), encoder_sizes=(32, 32))
    tasks = line_tasks()
    agent = qs.train(algorithm, tasks, iterations=20, workers=0, out="run")
    first, _, third = qs.evaluate(agent, tasks, num_tasks=40, episodes=2).curve
    assert third.env_steps == 16 and third.returns.low > max(first.returns.high, -2)

    for goal in (-0.7, 0.7):
        Line.clear_counts()
        controller, env = agent.adapt(Line(goal)).controller(deterministic=True), Line(-goal)
        assert Line.steps_taken == 16
        obs, _ = env.reset(seed=0)
        for _ in range(8):
            obs, *_ = env.step(controller.act(obs))
        assert obs[0] == pytest.approx(goal, abs=0.25)

    assert cli("adapt run --task goal=0.7 --workers 0 --out right").status == 0
    assert cli("eval right --episodes 4 --json").json["curve"][0]["return"]["mean"] > -2
    assert cli("adapt right --stages 1 --out further").status == 0
    beliefs = [qs.load(run).state.belief.precision for run in ("run", "right", "further")]
    assert (np.diff(beliefs, axis=0) > 0).all()


def test_a_latent_is_held_for_an_episode():
    actor, obs = SMALL.actor(baseline()), np.zeros(1, np.float32)
    latent = np.full(10, 9, np.float32)
    kept, drawn = (
        actor.act(latent, qs.Percept(obs, 0, first), key())[1] for first in (False, True)
    )
    assert (kept == 9).all() and (abs(drawn) < 5).all()


def test_a_resumed_run_equals_an_unbroken_one_and_keeps_its_tasks():
    qs.train(SMALL, line_tasks(), iterations=4, workers=0, out="whole")
    qs.train(SMALL, line_tasks(), iterations=2, workers=0, out="parts", validate_every=1)
    qs.resume("parts", line_tasks(), iterations=4)
    assert_same(*(qs.load(run, checkpoint="last").state for run in ("whole", "parts")))
    config = Path("parts/config.json").read_text()
    with pytest.raises(qs.InputError, match="has changed"):
        qs.resume("parts", qs.tasks(Line, vary={"goal": qs.uniform(2, 3)}), iterations=5)
    assert Path("parts/config.json").read_text() == config


def test_it_can_be_compared_with_sac(cli):
    sizes = [f"--set pearl.{name}={size}" for name, size in SIZES.items()]
    options = "--steps 200 --seeds 1 --tasks 4 --episodes 2 --workers 0 --no-oracle --json"
    result = cli("compare pearl,sac", simulator("Line"), GOALS, *sizes, options).json
    assert [(each["name"], len(each["curve"])) for each in result["methods"][:2]] == [
        ("pearl", 3),
        ("sac", 1),
    ]
