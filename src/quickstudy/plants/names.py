"""The names of the built-in families. A family's module is imported only when it is used."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium

META_WORLD_PREFIX = "metaworld/"
_REGISTERED_CLASSES = ("Navigation", "PointGoal", "Bandit", "Tabular")  # with Gymnasium


class Builtin(NamedTuple):
    path: str  # module:Class, within extras.families
    summary: str

    @property
    def gymnasium_id(self) -> str | None:
        cls = self.path.partition(":")[2]
        return f"quickstudy/{cls}-v0" if cls in _REGISTERED_CLASSES else None


FAMILIES = {
    "navigation": Builtin("navigation:Navigation", "reach a hidden 2D goal (actions=scale|clip)"),
    "point-goal": Builtin(
        "navigation:PointGoal", "reach a hidden 2D goal, with fixed train, test and ood goals"
    ),
    "bandit": Builtin("tabular:Bandit", "find the best arm (arms=5, rewards=bernoulli|gaussian)"),
    "tabular": Builtin("tabular:Tabular", "a random MDP (states=10, actions=5)"),
    "bit-flip": Builtin("tabular:BitFlip", "match a row of bits; one task, for --her (bits=15)"),
    "rover": Builtin("rover:Rover", "a body with momentum, to learn skills on"),
    "maze": Builtin("rover:Maze", "the rover in a U; only its far end pays"),
    "gather": Builtin("rover:Gather", "the rover among apples and bombs (nearest=6)"),
    "wildfire": Builtin("wildfire:Wildfire", "SimPy: aircraft fight fires (time_step=0)"),
    "bus-line": Builtin("bus_line:BusLine", "SimPy: hold buses apart (demand=1.5)"),
    "cheetah": Builtin("locomotion:Cheetah", "MuJoCo: run forward; one task, for --vary"),
    "cheetah-dir": Builtin("locomotion:CheetahDir", "MuJoCo: run in a hidden direction"),
    "cheetah-vel": Builtin("locomotion:CheetahVel", "MuJoCo: run at a hidden speed (max_speed=2)"),
    "ant": Builtin("locomotion:Ant", "MuJoCo: run forward; one task, for --vary"),
    "ant-dir": Builtin("locomotion:AntDir", "MuJoCo: run in a hidden direction"),
    "ant-vel": Builtin("locomotion:AntVel", "MuJoCo: run at a hidden speed (max_speed=3)"),
    "ant-pos": Builtin("locomotion:AntPos", "MuJoCo: walk to a hidden place (max_distance=3)"),
    "ant-goal": Builtin("reaching:AntGoal", "MuJoCo: walk to a hidden goal, from fixed sets"),
    "reacher-2": Builtin("reaching:Reacher2", "MuJoCo: reach a hidden goal with two links"),
    "reacher-4": Builtin("reaching:Reacher4", "MuJoCo: reach a hidden goal with four links"),
    "wheeled": Builtin("reaching:Wheeled", "MuJoCo: drive to a hidden goal, from fixed sets"),
}

# Other names, with the --env-arg values that they imply. Most are the ids of pytorch-maml-rl.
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
    """`arguments`, and for a built-in family the defaults of its other constructor arguments."""
    built_in = isinstance(env, str) and env in FAMILIES
    parameters = inspect.signature(builtin_class(env)).parameters.values() if built_in else ()
    return {**{each.name: each.default for each in parameters}, **arguments}


def register_with_gymnasium() -> None:
    for name, family in FAMILIES.items():
        if family.gymnasium_id and family.gymnasium_id not in gymnasium.registry:
            entry_point = "quickstudy.plants.adapters.compiled:make_builtin"
            gymnasium.register(family.gymnasium_id, entry_point, kwargs={"family": name})
