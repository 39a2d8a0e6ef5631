"""Tuned options for pairs of an algorithm and an environment."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from quickstudy.core.options import flag
from quickstudy.plants.names import with_default_arguments


class Preset(NamedTuple):
    algorithm: str
    env: str  # a glob pattern
    settings: Mapping[str, Any]
    env_args: Mapping[str, Any] = {}  # it applies only with these, given or by default
    when: Mapping[str, Any] = {}  # and only if these options are given

    @property
    def name(self) -> str:
        """The words of a command line that would select this preset."""
        env_args = (f"--env-arg {key}={value}" for key, value in self.env_args.items())
        options = (f"{flag(name)} {value}" for name, value in self.when.items())
        return " ".join([self.algorithm, self.env, *env_args, *options])


# Goals lie within ±0.5, which already suits a network. Standardized, they make the step too large.
_NAVIGATION_POLICY = {"activation": "relu", "normalize_observations": False}
_NAVIGATION = {
    **_NAVIGATION_POLICY,
    "iterations": 80,
    "inner_lr": 0.2,
    "gamma": 1.0,
    "gae_lambda": 0.9,
    "min_std": 0.45,
    "max_kl": 0.03,
    "cg_damping": 0.3,
    "validate_every": 10,
    "validation_tasks": 100,
}
# Unscaled actions are a tenth the size, so the same step needs a far lower rate.
_CLIPPED_NAVIGATION = {
    **_NAVIGATION,
    "iterations": 50,
    "inner_lr": 0.003,
    "gamma": 0.99,
    "gae_lambda": 0.8,
    "initial_std": 0.1,
    "min_std": 0.06,
    "cg_damping": 0.01,
}
_REPTILE_NAVIGATION = {
    **_NAVIGATION_POLICY,
    "iterations": 100,
    "inner_lr": 0.15,
    "gae_lambda": 0.8,
    "min_std": 0.4,
    "anneal_iterations": 100,
}
_BANDIT = {"iterations": 100, "inner_lr": 0.3, "meta_batch_size": 40, "validation_tasks": 400}
_TABULAR = {"iterations": 60, "inner_lr": 2.0, "gae_lambda": 0.3, "validation_tasks": 100}

_PROMP_NAVIGATION = {
    **{name: value for name, value in _NAVIGATION.items() if name not in ("max_kl", "cg_damping")},
    "learning_rate": 3e-3,
    "outer_steps": 3,
}
_POINT_GOAL = {**_NAVIGATION, "iterations": 120, "fast_batch_size": 10}
_TESP_POINT_GOAL = {
    **_NAVIGATION_POLICY,
    "iterations": 250,
    "meta_batch_size": 8,
    "gamma": 0.9,
    "gae_lambda": 0.8,
    "min_std": 0.45,
    "embedding_size": 4,
    "outer_steps": 3,
    "max_kl": 0.05,
    "validate_every": 25,
    "validation_tasks": 100,
}


def _annealed_over(iterations: int) -> dict[str, int]:
    return {"iterations": iterations, "anneal_iterations": iterations}


# Steps are nearly free in the compiled families, so each batch is used once.
_RL2_ONCE = {"hidden_sizes": (32,), "epochs": 1, "learning_rate": 0.01}
_RL2_BANDIT = {
    **_RL2_ONCE,
    **_annealed_over(1000),
    "trial_episodes": 10,
    "meta_batch_size": 1024,
    "minibatch_trials": 512,
    "memory_size": 32,
    "gamma": 1.0,
    "entropy_weight": 0.03,
    "validate_every": 250,
    "validation_tasks": 20_480,
}
_RL2_LONG_BANDIT = {
    **_RL2_BANDIT,
    **_annealed_over(2000),
    "trial_episodes": 100,
    "meta_batch_size": 128,
    "minibatch_trials": 64,
    "learning_rate": 0.02,
    "gamma": 0.99,
    "entropy_weight": 0.04,
    "validate_every": 500,
    "validation_tasks": 10_240,
}
_RL2_TABULAR = {
    **_RL2_ONCE,
    **_annealed_over(4000),
    "trial_episodes": 10,
    "meta_batch_size": 128,
    "minibatch_trials": 64,
    "learning_rate": 0.02,
    "gamma": 0.9,
    "gae_lambda": 0.3,
    "entropy_weight": 0.01,
    "validate_every": 500,
    "validation_tasks": 10_240,
}
_RL2_NAVIGATION = {**_annealed_over(200), "gamma": 0.95, "validation_tasks": 256}
_PPO_CHEETAH = {
    "steps": 1_000_000,
    "learning_rate": 5e-4,
    "gamma": 0.98,
    "gae_lambda": 0.92,
    "initial_std": 0.4,
    "activation": "relu",
}

# A robot is slow to simulate and has a dense reward: small batches, large updates, a low discount.
_ROBOT = {"activation": "relu", "gamma": 0.95, "gae_lambda": 0.9}
_MAML_CHEETAH_DIR = {
    **_ROBOT,
    "iterations": 120,
    "meta_batch_size": 10,
    "fast_batch_size": 10,
    "max_kl": 0.04,
    "cg_damping": 0.1,
    "initial_std": 0.7,
    "min_std": 0.3,
    "validate_every": 60,
    "validation_tasks": 10,
}
_MAML_ANT_DIR = {
    **_MAML_CHEETAH_DIR,
    "max_kl": 0.05,
    "gamma": 0.9,
    "gae_lambda": 0.8,
    "initial_std": 0.3,
    "min_std": 0.2,
    "normalize_observations": False,  # it learned several times more slowly with them
    "validate_every": 50,
}
# Dynamics show less in a gradient than a direction does, so it takes more episodes and steps.
_MAML_DYNAMICS = {
    **_MAML_CHEETAH_DIR,
    "meta_batch_size": 5,
    "fast_batch_size": 20,
    "inner_steps": 3,
    "inner_lr": 0.05,
}
_RL2_CHEETAH_VEL = {
    **_ROBOT,
    "iterations": 400,
    "anneal_iterations": 700,
    "meta_batch_size": 32,
    "minibatch_trials": 8,
    "learning_rate": 2e-3,
    "initial_std": 0.5,
    "validate_every": 100,
}
_PPO_CHEETAH_VEL = {
    **_ROBOT,
    **_annealed_over(400),
    "num_envs": 64,
    "rollout_steps": 100,
    "minibatch_size": 800,
    "epochs": 5,
    "initial_std": 0.5,
    "validate_every": 100,
}
_TESP_REACHER = {
    **_ROBOT,
    "iterations": 200,
    "meta_batch_size": 16,
    "fast_batch_size": 2,
    "buffer_size": 2,
    "inner_steps": 1,
    "embedding_size": 4,
    "min_std": 0.3,
    "learning_rate": 5e-3,
    "max_kl": 0.05,
    "validate_every": 50,
    "validation_tasks": 16,
}
_RL2_REACH = {
    **_ROBOT,
    "iterations": 150,
    "anneal_iterations": 170,
    "initial_std": 1.0,
    "meta_batch_size": 10,
    "minibatch_trials": 5,
    "epochs": 5,
    "learning_rate": 2e-3,
    "validate_every": 50,
    "validation_tasks": 20,
}
_PPO_REACH = {
    **_ROBOT,
    **_annealed_over(150),
    "num_envs": 20,
    "rollout_steps": 500,
    "minibatch_size": 500,
    "initial_std": 1.0,
    "epochs": 5,
    "validate_every": 50,
}
_DQN_BIT_FLIP = {
    "steps": 200_000,
    "hidden_sizes": (256,),
    "gamma": 0.98,
    "updates_per_step": 0.1,
    "target_rate": 0.05,
    "num_envs": 16,
    "update_every": 400,
    "iteration_steps": 10_000,
    "validate_every": 10,
    "validation_tasks": 256,
}
_PEARL_NAVIGATION = {
    "steps": 85_000,
    "hidden_sizes": (64, 64),
    "encoder_sizes": (32, 32),
    "gamma": 0.8,
    "learning_rate": 2e-3,
    "updates_per_step": 0.3,
    "train_tasks": 48,
    "context_size": 100,
    "target_entropy": 0.0,
}
_CHEETAH_REPLAY = {
    "steps": 300_000,
    "hidden_sizes": (128, 128),
    "gamma": 0.9,
    "updates_per_step": 0.1,
    "target_rate": 0.02,
}
_PEARL_CHEETAH_VEL = {
    **_CHEETAH_REPLAY,
    "train_tasks": 48,
    "encoder_sizes": (32, 32),
    "context_size": 32,
}
_SAC_CHEETAH_VEL = {**_CHEETAH_REPLAY, "num_envs": 16, "update_every": 400, "iteration_steps": 4800}
_PPO_TEAM = {"num_envs": 32, "minibatch_size": 1024, "epochs": 5, "learning_rate": 2e-3}
_PPO_WILDFIRE = {**_PPO_TEAM, **_annealed_over(75), "entropy_weight": 0.01}
_PPO_BUS_LINE = {**_PPO_TEAM, **_annealed_over(100), "minibatch_size": 2048, "gae_lambda": 0.8}
_PPO_SPREAD = {**_PPO_TEAM, **_annealed_over(40), "gamma": 0.9, "validate_every": 20}
_PPO_PURSUIT = {
    **_PPO_TEAM,
    **_annealed_over(80),
    "num_envs": 8,
    "gamma": 0.95,
    "gae_lambda": 0.9,
    "entropy_weight": 0.01,
    "validate_every": 80,
    "validation_tasks": 4,
}
# Without the entropy, self-play settles on one drawn game and forgets how to punish mistakes.
_PPO_TIC_TAC_TOE = {
    **_PPO_TEAM,
    **_annealed_over(75),
    "num_envs": 64,
    "rollout_steps": 64,
    "learning_rate": 3e-3,
    "gamma": 0.99,
    "entropy_weight": 0.3,
}
_SKILLS_SWIMMER = {
    "iterations": 70,
    "position": ("x_position", "y_position"),
    "batch_episodes": 48,
    "gamma": 0.999,
    "gae_lambda": 0.97,
    "speed_window": 500,
    "bonus_weight": 0.2,
    "max_kl": 0.05,
}
# Flat TRPO gets the batch, discount and KL limit of the manager that it is compared with.
_TRPO_ROVER = {"num_envs": 60, "rollout_steps": 400, "gamma": 0.995, "max_kl": 0.03}
# Not tuned. These keep adaptation within the ten episodes that Meta-World's protocol allows.
_TEN_EPISODES = {
    **{name: {"fast_batch_size": 10} for name in ("maml", "meta-sgd", "promp")},
    "reptile": {"fast_batch_size": 5, "inner_steps": 2},
    "tesp": {"fast_batch_size": 5, "inner_steps": 1},
}

# The first that matches is used.
PRESETS = (
    Preset("maml", "navigation", _CLIPPED_NAVIGATION, {"actions": "clip"}),
    Preset("maml", "navigation", _NAVIGATION, {"actions": "scale"}),
    Preset("meta-sgd", "navigation", _NAVIGATION, {"actions": "scale"}),
    Preset("reptile", "navigation", _REPTILE_NAVIGATION, {"actions": "scale"}),
    Preset("promp", "navigation", _PROMP_NAVIGATION, {"actions": "scale"}),
    Preset("rl2", "navigation", _RL2_NAVIGATION, {"actions": "scale"}),
    Preset("maml", "point-goal", _POINT_GOAL),
    Preset("meta-sgd", "point-goal", _POINT_GOAL),
    Preset("tesp", "point-goal", _TESP_POINT_GOAL),
    Preset("maml", "bandit", _BANDIT),
    Preset("rl2", "bandit", _RL2_LONG_BANDIT, when={"trial_episodes": 100}),
    Preset("rl2", "bandit", _RL2_BANDIT),
    Preset("maml", "tabular", _TABULAR),
    Preset("rl2", "tabular", _RL2_TABULAR),
    Preset("ppo", "HalfCheetah-v5", _PPO_CHEETAH),
    Preset("dqn", "bit-flip", _DQN_BIT_FLIP),
    Preset("pearl", "navigation", _PEARL_NAVIGATION, {"actions": "scale"}),
    Preset("pearl", "cheetah-vel", _PEARL_CHEETAH_VEL, {"action_scale": 1}),
    Preset("sac", "cheetah-vel", _SAC_CHEETAH_VEL, {"action_scale": 1}),
    Preset("ppo", "wildfire", _PPO_WILDFIRE),
    Preset("ppo", "bus-line", _PPO_BUS_LINE),
    Preset("ppo", "mpe2.simple_spread_*", _PPO_SPREAD),
    Preset("ppo", "pettingzoo.sisl.pursuit_*", _PPO_PURSUIT),
    Preset("ppo", "pettingzoo.classic.tictactoe_*", _PPO_TIC_TAC_TOE),
    Preset("ppo", "mpe/simple_spread*", _PPO_SPREAD),
    Preset("ppo", "sisl/pursuit*", _PPO_PURSUIT),
    Preset("ppo", "classic/tictactoe*", _PPO_TIC_TAC_TOE),
    Preset("skills", "rover", {"iterations": 20, "position": ("0", "1")}),
    Preset("skills", "Swimmer-v5", _SKILLS_SWIMMER),
    Preset("manager", "maze", {"iterations": 15}),
    Preset("manager", "gather", {"iterations": 40, "gae_lambda": 0.6, "max_kl": 0.06}),
    Preset("trpo", "maze", _TRPO_ROVER),
    Preset("trpo", "gather", {**_TRPO_ROVER, "max_kl": 0.06}),
    Preset("maml", "cheetah-dir", _MAML_CHEETAH_DIR, {"action_scale": 1}),
    Preset("maml", "ant-dir", _MAML_ANT_DIR, {"action_scale": 1}),
    Preset("maml", "cheetah", _MAML_DYNAMICS, {"action_scale": 1}),
    Preset("rl2", "cheetah-vel", _RL2_CHEETAH_VEL, {"action_scale": 1}),
    Preset("ppo", "cheetah-vel", _PPO_CHEETAH_VEL, {"action_scale": 1}),
    Preset("tesp", "reacher-2", _TESP_REACHER, {"action_scale": 1}),
    Preset("rl2", "metaworld/*", _RL2_REACH),
    Preset("ppo", "metaworld/*", _PPO_REACH),
    *(Preset(name, "metaworld/*", settings) for name, settings in _TEN_EPISODES.items()),
)


def find_preset(
    algorithm: str, env: Any, env_args: Mapping[str, Any], given: Mapping[str, Any]
) -> Preset | None:
    """Only an environment that is given by name has presets."""
    env_args = with_default_arguments(env, env_args)
    for preset in PRESETS if isinstance(env, str) else ():
        applies = (
            preset.env_args.items() <= env_args.items() and preset.when.items() <= given.items()
        )
        if preset.algorithm == algorithm and fnmatchcase(env, preset.env) and applies:
            return preset
    return None
