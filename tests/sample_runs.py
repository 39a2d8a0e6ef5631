"""What a saved run does, through public names alone, so that any release can record it.

`python tests/sample_runs.py tests/samples/format-N` writes that folder's expected.json. Run it
once, with the release that wrote the runs.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import quickstudy as qs


def actions(run, steps=6):
    """Over two episodes with rewards, so that a memory counts. Drawn too, so that a spread does."""
    agent, found = qs.load(run), []
    for deterministic in (True, False):
        controller, rng = agent.controller(deterministic), np.random.default_rng(0)
        for step in range(steps):
            if team := agent.spec.team:
                obs = {x.name: rng.normal(size=x.observation.size) for x in team.agents}
                found += controller.act(obs).values()
            else:
                found.append(controller.act(rng.normal(size=agent.spec.observation.size)))
                controller.observe(rng.normal(), step == steps // 2)
    return np.ravel(found).tolist()


def next_metrics(run, copy):
    """Of one more iteration. They depend on the optimizers' state and the replay buffer too."""
    shutil.copytree(run, copy)
    recorded = json.loads((run / "config.json").read_text())["environment"]
    options = {name: recorded.get(name) for name in ("vary", "horizon", "multi_agent")}
    done, lines = len((run / "metrics.jsonl").read_text().splitlines()), []
    qs.resume(
        copy, qs.tasks(recorded["env"], **options), iterations=done + 1, callback=lines.append
    )
    (line,) = lines
    return {name: x for name, x in line.items() if "seconds" not in name and x is not None}


def record(folder):
    lines = []
    configs = [*folder.glob("*/config.json"), *folder.glob("study/belief/config.json")]
    for run in sorted(file.parent for file in configs):
        config = json.loads((run / "config.json").read_text())
        if config["environment"]["env"] is None:  # made in Python, so it has tests of its own
            continue
        expected = {"actions": actions(run)}
        if config["adaptation"] is None:
            with tempfile.TemporaryDirectory() as scratch:
                expected["next_metrics"] = next_metrics(run, Path(scratch, "run"))
        short = json.loads(json.dumps(expected), parse_float=lambda x: float(f"{float(x):.6g}"))
        lines.append(f'"{run.relative_to(folder)}": {json.dumps(short)}')
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
