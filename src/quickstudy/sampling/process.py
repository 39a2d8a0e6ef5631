"""A child process that runs one function, and cannot outlive us.

It is a fresh interpreter. Forking is unsafe once JAX runs, and multiprocessing's spawn would
import the user's script again, which needs a main guard and fails in a notebook.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from quickstudy.core import watchdog
from quickstudy.core.activity import advance
from quickstudy.core.errors import InputError, QuickstudyWarning, RunError
from quickstudy.core.tasks import Task, describe_task
from quickstudy.core.watchdog import STARTUP_SECONDS as STARTUP_SECONDS
from quickstudy.core.watchdog import fate

# A child's warnings travel to the parent, which alone decides what is shown.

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


# A child process that runs one function, and cannot outlive us.

SUPPORTED = os.name == "posix"
MOST_RESTARTS = 3

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_GRACE_SECONDS = 2.0


class WorkerLost(Exception):
    """The process died or hung. The message says which."""


def pack(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (TypeError, AttributeError, RecursionError, pickle.PicklingError) as error:
        raise InputError(
            f"The environment or its task cannot be sent to a worker process ({error}). Create "
            "such objects inside the environment's constructor, or use --workers 0."
        ) from error


class Child:
    """Runs function(connection, *arguments). It inherits the descriptors in `shared_files`."""

    def __init__(
        self, function: Callable[..., None], *arguments: Any, shared_files: tuple[int, ...] = ()
    ) -> None:
        opening = pack((function, arguments))
        ours, theirs = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        passed = (theirs.fileno(), their_lifeline)
        environment = {
            **dict.fromkeys(_THREAD_LIMITS, "1"),
            **os.environ,
            "JAX_PLATFORMS": "cpu",
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        }
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "quickstudy.sampling.child_main", *map(str, passed)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a simulator's prints must not end up in our results
                env=environment,
                pass_fds=(*passed, *shared_files),
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        finally:
            theirs.close()
            os.close(their_lifeline)
        self.connection = Connection(ours.detach())
        self._asked_to_stop: float | None = None
        self.send(opening)

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # a dead child is reported by `receive`
            self.connection.send_bytes(message)

    def receive(self) -> Any:
        """The next message, None if it is empty. An error that the child sent is raised."""
        while isinstance(value := self._next_message(), Warned):
            value.reissue()
        if isinstance(value, Exception):
            raise value
        return value

    def pin(self, core: int) -> None:
        with contextlib.suppress(OSError):  # it only saves time
            os.sched_setaffinity(self._process.pid, {core})

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask_to_stop(self) -> float:
        """Gives the seconds of grace left, which children that are asked together share."""
        self.connection.close()
        self._asked_to_stop = self._asked_to_stop or time.monotonic()
        return max(self._asked_to_stop + _GRACE_SECONDS - time.monotonic(), 0)

    def stop(self, *, wait: bool = True) -> None:
        """Let it close its environments if it will, then end it and all that it started."""
        if self._lifeline < 0:
            return
        grace = self.ask_to_stop()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace if wait else 0)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            os.close(self._lifeline)
            self._lifeline = -1

    def _next_message(self) -> Any:
        try:
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            self.stop()
            raise WorkerLost(fate(self._process.returncode)) from None
        return pickle.loads(message) if message else None


# Run a probe of a user's environment in a child, where a crash or a hang cannot take us along.

T = TypeVar("T")

_PULSE_SECONDS = 0.1


class _Pulse(NamedTuple):
    activity: str
    steps: int  # since the last


def call_isolated(function: Callable[..., T], *arguments: Any, timeout: float | None) -> T:
    """function(*arguments, pulse), where it calls pulse(task, step) as a sign of life."""
    timeout = timeout or watchdog.patience.get().default_timeout()
    for _ in range(1 + MOST_RESTARTS):
        child = Child(_answer, function, arguments)
        activity, patience = "while starting", max(timeout, watchdog.STARTUP_SECONDS)
        try:
            while child.connection.poll(patience):
                message = child.receive()
                if not isinstance(message, _Pulse):
                    return message
                advance(message.steps)
                activity, patience = message.activity, timeout + _PULSE_SECONDS
            child.stop(wait=False)
            fate = f"hung for {patience:.0f} s (see --worker-timeout)"
        except WorkerLost as lost:
            fate = str(lost)
        finally:
            child.stop()
    raise RunError(
        f"A worker {fate} {activity}, in each of {1 + MOST_RESTARTS} trials of the environment. "
        "To debug it in this process, use --workers 0."
    )


def _answer(connection: Connection, function: Callable[..., Any], arguments: Any) -> None:
    due, steps = 0.0, 0

    def pulse(task: Task, step: int) -> None:
        nonlocal due, steps
        steps += step > 0
        if step == 0 or time.monotonic() > due:
            connection.send(_Pulse(f"on {describe_task(task)}", steps))
            due, steps = time.monotonic() + _PULSE_SECONDS, 0

    try:
        connection.send(function(*arguments, pulse))
    except (InputError, RunError) as error:
        connection.send(error)
