"""The compiled path on a GPU, against the same machine's CPUs. It needs the cuda extra."""

import statistics
import tempfile
from pathlib import Path

from common import print_header, print_row, quickstudy, read_metrics

ROWS = (
    "maml navigation --iterations 30",
    "maml navigation --meta-batch-size 200 --iterations 10",
    "rl2 navigation --iterations 30",
    "rl2 navigation --meta-batch-size 2048 --minibatch-trials 512 --iterations 8",
    "belief navigation --iterations 30",
)


def measure(arguments: str, device: str) -> tuple[float, float]:
    """The median iteration's seconds, and the held-out return at the last stage."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        result = quickstudy(f"train {arguments} --device {device} --out", run)
        parts = ("environment_seconds", "policy_seconds", "update_seconds")
        seconds = [sum(line[part] for part in parts) for line in read_metrics(run)[2:]]
    return statistics.median(seconds), result["curve"][-1]["return"]["mean"]


if __name__ == "__main__":
    print_header("`quickstudy train ...`", "GPU", "CPUs", "Ratio", "Return on each")
    for row in ROWS:
        (gpu, on_gpu), (cpu, on_cpu) = measure(row, "gpu"), measure(row, "cpu")
        times = (f"{gpu:.3f} s", f"{cpu:.3f} s", f"{cpu / gpu:.1f}×")
        print_row(f"`{row}`", *times, f"{on_gpu:.1f}, {on_cpu:.1f}")
