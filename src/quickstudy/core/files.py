"""Read a user's text, and write files so that a crash or a full disk leaves the old content."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from quickstudy.core.errors import InputError, RunError

# From the bytes of a user's file to its text.

_LARGEST_BYTES = 16 << 20
_UTF_8_MARK = b"\xef\xbb\xbf"
# A lone "°" or "é" is too little to choose among all code pages by.
_ENCODINGS = ["ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]

SPREADSHEET = "is a spreadsheet. Save its sheet as CSV."
_OTHER_THINGS = {
    (b"version https://git-lfs",): "is a Git LFS pointer, and not the data. Run: git lfs pull",
    (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it first.",
    (b"\xd0\xcf\x11\xe0",): SPREADSHEET,
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "is a web page. Download the raw file.",
}


def decoded(content: bytes) -> str:
    """In any of the encodings that editors and spreadsheets save. Binary content keeps its NULs."""
    import chardet  # only now, as every worker imports the core

    content = content.removeprefix(_UTF_8_MARK)
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    return content.decode(found["encoding"] or "utf-8", "replace")


def refuse_other_things(name: object, start: bytes) -> None:
    """What people give in place of a file of data, known by its first bytes."""
    for marks, verdict in _OTHER_THINGS.items():
        if start.removeprefix(_UTF_8_MARK).lstrip().startswith(marks):
            raise InputError(f"{name} {verdict}")


def read_text(path: Path, kind: str = "a settings file") -> str:
    """A small file, with plain line ends."""
    try:
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        if path.stat().st_size > _LARGEST_BYTES:
            raise InputError(
                f"{path} is over {_LARGEST_BYTES >> 20} MiB, the limit for {kind}. Give a smaller "
                "file."
            )
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    refuse_other_things(path, content)
    if content.startswith(b"PK\x03\x04"):
        raise InputError(
            f"{path} is a spreadsheet workbook or another zip archive, and {kind} is plain text. "
            "Save the sheet as CSV, or unpack the archive."
        )
    if "\0" in (text := decoded(content)):
        raise InputError(f"{path} is damaged or binary, and {kind} is plain text. Save it as such.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


# Reading and writing files so that a crash or a full disk leaves the old content.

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


# Named arrays in a safetensors file, with some text in its header and a checksum of both.

_TEXT = "progress"


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], text: str = "") -> None:
    arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    header = {_TEXT: text, "crc32": _checksum(arrays, text)}
    write_atomically(path, safetensors.numpy.save(arrays, header))


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], str]:
    """Whatever is wrong with the file is a ValueError."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["crc32"] != _checksum(arrays, header[_TEXT]):
            raise ValueError("its checksum is wrong")
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from error
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise ValueError(error) from error
    return arrays, header[_TEXT]


def _checksum(arrays: Mapping[str, np.ndarray], text: str) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return f"{checksum:08x}"
