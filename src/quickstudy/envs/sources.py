"""From an environment's name to something that builds it."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs import registration

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.user_code import import_user_module, load_attribute, split_reference
from quickstudy.envs.builtin import ALIASES, FAMILIES, builtin_class


class Source:
    """Builds an environment from keyword arguments. It can be sent to a worker."""

    def __init__(self, target: Any, name: str, import_path: str | None) -> None:
        self._target, self.name, self._import_path = target, name, import_path
        self._found = _find(target, import_path) if isinstance(target, str) else target

    def __call__(self, **arguments: Any) -> Any:
        if isinstance(self._found, registration.EnvSpec):
            return gymnasium.make(self._found, max_episode_steps=-1, **arguments)  # we count steps
        return self._found(**arguments)

    @property
    def creator(self) -> Any:
        """The class or function that takes the arguments."""
        found = self._found
        return found.entry_point if isinstance(found, registration.EnvSpec) else found

    @property
    def declared_horizon(self) -> int | None:
        found = self._found
        return found.max_episode_steps if isinstance(found, registration.EnvSpec) else None

    def parameters(self) -> tuple[set[str], bool]:
        """The names of the arguments, and whether it also takes unnamed ones (**kwargs)."""
        try:
            parameters = inspect.signature(self.creator).parameters.values()
        except (TypeError, ValueError):  # written in C
            return set(), True
        named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        return named, any(p.kind is p.VAR_KEYWORD for p in parameters)

    def check_arguments(self, arguments: Mapping[str, Any]) -> None:
        named, takes_any = self.parameters()
        for key in arguments:
            if key not in named and not takes_any:
                raise InputError(
                    f"{self.name} takes no argument {key!r}.{suggestion(key, named)} "
                    f"It takes: {', '.join(sorted(named)) or 'none'}."
                )
        if named:
            for name, p in inspect.signature(self.creator).parameters.items():
                registered = name in getattr(self._found, "kwargs", ())
                if name in named and p.default is p.empty and not (name in arguments or registered):
                    raise InputError(f"{self.name} needs a value for {name}: --env-arg {name}=...")

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker imports named code itself. An id may be registered in this process alone, so
        # what the registry holds is sent along.
        if isinstance(self._target, str) and ":" in self._target:
            return Source, (self._target, self.name, self._import_path)
        return Source, (self._found, self.name, None)


def _find(name: str, import_path: str | None) -> Any:
    if name in FAMILIES:
        return builtin_class(name)
    if name.endswith(".py"):
        raise InputError(f"Name the class or factory too, as in {name}:MyEnv.")
    if ":" not in name:
        return _registered(name)
    location, attribute = split_reference(name)
    module = import_user_module(location, import_path)
    if not hasattr(module, attribute) and (attribute in gymnasium.registry or "-v" in attribute):
        return _registered(attribute)
    return load_attribute(module, location, attribute)


def _registered(name: str) -> registration.EnvSpec:
    namespace, _, bare = name.rpartition("/")
    if (newest := registration.find_highest_version(namespace or None, bare)) is not None:
        name = f"{name}-v{newest}"
    if name not in gymnasium.registry:
        known = [*FAMILIES, *ALIASES, *gymnasium.registry]
        raise InputError(
            f"There is no environment {name!r}.{suggestion(name, known)} Give a built-in family "
            "(see `quickstudy list`), a Gymnasium id, or file.py:Class."
        )
    spec = gymnasium.registry[name]
    creator: Any = spec.entry_point
    if isinstance(creator, str):
        try:
            creator = registration.load_env_creator(creator)
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            raise InputError(f"{name} needs a package that is not installed: {error}") from error
    # We check what comes back ourselves, so these wrappers would only cost time.
    return dataclasses.replace(
        spec, entry_point=creator, order_enforce=False, disable_env_checker=True
    )
