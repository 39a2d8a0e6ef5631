"""A run folder: its files, its log of metrics, and the lock that lets one command write to it."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from quickstudy.core.errors import InputError
from quickstudy.core.files import (
    PARTIAL_SUFFIX,
    read_arrays,
    read_json,
    write_arrays,
    write_atomically,
    writing,
)
from quickstudy.core.types import Steps
from quickstudy.runs.storage.checkpoint import (
    Checkpoint,
    ReplayFiles,
    load_checkpoint,
    read_progress,
    replay_in,
    save_checkpoint,
)
from quickstudy.runs.storage.config import Config, Progress, config_from_json, config_to_json

COMPARISON_FILE, STUDY_FILE = "comparison.json", "study.json"

_LOCK = ".lock"
_DEMONSTRATIONS = "demonstrations.safetensors"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = str(path)
        self.path = Path(path).expanduser().absolute()  # a simulator may change directory
        self.replay = ReplayFiles(self.path / "checkpoints" / "replay")

    def holds_run(self) -> bool:
        return (self.path / "config.json").exists()

    def read_config(self) -> Config:
        file = self.path / "config.json"
        if not file.exists() and (self.path / STUDY_FILE).exists():
            raise InputError(
                f"{self.name} is a study. Its controller is the run {Path(self.name, 'belief')}. "
                "To go on with it, repeat the study command."
            )
        if not file.exists() and (self.path / COMPARISON_FILE).exists():
            raise InputError(
                f"{self.name} is a comparison. Its runs are the folders NAME/seed-N inside it. To "
                "go on with all of them, repeat the compare command."
            )
        if not file.exists():
            what = "has no config.json" if self.path.is_dir() else "is not a folder"
            raise InputError(f"{self.name} {what}. Give a folder that train or adapt wrote.")
        return config_from_json(read_json(file), str(Path(self.name) / file.name))

    def write_config(self, config: Config) -> None:
        text = json.dumps(config_to_json(config), indent=2, default=repr) + "\n"
        write_atomically(self.path / "config.json", text.encode())

    def checkpoint_names(self) -> list[str]:
        return sorted(path.stem for path in (self.path / "checkpoints").glob("*.safetensors"))

    def has_metrics(self) -> bool:
        file = self.path / "metrics.jsonl"
        return file.exists() and file.stat().st_size > 0

    def load(self, name: str, template: Any) -> Checkpoint:
        """`name` is best, last, or an iteration. Before any validation the best is the last."""
        names = self.checkpoint_names()
        name = "last" if name == "best" and name not in names else name
        if name not in names:
            others = f"It has: {', '.join(names)}." if names else "Restore its checkpoints folder."
            raise InputError(f"{self.name} has no checkpoint {name!r}. {others}")
        return load_checkpoint(self._checkpoint(name), template)

    def progress(self) -> Progress:
        is_saved = "last" in self.checkpoint_names()
        return read_progress(self._checkpoint("last")) if is_saved else Progress()

    def save(self, name: str, checkpoint: Checkpoint) -> None:
        """Only the checkpoint "last" gets the replay buffer, since a resume starts from there."""
        replay = replay_in(checkpoint.state) if name == "last" else None
        if replay is not None:
            self.replay.save(replay)
        save_checkpoint(self._checkpoint(name), checkpoint)
        if replay is not None:
            self.replay.prune(replay)

    def save_demonstrations(self, steps: Steps) -> None:
        """The run keeps a copy, so that a resume needs no other file."""
        write_arrays(self.path / _DEMONSTRATIONS, steps._asdict())

    def load_demonstrations(self) -> Steps:
        try:
            return Steps(**read_arrays(self.path / _DEMONSTRATIONS)[0])
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self.name}'s {_DEMONSTRATIONS} is missing or damaged: {error}. Restore it from "
                "a copy."
            ) from error

    def require_unused(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.name} is a file. Give a new folder with --out.")
        leftovers = (_LOCK, "config.json" + PARTIAL_SUFFIX, COMPARISON_FILE + PARTIAL_SUFFIX)
        if any(entry.name not in leftovers for entry in self.path.iterdir()):
            advice = f", or go on with `quickstudy resume {self.name}`" if self.holds_run() else ""
            raise InputError(
                f"{self.name} is not empty, and is never overwritten. Give a new folder with "
                f"--out{advice}."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system holds the lock, so it ends with the process however that ends."""
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=2)  # a command that was just killed takes a moment to end
        except filelock.Timeout:
            raise InputError(
                f"Another command is writing to {self.name}. Wait for it, or stop it."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.name}: {error.strerror}. Use another folder."
            ) from error
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def created(self, config: Config) -> Iterator[None]:
        self.require_unused()
        with self.locked():
            self.require_unused()  # another command may have got in first
            self.write_config(config)
            yield

    def _checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.safetensors"


def default_folder(algorithm: str, env: str) -> Path:
    """A new run's folder. The process id separates commands that start in the same second."""
    names = [name.rpartition(":")[2] for name in (algorithm, env)]
    parts = [*names, time.strftime("%Y%m%d-%H%M%S"), os.environ.get("SLURM_JOB_ID"), os.getpid()]
    return Path("runs") / re.sub(r"[^\w.-]+", "-", "-".join(str(part) for part in parts if part))


class MetricsLog:
    """Each iteration's metrics, as a line of `metrics.jsonl` and for TensorBoard.

    Opening the log drops whatever was logged after the checkpoint that the run resumes from.
    """

    def __init__(self, folder: Path, iteration: int, env_steps: int) -> None:
        # Slow to import, and most commands write no metrics.
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        self._event = Event
        self._lines, self._events = folder / "metrics.jsonl", folder / "tensorboard"
        with writing(self._lines):
            lines = self._lines.read_bytes().splitlines(True) if self._lines.exists() else []
        while lines and _iteration_of(lines[-1]) > iteration:
            lines.pop()
        write_atomically(self._lines, b"".join(line.rstrip() + b"\n" for line in lines))

        # Not SummaryWriter: it writes in a thread, where a full disk would go unreported.
        with writing(self._events):
            self._events.mkdir(exist_ok=True)
            name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
            self._writer = RecordWriter(str(self._events / name))
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=env_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, metrics: dict[str, float]) -> None:
        # JSON has no NaN.
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with writing(self._lines), self._lines.open("a") as file:
            file.write(json.dumps(line) + "\n")
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write_event(step=int(metrics["env_steps"]), summary={"value": values})

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has flushed, or has already reported this
            self._writer.close()

    def _write_event(self, **fields: Any) -> None:
        with writing(self._events):
            self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()


def _iteration_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["iteration"])
    except (ValueError, KeyError, TypeError):  # cut short
        return math.inf
