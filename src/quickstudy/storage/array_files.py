"""Named arrays in a safetensors file, with some text in its header and a checksum of both."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from quickstudy.storage.files import write_atomically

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
