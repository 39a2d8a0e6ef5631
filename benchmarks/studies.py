"""`study` on the six simulators in examples/outside, each against its tuned classical controller.

Run it in the environment of `make test-outside`, on an idle machine.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from common import REPOSITORY, SCORING_SEED, SEEDS, print_header, print_row, quickstudy

from quickstudy.core.intervals import Estimate, figure

SCRIPTS = {script.stem: script for script in sorted(REPOSITORY.glob("examples/outside/*.sh"))}
TASKS = 400  # for the lead. A study has time for too few to show one over a baseline's rare losses.


def studied(name: str, folder: Path) -> tuple[dict, float]:
    out, record = folder / name, folder / f"{name}.seconds"
    if not record.exists():
        # The script's last words are --out and a name, so ours come later and win.
        command = f'{SCRIPTS[name].read_text().rstrip()} --seed {SEEDS[0]} --out "$0"'
        path, start = f"{Path(sys.executable).parent}:{os.environ['PATH']}", time.monotonic()
        options = {"cwd": REPOSITORY, "env": os.environ | {"PATH": path}, "stdout": sys.stderr}
        subprocess.run(["sh", "-c", command, out], check=True, **options)
        record.write_text(f"{time.monotonic() - start}")
    return json.loads((out / "comparison.json").read_text()), float(record.read_text())


def lead(name: str, folder: Path, gains: dict) -> Estimate:
    """The study's controller against its tuned baseline, in first episodes on new tasks."""
    if not (record := folder / f"{name}.json").exists():
        baseline = re.search(r"--baseline \S+", SCRIPTS[name].read_text())[0]
        words = f"eval --tasks {TASKS} --episodes 1 --stages 0 --seed {SCORING_SEED} {baseline}"
        words += "".join(f" --baseline-arg {key}={x}" for key, x in gains.items())
        record.write_text(json.dumps(quickstudy(words, folder / name / "belief")))
    return Estimate(**next(iter(json.loads(record.read_text())["versus"].values())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    sizes = ("Simulator", "Seconds", "Steps", "Tasks")
    print_header(
        *sizes,
        "`belief`",
        "Baseline",
        "Lead",
        f"Lead on {TASKS} more",
        "Worst 5%, ours and its",
        "Blind",
        "Oracle",
        "Verdict",
    )
    for name in given.only:
        result, seconds = studied(name, given.folder.resolve())
        verdict = result["verdict"]
        roles = {method["role"]: method for method in result["methods"]}
        first = {role: method["curve"][0] for role, method in roles.items()}
        means = {role: figure(stage["return"]["mean"]) for role, stage in first.items()}
        print_row(
            *(name, f"{seconds:.0f}", f"{result['steps']:,}", result["tasks"]),
            *(means["method"], means["baseline"]),
            Estimate(**roles["method"]["first_versus"][roles["baseline"]["name"]]),
            lead(name, given.folder.resolve(), roles["baseline"]["arguments"]),
            ", ".join(figure(first[role]["worst"]) for role in ("method", "baseline")),
            *(means["non-adapting"], means["oracle"]),
            "deploy" if verdict["deploy"] else f"keep the baseline {verdict['vetoes'] or ''}",
        )
