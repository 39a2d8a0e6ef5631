"""Small multi-agent and event-driven environments whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from simulators import box

import quickstudy as qs


class Echo(ParallelEnv):
    """Each agent is shown a bit, and paid for repeating it. Action 2 is masked, unless `free`."""

    possible_agents, max_cycles = ("ann", "bob"), 4

    def __init__(self, flip=0, free=False, stuck=False, uneven=False):
        self.flip, self.free, self.stuck, self.uneven = flip, free, stuck, uneven

    def observation_space(self, agent):
        return box(1)

    def action_space(self, agent):
        return box(1, 1) if self.uneven and agent == "bob" else spaces.Discrete(2 + (not self.free))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        return self._shown()

    def step(self, actions):
        assert actions.keys() == set(self.agents) and np.max(actions["ann"]) < 2
        said = {agent: int(np.max(action) > 0) for agent, action in actions.items()}
        rewards = {agent: float(said[agent] == self.bits[agent] ^ self.flip) for agent in actions}
        self.steps += 1
        over, (observations, infos) = self.steps == self.max_cycles, self._shown()
        self.agents = [] if over else self.agents
        return (
            observations,
            rewards,
            dict.fromkeys(actions, False),
            dict.fromkeys(actions, over),
            infos,
        )

    def _shown(self):
        self.bits = {agent: self.rng.integers(2) for agent in self.agents}
        info = {} if self.free else {"action_mask": np.array([1, 1, 0]) * (not self.stuck)}
        return {k: np.float32([x]) for k, x in self.bits.items()}, dict.fromkeys(self.agents, info)


class Reserve(Echo):
    """`cy` never plays."""

    possible_agents = ("ann", "bob", "cy")

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.agents.remove("cy")
        return self._shown()


class Shifts(ParallelEnv):
    """`early` works steps 0 to 2 and quits; `late` joins at step 2, and is cut off after step 4."""

    possible_agents = ("early", "late")

    def observation_space(self, agent):
        return box(1)

    def action_space(self, agent):
        return spaces.Discrete(2, start=5)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = ["early"], 0
        return {"early": np.float32([0]), "common": None}, {}

    def step(self, actions):
        assert list(actions) == self.agents and set(actions.values()) <= {5, 6}
        self.steps += 1
        named = self.agents + ["late"] * (self.steps == 2)
        quits = {x: x == "early" and self.steps == 3 for x in named}
        cut = dict.fromkeys(named, self.steps == 5)
        self.agents = [x for x in named if not (quits[x] or cut[x])]
        rewards = {x: self.steps * (1 if x == "early" else 10) for x in actions}
        return {x: np.float32([self.steps]) for x in named}, rewards, quits, cut, {}


class Relay(ParallelEnv):
    """`a` is cut off after step 1, and stays listed as that. `b` finishes after step 3."""

    possible_agents = ("a", "b")

    def __init__(self, masks_at_reset=True):
        self.first_info = {"action_mask": [1, 0]} if masks_at_reset else {}

    def observation_space(self, agent):
        return box(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = ["a", "b"], 0
        return {x: [1] for x in self.agents}, dict.fromkeys(self.agents, self.first_info)

    def step(self, actions):
        self.steps += 1
        self.agents = ["b"] * (self.steps < 3)
        infos = {x: {"action_mask": [x in self.agents, 0]} for x in actions} | {"dt": 2.0}
        endings = {"a": False, "b": self.steps == 3}, {"a": True, "b": False}
        return {x: [1] for x in actions}, dict.fromkeys(actions, 1.0), *endings, infos


class Lives(AECEnv):
    """A player whose every move ends its life. It is back at once, until it has had two."""

    possible_agents = ("cat",)

    def observation_space(self, agent):
        return box(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return [self.lives]

    def reset(self, seed=None, options=None):
        self.lives, self.agents, self.agent_selection = 2, ["cat"], "cat"
        self.terminations, self.truncations, self.infos = {"cat": False}, {"cat": False}, {}

    def step(self, action):
        moved = action is not None
        self.lives -= not moved
        self.terminations, self.rewards = {"cat": moved}, {"cat": float(moved)}
        self.agents = ["cat"] * (self.lives > 0)


class Timed(gym.Env):
    """Pays 1 as each step begins."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def __init__(self, durations=(1, 10, 3)):
        self.durations = durations

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        info = {"dt": self.durations[self.steps - 1]}
        return np.float32([self.steps]), 1.0, self.steps == len(self.durations), False, info


class Wages(Timed):
    """A quick job pays 1 for 1 unit of time, and a slow one 2 for 10. Per step, slow is better."""

    max_episode_steps = 8

    def step(self, action):
        return np.float32([0]), 1.0 + action, False, False, {"dt": 10 if action else 1}


class Shop(qs.SimPyEnv):
    """`fast` decides every 2 units and `slow` every 3. At each half unit, all are paid 1."""

    possible_agents, until, discount_rate = ("fast", "slow"), 7, 0.1
    observation_space, action_space = box(2), spaces.Discrete(2)

    def start(self, env):
        self.taken = []
        env.process(self.work(env, "slow", 3))
        env.process(self.work(env, "fast", 2))
        env.process(self.payroll(env))

    def work(self, env, name, period):
        while True:
            yield self.decide(lambda: np.float32([env.now, len(self.taken)]), name)
            self.taken.append(name)
            yield env.timeout(period)

    def payroll(self, env):
        yield env.timeout(0.5)
        while True:
            self.pay(1.0)
            yield env.timeout(1)


class OneJob(qs.SimPyEnv):
    """Its queue of events runs out."""

    observation_space, action_space, until = box(1), spaces.Discrete(2), 100

    def start(self, env):
        env.process(self.job(env))

    def job(self, env):
        yield env.timeout(1)
        action = yield self.decide([env.now])
        yield env.timeout(4)
        self.pay(action)
