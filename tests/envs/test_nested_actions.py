"""A Dict or a Tuple of actions, such as a valve and a pump that is on or off."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from c_controller import CController
from gymnasium import spaces
from helpers import played

import quickstudy as qs
from quickstudy.core.spaces import describe_action_space, flat_action, nested_action

VALVE = spaces.Box(0, 2, (1,), np.float32)
SPACES = {
    "dict": spaces.Dict({"valve": VALVE, "pump": spaces.Discrete(2)}),
    "tuple": spaces.Tuple([spaces.Box(-1, 1, (2, 2)), spaces.Discrete(3, start=-1)]),
    "choices": spaces.Dict({"a": spaces.MultiBinary(2), "b": spaces.MultiDiscrete([3, 4])}),
    "deep": spaces.Dict({"a": spaces.Tuple([VALVE, spaces.Dict({"b": spaces.Discrete(4)})])}),
}


class Vessel(gym.Env):
    observation_space, max_episode_steps = spaces.Box(-9, 9, (1,)), 12

    def __init__(self, kind="dict", gain=1.0):
        self.action_space, self.gain = SPACES[kind], gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(-1, 1)
        return np.float32([self.level]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        flat = spaces.flatten(self.action_space, action)
        self.level += 0.3 * (self.gain * flat[-1] - flat[1])
        return np.float32([self.level]), -abs(self.level), False, False, {}


def on_and_off(observation):
    return {"pump": int(observation[0] > 0), "valve": [0.5 * (observation[0] <= 0)]}


@pytest.mark.parametrize("kind", SPACES)
def test_the_simulator_gets_members_of_its_own_space(kind):
    parts = describe_action_space(space := SPACES[kind], may_nest=True).parts
    space.seed(0)
    for action in (space.sample() for _ in range(10)):
        back = nested_action(parts, flat_action(parts, action))
        np.testing.assert_array_equal(spaces.flatten(space, back), spaces.flatten(space, action))
    assert played(qs.tasks(Vessel, env_args={"kind": kind}), [{}]).valid.sum() == 24


def test_belief_starts_from_a_baseline_and_its_exports_agree():
    tasks = qs.tasks(Vessel, vary={"gain": qs.uniform(0.5, 1.5)}, hide_reward=True)
    belief = qs.Belief(hidden_sizes=(16,), iteration_steps=100)
    qs.train(belief, tasks, baseline=on_and_off, iterations=1, workers=0, out="run")
    agent = qs.load("run")
    assert agent.spec.names.action == ("pump", "valve")
    agent.export("vessel.c"), agent.export("vessel.onnx")
    session = onnxruntime.InferenceSession("vessel.onnx")
    assert session.get_outputs()[0].shape[-1] == 2
    controller, in_c = agent.controller(), CController("vessel.c")
    for step, level in enumerate([0.8, 0.5, -0.7, -0.4]):
        action = controller.act([level])
        assert SPACES["dict"].contains(action)
        flat = [action["pump"], *action["valve"]]
        assert in_c.step([level], 0, not step)[1] == pytest.approx(flat, abs=1e-3)
    fallback = {"pump": 1, "valve": np.float32([0.25])}
    assert agent.controller().supervise([0.1], fallback, enabled=False) == (fallback, "shadow")
