"""Every place where the main job hands over to `methods` or `extras`.

Each name is imported only when a user's input asks for it, such as a team, a cluster or a file of
demonstrations. Algorithms and built-in families are found the same way, through
`learning/registry.py` and `plants/names.py`.
"""

from importlib import import_module
from typing import Any

EXTENSIONS = {
    "extras.cluster.backend": ("RayBackend", "check_address", "connect"),
    "extras.demos.fitting": ("adapted_state", "demonstrated_steps"),
    "extras.families.drawings": ("Trails", "skill_trajectories", "trajectories"),
    "extras.meta_world": ("MetaWorldFamily", "meta_world_scores"),
    "extras.teams.controller": ("TeamController",),
    "extras.teams.description": (
        *("declared_rows", "describe_team", "members_of"),
        *("pettingzoo_factory", "pettingzoo_ids"),
    ),
    "extras.teams.instance": ("TeamInstance",),
    "extras.teams.method": ("TeamMethod",),
    "methods.hierarchy.manager": ("frozen_skills", "skill_settings"),
    "methods.imitation.warm_start": ("network_settings", "start_from"),
    "methods.presets": ("find_preset",),
}


def extension(name: str) -> Any:
    (module,) = (module for module, names in EXTENSIONS.items() if name in names)
    return getattr(import_module(f"quickstudy.{module}"), name)
