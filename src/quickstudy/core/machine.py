"""What this process may use: cores, memory, and a folder for caches."""

import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import platformdirs
import psutil

_PROCESS = Path("/proc/self")
IS_COMMAND = threading.Event()  # set if this process is the `quickstudy` command


def usable_cores() -> int:
    """Those that it may run on, or a container's CPU quota, rounded up, if that is lower."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for group in _control_groups("cpu"):
        # Without a quota, version 2 says "max" and version 1 says -1.
        match _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]:
            case [quota, period] if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(filter(None, limits), default=1)


def usable_memory() -> int:
    """Bytes of physical memory, or a container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for group in _control_groups("memory"):
        words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def cache_folder(name: str) -> Path:
    root = os.environ.get("QUICKSTUDY_CACHE_DIR") or platformdirs.user_cache_dir("quickstudy")
    return Path(root) / name


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those around it, whose limits hold too."""
    own = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(_PROCESS / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            # A container may have only its own part of the hierarchy mounted.
            inner = own[kind].relative_to(root if own[kind].is_relative_to(root) else own[kind])
            yield from (Path(mount_point, group) for group in (inner, *inner.parents))


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
