"""The cores and the memory that a process may use."""

import os
from pathlib import Path

import psutil
import pytest

from quickstudy.core import machine


def test_the_cores_keep_to_those_that_the_process_may_run_on(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3}, raising=False)
    assert machine.usable_cores() == 1


@pytest.mark.parametrize(
    ("text", "expected"), [("1048576\n", 2**20), ("max\n", psutil.virtual_memory().total)]
)
def test_the_memory_keeps_to_a_containers_limit(monkeypatch, text, expected):
    Path("memory.max").write_text(text)
    monkeypatch.setattr(machine, "_MEMORY_LIMITS", ("missing", "memory.max"))
    assert machine.usable_memory() == expected
