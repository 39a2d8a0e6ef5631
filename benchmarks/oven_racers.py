"""The demo's oven in each library. Each imports only what it needs, as that is timed too.

python benchmarks/oven_racers.py LIBRARY SEED [STEPS]

Without STEPS it prints how many steps its policy needs to score -330. The peers run plain SAC on
random conditions, with a stack of recent steps that is scaled by hand.
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

sys.path.append(str(EXAMPLES := Path(__file__).resolve().parents[1] / "examples"))
from oven import Oven

VARY = {"power": "loguniform(1000,4000)", "loss": "uniform(4,12)"}
TARGET, CHECK_EVERY, MOST_STEPS, STACKED = -330, 2500, 100_000, 8
RATE, GAMMA, TARGET_RATE, WARM_UP = 1e-3, 0.97, 0.02, 1000


def drawn(rng) -> dict:
    power, loss = rng.uniform(0, 1, 2)
    return {"power": 1000 * 4**power, "loss": 4 + 8 * loss}


def ovens():
    """The 60 on which all are scored, each with its first observation."""
    rng = np.random.default_rng(99)
    for seed in range(60):
        plant = Oven(**drawn(rng))
        yield plant, plant.reset(seed=seed)[0]


def score(start) -> float:
    """`start` makes a fresh controller: a function from an observation to a duty."""
    returns = []
    for plant, obs in ovens():
        act, total = start(), 0.0
        for _ in range(plant.max_episode_steps):
            obs, reward, *_ = plant.step(act(obs))
            total += reward
        returns.append(total)
    return float(np.mean(returns))


class Stack:
    """The latest errors, changes and actions, and the set-point."""

    def __init__(self):
        self.rows, self.last, self.action = None, None, 0.0

    def __call__(self, obs):
        error = (obs[1] - obs[0]) / 10
        if self.rows is None:
            self.rows, self.last = [[error, 0, 0]] * STACKED, obs
        self.rows = [[error, (obs[0] - self.last[0]) / 2, self.action], *self.rows[:-1]]
        self.last = obs
        return np.append(self.rows, (obs[1] - 350) / 12).astype(np.float32)

    def duty(self, action):
        self.action = float(np.clip(action[0], -1, 1))
        return [(self.action + 1) / 2]


class Stacked(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3 * STACKED + 1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    spec = gym.envs.registration.EnvSpec("Stacked", max_episode_steps=Oven.max_episode_steps)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.plant, self.stack = Oven(**drawn(self.np_random)), Stack()
        return self.stack(self.plant.reset(seed=seed)[0]), {}

    def step(self, action):
        obs, reward, *_ = self.plant.step(self.stack.duty(action))
        return self.stack(obs), reward / 10, False, self.plant.steps >= Oven.max_episode_steps, {}


def on_a_stack(policy):
    def start():
        stack = Stack()
        return lambda obs: stack.duty(policy(stack(obs)))

    return start


def quickstudy(seed: int, steps: int | None):
    import quickstudy as qs

    tasks = qs.tasks(f"{EXAMPLES}/oven.py:Oven", vary=VARY, hide_reward=True)
    # Its defaults follow the budget, so each check trains afresh.
    for total in [steps] if steps else range(CHECK_EVERY, MOST_STEPS, CHECK_EVERY):
        agent = qs.train(qs.Belief(), tasks, steps=total, seed=seed)
        yield total, lambda agent=agent: agent.controller().act


def sbx(seed: int, steps: int | None):
    from sbx import SAC

    sizes = {"batch_size": 128, "policy_kwargs": {"net_arch": [128, 128]}}
    rhythm = {"learning_starts": WARM_UP, "train_freq": 40, "gradient_steps": 40}
    rates = {"learning_rate": RATE, "gamma": GAMMA, "tau": TARGET_RATE}
    model = SAC("MlpPolicy", Stacked(), seed=seed, **sizes, **rhythm, **rates)
    while model.num_timesteps < (steps or MOST_STEPS):
        model.learn(CHECK_EVERY, reset_num_timesteps=False)
        yield model.num_timesteps, on_a_stack(lambda x: model.predict(x, deterministic=True)[0])


def rltools(seed: int, steps: int | None):
    from rltools import SAC

    def make():
        env = Stacked()
        env.reset(seed=seed)
        return env

    rates = {"GAMMA": GAMMA, "OPTIMIZER_ALPHA": RATE, "CRITIC_POLYAK": 1 - TARGET_RATE}
    counts = {"N_WARMUP_STEPS": WARM_UP, "STEP_LIMIT": MOST_STEPS}
    state = SAC(make, enable_evaluation=False, **rates, **counts).State(seed)
    for step in range(1, (steps or MOST_STEPS) + 1):
        state.step()
        if step % CHECK_EVERY == 0:
            yield step, on_a_stack(state.action)


if __name__ == "__main__":
    library, seed, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else None
    checks = {"quickstudy": quickstudy, "sbx": sbx, "rltools": rltools}[library](seed, steps)
    print(next((taken for taken, start in checks if not steps and score(start) >= TARGET), ""))
