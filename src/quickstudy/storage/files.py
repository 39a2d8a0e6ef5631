"""Reading and writing files so that a crash or a full disk leaves the old content."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.text_files import read_text

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is whole; "
            "free some space or fix the folder, and then resume or repeat the command."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        try:
            path.parent.mkdir(exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from error
