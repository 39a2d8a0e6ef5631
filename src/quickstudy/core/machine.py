"""What this process may use: cores, memory, and a folder for caches."""

import os
from pathlib import Path

import platformdirs
import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_memory() -> int:
    """Bytes of physical memory, or a container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in map(Path, _CONTAINER_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def cache_folder(name: str) -> Path:
    root = os.environ.get("QUICKSTUDY_CACHE_DIR") or platformdirs.user_cache_dir("quickstudy")
    return Path(root) / name
