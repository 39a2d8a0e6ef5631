import dataclasses
import shutil
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
from helpers import (
    REPOSITORY,
    assert_same,
    differ,
    line_tasks,
    read_metrics,
    simulator,
    without_times,
)
from simulators import Line

import quickstudy as qs
from quickstudy.core.types import Steps
from quickstudy.methods.imitation.bc import split_by_episode
from quickstudy.methods.imitation.mcpo import squared_mmd
from quickstudy.methods.trust_region import Case

SAMPLES = REPOSITORY / "tests" / "samples" / "format-1"
LINE = qs.tasks(Line)
NETWORK = {"hidden_sizes": (8,)}
STREAM = {**NETWORK, "num_envs": 8, "rollout_steps": 16}
FLAGS = "--num-envs 8 --rollout-steps 16"


def shown(rule, count=10, noise=0.0):
    rng = np.random.default_rng(0)
    observations = rng.uniform(-0.5, 1.5, (count, 8, 1))
    return [qs.Episode(x, rule(x) + noise * rng.standard_normal(x.shape)) for x in observations]


def timid(position):
    return np.clip(0.4 - position, -0.1, 0.1)


class Sides(gym.Env):
    """Paid for naming the side that it is shown, as 1 or 2."""

    observation_space, action_space = Line.observation_space, gym.spaces.Discrete(2, start=1)
    max_episode_steps = 8

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([0.0, 1.0], 1)
        return self.side, {}

    def step(self, action):
        reward = float(action == 1 + self.side[0])
        return self.reset()[0], reward, False, False, {}


def actions_of(agent, positions):
    controller = agent.controller(deterministic=True)
    return np.array([np.ravel(controller.act([x]))[0] for x in positions])


@pytest.mark.filterwarnings("ignore:.*lie outside")
@pytest.mark.parametrize(
    "loss", [pytest.param("likelihood", marks=pytest.mark.learns("bc")), "squared-error"]
)
def test_bc_recovers_the_rule_and_its_noise(loss):
    demos = shown(lambda x: 0.1 - 0.2 * x, count=60, noise=0.06)
    agent = qs.train(qs.BC(loss=loss, **NETWORK), LINE, demos=demos, iterations=8)
    np.testing.assert_allclose(actions_of(agent, [0, 0.5, 1]), [0.1, 0, -0.1], atol=0.02)
    assert 0.3 * np.exp(agent.state.best.head.log_std) == pytest.approx(0.06, rel=0.25)


@pytest.mark.parametrize(
    "algorithm", [qs.BC(**NETWORK), qs.BC(loss="squared-error", **NETWORK), qs.MCPO(**STREAM)]
)
def test_discrete_actions_are_cloned(algorithm):
    demos = shown(lambda x: 1 + (x > 0.5))
    agent = qs.train(algorithm, qs.tasks(Sides), demos=demos, iterations=1)
    assert actions_of(agent, [0, 1]).tolist() == [1, 2]


def test_bc_validates_on_whole_episodes_and_keeps_one_to_train_on():
    for count, share, expected in ((10, 0.25, 3), (2, 0.9, 1), (1, 0.5, 0), (5, 0, 0)):
        steps = Steps(None, None, np.repeat(np.arange(count), 3))
        training, held = split_by_episode(steps, share, np.random.default_rng(0))
        assert len(held) == 3 * expected and len(training) + len(held) == 3 * count
        assert not set(steps.episode[training]) & set(steps.episode[held])


def test_bc_stops_early_on_noise_and_acts_with_its_best_policy():
    algorithm, demos = (
        qs.BC(patience=2, validation_share=0.5, **NETWORK),
        shown(np.zeros_like, 2, 0.1),
    )
    qs.train(algorithm, LINE, demos=demos, steps=10**9, validate_every=1, out="run")
    lines, state = read_metrics("run"), qs.load("run", checkpoint="last").state
    losses = [line["validation_loss"] for line in lines]
    assert len(lines) == np.argmin(losses) + 3 and differ(state.best, state.policy.parameters)
    assert_same(qs.load("run").state, state)  # whatever the returns were
    assert lines[-1]["learning_rate"] < lines[0]["learning_rate"]
    with pytest.warns(qs.QuickstudyWarning, match="stopped early"):
        qs.resume("run", LINE, iterations=99)
    decayed = dataclasses.replace(algorithm, weight_decay=100)
    weights = qs.train(decayed, LINE, demos=demos, iterations=1).state.best.head.network.weights
    assert np.abs(weights[0]).max() < 0.02


