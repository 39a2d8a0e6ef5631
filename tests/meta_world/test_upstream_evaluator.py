"""What `metaworld.evaluation` reads, on scripted episodes whose true success rate is known."""

import gymnasium as gym
import numpy as np
import pytest
from metaworld.evaluation import evaluation
from metaworld.wrappers import AutoTerminateOnSuccessWrapper

from quickstudy.extras.meta_world import first_to_finish

HORIZON = 30


class Scripted(gym.Env):
    """Episode i succeeds at step script[i], which may be past its end."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    task_name = "SawyerReachEnvV3"

    def __init__(self, script):
        self.script = iter(script)

    def reset(self, *, seed=None, options=None):
        self.steps, self.success_at = 0, next(self.script, HORIZON + 1)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        info = {"success": float(self.steps == self.success_at)}
        return np.zeros(1, np.float32), 0.0, False, self.steps == HORIZON, info


class Idle:
    def eval_action(self, observations):
        return observations

    def reset(self, env_mask):
        pass


def upstream_success(scripts):
    def make(script):
        return gym.wrappers.RecordEpisodeStatistics(AutoTerminateOnSuccessWrapper(Scripted(script)))

    makers = [lambda script=script: make(script) for script in scripts]
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    return evaluation(Idle(), envs, num_episodes=3)[0]


def test_one_solved_goal_in_twenty_reads_as_full_success():
    """If this fails, Meta-World has mended it: take the warning out of docs/metaworld.md."""
    assert upstream_success([[5, 5, 5], *[[]] * 19]) == 1


@pytest.mark.parametrize("seed", range(20))
def test_our_count_of_the_first_to_finish_is_upstreams(seed):
    rng = np.random.default_rng(seed)
    scripts = rng.integers(1, 4 * HORIZON, (rng.integers(1, 6), 3))
    ours = first_to_finish(scripts <= HORIZON, np.minimum(scripts, HORIZON))
    assert ours == pytest.approx(upstream_success(scripts))
