"""SAC, TD3, DDPG and DQN."""

import dataclasses
import shutil
from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, key, line_tasks, read_metrics
from scipy import stats
from simulators import Camera, Guess, Line, Paid, Seeker, Steady

import quickstudy as qs
from quickstudy.learning.distributions import SquashedGaussian
from quickstudy.learning.features import ObservationLayout
from quickstudy.learning.replay import Transitions
from quickstudy.methods.off_policy import batches, dqn, loop, sac, td3
from quickstudy.methods.off_policy.ddpg import Noisy
from quickstudy.methods.off_policy.loop import SometimesRandom

BASE = {
    "hidden_sizes": (32,),
    "batch_size": 32,
    "warmup_steps": 80,
    "iteration_steps": 200,
    "updates_per_step": 1,
    "learning_rate": 0.005,
    "target_rate": 0.05,
    "gamma": 0.8,
}
METHODS = {
    "sac": qs.SAC(**BASE),
    "td3": qs.TD3(**BASE),
    "ddpg": qs.DDPG(**BASE),
    "dqn": qs.DQN(**BASE, epsilon_steps=200),
}
BITS = qs.tasks("bit-flip", env_args={"bits": 12})


def final_state(algorithm, tasks, iterations=1, **options):
    agent = qs.train(
        algorithm, tasks, iterations=iterations, workers=0, validate_every=99, **options
    )
    return agent.state


@pytest.mark.learns("sac", "td3", "ddpg")
@pytest.mark.parametrize("name", ["sac", "td3", "ddpg"])
def test_it_learns(name):
    tasks = qs.tasks(Line)
    agent = qs.train(METHODS[name], tasks, iterations=5, workers=0)
    # The best is about -1.2, and standing still gives -8.
    assert qs.evaluate(agent, tasks, episodes=20, deterministic=True).curve[0].returns.low > -2
    assert qs.evaluate(agent, tasks, episodes=20, deterministic=False).deterministic == (
        name != "sac"
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sac", "box"),
        pytest.param("dqn", "discrete", marks=pytest.mark.learns("dqn")),
        ("dqn", "multi_discrete"),
        ("dqn", "multi_binary"),
    ],
)
def test_every_action_space_is_learned(name, kind):
    tasks = qs.tasks(Guess, env_args={"kind": kind})
    agent = qs.train(METHODS[name], tasks, iterations=4, workers=0)
    assert qs.evaluate(agent, tasks, episodes=4, deterministic=True).curve[0].returns.mean > -0.1


def test_dqn_learns_from_pixels():
    tasks = qs.tasks(Camera, env_args={"with_vector": True})
    agent = qs.train(dataclasses.replace(METHODS["dqn"], learning_rate=1e-3), tasks, iterations=2)
    assert qs.evaluate(agent, tasks, episodes=20).curve[0].returns.mean == 1


def test_hindsight_solves_what_dqn_alone_does_not():
    def success(her):
        algorithm = dataclasses.replace(METHODS["dqn"], her=her)
        agent = qs.train(algorithm, BITS, steps=20_000, validate_every=99)
        return qs.evaluate(agent, BITS).curve[0].success.mean

    assert success(her=True) > 0.7 and success(her=False) < 0.2


@pytest.mark.parametrize("name", ["sac", pytest.param("td3", marks=pytest.mark.exhaustive)])
def test_hindsight_works_with_continuous_actions(name):
    class Walled(Seeker):  # or else to fall would be the quickest way to end the costs
        def step(self, action):
            obs, reward, _, _, info = super().step(action)
            return obs, reward, False, False, info

    tasks, algorithm = qs.tasks(Walled), dataclasses.replace(METHODS[name], her=True)
    agent = qs.train(algorithm, tasks, steps=5000, workers=0, validate_every=99)
    assert qs.evaluate(agent, tasks, deterministic=True).curve[0].success.mean > 0.6


