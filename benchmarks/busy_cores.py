"""Print how busy `belief` keeps the cores on a slow simulator. Run nothing else meanwhile."""

import time

import psutil
from common import REPOSITORY, print_header, print_row

import quickstudy as qs


def busy_share(horizon: int) -> float:
    """At least this share of the clock has no idle core. The first iterations compile."""
    plant, readings = f"{REPOSITORY}/benchmarks/plants.py:Plant", []
    vary = {"gain": qs.uniform(0.5, 1.5)}
    tasks = qs.tasks(plant, vary=vary, env_args={"work_ms": 5}, horizon=horizon)

    def read(metrics: dict) -> None:
        readings.append((time.monotonic(), psutil.cpu_times().idle))

    qs.train(qs.Belief(), tasks, iterations=12, callback=read)
    (start, idle_before), *_, (end, idle_after) = readings[1:]
    return 1 - (idle_after - idle_before) / (end - start)


if __name__ == "__main__":
    print_header("Horizon", "Every core is busy")
    for horizon in (50, 200):
        print_row(horizon, f"{busy_share(horizon):.0%}")
