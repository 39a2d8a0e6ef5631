"""Stop a user's code that hangs in this process, and let a parent see where it hung or crashed.

Calls into that code are `Watched`, which marks them in a page of shared memory. A thread here
interrupts one that passes its limit. Native code cannot be interrupted, so a parent that holds the
same page ends the process instead.
"""

import math
import mmap
import os
import signal
import threading
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import Any, NamedTuple

DEFAULT_TIMEOUT = 60.0
# Starting includes the simulator's imports, which a short step timeout must not cut off.
STARTUP_SECONDS = 120.0
POLL_SECONDS = 0.25
PAGE_BYTES = 1024

_GRACE_SECONDS = 3.0  # that a parent waits, so that the child's own thread can act first
_HANGS_IN_THE_MINUTES = 6  # timeouts that fit in --minutes, so a worker can be replaced 3 times
_LIMIT, _CALLS, _PLACE, _TEXT = 0, 1, 16, 24  # two indices of doubles, then two byte offsets
_ADVICE = "If it needs longer, raise --worker-timeout."
_OURS = __file__.rpartition("core")[0]
_MAIN_THREAD = threading.main_thread().ident or 0
_SIGNAL = getattr(signal, "SIGURG", None)  # which programs hardly use, and ignore by default


class Patience(NamedTuple):
    step: float = math.inf  # seconds for one step, reset or action
    command: float = math.inf  # seconds for the whole command

    def within(self, step: float | None, minutes: float | None) -> "Patience":
        """A budget of under a minute counts as one, since starting alone could use it up."""
        command = self.command if minutes is None else 60 * max(minutes, 1)
        return Patience(step or Patience(command=command).default_timeout(self.step), command)

    def default_timeout(self, usual: float = DEFAULT_TIMEOUT) -> float:
        return min(usual, self.command / _HANGS_IN_THE_MINUTES)


patience: ContextVar[Patience] = ContextVar("patience", default=Patience())  # noqa: B039


class Page:
    """Shared memory that says what a process is calling. Without a `file`, a fork shares it."""

    def __init__(self, file: int = -1) -> None:
        self.memory = mmap.mmap(file, PAGE_BYTES)
        self.numbers = memoryview(self.memory).cast("d")
        # Inside one `Watched` block, a new number here says that another call has begun.
        self.place: Any = memoryview(self.memory)[_PLACE:_TEXT].cast("q")
        self.who = ""  # as this process last wrote it
        self._seen, self._seen_at, self._still_seconds = b"", 0.0, 0.0

    def write(self, who: str) -> None:
        self.who, size = who, PAGE_BYTES - _TEXT
        self.memory[_TEXT:] = who.encode(errors="replace")[:size].ljust(size, b"\0")

    def calling(self) -> str | None:
        text = self.memory[_TEXT:].rstrip(b"\0").decode(errors="ignore")
        return text if self.numbers[_LIMIT] else None

    def call(self) -> bytes:
        """Bytes that change from one call to the next."""
        return self.memory[:_TEXT]

    def restart_clock(self) -> None:
        self._seen_at, self._still_seconds = monotonic(), 0.0

    def still_seconds(self) -> float:
        """To be polled: how long one call has lasted. Time suspended by Ctrl-Z does not count."""
        now, call = monotonic(), self.call()
        waited = self._still_seconds + min(now - self._seen_at, 4 * POLL_SECONDS)
        self._still_seconds = waited if call == self._seen else 0.0
        self._seen, self._seen_at = call, now
        return self._still_seconds

    def is_stuck(self, grace: float = 0.0) -> bool:
        return self.still_seconds() > (self.numbers[_LIMIT] or math.inf) + grace

    def hang(self) -> str | None:
        """For a parent to poll: why to end the process, if it has not stopped the call itself."""
        if not self.is_stuck(_GRACE_SECONDS):
            return None
        return f"{self.calling()} hung for {self.numbers[_LIMIT]:.3g} s in native code. {_ADVICE}"

    def crash(self, fate: str) -> str | None:
        """For a parent whose child has died: the message, if that was in a user's code."""
        return (who := self.calling()) and (
            f"{who} crashed its process, which {fate}. If a simulator does so only now and then, "
            "give --workers 1, since a worker that dies is replaced."
        )


_page = Page()
_thread: threading.Thread | None = None


def own_page() -> Page:
    return _page


def use_page(page: Page) -> None:
    global _page
    _page = page


def pulse() -> None:
    """A sign of life, for a long wait that is no hang."""
    _page.numbers[_CALLS] += 1


class Hung(BaseException):
    """Not an Exception, so that no handler swallows it before `activity.allowing` reports it."""


class Watched:
    """Around calls into a user's code. It can be entered again and again, at little cost.

    `who` is the subject of a sentence, and `place` gives a more exact one after a hang.
    """

    def __init__(
        self, who: str, *, starting: bool = False, place: Callable[[], str] | None = None
    ) -> None:
        self._who, self._starting, self._place = who, starting, place or (lambda: who)

    def __enter__(self) -> None:
        self._is_on = threading.get_ident() == _MAIN_THREAD
        if not self._is_on:  # a signal reaches only the main thread
            return
        page, (limit, command) = _page, patience.get()
        if self._starting:
            limit = max(limit, min(STARTUP_SECONDS, command))
        if _thread is None and limit < math.inf:
            _start_thread()
        self._outer = page.numbers[_LIMIT], page.who
        if page.who is not self._who:
            page.write(self._who)
        page.numbers[_CALLS] += 1
        page.numbers[_LIMIT] = limit

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if not self._is_on:
            return
        page, limit = _page, _page.numbers[_LIMIT]
        page.numbers[_LIMIT], outer = self._outer
        page.numbers[_CALLS] += 1
        if page.numbers[_LIMIT]:
            page.write(outer)
        if error is not None and kind is Hung and not error.args:
            theirs = [x for x in traceback.extract_tb(trace) if not x.filename.startswith(_OURS)]
            frames = traceback.format_list(theirs[-3:])
            error.args = (f"{self._place()} hung for {limit:.3g} s:\n{''.join(frames)}{_ADVICE}",)


def fate(exit_code: int) -> str:
    if exit_code >= 0:
        return f"died with exit code {exit_code}"
    cause = ", as when memory runs out" * (-exit_code == signal.SIGKILL)
    return f"died of signal {-exit_code} ({signal.strsignal(-exit_code)}{cause})"


def end_with_parent(lifeline: int, target: int) -> None:
    """Kill `target`, which is a process or minus a group's id, once the parent is gone.

    Nothing is written to the lifeline, so only then does it become readable.
    """
    import fcntl  # Windows has none

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(target, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    # Native code can hang while it holds the GIL, and then the thread never runs. On Linux the
    # kernel's SIGIO ends the target without it.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, target)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _start_thread() -> None:
    global _thread
    stuck_call = b""

    def interrupt(number: int, frame: Any) -> None:
        if _page.call() == stuck_call:
            raise Hung

    def watch() -> None:
        nonlocal stuck_call
        while _SIGNAL is not None and not threading.Event().wait(POLL_SECONDS):
            if _page.is_stuck():
                stuck_call = _page.call()
                signal.pthread_kill(_MAIN_THREAD, _SIGNAL)

    _thread = threading.Thread(target=watch, daemon=True)
    if _SIGNAL is not None:
        signal.signal(_SIGNAL, interrupt)
    _thread.start()