@pytest.mark.parametrize("name", ["td3", "dqn"])
@pytest.mark.parametrize("terminates", [False, True])
def test_values_run_on_past_a_time_limit_but_not_past_the_end(name, terminates):
    tasks = qs.tasks(
        Steady, env_args={"discrete": name == "dqn", "terminates": terminates}, allow_no_effect=True
    )
    state = final_state(METHODS[name], tasks, 5)
    inputs = ObservationLayout.of(tasks.spec.observation).read(
        np.float32([[2]]), state.scales.observations
    )
    if name == "dqn":
        value = state.learner.network.parameters.by_row(inputs).mean()
    else:
        value = state.learner.critics.parameters[0].by_row(inputs, np.zeros((1, 1))).mean()
    # The observation after the limit is never acted on, so its value is only extrapolated.
    assert value == pytest.approx(1, abs=0.1) if terminates else value > 2.5


def made_up_batch(name, spec):
    algorithm, rng = METHODS[name], np.random.default_rng(0)
    state = algorithm.init(spec, key())

    def jostled(x):
        return x + rng.normal(0, 0.3, x.shape).astype("f4") if x.dtype == np.float32 else x

    obs, final_obs = rng.normal(size=(2, 6, 1)).astype("f4")
    action = (
        rng.integers(2, size=(6, 1)) if name == "dqn" else rng.uniform(-1, 1, (6, 1)).astype("f4")
    )
    steps = Transitions(obs, action, rng.normal(size=6), final_obs, np.arange(6) % 3 == 0)
    noise, layout = (
        rng.normal(0, 2, size=(6, 2, 1)).astype("f4"),
        ObservationLayout.of(spec.observation),
    )
    batch = batches.batch_of(algorithm, layout, state.scales, steps, noise)
    return algorithm, jax.tree.map(jostled, state.learner), steps, batch


def by_hand(network, *inputs):
    (first, second), (first_bias, second_bias) = network.mlp.weights, network.mlp.biases
    return (
        np.maximum(np.hstack(inputs) @ np.array(first) + first_bias[None], 0) @ second
        + second_bias[None]
    )


def test_sacs_critic_loss_is_the_papers():
    _, learner, steps, batch = made_up_batch("sac", qs.tasks(Steady).spec)
    policy = SquashedGaussian.of(by_hand(learner.policy.parameters, steps.final_obs))
    mean, std = np.float64(policy.mean), np.exp(np.float64(policy.log_std))
    x = mean + std * batch.noise[:, 0]
    log_prob = stats.norm.logpdf(x, mean, std) - np.log(1 - np.tanh(x) ** 2)
    lowest = np.minimum(*(by_hand(q, steps.final_obs, np.tanh(x)) for q in learner.target_critics))
    soft = (lowest - np.exp(learner.log_temperature.parameters) * log_prob)[:, 0]
    target, critics = steps.reward + 0.8 * ~steps.terminated * soft, learner.critics.parameters
    errors = [by_hand(q, steps.obs, steps.action)[:, 0] - target for q in critics]
    assert sac.critic_loss(critics, learner, batch) == pytest.approx(np.square(errors).mean(), 1e-4)


def test_td3s_targets_are_the_papers_and_its_policy_waits():
    algorithm, learner, steps, batch = made_up_batch("td3", qs.tasks(Steady).spec)
    action = np.tanh(by_hand(learner.target_policy, steps.final_obs))
    action = np.clip(action + np.clip(0.2 * batch.noise[:, 0], -0.5, 0.5), -1, 1)
    lowest = np.minimum(*(by_hand(q, steps.final_obs, action) for q in learner.target_critics))
    after, report = jax.jit(td3.update, static_argnums=0)(algorithm, learner, batch)
    target = steps.reward + 0.8 * ~steps.terminated * lowest[:, 0]
    assert report["value"] == pytest.approx(float(target.mean()), 1e-4)
    assert_same((after.policy, after.target_critics), (learner.policy, learner.target_critics))


def test_dqn_chooses_by_one_network_and_judges_by_the_other():
    spec = qs.tasks(Steady, env_args={"discrete": True}).spec
    algorithm, learner, steps, batch = made_up_batch("dqn", spec)
    online, judged = (
        by_hand(q, steps.final_obs) for q in (learner.network.parameters, learner.target)
    )
    assert (online.argmax(axis=1) != judged.argmax(axis=1)).any()
    target = steps.reward + 0.8 * ~steps.terminated * judged[np.arange(6), online.argmax(axis=1)]
    report = jax.jit(dqn.update, static_argnums=0)(algorithm, learner, batch)[1]
    assert report["value"] == pytest.approx(float(target.mean()), 1e-4)
    values = by_hand(learner.network.parameters, steps.obs)[np.arange(6), steps.action[:, 0]]
    assert report["critic_loss"] == pytest.approx(float(np.mean((values - target) ** 2)), 1e-4)


