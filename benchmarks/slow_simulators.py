"""The wall clock of `train --minutes` on simulators that sleep, and its longest silence.

A budget that is refused is tried again at the least that the refusal names, unless that is long.
"""

import re
import subprocess
import tempfile
import time
from itertools import pairwise
from typing import NamedTuple

from common import COMMAND, REPOSITORY, measure_rows, print_row

LONGEST_RETRY_MINUTES = 4
LONGEST_SILENCE_SECONDS = 15


class Row(NamedTuple):
    algorithm: str
    horizon: int
    plant: str
    minutes: float = 1

    @property
    def arguments(self) -> str:
        settings = "".join(f" --env-arg {each}" for each in self.plant.split())
        return f"{self.algorithm} --horizon {self.horizon}{settings}"


ROWS = [
    Row("belief", 200, "step_ms=20"),
    Row("belief", 200, "step_ms=5 falls=true"),
    Row("rl2", 20, "step_ms=20", minutes=0.1),
    Row("rl2", 200, "step_ms=20"),
    Row("rl2", 10_000, "step_ms=20"),
    Row("rl2", 200, "step_ms=5 falls=true"),
    Row("rl2", 10_000, "step_ms=1 falls=true"),
    Row("rl2", 20, "step_ms=1 build_ms=500"),
    Row("maml", 20, "step_ms=1"),
    Row("maml", 20, "step_ms=5 reset_ms=50"),
    Row("ppo", 20, "step_ms=100"),
    Row("ppo", 200, "step_ms=5"),
    Row("ppo", 10_000, "step_ms=1 falls=true"),
    Row("ppo", 20, "reset_ms=200"),
    Row("sac", 200, "step_ms=20"),
    Row("sac", 10_000, "step_ms=1"),
    Row("pearl", 20, "step_ms=5"),
    Row("pearl", 200, "step_ms=5"),
]


def attempt(row: Row, minutes: float) -> tuple[bool, float | None]:
    """Whether it kept its time, and the budget that it asked for if it refused."""
    name, *flags = row.arguments.split()
    with tempfile.TemporaryDirectory() as out:
        command = [*COMMAND, "train", name, "benchmarks/plants.py:Plant", *flags, "--out", out]
        command += ["--vary", "gain=uniform(0.5,1.5)", "--minutes", str(minutes)]
        times, text = [time.monotonic()], ""
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=REPOSITORY, text=True, **streams) as process:
            for line in process.stderr:
                times.append(time.monotonic())
                text += line
        times.append(time.monotonic())

    seconds, silence = times[-1] - times[0], max(b - a for a, b in pairwise(times))
    least = re.search(r"would do is --minutes ([\d.]*\d)", text)
    if least:
        outcome = f"refused; needs {least[1]}"
    elif trained := re.search(r"Trained (\d+ iterations)", text):
        outcome = trained[1] + ", and no evaluation" * ("ran out during" in text)
    else:
        outcome = text.splitlines()[-1]
    print_row(
        f"`{row.arguments} --minutes {minutes:g}`", f"{seconds:.0f} s", f"{silence:.0f} s", outcome
    )
    is_whole = process.returncode == 0 and "ran out during" not in text
    is_kept = bool(least) or (is_whole and seconds <= 66 * minutes)
    return is_kept and silence <= LONGEST_SILENCE_SECONDS, float(least[1]) if least else None


def measure(row: Row) -> bool:
    is_kept, least = attempt(row, row.minutes)
    if least is None or least > LONGEST_RETRY_MINUTES:
        return is_kept
    return is_kept and attempt(row, least) == (True, None)


if __name__ == "__main__":
    measure_rows(__doc__, ROWS, measure, "Longest silence", "Outcome")
