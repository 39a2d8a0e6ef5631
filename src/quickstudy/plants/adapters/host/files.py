"""Find a file that a simulator's instances write and read back, such as a solver's input deck.

A process for each instance does not keep such a file apart, so the simulator is refused.
"""

import ctypes
import hashlib
import inspect
import os
import pickle
import re
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache, partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import cloudpickle

from quickstudy.core import watchdog
from quickstudy.core.errors import InputError, listed
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.tasks import Task
from quickstudy.plants.adapters.host.base import BlueprintFamily
from quickstudy.plants.recording import Player, Trial

_NO_DATA = re.compile(r"^/(dev|proc|sys)/|/__pycache__/")
_ABSOLUTE_PATH = re.compile(r"(?<![\w/])/[\w.-][\w./-]*")
_IN_ACCESS, _IN_ISDIR, _EVENT = 0x1, 0x40000000, struct.Struct("iIII")  # see inotify(7)
_MOST_SUBFOLDERS, _HEAD_BYTES = 100, 65536
_CLOCK_TICK_SECONDS = 0.02  # by which a file's times may lag the clock
_IDLE_SECONDS, _STARTUP_SECONDS = 0.5, 120

_watches: list["FileWatch"] = []


class Version(NamedTuple):
    size: int
    head: bytes
    digest: bytes


class Reads(NamedTuple):
    """The files that changed during a watch and were read in it."""

    versions: dict[Path, list[Version]]
    by_python: set[Path]


class FileWatch:
    """Records the files that a simulator reads.

    Python's audit events give those that Python opens. On Linux, inotify adds those that C code
    and other programs read, in the folders that the simulator is likely to use.
    """

    def __init__(self, family: BlueprintFamily) -> None:
        self.reads, self._family = Reads({}, set()), family
        self._folders: dict[int, Path] = {}
        self._ignored: tuple[str, ...] = ()  # temporary files and folders, and SQLite databases
        self._is_busy = False  # our own reads raise audit events too

    def __enter__(self) -> Self:
        self._start = time.time() - _CLOCK_TICK_SECONDS
        self._inotify = _libc().inotify_init1(os.O_NONBLOCK) if sys.platform == "linux" else -1
        source, homes = str(self._family.blueprint.arguments), [Path.cwd()]
        with suppress(OSError, TypeError):
            module: Any = inspect.getmodule(self._family.env_class)
            homes.append(Path(inspect.getfile(module)).parent)
            source += str([x for x in vars(module).values() if isinstance(x, str | bytes | Path)])
            source += inspect.getsource(module)
        for home in homes:
            for folder, *_ in islice(os.walk(home), _MOST_SUBFOLDERS):
                self._watch(Path(folder))
        self._watch_paths_in(f"{source} {tempfile.gettempdir()}")
        _listen()
        _watches.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.poll()
        _watches.remove(self)
        if self._inotify >= 0:
            os.close(self._inotify)

    def poll(self) -> None:
        """Record the files that inotify has seen read since the last call."""
        events, paths = bytearray(), set()
        with suppress(OSError):  # no more events, or no inotify
            while True:
                events += os.read(self._inotify, 65536)
        while events:
            folder, mask, _, length = _EVENT.unpack_from(events)
            name = os.fsdecode(bytes(events[_EVENT.size :][:length]).rstrip(b"\0"))
            del events[: _EVENT.size + length]
            if name and not mask & _IN_ISDIR:
                paths.add(self._folders[folder] / name)
        for path in paths - self.reads.by_python:
            self._record(path)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.system"):
            self._watch_paths_in(str(arguments[:3]))
        if self._is_busy or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        path = Path(os.path.realpath(os.fsdecode(arguments[0])))
        if event.startswith(("tempfile.", "sqlite3.")):
            self._ignored += (str(path),)
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
            self._watch(path.parent)
        elif event == "open" and os.access(path, os.R_OK):
            self.reads.by_python.add(path)
            self._record(path)

    def _record(self, path: Path) -> None:
        if _NO_DATA.search(str(path)) or str(path).startswith(self._ignored):
            return
        self._is_busy = True
        try:
            if path.stat().st_ctime < self._start or not path.is_file():
                return
            data = path.read_bytes()
            version = Version(len(data), data[:_HEAD_BYTES], hashlib.sha256(data).digest())
        except OSError:  # removed after use, so it may have held anything
            version = Version(0, b"", os.urandom(8))
        finally:
            self._is_busy = False
        if version not in (versions := self.reads.versions.setdefault(path, []))[-1:]:
            versions.append(version)

    def _watch_paths_in(self, text: str) -> None:
        for path in map(Path, set(_ABSOLUTE_PATH.findall(text))):
            with suppress(OSError):
                self._watch(path if path.is_dir() else path.parent)

    def _watch(self, folder: Path) -> None:
        if self._inotify >= 0:
            number = _libc().inotify_add_watch(self._inotify, os.fsencode(folder), _IN_ACCESS)
            self._folders[number] = folder.resolve()


