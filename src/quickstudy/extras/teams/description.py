"""Recognize an environment of several agents or of timed steps, and describe it."""

import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, Protocol

from quickstudy.core.errors import InputError, import_extra
from quickstudy.core.options import checked_value
from quickstudy.core.protocols import Instance
from quickstudy.core.spaces import (
    ActionSpace,
    Choices,
    Space,
    describe_action_space,
    describe_space,
    mask_span,
    with_mask,
)
from quickstudy.core.teams import Member, Team
from quickstudy.extras.teams.simpy_env import SimPyEnv
from quickstudy.plants.recipe import Recipe
from quickstudy.plants.wrappers import find_in_layers, timing_of, unwrapped

# The packages that register each namespace of PettingZoo's ids as they are imported.
_PACKAGES = {
    "mpe": "mpe2",
    **dict.fromkeys(("atari", "butterfly", "classic", "sisl"), "pettingzoo"),
}


class Simulator(Instance, Protocol):
    """The host environment that a TeamInstance steps."""

    env: Any  # the user's own object
    reset_info: Mapping[Any, Any]

    def seed(self, seed: int) -> None: ...


def describe_team(instance: Simulator, recipe: Recipe) -> Team | None:
    env, name, timing = instance.env, recipe.label, timing_of(instance.env)
    solo = timing is None or (timing == "events" and env.possible_agents is None)
    if solo and recipe.multi_agent:
        raise InputError(f"{name} has one agent, so it takes no --multi-agent.")
    rate = recipe.discount_rate
    if rate is None and timing is None:
        return None
    if rate is None and timing == "events" and env.discount_rate is not None:
        rate = checked_value(f"{name}'s discount_rate", env.discount_rate, float, at_least=0)

    masks_in_info = timing in ("together", "turns") and _has_masks_in_info(instance, name)
    agents = members_of(env, name, masks_in_info)
    alike = len({(agent.observation, agent.action) for agent in agents}) == 1
    mode = recipe.multi_agent or ("decentralized" if alike else "concurrent")
    if mode == "decentralized" and not alike:
        raise InputError(
            f"--multi-agent decentralized shares one policy, and {name}'s agents differ in their "
            "spaces. Use concurrent."
        )
    if mode == "centralized" and timing != "together":
        raise InputError(
            f"--multi-agent centralized needs agents that act together, and {name}'s do not. Use "
            "decentralized or concurrent, or PettingZoo's parallel_env if there is one."
        )
    return Team(agents, mode, timing or "together", rate, solo)


def members_of(env: Any, name: str, masks_in_info: bool) -> tuple[Member, ...]:
    members = []
    for agent in _agent_names(env, name):
        spaces = [getattr(env, part, None) for part in ("observation_space", "action_space")]
        if any(each is None for each in spaces):
            raise InputError(f"{name} needs an observation_space and an action_space.")
        observation, action = (each(agent) if callable(each) else each for each in spaces)
        described = describe_space(observation), describe_action_space(action)
        members.append(_member(name, agent, *described, masks_in_info))
    return tuple(members)


def declared_rows(env: Any, team: Team) -> int | None:
    """The step limit from PettingZoo's `max_cycles`, which may be on an inner `env`."""
    engine = vars(unwrapped(env)).get("env")
    cycles = find_in_layers(env, "max_cycles") or getattr(engine, "max_cycles", None)
    if not isinstance(cycles, int) or cycles < 1:
        return None
    return cycles * (len(team.agents) if team.timing == "turns" else 1)


def _agent_names(env: Any, name: str) -> list[Any]:
    names = getattr(env, "possible_agents", None)
    if timing_of(env) is None or (isinstance(env, SimPyEnv) and names is None):
        return [None]
    names = list(names or ())
    are_distinct = len(set(map(str, names))) == len(names)
    if not (names and are_distinct and all(isinstance(x, str | int) for x in names)):
        raise InputError(
            f"{name} needs possible_agents: the distinct names or numbers of all that may ever act."
        )
    return names


def _member(name: str, agent: Any, obs: Space, action: ActionSpace, in_info: bool) -> Member:
    if not isinstance(action, Choices):
        return Member(agent, obs, action)
    if (span := mask_span(obs)) is None:
        return Member(agent, with_mask(obs, action) if in_info else obs, action, in_info)
    if span[1] - span[0] != sum(action.counts):
        raise InputError(f"{name}'s action_mask needs one flag for each choice of {action}.")
    return Member(agent, obs, action)


def _has_masks_in_info(instance: Simulator, name: str) -> bool:
    _agent_names(instance.env, name)
    instance.reset(0)
    infos = instance.env.infos if hasattr(instance.env, "last") else instance.reset_info
    return any(isinstance(x, Mapping) and "action_mask" in x for x in infos.values())


def pettingzoo_ids() -> list[str]:
    zoo = _pettingzoo()
    return [*zoo.parallel_registry, *zoo.aec_registry] if zoo else []


def pettingzoo_factory(name: str) -> Callable[..., Any] | None:
    """The factory of an id such as sisl/pursuit-v6. The parallel form comes first, since every
    --multi-agent mode can use it."""
    if package := _PACKAGES.get(name.partition("/")[0]):
        import_extra(package, "multiagent", f"{name} needs {package}")
    if (spec := _spec(name)) is None:
        return None
    factory = spec.entry_point
    if isinstance(factory, str):
        try:
            factory = pkgutil.resolve_name(factory)
        except ImportError as error:
            raise InputError(f"{name} needs a package that is not installed: {error}") from error
    limit = {} if spec.max_cycles in (None, -1) else {"max_cycles": spec.max_cycles}
    return partial(factory, **defaults) if (defaults := limit | spec.kwargs) else factory


def _spec(name: str) -> Any:
    zoo = _pettingzoo()
    for kind in ("parallel", "aec") if zoo else ():
        with suppress(zoo.env_registry.exceptions.PettingZooRegistryError):
            return zoo.spec(kind, name)
    return None


def _pettingzoo() -> Any:
    """The module, or None if it is missing or too old to have a registry."""
    try:
        import_module("pettingzoo.env_registry.exceptions")
    except ImportError:
        return None
    return import_module("pettingzoo")
