import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quickstudy.learning.arrays import spread_sample
from quickstudy.methods.meta.rounds import standardized_advantages
from quickstudy.methods.policy_gradient import generalized_advantages

seeds = st.integers(0, 2**32 - 1)


@given(seeds, st.floats(0, 1), st.floats(0, 1))
def test_advantages_match_their_definition(seed, gamma, gae_lambda):
    rng = np.random.default_rng(seed)
    rewards, values, final_values = rng.normal(size=(3, 12)).astype(np.float32)
    terminated, truncated = rng.random((2, 12)) < 0.2
    valid = np.arange(12) < rng.integers(1, 13)

    expected = np.zeros(12)
    for start in np.flatnonzero(valid):
        for t in range(start, valid.sum()):
            error = rewards[t] + gamma * final_values[t] * (not terminated[t]) - values[t]
            expected[start] += (gamma * gae_lambda) ** (t - start) * error
            if terminated[t] or truncated[t]:
                break
    arrays = map(jnp.asarray, (rewards, values, final_values, terminated, truncated, valid))
    found = generalized_advantages(*arrays, gamma, gae_lambda)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("also_terminated", "target"), [(False, 3.7), (True, 1.0)])
def test_truncation_bootstraps_from_the_true_successor(also_terminated, target):
    values, last = jnp.arange(3.0), jnp.arange(3) == 2
    advantages = generalized_advantages(
        jnp.ones(3), values, values + 1, last & also_terminated, last, jnp.ones(3, bool), 0.9, 1.0
    )
    assert advantages[2] + values[2] == pytest.approx(target)


def ragged_task(seed, rows=50):
    rng = np.random.default_rng(seed)
    valid = np.arange(rows) < np.array([1, 3, 50, 20])[:, None]
    obs, rewards = np.zeros((4, rows, 2), np.float32), np.zeros((4, rows), np.float32)
    obs[valid], rewards[valid] = rng.normal(size=(74, 2)), rng.normal(size=74)
    return obs, rewards, valid


def advantages_of(obs, rewards, valid, gamma=0.9, gae_lambda=0.8):
    found = standardized_advantages(obs[None], rewards[None], valid[None], gamma, gae_lambda)
    return np.asarray(found)[0]


@given(seeds)
def test_baseline_matches_plain_least_squares(seed):
    obs, rewards, valid = ragged_task(seed)
    episodes = [(obs[e, valid[e]].astype(float), rewards[e, valid[e]]) for e in range(4)]

    def to_go(terms, factor):
        return [sum(factor**k * x for k, x in enumerate(terms[t:])) for t in range(len(terms))]

    def features(o):
        u = np.arange(len(o))[:, None] / 100
        return np.hstack([o, o * o, u, u**2, u**3, u**0])

    design = np.vstack([features(o) for o, _ in episodes])
    weights = np.linalg.lstsq(design, np.hstack([to_go(r, 0.9) for _, r in episodes]))[0]
    expected = []
    for o, r in episodes:
        values = np.append(features(o) @ weights, 0)
        expected += to_go(r + 0.9 * values[1:] - values[:-1], 0.9 * 0.8)
    expected = (expected - np.mean(expected)) / np.std(expected)
    np.testing.assert_allclose(advantages_of(obs, rewards, valid)[valid], expected, atol=1e-3)


def test_padding_changes_nothing():
    obs, rewards, valid = ragged_task(0)
    long_obs, long_rewards, long_valid = ragged_task(0, rows=64)
    long_obs[~long_valid] = long_rewards[~long_valid] = 1e6
    padded = advantages_of(long_obs, long_rewards, long_valid)
    np.testing.assert_allclose(padded[long_valid], advantages_of(obs, rewards, valid)[valid], 1e-5)
    assert not padded[~long_valid].any()


def test_units_of_observations_and_rewards_change_nothing():
    obs, rewards, valid = ragged_task(1)
    rescaled = advantages_of(obs * 1e4 + 1e5, rewards * 1e-9, valid)
    np.testing.assert_allclose(rescaled, advantages_of(obs, rewards, valid), atol=1e-3)


def test_collinear_and_constant_features_are_harmless():
    obs, rewards, valid = ragged_task(2)
    one_hot = np.stack([obs[..., 0] > 0, obs[..., 0] <= 0, valid], axis=-1).astype(np.float32)
    alone = advantages_of(one_hot[..., :1], rewards, valid)
    np.testing.assert_allclose(advantages_of(one_hot, rewards, valid), alone, atol=1e-4)


@pytest.mark.parametrize("reward", [0.0, 0.1, 12345.678])
def test_equal_rewards_give_no_signal(reward):
    rewards = np.full((7, 1), reward, np.float32)
    assert not advantages_of(np.zeros((7, 1, 1), np.float32), rewards, np.ones((7, 1), bool)).any()


@given(seeds, st.integers(1, 60))
def test_spread_sample_takes_distinct_valid_rows(seed, count):
    rng = np.random.default_rng(seed)
    valid = rng.random((3, 60)) < rng.random((3, 1))
    for mask, rows, used in zip(valid, *spread_sample(valid, count), strict=True):
        assert mask[rows[used]].all()
        assert used.sum() == min(count, mask.sum())
        assert len(set(rows[used])) >= 0.75 * used.sum()


def test_spread_sample_covers_every_time_step():
    rows, _ = spread_sample(np.ones((1, 2000), bool), 200)
    assert set(rows[0] % 10) == set(range(10))
    assert set(rows[0] // 100) == set(range(20))
