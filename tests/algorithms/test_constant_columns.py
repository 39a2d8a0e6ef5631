"""A column that never changed in training is named, and has no effect on the action."""

import functools

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from c_controller import CController
from gymnasium import spaces

import quickstudy as qs
from quickstudy.core.spaces import describe_space
from quickstudy.core.teams import Member, Team
from quickstudy.extras.teams.controller import TeamActor
from quickstudy.learning.normalizer import Normalizer
from quickstudy.runs.constant_columns import constant_columns, warn_of_constant_columns

pytestmark = pytest.mark.filterwarnings("ignore::quickstudy.QuickstudyWarning")

SUPPLY = np.float32(230)
USUAL = {"supply": SUPPLY, "alarm": 0.0, "mode": 0}
CHANGES = [{"supply": 230.01}, {"supply": 1e6}, {"alarm": 1.0}]


def reading(speed, wanted, supply, alarm, mode):
    return np.float32([speed, wanted, supply, alarm]), mode


class Fan(gym.Env):
    """The supply differs only by rounding, the alarm is never raised, and mode 2 is never used."""

    observation_space = spaces.Tuple((spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(3)))
    action_space, max_episode_steps = spaces.Box(-1, 1, (1,)), 10

    def __init__(self, drag=0.5, alarms=False):
        self.drag, self.alarms = drag, alarms

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed, self.wanted = self.np_random.uniform(-1, 1, 2)
        return self._reading(), {}

    def step(self, action):
        self.speed += action[0] - self.drag * self.speed
        return self._reading(), -abs(self.speed - self.wanted), False, False, {}

    def _reading(self):
        rounding, alarm, mode = self.np_random.integers(2, size=3)
        supply = SUPPLY + rounding * np.spacing(SUPPLY)
        return reading(self.speed, self.wanted, supply, alarm * self.alarms, mode)


def fans(**arguments):
    return qs.tasks(Fan, vary={"drag": qs.uniform(0.1, 0.9)}, env_args=arguments)


def shown():
    rng = np.random.default_rng(0)
    rows = [[*rng.uniform(-1, 1, 2), SUPPLY, 0, step % 2] for step in range(10)]
    return [qs.Episode(np.array(rows), rng.uniform(-1, 1, (10, 1)))] * 2


NETWORK = {"hidden_sizes": (8,)}
BELIEF = {**NETWORK, "iteration_steps": 80, "batch_size": 8, "updates_per_step": 0.1}
GRADIENT = {**NETWORK, "meta_batch_size": 2, "fast_batch_size": 3}
STREAM = {**NETWORK, "num_envs": 2, "rollout_steps": 20}
METHODS = {
    "belief": qs.Belief(**BELIEF),
    "ppo": qs.PPO(**STREAM, minibatch_size=20),
    "pearl": qs.PEARL(**NETWORK, train_tasks=2, meta_batch_size=2, context_size=4),
    "skills": qs.Skills(**NETWORK, position=("1",), batch_episodes=6, num_skills=2),
    "bc": qs.BC(**NETWORK, updates=2, batch_size=4),
    "blind": qs.Belief(**BELIEF, knows="nothing"),
    "rl2": qs.RL2(**NETWORK, meta_batch_size=4, minibatch_trials=2, memory_size=4),
    "maml": qs.MAML(**GRADIENT),
    "tesp": qs.TESP(**GRADIENT, inner_steps=1),
    "sac": qs.SAC(**NETWORK, iteration_steps=80, warmup_steps=40, batch_size=8),
}
NAMES = [
    name if number < 5 else pytest.param(name, marks=pytest.mark.exhaustive)
    for number, name in enumerate(METHODS)
]


@functools.cache
def trained(name):
    demos = shown() if name == "bc" else None
    return qs.train(METHODS[name], fans(), iterations=1, workers=0, demos=demos)


def readings(**changes):
    """The changes come in the middle of an episode, and stay."""
    speeds = enumerate(np.linspace(-0.5, 0.5, 6))
    return [reading(x, 0.3, **USUAL | (changes if step > 1 else {})) for step, x in speeds]


def actions(agent, observations):
    controller, found = agent.controller(deterministic=True), []
    for obs in observations:
        found.append(controller.act(obs))
        controller.observe(-0.5, False)
    return np.ravel(found).tolist(), controller


