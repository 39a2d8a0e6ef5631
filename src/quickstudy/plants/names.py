"""The names of the built-in families. Naming one does not import it."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium

META_WORLD_PREFIX = "metaworld/"


class Builtin(NamedTuple):
    path: str  # within extras.families
    gymnasium_id: str | None
    summary: str


def _on_mujoco(path: str, summary: str) -> Builtin:
    return Builtin(path, None, f"MuJoCo: {summary}")


FAMILIES = {
    "navigation": Builtin(
        "navigation:Navigation",
        "quickstudy/Navigation-v0",
        "reach a hidden 2D goal (actions=scale|clip)",
    ),
    "point-goal": Builtin(
        "navigation:PointGoal",
        "quickstudy/PointGoal-v0",
        "reach a hidden 2D goal, with fixed train, test and ood goals",
    ),
    "bandit": Builtin(
        "tabular:Bandit",
        "quickstudy/Bandit-v0",
        "find the best arm (arms=5, rewards=bernoulli|gaussian)",
    ),
    "tabular": Builtin(
        "tabular:Tabular",
        "quickstudy/Tabular-v0",
        "a random MDP (states=10, actions=5)",
    ),
    "bit-flip": Builtin(
        "tabular:BitFlip",
        None,
        "match a row of bits; one task, for --her (bits=15)",
    ),
    "rover": Builtin("rover:Rover", None, "a body with momentum, to learn skills on"),
    "maze": Builtin("rover:Maze", None, "the rover in a U; only its far end pays"),
    "gather": Builtin(
        "rover:Gather",
        None,
        "the rover among apples and bombs (nearest=6)",
    ),
    "wildfire": Builtin(
        "wildfire:Wildfire",
        None,
        "SimPy: aircraft fight fires (time_step=0)",
    ),
    "bus-line": Builtin("bus_line:BusLine", None, "SimPy: hold buses apart (demand=1.5)"),
    "cheetah": _on_mujoco("locomotion:Cheetah", "run forward; one task, for --vary"),
    "cheetah-dir": _on_mujoco("locomotion:CheetahDir", "run in a hidden direction"),
    "cheetah-vel": _on_mujoco("locomotion:CheetahVel", "run at a hidden speed (max_speed=2)"),
    "ant": _on_mujoco("locomotion:Ant", "run forward; one task, for --vary"),
    "ant-dir": _on_mujoco("locomotion:AntDir", "run in a hidden direction"),
    "ant-vel": _on_mujoco("locomotion:AntVel", "run at a hidden speed (max_speed=3)"),
    "ant-pos": _on_mujoco("locomotion:AntPos", "walk to a hidden place (max_distance=3)"),
    "ant-goal": _on_mujoco("reaching:AntGoal", "walk to a hidden goal, from fixed sets"),
    "reacher-2": _on_mujoco("reaching:Reacher2", "reach a hidden goal with two links"),
    "reacher-4": _on_mujoco("reaching:Reacher4", "reach a hidden goal with four links"),
    "wheeled": _on_mujoco("reaching:Wheeled", "drive to a hidden goal, from fixed sets"),
}

# pytorch-maml-rl's ids name its own variants.
ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "2DNavigation-v0": ("navigation", {"actions": "clip"}),
    "TabularMDP-v0": ("tabular", {}),
    **{f"Bandit-K{arms}-v0": ("bandit", {"arms": arms}) for arms in (5, 10, 50)},
    **{
        f"{old}-v{version}": (name, {})
        for old, name, versions in (
            ("HalfCheetahDir", "cheetah-dir", (1, 2)),
            ("HalfCheetahVel", "cheetah-vel", (1, 2)),
            ("AntDir", "ant-dir", (1, 2)),
            ("AntVel", "ant-vel", (1, 2)),
            ("AntPos", "ant-pos", (0, 1)),
        )
        for version in versions
    },
    **{each.gymnasium_id: (name, {}) for name, each in FAMILIES.items() if each.gymnasium_id},
}


def builtin_class(name: str) -> Any:
    module, _, attribute = FAMILIES[name].path.partition(":")
    return getattr(import_module(f"quickstudy.extras.families.{module}"), attribute)


def with_default_arguments(env: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Only a built-in family has any."""
    built_in = isinstance(env, str) and env in FAMILIES
    parameters = inspect.signature(builtin_class(env)).parameters.values() if built_in else ()
    return {**{each.name: each.default for each in parameters}, **arguments}


def register_with_gymnasium() -> None:
    for name, family in FAMILIES.items():
        if family.gymnasium_id and family.gymnasium_id not in gymnasium.registry:
            entry_point = "quickstudy.plants.adapters.compiled:make_builtin"
            gymnasium.register(family.gymnasium_id, entry_point, kwargs={"family": name})
