"""Environments by their PettingZoo ids, such as sisl/pursuit-v6."""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from quickstudy.core.errors import InputError, import_extra

# The packages that register each namespace as they are imported.
_PACKAGES = {
    "mpe": "mpe2",
    **dict.fromkeys(("atari", "butterfly", "classic", "sisl"), "pettingzoo"),
}


def pettingzoo_ids() -> list[str]:
    zoo = _with_registry()
    return [*zoo.parallel_registry, *zoo.aec_registry] if zoo else []


def pettingzoo_factory(name: str) -> Callable[..., Any] | None:
    """That of the parallel form where there is one, since every --multi-agent mode can use it."""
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
    zoo = _with_registry()
    for kind in ("parallel", "aec") if zoo else ():
        with suppress(zoo.env_registry.exceptions.PettingZooRegistryError):
            return zoo.spec(kind, name)
    return None


def _with_registry() -> Any:
    """PettingZoo, unless it is missing or older than its registry."""
    try:
        import_module("pettingzoo.env_registry.exceptions")
    except ImportError:
        return None
    return import_module("pettingzoo")
