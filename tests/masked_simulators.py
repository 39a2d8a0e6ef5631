"""One game, with its masks given in each of the usual ways. A masked action fails an assertion."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import quickstudy as qs


class Barred(gym.Env):
    """Higher actions pay more, and one is barred. The observation is a coin that hides which."""

    metadata = {"render_modes": ["rgb_array"]}
    max_episode_steps = 6
    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(4, start=-1)

    def __init__(self, pay=1.0, render_mode=None):
        self.pay, self.render_mode = pay, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look()

    def step(self, action):
        assert self.allowed[action + 1], "a masked action"
        self.steps += 1
        obs, info = self.look()
        return obs, self.pay * float(action + 1), False, False, info

    def look(self):
        self.allowed = np.arange(4) != self.np_random.integers(4)
        return self.show(int(self.np_random.integers(2)))

    def show(self, coin):
        return coin, {"action_mask": self.allowed.astype(np.int8)}

    def render(self):
        return np.full((16, 16, 3), 40 * self.steps, np.uint8)


class ByMethod(Barred):
    def show(self, coin):
        return coin, {}

    def action_masks(self):
        assert self.steps < self.max_episode_steps, "the game is over"
        return self.allowed.tolist()


def wrapped(pay=1.0):
    return gym.wrappers.TimeLimit(ByMethod(pay), 6)


class InDict(Barred):
    observation_space = spaces.Dict(coin=spaces.Discrete(2), action_mask=spaces.MultiBinary(4))

    def show(self, coin):
        return {"coin": coin, "action_mask": self.allowed.astype(np.int8)}, {}


class Pictured(Barred):
    observation_space = spaces.Box(0, 255, (8, 8), np.uint8)

    def show(self, coin):
        return np.full((8, 8), 255 * coin, np.uint8), super().show(coin)[1]


class Timed(Barred):
    def show(self, coin):
        return coin, {**super().show(coin)[1], "dt": 0.5}


class Goals(Barred):
    observation_space = spaces.Dict(
        achieved_goal=spaces.Discrete(2), desired_goal=spaces.Discrete(2)
    )

    def show(self, coin):
        self.coin = coin
        return {"achieved_goal": coin, "desired_goal": 1}, super().show(coin)[1]

    def step(self, action):
        _, _, *rest = super().step(action)
        self.coin = (self.coin + int(action)) % 2
        return {"achieved_goal": self.coin, "desired_goal": 1}, float(self.coin), *rest

    def compute_reward(self, achieved, desired, info):
        return 1.0 * (achieved == desired)


class Spoilt(Barred):
    """At step `at` its info has `mask`, or none."""

    def __init__(self, at, mask):
        super().__init__()
        self.at, self.mask = at, mask

    def show(self, coin):
        if self.steps != self.at:
            return super().show(coin)
        self.allowed[:] = True
        return coin, {} if self.mask is None else {"action_mask": self.mask}


class Parts(Barred):
    action_space = spaces.MultiDiscrete([2, 3])

    def look(self):
        self.allowed = tuple(np.arange(n) != self.np_random.integers(n) for n in (2, 3))
        return 0, {"action_mask": self.allowed}

    def step(self, action):
        assert all(mask[x] for mask, x in zip(self.allowed, action, strict=True)), "masked"
        obs, info = self.look()
        return obs, self.pay * float(action.sum()), False, False, info


class Compiled(qs.CompiledEnv):
    """A masked action pays −1000. With `stuck`, nothing is allowed after the first step."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(4))
    action_space = spaces.Discrete(4)
    horizon = 6

    def __init__(self, stuck=False):
        self.stuck = stuck

    def sample_task(self, rng):
        return {"pay": np.float32(rng.uniform(1, 2))}

    def reset(self, task, key):
        allowed = jnp.arange(4) != jax.random.randint(key, (), 0, 4)
        return allowed, {"action_mask": allowed.astype(jnp.int8)}

    def step(self, task, state, action, key):
        reward = jnp.where(state[action], task["pay"] * action, -1000)
        allowed, obs = self.reset(task, key)
        return allowed, {"action_mask": obs["action_mask"] * (not self.stuck)}, reward, False, {}
