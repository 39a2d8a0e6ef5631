"""Resolve an environment's name to the class or factory that builds it."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Collection
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs import registration

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.extensions import extension
from quickstudy.core.user_code import (
    import_user_module,
    load_attribute,
    split_reference,
    without_arguments,
)
from quickstudy.plants.keys.parameters import is_numeric
from quickstudy.plants.names import ALIASES, FAMILIES, builtin_class
from quickstudy.plants.wrappers import unwrapped

_LARGEST_VECTOR = 1000  # a larger array is data, which is not copied for each instance


class Source:
    """Builds an environment from keyword arguments. It can be sent to a worker."""

    def __init__(self, target: Any, name: str, import_path: str | None) -> None:
        self._target, self.name, self._import_path = target, name, import_path
        self._found: Any = _find(target, import_path) if isinstance(target, str) else target

    def __call__(self, **arguments: Any) -> Any:
        # An environment may change a vector in place, even one that is a default.
        values = {name: each.default for name, each in self.signature[0].items()} | arguments
        arguments |= {name: copy.deepcopy(x) for name, x in values.items() if _is_vector(x)}
        with without_arguments():
            if self.is_registered:  # we count the steps ourselves
                return gymnasium.make(self._found, max_episode_steps=-1, **arguments)
            return self._found(**arguments)

    @property
    def is_registered(self) -> bool:
        return isinstance(self._found, registration.EnvSpec)

    @property
    def creator(self) -> Any:
        """The class or function that takes the arguments."""
        return self._found.entry_point if self.is_registered else self._found

    @property
    def declared_horizon(self) -> int | None:
        return self._found.max_episode_steps if self.is_registered else None

    @cached_property
    def signature(self) -> tuple[dict[str, inspect.Parameter], bool]:
        """The named arguments, with the registry's defaults, and whether it also takes **kwargs."""
        named, takes_any = _signature(self.creator)
        for name, value in (self._found.kwargs if self.is_registered else {}).items():
            usual = named.get(name, inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY))
            named[name] = usual.replace(default=value)
        return named, takes_any

    def inherited_argument(self, name: str) -> inspect.Parameter | None:
        """A parent class's argument, which **kwargs may pass on to it."""
        parents = getattr(self.creator, "__mro__", ())[1:] if self.signature[1] else ()
        return next((own[name] for own, _ in map(_signature, parents) if name in own), None)

    def check_arguments(self, arguments: Collection[str]) -> None:
        named, takes_any = self.signature
        for key in arguments:
            if key not in named and not takes_any:
                raise InputError(
                    f"{self.name} takes no argument {key!r}.{suggestion(key, named)} "
                    f"It takes: {', '.join(sorted(named)) or 'none'}."
                )
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise InputError(f"{self.name} needs a value for {name}: --env-arg {name}=...")

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker imports named code itself. An id may be registered in this process alone, so
        # what the registry holds is sent along.
        if isinstance(self._target, str) and ":" in self._target:
            return Source, (self._target, self.name, self._import_path)
        return Source, (self._found, self.name, None)


def _is_vector(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size <= _LARGEST_VECTOR
    return isinstance(value, list) and len(value) <= _LARGEST_VECTOR and is_numeric(value)


def is_kept(source: Any, env: Any) -> bool:
    """Whether the factory caches this object and will return it again, so it must stay open."""
    creator, core = getattr(source, "creator", source), unwrapped(env)
    if not inspect.isfunction(creator):
        return hasattr(creator, "cache_info")
    named = [creator.__globals__.get(name) for name in creator.__code__.co_names]
    with contextlib.suppress(ValueError):  # a variable that has no value yet
        named += [cell.cell_contents for cell in creator.__closure__ or ()]
    return any(each is env or each is core for each in named)


def _signature(creator: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    try:
        parameters = inspect.signature(creator).parameters.values()
    except (TypeError, ValueError):  # written in C
        return {}, True
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _find(name: str, import_path: str | None) -> Any:
    if name in FAMILIES:
        return builtin_class(name)
    if name.endswith(".py"):
        raise InputError(f"Name the class or factory too, as in {name}:MyEnv.")
    if ":" not in name:
        return _registered(name)
    location, attribute = split_reference(name)
    module = import_user_module(location, import_path)
    if not hasattr(module, attribute):  # then importing it may have registered an id
        if attribute in gymnasium.registry or "-v" in attribute:
            return _registered(attribute)
        if factory := extension("pettingzoo_factory")(attribute):
            return factory
    return load_attribute(module, location, attribute)


def _registered(name: str) -> Any:
    """Gymnasium's record of an id, or else PettingZoo's factory."""
    namespace, _, bare = name.rpartition("/")
    if (newest := registration.find_highest_version(namespace or None, bare)) is not None:
        name = f"{name}-v{newest}"
    if name not in gymnasium.registry:
        if factory := extension("pettingzoo_factory")(name):
            return factory
        known = [*FAMILIES, *ALIASES, *gymnasium.registry, *extension("pettingzoo_ids")()]
        raise InputError(
            f"There is no environment {name!r}.{suggestion(name, known)} Give a built-in family "
            "(see `quickstudy list`), a Gymnasium or PettingZoo id, or file.py:Class."
        )
    spec = gymnasium.registry[name]
    creator: Any = spec.entry_point
    if isinstance(creator, str):
        try:
            with without_arguments():
                creator = registration.load_env_creator(creator)
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            raise InputError(f"{name} needs a package that is not installed: {error}") from error
    # We check what comes back ourselves, so these wrappers would only cost time.
    return dataclasses.replace(
        spec, entry_point=creator, order_enforce=False, disable_env_checker=True
    )
