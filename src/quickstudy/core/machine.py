"""What this process may use: cores, memory, and a folder for caches."""

import atexit
import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

import platformdirs
import psutil

from quickstudy.core.errors import warn

# A container's memory limit, under cgroups v2 and v1.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    """The cores that this process may run on, within a container's CPU quota."""
    import joblib  # imported late, to keep a worker's start fast

    return joblib.cpu_count()


def usable_memory() -> int:
    """Bytes of physical memory, or a container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(file).read_text()))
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
    """With `may_be_sticky`, a folder like /tmp passes: others cannot replace our entries in it."""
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
