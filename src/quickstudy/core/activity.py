"""Progress reporting, deadlines and Ctrl-C.

Work is wrapped in `doing`, and code that steps an environment calls `advance`. Both work the same
with and without `cli/display.py`, which shows the open activities.
"""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

from quickstudy.core import watchdog
from quickstudy.core.errors import Hang

_ECHO_SECONDS = 0.5  # within which a second signal is the supervisor's copy of the first


class OutOfTime(BaseException):
    """The deadline has passed. Like KeyboardInterrupt, it escapes `except Exception`."""


@dataclass
class Activity:
    text: str
    started: float
    deadline: float = math.inf
    listener: Callable[[str], None] | None = None
    expected_steps: float = 0.0
    steps: int = 0
    share: float | None = None  # the fraction done, set by work that reports its progress in `text`
    overdue: str = ""  # the error that ends the command, if this work overruns its deadline
    inner: "Activity | None" = None

    def chain(self) -> list["Activity"]:
        inner = self.inner  # read once, as the display has a thread of its own
        return [self, *([] if inner is None else inner.chain())]


_open: ContextVar[tuple[Activity, ...]] = ContextVar("activities", default=())


@contextmanager
def doing(
    text: str,
    *,
    expected_steps: float = 0.0,
    deadline: float = math.inf,
    listener: Callable[[str], None] | None = None,
) -> Iterator[Activity]:
    """Open an activity, which inherits the deadline and the listener of the one around it."""
    around = _open.get()
    outer = around[-1] if around else Activity("", 0.0)
    deadline, listener = min(deadline, outer.deadline), listener or outer.listener
    outer.inner = own = Activity(text, time.monotonic(), deadline, listener, expected_steps)
    token = _open.set((*around, own))
    try:
        yield own
    finally:
        _open.reset(token)
        outer.inner = None


@contextmanager
def allowing(step: float | None = None, *, minutes: float | None = None) -> Iterator[None]:
    """Inside the block, a call into a user's code is stopped after `step` seconds."""
    token = watchdog.patience.set(watchdog.patience.get().within(step, minutes))
    try:
        yield
    except watchdog.Hung as hung:
        raise Hang(*hung.args) from None
    finally:
        watchdog.patience.reset(token)


def advance(steps: int = 0) -> None:
    """Count steps that are about to be taken. Past the deadline, raise OutOfTime instead."""
    if around := _open.get():
        if time.monotonic() > around[-1].deadline:
            raise OutOfTime
        around[-1].steps += steps


def has_deadline() -> bool:
    return any(each.deadline < math.inf for each in _open.get())


def command_started() -> float:
    """The monotonic time at which the outermost activity began. Outside any, it is now."""
    return around[0].started if (around := _open.get()) else time.monotonic()


def has_listener() -> bool:
    return any(each.listener for each in _open.get())


def tell(message: str) -> None:
    """Print a note on the command line. From Python there is no listener, so nothing is said."""
    if (around := _open.get()) and around[-1].listener:
        around[-1].listener(message)


def in_words(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{1 if seconds < 10 * size else 0}f} {unit}"
    if seconds < 1:
        return f"{float(f'{1000 * seconds:.2g}'):g} ms"
    return f"{seconds:.{1 if seconds < 10 else 0}f} s"


def interrupt_again(unraisable: Any) -> None:
    """For `sys.unraisablehook`: resend a Ctrl-C that Python dropped inside a GC callback."""
    if unraisable.exc_type is not KeyboardInterrupt:
        return sys.__unraisablehook__(unraisable)
    timer = threading.Timer(1.2 * _ECHO_SECONDS, os.kill, (os.getpid(), signal.SIGINT))
    timer.daemon = True
    return timer.start()


class Interrupts:
    """Inside this context, Ctrl-C and SIGTERM both raise KeyboardInterrupt."""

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
        """Delay the signals to the end of a block, such as a save. An interrupt that earlier code
        swallowed is raised there too."""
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
