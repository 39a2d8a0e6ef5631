"""Reading and writing files so that a crash or a full disk leaves the old content."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quickstudy.core.errors import InputError, RunError

PARTIAL_SUFFIX = ".partial"
_LARGEST_SETTINGS_BYTES = 16 << 20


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


def read_text(path: Path) -> str:
    """A settings file, in any of the encodings that editors save."""
    try:
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        if path.stat().st_size > _LARGEST_SETTINGS_BYTES:
            raise InputError(f"{path} is over 16 MiB, so it is not a settings file.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from error
