"""A run folder: its layout, and the lock that lets one command write to it."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from quickstudy.core.errors import InputError
from quickstudy.core.types import Steps
from quickstudy.storage.array_files import read_arrays, write_arrays
from quickstudy.storage.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from quickstudy.storage.config import Config, config_from_json, config_to_json
from quickstudy.storage.files import PARTIAL_SUFFIX, read_json, write_atomically
from quickstudy.storage.replay_files import ReplayFiles, replay_in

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

    def save(self, name: str, checkpoint: Checkpoint) -> None:
        """The replay buffer is kept for the last alone, which is where a resume goes on from."""
        replay = replay_in(checkpoint.state) if name == "last" else None
        if replay is not None:
            self.replay.save(replay)
        save_checkpoint(self._checkpoint(name), checkpoint)
        if replay is not None:
            self.replay.prune(replay)

    def save_demonstrations(self, steps: Steps) -> None:
        """So that a resume needs no other file."""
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
            lock.acquire(blocking=False)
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
    """The process id keeps apart commands that start in the same second."""
    names = [name.rpartition(":")[2] for name in (algorithm, env)]
    parts = [*names, time.strftime("%Y%m%d-%H%M%S"), os.environ.get("SLURM_JOB_ID"), os.getpid()]
    return Path("runs") / re.sub(r"[^\w.-]+", "-", "-".join(str(part) for part in parts if part))
