"""Override an attribute while a constructor or a reset runs.

What that code derives from the attribute then comes out as if its source had the new value.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

from quickstudy.plants.keys.paths import MISSING

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def is_patchable(cls: type) -> bool:
    """Whether the class and its constructor are written in Python."""
    construct = cls.__init__  # type: ignore[misc]
    is_python = inspect.isfunction(construct) or construct is object.__init__
    return is_python and not cls.__flags__ & _IMMUTABLE_TYPE


def patched(cls: type, name: str, value: Any) -> AbstractContextManager[Any]:
    return mock.patch.object(cls, name, value, create=True)


@contextmanager
def collecting(cls: Any, objects: list[Any]) -> Iterator[list[Any]]:
    """Append each new object of exactly this class to `objects`, as its constructor begins."""
    construct = cls.__init__

    @functools.wraps(construct)
    def collect(self: Any, *arguments: Any, **named: Any) -> None:
        if type(self) is cls:
            objects.append(self)
        if construct is not object.__init__:
            construct(self, *arguments, **named)

    with patched(cls, "__init__", collect):
        yield objects


class Override:
    """A descriptor to patch over a class's attribute. It acts on the objects that are targets.

    `substitute` maps the simulator's own value to the new one. With `once`, only the first
    assignment is replaced.
    """

    def __init__(
        self,
        cls: type,
        name: str,
        is_target: Callable[[Any], bool],
        substitute: Callable[[Any], Any],
        once: bool = False,
    ) -> None:
        self._name, self._is_target, self._substitute = name, is_target, substitute
        self._original, self._once = inspect.getattr_static(cls, name, MISSING), once
        self.was_read = self._was_set = False

    def on_argument(self, construct: Any, name: str) -> Any:
        """Wrap a constructor, so that its argument `name` is substituted too."""

        @functools.wraps(construct)
        def wrapped(owner: Any, *arguments: Any, **named: Any) -> None:
            if self._is_target(owner):
                call = inspect.signature(construct).bind(owner, *arguments, **named)
                call.apply_defaults()
                call.arguments[name], self.was_read = self._substitute(call.arguments[name]), True
                arguments, named = call.args[1:], call.kwargs
            construct(owner, *arguments, **named)

        return wrapped

    def __get__(self, owner: Any, cls: type | None = None) -> Any:
        value = self._load(owner, cls)
        if owner is None or self._once or not self._is_target(owner):
            return value
        self.was_read = True
        # The value may be the class's, or a dict that has been filled since it was assigned.
        if (new := self._substitute(value)) is not value:
            self._store(owner, new)
        return new

    def __set__(self, owner: Any, value: Any) -> None:
        if self._is_target(owner) and not (self._once and self._was_set):
            value, self._was_set = self._substitute(value), True
        self._store(owner, value)

    def _load(self, owner: Any, cls: type | None) -> Any:
        original, attributes = self._original, getattr(owner, "__dict__", {})
        if self._name in attributes and not hasattr(original, "__set__"):
            return attributes[self._name]
        if original is MISSING:
            raise AttributeError(self._name)
        return original.__get__(owner, cls) if hasattr(original, "__get__") else original

    def _store(self, owner: Any, value: Any) -> None:
        if hasattr(self._original, "__set__"):
            self._original.__set__(owner, value)
        else:
            vars(owner)[self._name] = value