@pytest.mark.parametrize(
    ("width", "draws", "offset", "spread"), [(2, 3, 3000, 1), (6, 1, 3000, 0.5), (6, 1, 0, 3000)]
)
def test_mmd_and_its_gradient_are_precise_far_from_the_origin(width, draws, offset, spread):
    noise = np.random.default_rng(0).standard_normal((draws + 2, 16, width))
    states, actions = np.float32(offset + spread * noise[0]), np.float32(offset + 0.5 * noise[1:])

    def exact(drawn):
        def mean(a, b):
            a, b = (np.hstack([states, x], dtype=float) for x in (a, b))
            return np.exp(-0.5 * ((a[:, None] - b) ** 2).sum(axis=2)).mean()

        own = [mean(a, drawn[i - 1]) - 2 * mean(a, actions[0]) for i, a in enumerate(drawn)]
        return np.mean(own) + mean(actions[0], actions[0])

    value, gradient = jax.jit(jax.value_and_grad(squared_mmd, 1))(states, actions[1:], actions[0])
    nudge = 1e-4 * noise[:draws]
    assert value == pytest.approx(exact(actions[1:]), rel=1e-4)
    change = (exact(actions[1:] + nudge) - exact(actions[1:] - nudge)) / 2
    assert np.sum(np.asarray(gradient) * nudge) == pytest.approx(change, rel=1e-3)


@pytest.mark.parametrize(
    "discrepancy",
    [pytest.param("mmd", marks=pytest.mark.learns("mcpo")), "sampled-mmd", "squared-error"],
)
def test_mcpo_stays_within_its_tolerance_and_surpasses_its_demonstrator(discrepancy):
    lines, algorithm = [], qs.MCPO(discrepancy=discrepancy, tolerance_growth=0.04, **STREAM)
    agent = qs.train(algorithm, LINE, demos=shown(timid), iterations=40, callback=lines.append)
    assert lines[0]["tolerance"] < 0.5 * lines[-1]["tolerance"]
    assert {line["case"] for line in lines} == {Case.SLACK, Case.ACTIVE}
    assert all(x["discrepancy"] <= x["tolerance"] and x["kl"] < 0.01 for x in lines)
    # The demonstrator stops at 0.4, and returns about -5.4. The best is -1.2.
    assert qs.evaluate(agent, LINE, deterministic=True).curve[0].returns.mean > -2.5


def test_init_keeps_the_policy_and_then_a_slack_mcpo_is_trpo():
    clone = qs.train(qs.BC(**NETWORK), LINE, demos=shown(timid), iterations=1)
    start = {"init": clone, "iterations": 3}
    trpo = qs.train(qs.TRPO(**STREAM), LINE, **start)
    mcpo = qs.train(qs.MCPO(tolerance=9, **STREAM), LINE, demos=shown(timid), **start)
    assert_same(mcpo.state.trpo, trpo.state)
    assert_same(trpo.state.normalizer, clone.state.normalizer)
    assert differ(trpo.state.learner.policy.parameters, clone.state.best)

    still = qs.train(qs.TRPO(max_kl=1e-9, **STREAM), LINE, init=clone, iterations=1, reset_std=True)
    np.testing.assert_allclose(actions_of(still, [0, 1]), actions_of(clone, [0, 1]), atol=1e-3)
    assert still.state.learner.policy.parameters.head.log_std == pytest.approx(0, abs=1e-3)
    with pytest.raises(qs.InputError, match=r"--hidden-sizes \(8,\), and this run \(64, 64\)"):
        qs.train(qs.PPO(), LINE, init=clone)


def test_mcpo_recovers_by_cloning_when_it_is_far_outside():
    far = qs.train(qs.BC(**NETWORK), LINE, demos=shown(lambda x: 0 * x - 0.3), iterations=1)
    lines, algorithm = [], qs.MCPO(tolerance=0.02, tolerance_growth=0, **STREAM)
    qs.train(algorithm, LINE, demos=shown(timid), init=far, iterations=2, callback=lines.append)
    assert lines[0]["case"] == Case.INFEASIBLE != lines[1]["case"]
    assert lines[0]["discrepancy"] > 0.02 > lines[1]["discrepancy"] > 0.015


def test_from_recording_to_a_resumed_run_without_its_inputs(cli):
    line, ppo = simulator("Line"), "--hidden-sizes 8 --iterations 1 --out"
    assert cli("train trpo", line, FLAGS, ppo, "teacher").status == 0
    assert cli("demos record teacher --episodes 3 --out shown.csv").status == 0
    summary = cli("demos inspect shown.csv --json --env", line).json
    assert (summary["format"], summary["episodes"], summary["steps"]) == ("csv", 3, 24)
    assert "never overwritten" in cli("demos record teacher --out shown.csv").err

    Path("shown.csv").write_text(Path("shown.csv").read_text().replace("obs_0", "x"))
    inputs = "--demos shown.csv --columns obs=x --init teacher"
    assert cli("train mcpo", line, FLAGS, inputs, "--iterations 1 --out run").status == 0
    assert cli("train --config run --out again").status == 0
    assert without_times(read_metrics("again")) == without_times(read_metrics("run"))
    Path("new.csv").write_text(Path("shown.csv").read_text().replace(",x,", ",obs_0,"))
    assert cli("train --config run --demos new.csv --out new").status == 0
    assert without_times(read_metrics("new")) == without_times(read_metrics("run"))
    Path("shown.csv").unlink()
    shutil.rmtree("teacher")
    assert cli("resume run --iterations 2").status == 0 and len(read_metrics("run")) == 2


