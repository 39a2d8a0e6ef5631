"""The peak memory of a whole `train` command, against the estimate that guards it."""

import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

from common import COMMAND, REPOSITORY, measure_rows, print_row
from plants import Plant

import quickstudy as qs
from quickstudy.core.options import flag
from quickstudy.learning.registry import algorithm_class
from quickstudy.runs.memory import peak_bytes


class Row(NamedTuple):
    algorithm: str
    width: int
    horizon: int
    options: dict

    @property
    def arguments(self) -> str:
        flags = "".join(f" {flag(name)} {value}" for name, value in self.options.items())
        return f"{self.algorithm} --env-arg width={self.width} --horizon {self.horizon}{flags}"


# Few updates, which change the time and not the memory. The buffers are small enough to fill.
ROWS = [
    Row("rl2", 2000, 200, {"epochs": 1}),
    Row("rl2", 2, 4000, {"epochs": 1}),
    Row("ppo", 2000, 2000, {"epochs": 1}),
    Row("trpo", 2000, 200, {"rollout_steps": 1024}),
    Row("maml", 500, 200, {}),
    Row("sac", 2000, 2000, {"buffer_size": 2000, "updates_per_step": 0.05}),
    Row("pearl", 2000, 200, {"buffer_size": 20_000, "updates_per_step": 0.001}),
]


def measure(row: Row) -> bool:
    vary, arguments = {"gain": qs.uniform(0.5, 1.5)}, {"width": row.width}
    family = qs.tasks(Plant, vary=vary, env_args=arguments, horizon=row.horizon)
    estimate = peak_bytes(algorithm_class(row.algorithm)(**row.options).plan(family.spec), family)
    name, *flags = row.arguments.split()
    with tempfile.TemporaryDirectory() as out:
        command = [*COMMAND, "train", name, "benchmarks/plants.py:Plant", *flags, "--out", out]
        command += ["--vary", "gain=uniform(0.5,1.5)", "--iterations", "2", "--workers", "0"]
        command += ["--validate-every", "2"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=REPOSITORY, **quiet).pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU"
    print_row(f"`{row.arguments}`", seconds, *(f"{x / 2**30:.2f} GiB" for x in (estimate, peak)))
    return peak <= estimate


if __name__ == "__main__":
    measure_rows(__doc__, ROWS, measure, "Estimate", "Peak")
