"""What this process may use: cores, memory, and a folder for caches."""

import atexit
import contextlib
import math
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import platformdirs
import psutil

from quickstudy.core.errors import warn

_PROCESS = Path("/proc/self")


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
    """A folder that only this user can change, since code is loaded from it.

    If the usual one is shared or cannot be made, a temporary one serves until this process ends.
    """
    root = os.environ.get("QUICKSTUDY_CACHE_DIR") or platformdirs.user_cache_dir("quickstudy")
    try:
        return private_folder(Path(root, name))
    except SharedFolder as error:
        warn(f"The cache is not used: {error} Set QUICKSTUDY_CACHE_DIR to a folder of your own.")
    except OSError:
        pass  # a read-only home only makes the start slower
    # In the environment, so that worker processes use the same one.
    root = os.environ["QUICKSTUDY_CACHE_DIR"] = tempfile.mkdtemp(prefix="quickstudy-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return private_folder(Path(root, name))


class SharedFolder(OSError):
    """Another user could replace what is in a folder."""


def private_folder(path: Path) -> Path:
    """Make the folder if need be, and raise `SharedFolder` unless it is this user's alone."""
    path = path.absolute()
    for parent in (*reversed(path.parents), *reversed(path.resolve().parents)):
        parent.mkdir(mode=0o700, exist_ok=True)
        _require_private(parent, may_be_sticky=True)
    path.mkdir(mode=0o700, exist_ok=True)
    # If others can enter the folder, each entry's own permissions count too.
    entries = list(path.iterdir()) if path.stat().st_mode & 0o011 else []
    for each in (path, path.resolve(), *entries):
        with contextlib.suppress(FileNotFoundError):  # another process has just removed it
            _require_private(each)
    return path.resolve()


def _require_private(path: Path, may_be_sticky: bool = False) -> None:
    """In a sticky folder, such as /tmp, others can add entries but cannot replace ours."""
    if os.name != "posix":  # Windows has no such modes
        return
    import grp

    status = path.lstat()
    # In a user namespace, the system's folders belong to whoever owns "/".
    if status.st_uid not in (os.geteuid(), 0, Path("/").stat().st_uid):
        raise SharedFolder(f"{path} belongs to another user.")
    writers = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if writers == stat.S_IWGRP and status.st_gid:
        # Many systems give each user a group of their own, and let it write by default.
        with contextlib.suppress(KeyError):
            group, owner = grp.getgrgid(status.st_gid), path.owner()
            if {group.gr_name, *group.gr_mem} == {owner}:
                return
    if writers and not path.is_symlink() and not (may_be_sticky and status.st_mode & stat.S_ISVTX):
        raise SharedFolder(f"other users can write to {path}.")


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
