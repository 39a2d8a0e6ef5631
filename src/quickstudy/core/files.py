"""Read a user's text, and write files so that a crash or a full disk leaves the old content."""

import contextlib
import io
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from quickstudy.core.errors import InputError, RunError

_LARGEST_BYTES = 16 << 20
# Only cp1252 of the code pages: a lone "°" or "é" is too little to tell them apart.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]

PARTIAL_SUFFIX = ".partial"
_HEADER_TEXT = "progress"  # the key of the text in a safetensors header

SPREADSHEET = "is a spreadsheet. Save its sheet as CSV."
_WRONG_FILES = {
    rb"version https://git-lfs": "is a Git LFS pointer, and not the data. Run: git lfs pull",
    rb"\x1f\x8b|BZh9|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed. Unpack it first.",
    rb"\xd0\xcf\x11\xe0": SPREADSHEET,
    rb"(\xef\xbb\xbf)?\s*<(!DOCTYPE|!doctype|html)": "is a web page. Download the raw file.",
    rb"PK\x03\x04": "is a spreadsheet workbook or another zip archive. Save the sheet as CSV, or "
    "unpack the archive.",
}


def decoded(name: object, content: bytes, advice: str) -> str:
    """Text in an encoding that editors and spreadsheets save, with plain line ends.

    A spreadsheet, archive or web page is recognized by its first bytes, and refused by name.
    `advice` ends the refusal of any other content that is not text.
    """
    import chardet  # imported late, to keep a worker's start fast

    for start, problem in _WRONG_FILES.items():
        if re.match(start, content):
            raise InputError(f"{name} {problem}")
    content = content.removesuffix(b"\x1a")  # the end-of-file mark of DOS
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    with contextlib.suppress(UnicodeDecodeError):
        if found["encoding"] and "\0" not in (text := content.decode(found["encoding"])):
            return io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    raise InputError(f"{name} is damaged or binary, or in an unusual encoding. {advice}")


def read_text(path: Path, kind: str = "a settings file", largest: int = _LARGEST_BYTES) -> str:
    try:
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        if path.stat().st_size > largest:
            raise InputError(
                f"{path} is over {largest >> 20} MiB, the limit for {kind}. Give a smaller file."
            )
        return decoded(path, path.read_bytes(), f"Save {kind} as plain text, in UTF-8.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a RunError that names the file."""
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


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A temporary path beside `path`. What is written there is deleted unless it is moved."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        yield Path(folder, path.name)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from error


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], text: str = "") -> None:
    """A safetensors file, with `text` in its header and a checksum of both."""
    arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    header = {_HEADER_TEXT: text, "crc32": _checksum(arrays, text)}
    write_atomically(path, safetensors.numpy.save(arrays, header))


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], str]:
    """The arrays and text that `write_arrays` wrote. A missing or damaged file is a ValueError."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["crc32"] != _checksum(arrays, header[_HEADER_TEXT]):
            raise ValueError("its checksum is wrong")
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from error
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise ValueError(error) from error
    return arrays, header[_HEADER_TEXT]


def _checksum(arrays: Mapping[str, np.ndarray], text: str) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return f"{checksum:08x}"
