"""A child process that runs one function, is watched for hangs, and cannot outlive its parent.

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
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from quickstudy.core import activity, watchdog
from quickstudy.core.errors import InputError, QuickstudyWarning, RunError, raised_by_user_code

T = TypeVar("T")

SUPPORTED = os.name == "posix"
MOST_RESTARTS = 3

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_GRACE_SECONDS = 2.0
_ENTRY = "from quickstudy.sampling.process import child_main; child_main()"

_reissued: dict[Any, Any] = {}  # the registry of warnings that all children share


class WorkerLost(Exception):
    """The process died or hung. The message says which."""


class _Warning(NamedTuple):
    """A child's warning. It travels to the parent, which alone decides what is shown."""

    text: str
    category: type[Warning]
    filename: str
    line: int


class _RelayingConnection(Connection):
    """Sends new warnings just before its next message, so that they never pass for an answer."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._seen: set[str] = set()
        self._pending: list[_Warning] = []
        warnings.showwarning = self._note  # type: ignore[assignment]

    def send(self, obj: Any) -> None:
        self._flush()
        super().send(obj)

    def send_bytes(self, *arguments: Any) -> None:
        self._flush()
        super().send_bytes(*arguments)

    def _flush(self) -> None:
        while self._pending:
            super().send(self._pending.pop(0))

    def _note(self, message: Any, category: type[Warning], file: str, line: int, *_: Any) -> None:
        if (text := str(message)) not in self._seen:
            self._seen.add(text)
            self._pending.append(_Warning(text, _known_everywhere(category), file, line))


def _known_everywhere(category: type[Warning]) -> Any:
    """A category that the parent can unpickle, and does not hide by default."""
    if issubclass(category, DeprecationWarning):
        return FutureWarning
    return next(x for x in category.__mro__ if x is QuickstudyWarning or x.__module__ == "builtins")


def new_shared_file() -> int:
    """Memory to share with a child. It has no name, so nothing can be left behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("quickstudy")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def pack(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (TypeError, AttributeError, RecursionError, pickle.PicklingError) as error:
        raise InputError(
            f"The environment or its task cannot be sent to a worker process ({error}). Create "
            "such objects inside the environment's constructor, or use --workers 0."
        ) from error


class Child:
    """Runs function(connection, *arguments). It inherits the descriptors in `shared_files`.

    `page` is the child's watchdog page, which shows what it is calling.
    """

    def __init__(
        self, function: Callable[..., None], *arguments: Any, shared_files: tuple[int, ...] = ()
    ) -> None:
        opening = pack((function, arguments))
        ours, theirs = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        os.ftruncate(page_file := new_shared_file(), watchdog.PAGE_BYTES)
        self.page = watchdog.Page(page_file)
        self.page.place[0] = -1  # so that a call for environment 0 shows as a change
        self._unstarted = self.page.call()
        passed = (theirs.fileno(), their_lifeline, page_file)
        environment = {
            **dict.fromkeys(_THREAD_LIMITS, "1"),
            **os.environ,
            "JAX_PLATFORMS": "cpu",
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        }
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _ENTRY, *map(str, passed)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a simulator's prints must not end up in our results
                env=environment,
                pass_fds=(*passed, *shared_files),
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        finally:
            theirs.close()
            os.close(their_lifeline)
            os.close(page_file)
        self.connection = Connection(ours.detach())
        self._asked_to_stop: float | None = None
        self._hang = ""
        self.send(opening)

    def send(self, message: bytes) -> None:
        self.page.restart_clock()
        with contextlib.suppress(OSError):  # a dead child is reported by `receive`
            self.connection.send_bytes(message)

    def receive(self) -> Any:
        """The next message, None if it is empty. An error that the child sent is raised."""
        while isinstance(value := self._next_message(), _Warning):
            warnings.warn_explicit(*value, registry=_reissued)
        if isinstance(value, Exception):
            raise value
        return value

    def pin(self, core: int) -> None:
        with contextlib.suppress(OSError):  # pinning is only an optimization
            os.sched_setaffinity(self._process.pid, {core})

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def is_lost(self, timeout: float) -> bool:
        """To be polled while an answer is due. It stops a lost child, so that `receive` raises."""
        seconds, is_starting = self.page.still_seconds(), self.page.call() == self._unstarted
        if seconds > max(timeout, watchdog.STARTUP_SECONDS * is_starting):
            self._hang = f"hung for {seconds:.0f} s (see --worker-timeout)"
        # A process that a dead child had started may hold the connection open.
        elif seconds < watchdog.POLL_SECONDS or self.alive or self.connection.poll():
            return False
        self.stop(wait=False)
        return True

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
            raise WorkerLost(self._hang or watchdog.fate(self._process.returncode)) from None
        return pickle.loads(message) if message else None


def child_main() -> None:
    channel, lifeline, page_file = map(int, sys.argv[1:])
    del sys.argv[1:]  # a simulator may parse them
    os.set_inheritable(channel, False)
    watchdog.use_page(watchdog.Page(page_file))
    watchdog.end_with_parent(lifeline, -os.getpid())
    # A scheduler signals every process of a job. The parent saves, and then stops its children.
    signal.signal(signal.SIGTERM, lambda number, frame: None)

    connection = _RelayingConnection(channel)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has hung up
        opening = connection.recv_bytes()
        try:
            function, arguments = pickle.loads(opening)
        except (InputError, RunError) as error:
            connection.send(error)
        except Exception as error:
            where = "A worker could not load the environment (--workers 0 needs no worker)"
            connection.send(raised_by_user_code(where, error))
        else:
            function(connection, *arguments)


def call_isolated(function: Callable[..., T], *arguments: Any, timeout: float | None) -> T:
    """Call a probe in a child, where a simulator's crash or hang cannot take this process down."""
    timeout = timeout or watchdog.patience.get().default_timeout()
    for _ in range(1 + MOST_RESTARTS):
        child = Child(_answer, function, arguments)
        try:
            while not (child.connection.poll(watchdog.POLL_SECONDS) or child.is_lost(timeout)):
                activity.advance()
            return child.receive()
        except WorkerLost as lost:
            who, fate = child.page.calling() or "While starting, the environment", lost
        finally:
            child.stop()
    raise RunError(
        f"{who} lost its worker, which {fate}, in each of {1 + MOST_RESTARTS} trials. To debug it "
        "in this process, use --workers 0."
    )


def _answer(connection: Connection, function: Callable[..., Any], arguments: Any) -> None:
    try:
        connection.send(function(*arguments))
    except (InputError, RunError) as error:
        connection.send(error)
