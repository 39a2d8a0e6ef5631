"""Ctrl-C and SIGTERM stop the work at once, but never in the middle of saving it."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

_ECHO_SECONDS = 0.5  # a signal to the whole group comes twice, as the supervisor passes it on


class Interrupts:
    """Inside this context both signals raise KeyboardInterrupt."""

    def __init__(self) -> None:
        self._received = self._held = False
        self._outermost, self._last_at = self, -math.inf
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
            if isinstance(outer := getattr(self._previous[number], "__self__", None), Interrupts):
                self._outermost = outer._outermost
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Delay them to the end of the block, which also raises one that was swallowed."""
        self._held = True
        try:
            yield
        finally:
            self._held = False
        if self._received:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: Any) -> None:
        if time.monotonic() - self._outermost._last_at < _ECHO_SECONDS:
            return
        self._received, self._outermost._last_at = True, time.monotonic()
        if not self._held:
            raise KeyboardInterrupt
