"""Tuned options for pairs of an algorithm and a built-in family."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Preset(NamedTuple):
    algorithm: str
    env: str
    settings: Mapping[str, Any]
    env_args: Mapping[str, Any] = {}  # it applies only where the run has these


# The first that matches is used.
PRESETS = (
    Preset(
        "maml",
        "navigation",
        {"iterations": 100, "gae_lambda": 0.8, "normalize_observations": False},
    ),
)


def preset_settings(algorithm: str, env: str, env_args: Mapping[str, Any]) -> Mapping[str, Any]:
    for preset in PRESETS:
        has_arguments = all(env_args.get(key) == value for key, value in preset.env_args.items())
        if (preset.algorithm, preset.env) == (algorithm, env) and has_arguments:
            return preset.settings
    return {}
