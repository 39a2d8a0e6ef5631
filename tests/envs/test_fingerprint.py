"""Which changes to a simulator a stored fingerprint tells."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import REPOSITORY

SIMULATOR = """
import time
from pathlib import Path
import numpy as np
from process_plants import Tank

NOISE, IMPORTED = np.random.default_rng(), time.time()
VALVE, LOAD = map(float, Path("data.txt").read_text().split())

class Plant(Tank):
    def __init__(self):
        super().__init__()
        self.load, self.built = LOAD, time.perf_counter() % 1

    def step(self, action):
        obs, reward, *_ = super().step(VALVE * action - self.load * (self.steps > 15))
        return obs + NOISE.normal(0, 0.01, 2).astype("f4"), reward, self.steps == 10, False, {}
"""
PROBE = """
import sys
from pathlib import Path
sys.path.append(sys.argv[1])
import quickstudy as qs
from quickstudy.plants.checks.fingerprint import Fingerprint

def take():
    return Fingerprint.of(qs.tasks("sim.py:Plant"))

print(take().departs_from(Path(), take))
take().save(Path())
"""


def departs(data="1 0", code=SIMULATOR):
    """In a new process, which reads the data again."""
    Path("data.txt").write_text(data)
    Path("sim.py").write_text(code)
    command = [sys.executable, "-B", "-c", PROBE, str(REPOSITORY / "tests")]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize(
    ("change", "is_told"),
    [
        ({"code": SIMULATOR + "# a comment"}, False),
        ({"data": "3 0"}, True),
        # Random episodes end before the load comes on.
        ({"data": "1 0.15"}, True),
        ({"code": SIMULATOR.replace("> 15", "> 12")}, True),
    ],
)
def test_a_change_is_told_even_if_random_episodes_are_noisy_or_short(change, is_told):
    assert (departs(), departs(**change)) == ("None", str(is_told))
