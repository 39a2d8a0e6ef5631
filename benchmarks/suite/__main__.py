"""`belief`, its oracle, its blind control and RL² on nineteen plants, all with their defaults.

Run it in the environment of `make test-outside`, after building the FMU as tank.sh does. Finished
runs in the folder are kept, so the command can be repeated.
"""

import argparse
import csv
import json
import shutil
import statistics
from itertools import product
from pathlib import Path

import numpy as np
from one_run import METHODS, RL2_STEPS, measure, one_on_each_core
from plants import PLANTS

from quickstudy.core.intervals import Estimate

SEEDS = (11, 12, 13)  # the defaults were tuned on seed 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=PLANTS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    given = parser.parse_args()

    with one_on_each_core() as pool:
        running = []
        for seed, plant, method in product(given.seeds, given.plants, given.methods):
            run = given.folder / plant / f"{method}-{seed}"
            if not (run / "scores.json").exists():
                shutil.rmtree(run, ignore_errors=True)
                running.append(pool.submit(measure, plant, method, seed, run))
        for each in running:
            each.result()
    summarize(given.folder)


def summarize(folder: Path) -> None:
    found: dict[str, dict[str, dict[int, dict]]] = {}
    for path in sorted(folder.glob("*/*/scores.json")):
        method, seed = path.parent.name.split("-")
        runs = found.setdefault(path.parts[-3], {}).setdefault(method, {})
        runs[int(seed)] = json.loads(path.read_text())
    with (folder / "curves.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["plant", "method", "seed", "steps", "first", "second"])
        for plant, methods in found.items():
            for method, runs in methods.items():
                for seed, run in runs.items():
                    writer.writerows([plant, method, seed, *x.values()] for x in run["curve"])

    titles = ["Plant", "Seeds", *METHODS, "Gap closed", "Fewer steps", "Coverage", "Error"]
    print("| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")
    gaps, savings = [], []
    for plant in (x for x in PLANTS if "belief" in found.get(x, ())):
        methods, ours = found[plant], found[plant]["belief"].values()
        ends = {name: mean_curve(runs)[-1, 1] for name, runs in methods.items()}
        gap = saving = ""
        if is_above(methods, "blind", "belief"):
            gap = "clearly below blind; "
        if is_above(methods, "oracle", "blind"):
            gaps.append((ends["belief"] - ends["blind"]) / (ends["oracle"] - ends["blind"]))
            gap += f"{gaps[-1]:.0%}"
        if "rl2" in ends:
            reached = [steps for steps, y in mean_curve(methods["belief"]) if y >= ends["rl2"]]
            savings.append(RL2_STEPS / reached[0] if reached else 0)
            saving = f"{savings[-1]:.0f}×" if reached else "not reached"
        keys = [run["estimates"].values() for run in ours]
        coverage = np.mean([[key["coverage"] for key in run] for run in keys], axis=0)
        error = np.mean([[key["error"] / key["prior"] for key in run] for run in keys], axis=0)
        shares = (", ".join(f"{x:.0%}" for x in each) for each in (coverage, error))
        scores = (f"{ends[name]:.4g}" if name in ends else "" for name in METHODS)
        print("| " + " | ".join([plant, str(len(ours)), *scores, gap, saving, *shares]) + " |")
    if gaps:
        print(f"\nThe median gap closed is {statistics.median(gaps):.0%}, of {len(gaps)} plants.")
    if savings:
        print(f"The median saving is {statistics.median(savings):.0f}×, of {len(savings)} plants.")


def mean_curve(runs: dict[int, dict]) -> np.ndarray:
    """Rows of steps, and the second episode's return."""
    return np.mean([[(x["steps"], x["second"]) for x in run["curve"]] for run in runs.values()], 0)


def is_above(methods: dict[str, dict[int, dict]], first: str, second: str) -> bool:
    """By the 95% interval of the difference: over seeds, or over tasks if they share only one."""
    ours, theirs = methods.get(first, {}), methods.get(second, {})
    differences = [
        np.subtract(ours[seed]["second_by_task"], theirs[seed]["second_by_task"])
        for seed in ours.keys() & theirs.keys()
    ]
    return bool(differences) and Estimate.of(np.array(differences)).low > 0


if __name__ == "__main__":
    main()
