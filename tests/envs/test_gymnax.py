import sys

import gymnax
import jax
import numpy as np
import pytest
from helpers import key

import quickstudy as qs


def test_steps_match_gymnax_with_each_tasks_parameters():
    tasks = qs.tasks(
        "gymnax/CartPole-v1",
        vary={"length": qs.uniform(0.2, 2)},
        env_args={"force_mag": 20, "masspole": 0.3, "max_steps_in_episode": 12},
    )
    with qs.Sampler(tasks) as sampler:
        drawn = sampler.draw(6, key())
        rollout = sampler.rows(qs.RandomActor(sampler.spec), drawn, key(), slots=1, rows=40)
    assert rollout.terminated.any() and (rollout.truncated & ~rollout.terminated).any()

    env, params = gymnax.make("CartPole-v1")
    params = params.replace(force_mag=20, masspole=0.3, total_mass=1.3, max_steps_in_episode=12)
    state = env.reset(jax.random.key(0), params)[1]
    for task, row in np.ndindex(6, 40):
        ours = jax.tree.map(lambda x, at=(task, 0, row): x[at], rollout)
        time = row - np.flatnonzero(rollout.first[task, 0, : row + 1])[-1]
        state, length = type(state)(time, *ours.obs), drawn[task]["length"]
        own = params.replace(length=length, polemass_length=0.3 * length)
        *_, reward, terminated, truncated, info = env.step(
            jax.random.key(0), state, ours.action[0], own
        )
        np.testing.assert_allclose(ours.final_obs, info["final_observation"], atol=1e-5)
        assert (ours.reward, ours.terminated, ours.truncated) == (reward, terminated, truncated)


def test_ppo_balances_the_pole(cli):
    result = cli("train ppo gymnax/CartPole-v1 --iterations 30 --json").json
    assert result["curve"][0]["return"]["mean"] > 400


def test_a_parameter_with_no_effect_is_named(cli):
    report = cli(
        "check gymnax/CartPole-v1 --vary masscart=uniform(1,2) --vary tau=uniform(.01,.03)",
        "--env-arg total_mass=2",  # which is then no longer derived
    )
    assert "differ in masscart" in report.out and "differ in tau" not in report.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gymnax/Cartpole-v1", "Did you mean gymnax/CartPole-v1"),
        ("gymnax/CartPole-v1", "has only one"),
        ("gymnax/CartPole-v1 --vary lenght=uniform(1,2)", "Did you mean length"),
        ("gymnax/CartPole-v1 --env-arg gravty=1", "Did you mean gravity"),
        ("gymnax/CartPole-v1 --env-arg gravity=high", "must be a number"),
        ("gymnax/CartPole-v1 --vary max_steps_in_episode=choice(5,9)", "--horizon"),
        ("gymnax/CartPole-v1 --env-arg gravity=[1,2]", "must be a number"),
        ("gymnax/MemoryChain-bsuite --vary memory_length=uniform(2,6)", "use choice"),
        ("gymnax/CartPole-v1 --env-arg max_steps_in_episode=0", "no steps"),
        ("gymnax/Pendulum-v1 --vary max_torque=uniform(1,3)", "share their spaces"),
    ],
)
def test_refusals(arguments, message, cli):
    result = cli("train rl2", arguments)
    assert result.status == 2 and message in result.err


def test_without_gymnax_the_install_line_is_given(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    result = cli("check gymnax/CartPole-v1")
    assert result.status == 2 and 'pip install ".[gymnax]"' in result.err