def reads_elsewhere(family: BlueprintFamily, task: Task, trial: Trial, steps: int) -> Reads:
    """Play an episode in a new process. If that fails, no worker could run the simulator either."""
    start, cost = time.monotonic(), family.known_cost
    patience = _STARTUP_SECONDS + (
        2 * (cost.fixed_seconds + steps * cost.step_seconds) if cost else 0
    )
    with tempfile.TemporaryDirectory() as folder, suppress(Exception):
        job, result = Path(folder, "job"), Path(folder, "result")
        job.write_bytes(cloudpickle.dumps(partial(_play, family, task, trial, steps, result)))
        script = "import pickle, sys; pickle.load(open(sys.argv.pop(), 'rb'))()"
        folders = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = {**os.environ, "PYTHONPATH": folders, "JAX_PLATFORMS": "cpu"}
        silent: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = [sys.executable, "-P", "-c", script, str(job)]
        child = subprocess.Popen(command, env=environment, **silent)
        try:
            while child.poll() is None and time.monotonic() < start + patience:
                watchdog.pulse()
                time.sleep(0.05)
        finally:
            child.kill()
            child.wait()
        return pickle.loads(result.read_bytes())
    return Reads({}, set())


def require_no_shared_files(family: BlueprintFamily, first: Reads, second: Reads) -> None:
    """Compare the reads of two processes that played different episodes, one after the other."""
    shared = set()
    for path in first.versions.keys() & second.versions.keys():
        versions = first.versions[path] + second.versions[path]
        grows = all(a.size < b.size and b.head.startswith(a.head) for a, b in pairwise(versions))
        is_followed_log = grows and path not in second.by_python  # as by `tail -f`
        if len(set(versions)) > 1 and not is_followed_log:
            shared.add(path)
    if shared - second.by_python:  # rule out unrelated programs, which inotify reports too
        time.sleep(2 * _CLOCK_TICK_SECONDS)
        with FileWatch(family) as idle:
            time.sleep(_IDLE_SECONDS)
        shared -= idle.reads.versions.keys() - second.by_python
    if shared:
        names = listed(sorted(map(str, shared)), "and")
        raise InputError(
            f"Instances of {family.name} all write and read {names}, so one would run on another's "
            "values. Give each instance its own folder, as with self.folder = tempfile.mkdtemp() "
            "in the constructor."
        )


def _play(family: BlueprintFamily, task: Task, trial: Trial, steps: int, result: Path) -> None:
    with (
        FileWatch(family) as watch,
        seeded_globals(trial.seed or 0),
        Player(family, task) as player,
    ):
        watch.poll()
        for _ in player.rows(trial, steps):
            watch.poll()
    result.write_bytes(pickle.dumps(watch.reads))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so one serves all watches."""
    events = {"open", "subprocess.Popen", "os.system", "sqlite3.connect"}
    events |= {"tempfile.mkdtemp", "tempfile.mkstemp"}

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watches and event in events:
            _watches[-1].audit(event, arguments)

    sys.addaudithook(hook)
