"""Tuned options for pairs of an algorithm and a built-in family."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from quickstudy.envs.builtin import FAMILIES, builtin_class


class Preset(NamedTuple):
    algorithm: str
    env: str
    settings: Mapping[str, Any]
    env_args: Mapping[str, Any] = {}  # it applies only with these, given or by default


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

# The first that matches is used.
PRESETS = (
    Preset("maml", "navigation", _CLIPPED_NAVIGATION, {"actions": "clip"}),
    Preset("maml", "navigation", _NAVIGATION, {"actions": "scale"}),
    Preset("meta-sgd", "navigation", _NAVIGATION, {"actions": "scale"}),
    Preset("reptile", "navigation", _REPTILE_NAVIGATION, {"actions": "scale"}),
    Preset("maml", "bandit", _BANDIT),
    Preset("maml", "tabular", _TABULAR),
)


def preset_settings(algorithm: str, env: str, env_args: Mapping[str, Any]) -> Mapping[str, Any]:
    if env in FAMILIES:
        parameters = inspect.signature(builtin_class(env)).parameters
        env_args = {**{name: each.default for name, each in parameters.items()}, **env_args}
    for preset in PRESETS:
        has_arguments = all(env_args.get(key) == value for key, value in preset.env_args.items())
        if (preset.algorithm, preset.env) == (algorithm, env) and has_arguments:
            return preset.settings
    return {}