@pytest.mark.parametrize("name", NAMES)
def test_constant_columns_are_found_and_have_no_effect(name):
    agent = trained(name)
    actor = agent.algorithm.actor(agent.state)
    assert constant_columns(actor, agent.spec.observation) == [2, 3, 6]
    usual = actions(agent, readings())[0]
    assert len(set(usual)) > 1
    for change in CHANGES:
        assert actions(agent, readings(**change))[0] == usual


def test_a_value_never_seen_is_just_none_of_the_others():
    normalizer = trained("ppo").state.normalizer
    unseen, none = (np.float32([0, 0, SUPPLY, 0, 0, 0, flag]) for flag in (1, 0))
    np.testing.assert_array_equal(normalizer(unseen), normalizer(none))


def test_they_do_not_reach_an_estimate_or_a_context():
    usual, changed = (actions(trained("belief"), readings(**x))[1] for x in ({}, CHANGES[1]))
    np.testing.assert_array_equal(usual._memory.sums, changed._memory.sums)

    def adapted(**changes):
        rows = np.array([np.append(*each) for each in readings(**changes)])
        episode = qs.Episode(rows, np.zeros((5, 1)), np.zeros(5))
        return trained("pearl").adapt([episode]).state.belief

    np.testing.assert_array_equal(adapted(), adapted(**CHANGES[0]))


def test_exports_ignore_them_too():
    agent, observations = trained("belief"), readings(supply=231.0, alarm=1.0)
    usual = actions(agent, readings())[0]
    agent.export("fan.c")
    program = CController("fan.c")
    found = [program.step(np.append(*x), -0.5, not n)[1] for n, x in enumerate(observations)]
    np.testing.assert_allclose(np.ravel(found), usual, atol=1e-5)

    trained("ppo").export("fan.onnx")
    session = onnxruntime.InferenceSession("fan.onnx")
    names = [each.name for each in session.get_inputs()]
    feeds = (dict(zip(names, map(np.asarray, x), strict=True)) for x in observations)
    found = [session.run(["action"], feed)[0] for feed in feeds]
    np.testing.assert_allclose(np.ravel(found), actions(trained("ppo"), readings())[0], atol=1e-5)


def test_a_step_of_a_set_point_that_never_moved_within_an_episode_is_no_change_to_belief():
    features = trained("belief").state.features
    before = np.float32([0, 0.3, SUPPLY, 0, 1, 0, 0])
    after = np.float32([0.1, -0.3, SUPPLY, 0, 1, 0, 0])
    change = features.changes.standardized(features.change(before, after))
    assert change[0] != 0 and change[1] == 0


def test_a_column_that_begins_to_change_after_init_is_used():
    start = trained("bc")
    agent = qs.train(METHODS["ppo"], fans(alarms=True), init=start, iterations=1, workers=0)
    assert constant_columns(agent.algorithm.actor(agent.state), agent.spec.observation) == [2, 6]
    assert actions(agent, readings(alarm=1.0))[0] != actions(agent, readings())[0]
    np.testing.assert_array_equal(agent.state.normalizer.mean, start.state.normalizer.mean)


def test_small_but_real_variation_is_kept():
    noise = np.random.default_rng(0).normal(size=100)
    columns = {
        "on a large offset": 1e6 + noise,
        "in tiny units": 1e-9 * noise,
        "once": np.arange(100) == 50,
        "rounding in float32": np.sin(noise, dtype="f4") ** 2 + np.cos(noise, dtype="f4") ** 2,
        "rounding around zero": (noise + 100) - 100 - noise,
    }
    obs = np.column_stack(list(columns.values())).astype(np.float32)
    normalizer = Normalizer.empty(5).updated(obs, np.ones(100, bool))
    for each in (normalizer, normalizer.settled()):
        assert each.constant(np).tolist() == [False, False, False, True, True]


def test_the_warning_names_them():
    agent = trained("ppo")
    actor = agent.algorithm.actor(agent.state)
    with pytest.warns(qs.QuickstudyWarning, match=r"^obs\[2\], obs\[3\] and obs\[6\] never"):
        warn_of_constant_columns(actor, agent.spec)
    with pytest.warns(qs.QuickstudyWarning, match="^c, d and g never changed"):
        warn_of_constant_columns(actor, agent.spec, list("abcdefg"))
    spaces_of_one = agent.spec.observation, describe_space(Fan.action_space)
    team = Team(tuple(Member(x, *spaces_of_one) for x in "ab"), "concurrent", "together", 0, False)
    with pytest.warns(qs.QuickstudyWarning, match=r"a's obs\[6\], b's obs\[2\]"):
        warn_of_constant_columns(TeamActor((actor,) * 2, team), qs.Spec(*team.spaces, 10, team))
