"""The CPU time of `belief` on the crane, against the default SAC on as many steps."""

import resource
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
from common import CRANE, SEEDS, quickstudy


def cpu_seconds(method: str, steps: int) -> float:
    """Of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        words = f"train {method} {CRANE} --workers 0 --steps {steps} --seed {SEEDS[0]} --out"
        quickstudy(words, folder)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    for method in ("belief", "sac"):  # so that both find their programs compiled
        cpu_seconds(method, 2000)
    ours, theirs = (cpu_seconds(method, 20_000) for method in ("belief", "sac"))
    print(f"belief takes {ours:.0f} s and sac {theirs:.0f} s: {ours / theirs:.2f}× the CPU time.")
