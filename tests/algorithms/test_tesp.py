import dataclasses
import functools

import jax
import numpy as np
import pytest
from helpers import SMALL, assert_same, differ, key, line_tasks
from simulators import Guess, Line

import quickstudy as qs
from quickstudy.learning.arrays import flatten
from quickstudy.methods.meta import tesp
from quickstudy.methods.policy_gradient import ratios, reinforce

ALGORITHM = qs.TESP(
    **{**SMALL, "meta_batch_size": 8},
    buffer_size=4,
    encoder_size=8,
    embedding_size=2,
    inner_steps=2,
    learning_rate=0.01,
)


@functools.cache
def agent():
    return qs.train(ALGORITHM, line_tasks(), iterations=80, workers=0, num_envs=40)


@pytest.fixture(scope="module")
def sampler():
    with qs.Sampler(line_tasks(), workers=0, num_envs=40) as opened:
        yield opened


def stages(sampler, tasks):
    states, rollouts = [agent().state], []
    for stage in range(3):
        state, rollout, _ = ALGORITHM._adapt(states[-1], sampler, tasks, key(stage))
        states.append(state)
        rollouts.append(rollout)
    return states, rollouts


def first_task(tree):
    return jax.tree.map(lambda x: x[0], tree)


@pytest.mark.learns("tesp")
def test_it_learns_to_adapt():
    result = qs.evaluate(agent(), line_tasks(), num_tasks=40, workers=0)
    assert [each.env_steps for each in result.curve] == [0, 40, 80, 120]
    assert result.curve[-1].returns.low > 0.7 * result.curve[0].returns.mean
    assert flatten(agent().state.meta.parameters.rates)[0].std() > 1e-3
    assert abs(flatten(agent().state.meta.parameters.rates)[0]).max() <= np.float32(0.1)


def test_it_learns_discrete_actions():
    tasks = qs.tasks(Guess, env_args={"kind": "discrete"}, vary={"side": qs.choice(0, 1)})
    trained = qs.train(ALGORITHM, tasks, iterations=60, workers=0)
    result = qs.evaluate(trained, tasks, num_tasks=16, deterministic=True, workers=0)
    assert result.curve[-1].returns.mean > -0.2  # ignoring the task scores -0.5 at best


def test_swapping_the_embeddings_of_opposite_tasks_lowers_the_return(sampler):
    tasks = [{"goal": goal} for goal in [-0.9] * 4 + [0.9] * 4]
    actor = ALGORITHM.actor(stages(sampler, tasks)[0][-1])
    own, swapped = (sampler.episodes(actor, each, key(), slots=5) for each in (tasks, tasks[::-1]))
    assert (own.reward.sum(axis=(1, 2)) > swapped.reward.sum(axis=(1, 2)) + 10).all()


def test_the_warm_up_takes_no_step_and_later_rounds_step_before_they_merge(sampler):
    (start, warm, stepped, _), rollouts = stages(sampler, sampler.draw(8, key()))
    meta, before = start.meta.parameters, first_task(warm.experience.value)
    assert not start.experience.embedding.any() and not flatten(before.gradient_sum)[0].any()
    assert_same(stepped.meta, start.meta)

    batch = first_task(ALGORITHM._batch(start, rollouts[1]))
    vector, layout = flatten(meta.encoder)

    @jax.jit
    def loss(vector):
        h = tesp.embed(layout.unflatten(vector), start.scales, before.buffer)
        return reinforce(tesp.distributions(meta.policy, h, batch.obs), batch)

    gradient = flatten(first_task(stepped.experience.value.gradient_sum))[0]
    step = 0.003 * gradient / np.linalg.norm(gradient)
    difference = (loss(vector + step) - loss(vector - step)) / 2
    assert gradient @ step == pytest.approx(float(difference), rel=0.02)


