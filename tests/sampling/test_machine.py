"""A container's limits, read from files laid out as Linux lays out cgroups."""

import os
from pathlib import Path

import pytest

from quickstudy.core import machine

V2 = "cgroup2 cgroup2 rw"
V1 = "cgroup cgroup rw,cpu,cpuacct"


def quota(group, microseconds):
    return {f"{group}/cpu.cfs_quota_us": microseconds, f"{group}/cpu.cfs_period_us": 100_000}


@pytest.fixture
def container(monkeypatch):
    """On a machine of 16 cores."""

    def lay_out(membership, root, kind, files):
        mounts = f"20 1 0:5 / /tmp rw - tmpfs  rw\n30 20 0:26 {root} groups rw shared:4 - {kind}\n"
        files = {f"groups/{name}": text for name, text in files.items()}
        for name, text in (files | {"self/cgroup": membership}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")
        Path("self/mountinfo").write_text(mounts)

    monkeypatch.setattr(machine, "_PROCESS", Path("self"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    return lay_out


@pytest.mark.parametrize(
    ("membership", "root", "kind", "files", "cores"),
    [
        ("0::/", "/", V2, {"cpu.max": "200000 100000"}, 2),
        ("0::/", "/", V2, {"cpu.max": "125000 50000"}, 3),
        ("0::/", "/", V2, {"cpu.max": "10000 100000"}, 1),
        ("0::/", "/", V2, {"cpu.max": "max 100000"}, 16),
        ("0::/", "/", V2, {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", "/", V2, {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", "/", V2, {"a/cpu.max": "800000 100000", "a/b/cpu.max": "400000 100000"}, 4),
        ("0::/a", "/", V2, {"other/cpu.max": "100000 100000"}, 16),
        ("3:cpu,cpuacct:/a/b\n2:cpuset:/c", "/", V1, quota("a", 500_000) | quota("a/b", -1), 5),
        ("3:cpu,cpuacct:/", "/", V1, quota(".", -1), 16),
        ("3:cpu,cpuacct:/docker/x", "/docker/x", V1, quota(".", 200_000), 2),
        ("3:cpu,cpuacct:/docker/x/job", "/docker/x", V1, quota("job", 600_000), 6),
        ("3:cpu,cpuacct:/", "/docker/x", V1, quota(".", 200_000), 2),
    ],
)
def test_the_cores_keep_to_the_lowest_quota(container, membership, root, kind, files, cores):
    container(membership, root, kind, files)
    assert machine.usable_cores() == cores


def test_without_cgroups_every_core_is_usable(container):
    assert machine.usable_cores() == 16


@pytest.mark.parametrize(
    ("membership", "kind", "file"),
    [
        ("0::/a/b", V2, "a/memory.max"),
        ("4:memory:/a/b", "cgroup cgroup rw,memory", "a/b/memory.limit_in_bytes"),
    ],
)
def test_the_memory_keeps_to_a_nested_limit(container, membership, kind, file):
    container(membership, "/", kind, {file: 2**20})
    assert machine.usable_memory() == 2**20