def test_a_comparison_notices_that_its_demonstrations_changed(cli):
    Path("shown.csv").write_text("obs,action,done\n0,0.1,0\n1,0.2,1\n")
    command = ("compare bc", simulator("Line"), "--demos shown.csv --steps 32 --seeds 1 --out all")
    command += ("--set bc.hidden-sizes=8 --tasks 2 --episodes 1",)
    assert cli(*command).status == cli(*command).status == 0
    Path("shown.csv").write_text("obs,action,done\n0,0.1,0\n1,0.3,1\n")
    result = cli(*command)
    assert result.status == 2 and "shown.csv has changed since all/bc/seed-0" in result.err


def test_a_comparison_notices_that_its_start_was_trained_on(cli):
    line, sizes = simulator("Line"), "--set ppo.num-envs=8 --set ppo.rollout-steps=16"
    assert cli("train ppo", line, FLAGS, "--hidden-sizes 8 --iterations 1 --out first").status == 0
    command = ("compare ppo", line, sizes, "--set ppo.init=first --steps 32 --seeds 1 --out all")
    assert cli(*command).status == 0
    again = cli(*command, "--tasks 5")
    assert again.status == 0 and again.err.count("--tasks has no effect") == 1

    assert cli("resume first --iterations 2").status == 0
    Path("first/checkpoints/best.safetensors").unlink(missing_ok=True)
    result = cli(*command)
    assert result.status == 2 and "first has changed since all/ppo/seed-0" in result.err


def test_adapt_from_a_file(cli):
    Path("seen.csv").write_text(
        "x,y,action_0,action_1,score,done\n0,0,0.1,0,-1,0\n0.1,0,0,0,-2,1\n"
    )
    options = "--from seen.csv --columns obs=x,y reward=score --out adapted"
    result = cli("adapt", SAMPLES / "rl2", options)
    assert result.status == 0 and "1 episode and 2 steps" in result.out
    agent, adapted = qs.load(SAMPLES / "rl2"), qs.load("adapted")
    episode = qs.Episode([[0, 0], [0.1, 0]], [[0.1, 0], [0, 0]], [-1, -2])
    assert_same(adapted.state, agent.adapt([episode]).state)
    assert differ(adapted.state, agent.state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train bc Pendulum-v1", "--demos FILE"),
        ("train ppo Pendulum-v1 --demos {}/demos.csv", "does not learn from --demos"),
        ("train bc CartPole-v1 --demos {}/demos.csv", "width 3, and the environment's 4"),
        ("train bc Pendulum-v1 --gamma 0.9", "no option --gamma"),
        ("train maml navigation --init {}/ppo", "cannot start from --init"),
        ("train ppo navigation --init {}/rl2", "another kind of network"),
        ("train trpo navigation --init {}/trained --initial-std 2", "--reset-std"),
        ("train trpo navigation --init {}/trained --config init.toml", "--reset-std"),
        (
            "compare ppo navigation --steps 9 --set ppo.init={}/ppo --set ppo.initial-std=2",
            "--reset-std",
        ),
        ("train bc Pendulum-v1 --patience 10 --validation-share 0", "needs a validation loss"),
        ("train ppo navigation --config=", "--config is empty"),
        ("train ppo navigation --out=", "--out is empty"),
        ("adapt {}/rl2 --from=", "path of the demonstrations is empty"),
        ("adapt {}/trained --from {}/demos.csv", "cannot adapt from recorded"),
    ],
)
def test_refusals(cli, arguments, message):
    Path("init.toml").write_text("initial_std = 2")
    command, *words = (Path(word.replace("{}", str(SAMPLES))) for word in arguments.split())
    result = cli(command, *words, *["--out x"] * ("--out" not in arguments))
    assert result.status == 2 and message in result.err and not Path("x").exists()


@pytest.mark.parametrize(
    "algorithm",
    [
        qs.RL2(trial_episodes=3, meta_batch_size=4, minibatch_trials=4, memory_size=8, **NETWORK),
        qs.PEARL(meta_batch_size=4, train_tasks=4, encoder_sizes=(8,), **NETWORK),
    ],
    ids=["rl2", "pearl"],
)
def test_adapting_from_a_recording_equals_adapting_on_those_episodes(algorithm):
    recorded = []

    class Recorded(gym.Wrapper):
        def reset(self, **options):
            obs, info = self.env.reset(**options)
            recorded.append(qs.Episode([obs], [], []))
            return obs, info

        def step(self, action):
            result = self.env.step(action)
            for column, value in zip(recorded[-1], (result[0], action, result[1]), strict=False):
                column.append(value)
            return result

    agent = qs.train(algorithm, line_tasks(), iterations=1, workers=0)
    live = agent.adapt(Recorded(Line(goal=0.7)))
    replayed = agent.adapt(recorded)
    assert len(recorded) == 2 and differ(agent.state, live.state)
    assert_same(replayed.state, live.state, atol=1e-3)
    assert_same(agent.adapt(recorded[:1]).adapt(recorded[1:]).state, replayed.state)
    with pytest.raises(qs.InputError, match="no rewards"):
        agent.adapt([each._replace(rewards=None) for each in recorded])