def test_the_squashed_density_integrates_to_one_and_is_finite_at_the_bounds():
    noise = np.linspace(-6, 6, 20_001, dtype=np.float32)[:, None]
    action, log_prob = SquashedGaussian(0 * noise + 0.4, 0 * noise - 0.5).with_noise(noise)
    assert np.trapezoid(np.exp(log_prob), action[:, 0]) == pytest.approx(1, abs=1e-3)
    assert np.isfinite(SquashedGaussian(0 * noise + 80, 0 * noise).with_noise(noise)[1]).all()


def test_the_temperature_brings_the_entropy_to_its_target():
    seen = []
    final_state(METHODS["sac"], qs.tasks(Line), 12, callback=seen.append)
    assert seen[-1]["entropy"] == pytest.approx(-1, abs=0.2) and seen[0]["entropy"] > -0.5


class Idle(eqx.Module):
    def initial_memory(self):
        return None

    def act(self, memory, percept, key):
        return jnp.zeros(2), None, {}


@pytest.mark.parametrize("theta", [1.0, 0.15])
def test_noise_is_each_slots_own_and_restarts_with_its_episode(theta):
    with qs.Sampler(qs.tasks(Seeker, env_args={"tolerance": 0.6}), workers=0) as sampler:
        parts = [
            sampler.rows(Noisy(Idle(), 2, 0.1, theta), [{}], key(n), slots=50, rows=2)
            for n in range(40)
        ]
    noise = np.concatenate([part.action[0, ..., 0] for part in parts], axis=1)
    first = np.concatenate([part.first[0] for part in parts], axis=1)
    assert 0 < first[:, 5].mean() < 1
    before, after, first = noise[:, :-1], noise[:, 1:], first[:, 1:]
    for rows, kept in ((first, 0), (~first, 1 - theta)):
        assert np.polyfit(before[rows], after[rows], 1)[0] == pytest.approx(kept, abs=0.06)
        assert np.std(after[rows] - kept * before[rows]) == pytest.approx(0.1, rel=0.06)


@pytest.mark.parametrize("chance", [0, 0.3, 1])
def test_the_chance_of_a_random_action(chance):
    with qs.Sampler(qs.tasks("navigation")) as sampler:
        actor = SometimesRandom(Idle(), qs.RandomActor(sampler.spec), np.float32(chance))
        action = sampler.rows(actor, sampler.draw(1, key()), key(), slots=50, rows=100).action
    assert action.any(axis=-1).mean() == pytest.approx(chance, abs=0.02)


@pytest.mark.parametrize("num_envs", [1, 4, 25])
def test_the_number_of_environments_does_not_change_the_number_of_updates(num_envs):
    seen, algorithm = [], dataclasses.replace(METHODS["dqn"], updates_per_step=0.33)
    state = final_state(algorithm, BITS, 3, num_envs=num_envs, callback=seen.append)
    taken = jax.tree.leaves(state.learner.network.adam)[0]
    assert seen[-1]["env_steps"] == 600 and taken == sum(x["updates"] for x in seen) == 171


@pytest.mark.parametrize("overlap, lag", [(False, 0), (True, 1)])
def test_with_overlap_it_acts_one_run_of_updates_behind_and_loses_none(overlap, lag):
    algorithm, taken = dataclasses.replace(METHODS["sac"], overlap=overlap, warmup_steps=0), []

    def explorer(state):
        taken.append(int(state.learner.policy.steps))
        return algorithm.actor(state)

    with qs.Sampler(line_tasks(), workers=0) as sampler:
        start = algorithm.init(sampler.spec, key())
        state, metrics = loop.iterate(algorithm, start, sampler, key(), explorer, sac.update)
    assert taken == [40 * max(collection - lag, 0) for collection in range(5)]
    assert state.learner.policy.steps == metrics["updates"] == 200