def test_the_outer_loss_starts_at_the_policy_that_sampled_the_query(sampler):
    tasks = sampler.draw(8, key())
    state = stages(sampler, tasks)[0][-1]
    rollout = sampler.episodes(ALGORITHM.actor(state), tasks, key(), slots=5)
    query = first_task(ALGORITHM._batch(state, rollout))
    meta, experience = state.meta.parameters, first_task(state.experience.value)
    old = tesp.distributions(meta.policy, experience.embedding, query.obs)
    np.testing.assert_allclose(ratios(old, query), 1, atol=1e-4)

    (total, (loss, kl)), gradient = jax.jit(jax.value_and_grad(tesp.outer_loss, has_aux=True))(
        meta, state.scales, 0.2, 3.0, experience, query, old
    )
    assert (loss, kl) == pytest.approx((0, 0), abs=1e-5)
    assert total == pytest.approx(3 * np.mean(experience.embedding**2), abs=1e-4)
    by_chain_rule = -flatten(gradient.encoder)[0] * flatten(experience.gradient_sum)[0]
    np.testing.assert_allclose(flatten(gradient.rates)[0], by_chain_rule, atol=1e-6)


def test_the_outer_step_pairs_each_round_with_the_embedding_that_sampled_it(sampler, monkeypatch):
    seen = []
    monkeypatch.setattr(tesp, "update", lambda _, x, *rest: (seen.append(rest), (x.meta, {}))[1])
    ALGORITHM.iterate(agent().state, sampler, key())
    ((experience, query),), policy = seen, agent().state.meta.parameters.policy
    assert len(experience.embedding) == 8 * 3
    old = jax.vmap(tesp.distributions, (None, 0, 0))(policy, experience.embedding, query.obs)
    np.testing.assert_allclose(jax.vmap(ratios)(old, query), 1, atol=1e-3)


def test_the_encoder_reads_each_action_times_the_rise_that_followed(sampler):
    buffer = first_task(stages(sampler, sampler.draw(8, key()))[0][1].experience.value.buffer)
    buffer = buffer._replace(valid=buffer.valid & (np.arange(buffer.valid.shape[1]) < 5)[None])
    inputs = tesp.embed(lambda steps, valid: steps, agent().state.scales, buffer)
    rises = np.diff(buffer.reward[:, :5])
    expected = np.clip(buffer.action[:, 1:5, 0], -1, 1) * rises / np.sqrt(np.mean(rises**2))
    np.testing.assert_allclose(inputs[:, 1:5, -1], expected, atol=1e-3)
    assert not inputs[:, 0, -1].any() and not inputs[:, 5:, -1].any()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "change",
    [
        {"embedding_penalty": 1},
        {"learning_rate": 1e-3},
        {"outer_steps": 1},
        {"clip_range": 1e-3},
        {"max_kl": 1e-4},
        {"gae_lambda": 0.3},
        {"inner_steps": 1},
        {"outer_rounds": "last"},
        {"inner_lr": 0.05},
        {"normalize_observations": False},
    ],
    ids=lambda change: next(iter(change)),
)
def test_every_option_changes_the_result(change, sampler):
    first, second = (
        each.iterate(each.init(sampler.spec, key()), sampler, key())[0]
        for each in (ALGORITHM, dataclasses.replace(ALGORITHM, **change))
    )
    assert differ(first, second)


def test_a_rate_that_is_too_high_still_steps_within_the_kl(sampler):
    _, metrics = dataclasses.replace(ALGORITHM, learning_rate=0.3).iterate(
        agent().state, sampler, key()
    )
    assert metrics["outer_steps"] > 0 and 0 < metrics["kl"] < ALGORITHM.max_kl


def test_an_adapted_agent_reloads_and_adapts_further_on_a_shorter_horizon():
    adapted = agent().adapt(Line(0.8), stages=2)
    adapted.save("run")
    assert_same(qs.load("run").state, adapted.state)
    shorter = qs.tasks(Line, vary={"goal": qs.uniform(-1, 1)}, horizon=5)
    qs.load("run").adapt(shorter, 1, task={"goal": 0.8}, workers=0).save("further")
    assert qs.load("further").controller(deterministic=True).act([0.0]) > 0


def test_the_encoder_takes_no_more_steps_than_its_rates_were_learned_for(sampler):
    tasks = sampler.draw(8, key())
    *_, stepped, trained = stages(sampler, tasks)[0]
    further = ALGORITHM.adapt(trained, sampler, tasks, key(9))
    sums = [x.experience.value.gradient_sum for x in (stepped, trained, further)]
    assert differ(*sums[:2]) and differ(trained.experience, further.experience)
    assert_same(*sums[1:])
