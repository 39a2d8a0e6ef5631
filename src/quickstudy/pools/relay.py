"""A child's warnings travel to the parent, which alone decides what is shown."""

import warnings
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from quickstudy.core.errors import QuickstudyWarning

_reissued: dict[Any, Any] = {}  # shared by all children, as a module's registry is by its calls


class Warned(NamedTuple):
    text: str
    category: type[Warning]
    filename: str
    line: int

    def reissue(self) -> None:
        warnings.warn_explicit(*self, registry=_reissued)


class RelayingConnection(Connection):
    """Sends new warnings just before its next message, so that they never pass for an answer."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._seen: set[str] = set()
        self._pending: list[Warned] = []
        warnings.showwarning = self._note

    def send(self, obj: Any) -> None:
        self._flush()
        super().send(obj)

    def send_bytes(self, *arguments: Any) -> None:
        self._flush()
        super().send_bytes(*arguments)

    def _flush(self) -> None:
        while self._pending:
            super().send(self._pending.pop(0))

    def _note(
        self,
        message: Any,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: Any = None,
        line: Any = None,
    ) -> None:
        if (text := str(message)) not in self._seen:
            self._seen.add(text)
            self._pending.append(Warned(text, _known_everywhere(category), filename, lineno))


def _known_everywhere(category: type[Warning]) -> Any:
    if issubclass(category, DeprecationWarning):  # the filter that let it through is the child's
        return FutureWarning
    return next(x for x in category.__mro__ if x is QuickstudyWarning or x.__module__ == "builtins")
