"""The actor-critic methods' parts, each against a slow loop or a closed form."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import key
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

import quickstudy as qs
from quickstudy.core.episodes import by_episode
from quickstudy.core.spaces import describe_space
from quickstudy.learning.distributions import Categorical, Gaussian
from quickstudy.learning.features import action_feature_size, action_features
from quickstudy.learning.layers import GRU
from quickstudy.learning.updates import TrainState, adam_step, annealed, minibatch_order
from quickstudy.methods.meta.maml import exploration_credits
from quickstudy.methods.meta.tesp import BestEpisodes, TaskEncoder
from quickstudy.methods.policy_gradient import clipped_surrogate, generalized_advantages
from quickstudy.methods.streams import EpisodeStatistics

SEEDS = st.integers(0, 2**32 - 1)


def rollout_of(**fields):
    return qs.Rollout(**{**dict.fromkeys(qs.Rollout._fields), **fields})


_advantages = jax.jit(generalized_advantages)


@given(SEEDS)
def test_weighted_advantages_are_v_trace(seed):
    rng, gamma, lam = np.random.default_rng(seed), 0.9, 0.8
    rewards, values, successors = rng.normal(size=(3, 7))
    rho, (terminated, truncated) = rng.uniform(0, 1, 7), rng.random((2, 7)) < 0.2
    expected = np.zeros(7)
    for s in range(7):
        trace = 1.0
        for t in range(s, 7):
            error = rewards[t] + gamma * (not terminated[t]) * successors[t] - values[t]
            expected[s] += trace * rho[t] * error
            trace *= gamma * lam * rho[t] * (not terminated[t] and not truncated[t])
    endings = (terminated, truncated, np.ones(7, bool))
    found = _advantages(rewards, values, successors, *endings, gamma, lam, rho)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_clipped_loss_stops_only_the_gradients_that_would_gain():
    ratios, advantages = jnp.array([1.5, 1.5, 0.5, 0.5, 1.1, 9]), jnp.array([1, -1, 1, -1, 2, 9.0])
    valid = jnp.arange(6) < 5
    loss, gradient = jax.value_and_grad(clipped_surrogate)(ratios, advantages, valid, 0.2)
    assert loss == pytest.approx(-(1.2 - 1.5 + 0.5 - 0.8 + 2.2) / 5)
    np.testing.assert_allclose(5 * gradient, [0, 1, -1, 0, -2, 0], atol=1e-6)


def test_entropies():
    std = np.float32([0.5, 3])
    gaussian = Gaussian(jnp.zeros(2), jnp.log(std))
    assert gaussian.entropy() == pytest.approx(stats.norm(0, std).entropy().sum())
    choices = Categorical.from_logits(jnp.log(jnp.array([1, 3, 7, 1, 1, 2.0])), (2, 3))
    assert choices.entropy() == pytest.approx(stats.entropy([1, 3]) + stats.entropy([1, 1, 2]))


def test_adam_clips_by_the_norm_of_all_parameters_together():
    train_state, expected = TrainState.of((np.zeros(2, "f4"), np.zeros(1, "f4"))), np.zeros(3)
    first = second = 0
    for count, gradient in enumerate(np.float32([[3, 0, 4], [0.1, -0.2, 0], [-6, 8, 0]]), 1):
        train_state = adam_step(train_state, (gradient[:2], gradient[2:]), 0.1, 0.5)
        gradient = gradient * min(1, 0.5 / np.linalg.norm(gradient))
        first, second = 0.9 * first + 0.1 * gradient, 0.99 * second + 0.01 * gradient**2
        expected -= 0.1 * first / (1 - 0.9**count) / (np.sqrt(second / (1 - 0.99**count)) + 1e-8)
    np.testing.assert_allclose(np.concatenate(train_state.parameters), expected, atol=1e-5)


def test_a_previous_action_is_given_as_it_took_effect():
    bits = describe_space(gym.spaces.MultiBinary(2))
    assert action_features(bits, np.array([1, 0])).tolist() == [-0.5, 0.5, 0.5, -0.5]
    assert action_feature_size(bits) == 4
    box = describe_space(gym.spaces.Box(np.float32([2, 0]), np.float32([10, np.inf])))
    assert action_features(box, np.float32([[3, 3], [-3, -3]])).tolist() == [[1, 3], [-1, 0]]


def test_a_schedule_holds_at_its_floor():
    assert [annealed(i, 10) for i in (0, 5, 10, 999)] == [1, 0.5, 0.05, 0.05]


@given(st.integers(1, 200), st.integers(1, 300))
def test_minibatches_are_shuffled_and_never_empty(items, size):
    order = minibatch_order(key(), items, size, 3)
    assert min(size, items) <= order.shape[1] < 2 * size
    epochs = order.reshape(3, -1)
    assert all(len(set(epoch)) == len(epoch) > items - len(order) / 3 for epoch in epochs)
    assert items < 10 or (epochs[0] != epochs[1]).any()


def gru_by_hand(gru, hidden, x):
    from_x = (x @ np.asarray(gru.input_weights) + np.asarray(gru.bias)).reshape(3, -1)
    from_h = (hidden @ np.asarray(gru.hidden_weights)).reshape(3, -1)
    update, reset = expit(from_x[:2] + from_h[:2])
    return (1 - update) * hidden + update * np.tanh(from_x[2] + reset * from_h[2])


def test_the_gru():
    gru, (hidden, x) = GRU(4, 4, 5, key=key()), np.random.default_rng(0).normal(size=(2, 4))
    np.testing.assert_allclose(gru(hidden, x), gru_by_hand(gru, hidden, x), atol=1e-6)


def test_the_encoder_reads_each_episode_to_its_true_end():
    encoder, lengths = TaskEncoder(2, 4, 3, 5, key=key()), [5, 0, 2]
    valid = np.arange(5) < np.array(lengths)[:, None]
    steps = np.where(valid[..., None], np.random.default_rng(0).normal(size=(3, 5, 2)), 1e6)
    states = np.zeros((3, 4))
    for episode, row in np.argwhere(valid):
        states[episode] = gru_by_hand(encoder.gru, states[episode], steps[episode, row])
    expected = states[[0, 2]].mean(axis=0) @ np.asarray(encoder.projection)
    encode = jax.jit(TaskEncoder.__call__)
    np.testing.assert_allclose(encode(encoder, steps, valid), expected, rtol=1e-4)
    assert not encode(encoder, steps, valid & False).any()


@given(SEEDS, st.integers(1, 8))
def test_the_buffer_keeps_each_tasks_best_episodes(seed, size):
    rng, spec = np.random.default_rng(seed), qs.tasks("navigation", horizon=4).spec
    buffer = jax.tree.map(lambda x: np.stack([x, x]), BestEpisodes.empty(spec, size))
    returns = np.zeros((2, 0))
    for _ in range(2):
        valid = np.arange(4) < rng.integers(1, 5, (2, 3, 1))
        reward = -rng.random((2, 3, 4), np.float32) * valid  # an empty place must not win with 0
        obs = np.stack([reward, reward], axis=-1)
        buffer = buffer.merged(rollout_of(obs=obs, action=-obs, reward=reward, valid=valid))
        returns = np.concatenate([returns, reward.sum(axis=-1)], axis=1)
    kept = min(size, 6)
    np.testing.assert_allclose(buffer.reward.sum(-1)[:, :kept], -np.sort(-returns)[:, :kept], 1e-6)
    assert (buffer.obs[..., 0] == buffer.reward).all() and not buffer.valid[:, kept:].any()


@given(SEEDS, st.integers(1, 6))
def test_episodes_are_tallied_across_collections(seed, rows):
    rng, shape = np.random.default_rng(seed), (3, 4 * rows)
    ended, reward = rng.random(shape) < 0.2, rng.normal(size=shape).astype(np.float32)
    success = (rng.random(shape) < 0.1).astype(np.int8)
    first = np.pad(ended[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    first[0, 2 * rows] = True  # as after a restart, which ends no episode
    whole = rollout_of(
        first=first, terminated=ended, truncated=ended, reward=reward, success=success
    )
    statistics, last = EpisodeStatistics.empty(3), None
    for start in range(0, shape[1], rows):
        statistics, metrics = statistics.after(
            jax.tree.map(lambda x, s=start: x[:, s : s + rows], whole)
        )
        episodes = [
            (slot, slice(np.flatnonzero(first[slot, : row + 1])[-1], row + 1))
            for slot, row in np.argwhere(ended)
            if start <= row < start + rows
        ]
        if episodes:
            last = np.mean([reward[each].sum() for each in episodes])
            assert metrics["episode_length"] == np.mean([len(reward[each]) for each in episodes])
            assert metrics["success"] == np.mean([success[each].any() for each in episodes])
        assert last is None or metrics["return"] == pytest.approx(last, abs=1e-5)


def test_a_trial_is_split_into_its_episodes():
    first, valid = np.array([[[1, 0, 1, 0], [1, 1, 0, 0]], [[1] * 4, [1, 1, 1, 0]]], bool)[:, None]
    reward, success = np.float32([[[1, 2, 4, 8], [16, 32, 64, 0]]]), np.int8([[[0, 1, 0, 0]] * 2])
    found = by_episode(rollout_of(first=first, valid=valid, reward=reward, success=success), 2)
    expected = [[[3, 12], [16, 96]], [[2, 2], [1, 2]], [[1, 0], [0, 1]]]
    assert [each[0].tolist() for each in found] == expected


def test_e_maml_credits_are_standardized_over_all_tasks():
    reward, valid = (
        np.float32([[[1, 3, 0]], [[5, 7, 9]]]),
        np.array([[[1, 1, 0]], [[1, 1, 1]]], bool),
    )
    credits = exploration_credits(rollout_of(reward=reward, valid=valid))
    np.testing.assert_allclose(credits, (np.array([2, 7]) - 5) / np.sqrt(8), rtol=1e-6)
