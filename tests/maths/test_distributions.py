import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import key
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from quickstudy.core.spaces import Box
from quickstudy.core.types import Spec
from quickstudy.learning.distributions import Categorical, Gaussian
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Policy

COUNTS = (2, 4)
ACTIONS = jnp.array(list(itertools.product(*map(range, COUNTS))))


def categorical(seed):
    return Categorical.from_logits(jax.random.normal(key(seed), (8,)), COUNTS)


def test_a_spread_stays_on_its_floor_and_can_rise_from_it():
    box = Box((2,), (-1.0, -1.0), (1.0, 1.0), "float32")
    policy = Policy(Spec(box, box, 1), (3,), "tanh", min_std=0.5, key=key())
    sunk = eqx.tree_at(lambda each: each.log_std, policy, jnp.log(jnp.array([0.1, 0.7])))
    floored, obs = sunk.with_std_floor(), jnp.zeros(2)
    assert np.exp(sunk(obs).log_std) == pytest.approx([0.5, 0.7])
    assert np.exp(floored.log_std) == pytest.approx([0.5, 0.7])
    assert jax.grad(lambda each: each(obs).log_std.sum())(floored).log_std.tolist() == [1, 1]


def test_gaussian_density_and_kl_match_scipy():
    p, q = Gaussian(jnp.array([0.3]), jnp.array([-0.5])), Gaussian(jnp.array([-1.0]), jnp.ones(1))
    first, second = stats.norm(0.3, np.exp(-0.5)), stats.norm(-1, np.e)
    assert p.log_prob(jnp.array([0.9])) == pytest.approx(first.logpdf(0.9), rel=1e-5)
    kl, _ = integrate.quad(lambda x: first.pdf(x) * (first.logpdf(x) - second.logpdf(x)), -9, 9)
    assert p.kl(q) == pytest.approx(kl, rel=1e-5)

    samples = jax.vmap(p.sample)(jax.random.split(key(), 5000))
    assert stats.kstest(np.ravel(samples), first.cdf).pvalue > 0.001


def test_categorical_matches_enumeration():
    p, q = categorical(0), categorical(1)
    log_p, log_q = jax.vmap(p.log_prob)(ACTIONS), jax.vmap(q.log_prob)(ACTIONS)
    assert jnp.exp(log_p).sum() == pytest.approx(1, abs=1e-5)
    assert p.kl(q) == pytest.approx(float(jnp.exp(log_p) @ (log_p - log_q)), abs=1e-5)
    assert p.mode().tolist() == ACTIONS[log_p.argmax()].tolist()

    samples = np.asarray(jax.vmap(p.sample)(jax.random.split(key(), 20_000)))
    shares = [(samples == action).all(axis=1).mean() for action in np.asarray(ACTIONS)]
    assert sum(shares) == pytest.approx(1)
    np.testing.assert_allclose(shares, jnp.exp(log_p), atol=0.015)


@given(st.integers(0, 2**32 - 1), st.lists(st.integers(2, 30), min_size=1, max_size=5))
def test_merged_statistics_equal_those_of_all_valid_rows(seed, sizes):
    rng = np.random.default_rng(seed)
    normalizer, kept = Normalizer.empty(3), []
    for size in sizes:
        obs = rng.normal(1000, [0.5, 1, 50], (2, size, 3)).astype(np.float32)
        valid = np.arange(size) < [[1], [size]]
        obs[~valid] = 1e6
        normalizer = normalizer.updated(obs, valid)
        kept.extend(obs[valid].astype(float))
    np.testing.assert_allclose(normalizer.mean, np.mean(kept, axis=0), rtol=1e-6)
    np.testing.assert_allclose(normalizer.variance, np.var(kept, axis=0), rtol=2e-3)


def test_normalizer_handles_tiny_and_constant_inputs():
    obs = np.float32([[1e-6, 1000.1], [3e-6, 1000.1]])
    normalizer = Normalizer.empty(2).updated(obs, np.ones(2, bool))
    np.testing.assert_allclose(normalizer(obs[1]), [1, 0], atol=1e-3)
    np.testing.assert_array_equal(Normalizer.empty(2)(obs[1]), obs[1])
