import functools

import jax
import numpy as np
import pytest
from helpers import SMALL, assert_same, key, line_tasks

import quickstudy as qs
from quickstudy.methods.meta import maml
from quickstudy.methods.policy_gradient import Batch


def iterate(algorithm, iterations=2):
    with qs.Sampler(line_tasks(), workers=0, num_envs=64) as sampler:
        state = algorithm.init(sampler.spec, key())
        for number in range(iterations):
            state, _ = algorithm.iterate(state, sampler, key(number))
        adapted, tasks = state, sampler.draw(4, key())
        for stage in range(algorithm.inner_steps + 1):
            adapted = algorithm.adapt(adapted, sampler, tasks, key(stage))
    return state, adapted


BASE = {**SMALL, "fast_batch_size": 20}


@functools.cache
def baseline(cls):
    return iterate(cls(**BASE))


@pytest.mark.parametrize("cls", [qs.MAML, qs.MetaSGD])
def test_each_round_is_sampled_by_that_tasks_adapted_policy(cls):
    state, _ = baseline(cls)
    algorithm = cls(**BASE)
    with qs.Sampler(line_tasks(), workers=0, num_envs=64) as sampler:
        _, (support, query) = maml.sample_trial(algorithm, state, sampler, key())
    assert (abs(query.batch.action) > 1).any()  # stored as sampled, not as clipped
    for task in range(4):
        rounds = [Batch(*(x[task] for x in each.batch)) for each in (support, query)]
        rates = algorithm.inner_lr if state.rates is None else state.rates
        policies = (state.policy, maml.inner_step(state.policy, rates, rounds[0]).policy)
        for policy, batch in zip(policies, rounds, strict=True):
            found = jax.vmap(lambda o, a, p=policy: p(o).log_prob(a))(batch.obs, batch.action)
            np.testing.assert_allclose(found, batch.log_prob, atol=2e-5)


def test_a_round_holds_the_policies_and_gradients_that_the_curvature_is_taken_at():
    algorithm, (state, _) = qs.MAML(**BASE, inner_steps=2), baseline(qs.MAML)
    with qs.Sampler(line_tasks(), workers=0, num_envs=64) as sampler:
        _, rounds = maml.sample_trial(algorithm, state, sampler, key())
    last_task = [each._replace(rollout=None) for each in rounds]
    *supports, query = jax.tree.map(lambda x: x[-1], last_task)
    policy = state.policy
    for support in supports:
        assert_same(support.policy, policy, atol=1e-6)
        policy, gradient, _ = maml.inner_step(policy, algorithm.inner_lr, support.batch)
        assert_same(support.gradient, gradient, atol=1e-5)
    assert_same(query.policy, policy, atol=1e-6)


def test_meta_sgd_learns_its_rates():
    rates = np.concatenate([np.ravel(x) for x in jax.tree.leaves(baseline(qs.MetaSGD)[0].rates)])
    assert rates.std() > 1e-4


def test_reptile_moves_toward_the_mean_of_the_adapted_policies():
    algorithm = qs.Reptile(**BASE, learning_rate=0.5, anneal_iterations=4)
    with qs.Sampler(line_tasks(), workers=0, num_envs=64) as sampler:
        for iteration, rate in ((0, 0.5), (2, 0.275), (4, 0.05), (900, 0.05)):
            state = algorithm.init(sampler.spec, key())._replace(iteration=np.int32(iteration))
            adapted, _ = maml.sample_trial(algorithm, state, sampler, key(), query=False)
            expected = jax.tree.map(
                lambda a, b, r=rate: (1 - r) * a + r * b.mean(0), state.policy, adapted.policy.value
            )
            assert_same(algorithm.iterate(state, sampler, key())[0].policy, expected, atol=1e-6)


def test_a_trained_reptile_shrinks_each_step_after_its_first():
    algorithm, kls = qs.Reptile(**BASE), []
    with qs.Sampler(line_tasks(), workers=0, num_envs=64) as sampler:
        state, tasks = algorithm.init(sampler.spec, key()), sampler.draw(4, key())
        for stage in range(algorithm.inner_steps):
            state = algorithm.adapt(state, sampler, tasks, key(stage))
            kls.append(state.step_kl.value)
    assert (np.divide(kls[1:], kls[:-1]) < 0.3).all()


def test_the_normalizer_can_be_frozen():
    rows_per_iteration = 2 * 4 * 20 * 8
    assert baseline(qs.MAML)[0].normalizer.rows == 2 * rows_per_iteration
    frozen, adapted = iterate(qs.MAML(**BASE, freeze_normalizer_after=1), iterations=3)
    assert frozen.normalizer.rows == rows_per_iteration
    assert_same(adapted.normalizer, frozen.normalizer)


def test_nothing_recompiles_after_the_first_iterations(caplog):
    algorithm = qs.MetaSGD(**SMALL)
    for tasks in (
        qs.tasks("navigation"),
        qs.tasks("CartPole-v1", vary={"length": qs.uniform(0.3, 1)}),
    ):
        with qs.Sampler(tasks, workers=0) as sampler:
            state, lengths = algorithm.init(sampler.spec, key()), set()
            for number in range(8):
                caplog.clear()
                with jax.log_compiles():
                    state, metrics = algorithm.iterate(state, sampler, key(number))
                assert number < 1 or "Compiling" not in caplog.text
                assert number > 0 or "Compiling" in caplog.text
                lengths.add(metrics["episode_length"])
        assert len(lengths) > 1


@pytest.mark.parametrize(
    "options",
    [
        {"inner_lr": -1},
        {"gamma": 2},
        {"hidden_sizes": 64},
        {"inner_steps": 1.5},
        {"max_kl": np.nan},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(qs.InputError, match="--" + next(iter(options)).replace("_", "-")):
        qs.MAML(**options)
