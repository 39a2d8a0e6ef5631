"""The names of the built-in families. Naming one does not import it."""

from importlib import import_module
from typing import Any, NamedTuple

import gymnasium


class Builtin(NamedTuple):
    path: str
    gymnasium_id: str
    summary: str


FAMILIES = {
    "navigation": Builtin(
        "quickstudy.envs.navigation:Navigation",
        "quickstudy/Navigation-v0",
        "reach a hidden 2D goal (actions=scale|clip)",
    ),
    "point-goal": Builtin(
        "quickstudy.envs.point_goal:PointGoal",
        "quickstudy/PointGoal-v0",
        "reach a hidden 2D goal, with fixed train, test and ood goals",
    ),
    "bandit": Builtin(
        "quickstudy.envs.bandit:Bandit",
        "quickstudy/Bandit-v0",
        "find the best arm (arms=5, rewards=bernoulli|gaussian)",
    ),
    "tabular": Builtin(
        "quickstudy.envs.tabular:Tabular",
        "quickstudy/Tabular-v0",
        "a random MDP (states=10, actions=5)",
    ),
}

# pytorch-maml-rl's ids name its own variants.
ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "2DNavigation-v0": ("navigation", {"actions": "clip"}),
    "TabularMDP-v0": ("tabular", {}),
    **{f"Bandit-K{arms}-v0": ("bandit", {"arms": arms}) for arms in (5, 10, 50)},
    **{family.gymnasium_id: (name, {}) for name, family in FAMILIES.items()},
}


def builtin_class(name: str) -> Any:
    module, _, attribute = FAMILIES[name].path.partition(":")
    return getattr(import_module(module), attribute)


def register_with_gymnasium() -> None:
    for name, family in FAMILIES.items():
        if family.gymnasium_id not in gymnasium.registry:
            entry_point = "quickstudy.envs.gymnasium_view:make_builtin"
            gymnasium.register(family.gymnasium_id, entry_point, kwargs={"family": name})