@pytest.mark.parametrize(
    "options, counts, chance",
    [
        ({}, (50,), 0.05),
        ({"her": True}, (4,), 0.05),
        ({"her": True}, (5, 5), 0.15),
        ({"her": True}, (200,), 0.3),
        ({"her": True, "epsilon": 0}, (50,), 0),
    ],
)
def test_hindsight_explores_more_among_more_actions(options, counts, chance, monkeypatch):
    monkeypatch.setattr(loop, "iterate", lambda *arguments: arguments[-1](10**6))
    state = SimpleNamespace(learner=dqn.Learner(None, None, counts))
    assert qs.DQN(**options).iterate(state, None, None) == pytest.approx(chance)


def test_scores_carry_across_collections():
    seen = []  # an episode spans three collections, and often two iterations
    algorithm = dataclasses.replace(METHODS["dqn"], update_every=4, iteration_steps=16)
    final_state(
        algorithm,
        qs.tasks(Steady, env_args={"discrete": True}, allow_no_effect=True),
        3,
        callback=seen.append,
    )
    assert [(x["return"], x["episode_length"]) for x in seen] == [(3, 3)] * 3


def test_large_rewards_are_scaled_down():
    learners = [
        final_state(METHODS["td3"], qs.tasks(Paid, env_args={"scale": scale})).learner
        for scale in (2.0**4, 2.0**20)
    ]
    assert_same(*learners, atol=1e-4)


def test_a_resumed_run_equals_an_unbroken_one_though_the_ring_wraps(monkeypatch):
    algorithm = dataclasses.replace(METHODS["dqn"], her=True, buffer_size=300)
    qs.train(algorithm, BITS, iterations=6, out="whole")
    learned, calls = loop._queue_updates, iter(range(99))

    def interrupted(*arguments):
        if next(calls) == 19:  # the fourth iteration has by then written all its rows
            raise KeyboardInterrupt
        return learned(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_queue_updates", interrupted)
        qs.train(algorithm, BITS, iterations=6, out="parts", validate_every=2)
    shutil.copytree("parts", "bare", ignore=shutil.ignore_patterns("replay"))
    qs.resume("parts", BITS)
    assert_same(*(qs.load(run, checkpoint="last").state for run in ("whole", "parts")))

    saved = Path("bare/checkpoints/last.safetensors").read_bytes()
    with pytest.warns(qs.QuickstudyWarning, match="already used"):
        qs.resume("bare", BITS, iterations=3)
    assert Path("bare/checkpoints/last.safetensors").read_bytes() == saved
    with pytest.warns(qs.QuickstudyWarning, match="no replay buffer"):
        qs.resume("bare", BITS)
    assert [line["updates"] for line in read_metrics("bare")] == [120, 200, 200] * 2


def test_as_a_control_each_environment_plays_whole_episodes_of_ever_new_tasks():
    seen = []
    agent = qs.train(METHODS["sac"], line_tasks(), iterations=2, workers=0, callback=seen.append)
    assert len(agent._checkpoint.seen_tasks) == 10 * 4 and seen[-1]["episode_length"] == 8


def test_large_images_are_not_taken_for_a_large_network():
    spec = qs.tasks(Camera, env_args={"shape": (400, 11, 3)}).spec
    assert qs.DQN(batch_size=1, iteration_steps=1).plan(spec).memory_bytes < 100e6


def test_nothing_recompiles(caplog):
    algorithm = METHODS["td3"]
    with qs.Sampler(line_tasks(), workers=0) as sampler:
        state = algorithm.init(sampler.spec, key())
        for number in range(3):
            caplog.clear()
            with jax.log_compiles():
                state, _ = algorithm.iterate(state, sampler, key(number))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sac CartPole-v1", "needs continuous actions"),
        ("pearl bandit", "needs continuous actions"),
        ("dqn Pendulum-v1", "needs discrete actions"),
        ("sac Pendulum-v1 --buffer-size 1e13", "Lower --buffer-size"),
        ("pearl navigation --buffer-size 1e13", "Lower --buffer-size"),
        ("sac Pendulum-v1 --gae-lambda 1", "no option --gae-lambda"),
    ],
)
def test_refusals(arguments, message, cli):
    result = cli("train", arguments, "--workers 0 --out run")
    assert result.status == 2 and message in result.err and not Path("run").exists()
