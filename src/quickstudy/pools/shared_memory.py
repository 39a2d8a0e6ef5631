"""Memory that a worker shares with its parent. It has no name, so nothing can be left behind."""

import mmap
import os
import tempfile
from typing import Any

import numpy as np

_HEADER_BYTES = 64


def new_shared_file() -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("quickstudy")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _HEADER_BYTES)
    return descriptor


def map_current_env(descriptor: int) -> Any:
    """A sequence of one integer."""
    return memoryview(mmap.mmap(descriptor, _HEADER_BYTES)).cast("q")


def map_records(descriptor: int, dtype: np.dtype, num_envs: int) -> np.ndarray:
    size = _HEADER_BYTES + num_envs * dtype.itemsize
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)
    return np.frombuffer(mmap.mmap(descriptor, size), dtype, num_envs, _HEADER_BYTES)
