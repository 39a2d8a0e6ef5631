"""Hold an attribute at a value while a constructor or a reset runs.

What that code derives from the attribute then comes out as if its source had the value. For as
long as it runs, a descriptor on the class stands in for the attribute.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from quickstudy.plants.keys.paths import MISSING

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

# From the attribute's own value to the one that it is to have.
Impose = Callable[[Any], Any]


def can_be_watched(cls: type) -> bool:
    """Whether its objects are made and kept by Python code."""
    construct = cls.__init__  # type: ignore[misc]
    is_python = inspect.isfunction(construct) or construct is object.__init__
    return is_python and not cls.__flags__ & _IMMUTABLE_TYPE


@contextmanager
def patched(cls: type, name: str, value: Any) -> Iterator[None]:
    own = vars(cls).get(name, MISSING)
    setattr(cls, name, value)
    try:
        yield
    finally:
        if own is MISSING:
            delattr(cls, name)
        else:
            setattr(cls, name, own)


@contextmanager
def watching(cls: Any, made: list[Any]) -> Iterator[list[Any]]:
    """Adds the objects of this very class, in the order in which their constructors begin."""
    construct = cls.__init__

    @functools.wraps(construct)
    def noted(self: Any, *arguments: Any, **named: Any) -> None:
        if type(self) is cls:
            made.append(self)
        if construct is not object.__init__:
            construct(self, *arguments, **named)

    with patched(cls, "__init__", noted):
        yield made


class Held:
    """Stands in for an attribute of a class's objects. Only those that are `meant` notice it.

    With `once`, it takes the place of the first assignment alone.
    """

    def __init__(
        self, cls: type, name: str, meant: Callable[[Any], bool], impose: Impose, once: bool = False
    ) -> None:
        self._name, self._meant, self._impose, self._once = name, meant, impose, once
        self._usual = inspect.getattr_static(cls, name, MISSING)
        self.was_read = self._was_set = False

    def giving(self, construct: Any, name: str) -> Any:
        """The constructor, with the value in place of its argument of that name."""

        @functools.wraps(construct)
        def given(owner: Any, *arguments: Any, **named: Any) -> None:
            if self._meant(owner):
                call = inspect.signature(construct).bind(owner, *arguments, **named)
                call.apply_defaults()
                call.arguments[name], self.was_read = self._impose(call.arguments[name]), True
                arguments, named = call.args[1:], call.kwargs
            construct(owner, *arguments, **named)

        return given

    def __get__(self, owner: Any, cls: type | None = None) -> Any:
        value = self._load(owner, cls)
        if owner is None or self._once or not self._meant(owner):
            return value
        self.was_read = True
        # The value may be the class's, or a dict that has been filled since it was assigned.
        if (imposed := self._impose(value)) is not value:
            self._store(owner, imposed)
        return imposed

    def __set__(self, owner: Any, value: Any) -> None:
        if self._meant(owner) and not (self._once and self._was_set):
            value, self._was_set = self._impose(value), True
        self._store(owner, value)

    def _load(self, owner: Any, cls: type | None) -> Any:
        usual, own = self._usual, getattr(owner, "__dict__", {})
        if self._name in own and not hasattr(usual, "__set__"):
            return own[self._name]
        if usual is MISSING:
            raise AttributeError(self._name)
        return usual.__get__(owner, cls) if hasattr(usual, "__get__") else usual

    def _store(self, owner: Any, value: Any) -> None:
        if hasattr(self._usual, "__set__"):
            self._usual.__set__(owner, value)
        else:
            vars(owner)[self._name] = value
