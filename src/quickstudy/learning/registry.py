"""Finding an algorithm by its name, and what it can do. Listing the names imports none."""

import dataclasses
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.options import field_names, flag
from quickstudy.core.protocols import Capabilities
from quickstudy.core.user_code import import_user_module, load_attribute, split_reference

_METHODS = ("plan", "init", "iterate", "adapt", "actor")
_UNDECLARED = Capabilities()


class Entry(NamedTuple):
    path: str  # within quickstudy
    summary: str


ALGORITHMS = {
    "belief": Entry(
        "belief.algorithm:Belief", "estimates the conditions and acts on them; start here"
    ),
    "maml": Entry("methods.meta.maml:MAML", "adapts by gradient steps; TRPO outer step"),
    "meta-sgd": Entry("methods.meta.meta_sgd:MetaSGD", "MAML that also learns its step sizes"),
    "promp": Entry("methods.meta.promp:ProMP", "MAML with PPO's outer step, by Adam"),
    "reptile": Entry("methods.meta.reptile:Reptile", "moves toward the adapted policies"),
    "rl2": Entry("methods.meta.rl2:RL2", "adapts in its memory, from episode to episode"),
    "tesp": Entry("methods.meta.tesp:TESP", "adapts a task encoder; the policy is shared"),
    "pearl": Entry(
        "methods.meta.pearl:PEARL", "adapts a belief about the task; learns from replayed steps"
    ),
    "ppo": Entry("methods.ppo:PPO", "does not adapt; clipped steps on minibatches"),
    "trpo": Entry("methods.trpo:TRPO", "does not adapt; natural-gradient steps in a trust region"),
    "a2c": Entry("methods.a2c:A2C", "does not adapt; a gradient step on every few rows"),
    "sac": Entry(
        "methods.off_policy.sac:SAC", "does not adapt; replays steps, for a random policy"
    ),
    "td3": Entry(
        "methods.off_policy.td3:TD3", "does not adapt; replays steps, for a deterministic policy"
    ),
    "ddpg": Entry("methods.off_policy.ddpg:DDPG", "does not adapt; TD3 without its guards"),
    "dqn": Entry(
        "methods.off_policy.dqn:DQN", "does not adapt; replays steps, for the value of each action"
    ),
    "bc": Entry("methods.imitation.bc:BC", "does not adapt; copies --demos"),
    "mcpo": Entry(
        "methods.imitation.mcpo:MCPO",
        "does not adapt; starts near --demos, and goes on to surpass them",
    ),
    "skills": Entry(
        "methods.hierarchy.skills:Skills", "needs no reward; learns several ways to move"
    ),
    "manager": Entry(
        "methods.hierarchy.manager:Manager",
        "does not adapt; picks among the --skills of another run",
    ),
}


def algorithm_class(name: str, import_path: str | None = None) -> type:
    """A built-in algorithm, or a user's `file.py:Class`, which this imports."""
    if name in ALGORITHMS:
        module, attribute = split_reference(ALGORITHMS[name].path)
        return getattr(import_module(f"quickstudy.{module}"), attribute)
    if ":" not in name:
        raise InputError(
            f"There is no algorithm {name!r}.{suggestion(name, ALGORITHMS)} Give one of "
            f"{', '.join(ALGORITHMS)}, or file.py:Class."
        )
    location, attribute = split_reference(name)
    found = load_attribute(import_user_module(location, import_path), location, attribute)
    check_algorithm_class(found)
    return found


def check_algorithm_class(cls: Any) -> None:
    is_dataclass = isinstance(cls, type) and dataclasses.is_dataclass(cls)
    if not is_dataclass or not all(hasattr(cls, method) for method in _METHODS):
        raise InputError(
            f"{getattr(cls, '__name__', cls)} is not an algorithm, such as qs.MAML(). One is a "
            f"dataclass of options with the methods {', '.join(_METHODS)}."
        )
    can = capabilities_of(cls)
    if can is not _UNDECLARED and "capabilities" in field_names(cls):
        raise InputError(
            f"{cls.__name__}'s capabilities have an annotation, which makes them an option. Write "
            "capabilities = qs.Capabilities(...)."
        )
    needed = {
        "_started_from": can.starts_from != "nothing",
        "_adapt_to_recorded": can.adapts_to_recorded,
        "_travelled": can.learns_skills,
    }
    if lacking := [name for name, wanted in needed.items() if wanted and not hasattr(cls, name)]:
        raise InputError(
            f"{cls.__name__}'s capabilities need {lacking[0]}, which it does not have. Declare "
            "less, or derive it from a built-in algorithm that has that."
        )


def capabilities_of(cls: Any) -> Capabilities:
    """What an algorithm's class declares or inherits, or else the defaults."""
    declared = getattr(cls, "capabilities", None)
    return declared if isinstance(declared, Capabilities) else _UNDECLARED


def builtins_that(can: Callable[[Capabilities], bool]) -> list[str]:
    """The names of the built-in algorithms that pass this test. It imports every one."""
    return [name for name in ALGORITHMS if can(capabilities_of(algorithm_class(name)))]


def option_aliases(cls: type) -> Mapping[str, str]:
    """A subclass's own option beats an inherited alias of the same name."""
    names = field_names(cls)
    return {alias: x for alias, x in capabilities_of(cls).aliases.items() if alias not in names}


def builtin_name(cls: type) -> str | None:
    path = f"{cls.__module__}:{cls.__qualname__}"
    return next((name for name, x in ALGORITHMS.items() if f"quickstudy.{x.path}" == path), None)


def make_algorithm(cls: type, options: Mapping[str, Any]) -> Any:
    known = field_names(cls)
    for name in options:
        if name not in known:
            raise InputError(
                f"{builtin_name(cls) or cls.__name__} has no option {flag(name)}."
                f"{suggestion(flag(name), map(flag, known))}"
            )
    try:
        return cls(**options)
    except TypeError as error:
        raise InputError(f"Cannot make {cls.__name__} from its options: {error}.") from error
