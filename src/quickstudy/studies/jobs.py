"""What a study trains: belief, its controls and the baselines' gains.

A job asks after each piece of work whether to go on, and keeps its results in the folder.
"""

import dataclasses
import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from quickstudy.core import activity
from quickstudy.core.errors import InputError, warn
from quickstudy.core.family import Family
from quickstudy.core.files import read_json, write_atomically
from quickstudy.core.types import Metrics
from quickstudy.core.user_code import source_digest
from quickstudy.plants.transforms.revealed import revealed
from quickstudy.proof.baselines.baseline import Baseline
from quickstudy.proof.baselines.tuning import Tuned, generations_for, tune
from quickstudy.proof.comparison_results import Role
from quickstudy.runs.agent import load
from quickstudy.runs.run import Run
from quickstudy.runs.storage.config import Budget
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.runs.timetable import Timetable
from quickstudy.sampling.jax_setup import compile_seconds
from quickstudy.sampling.layout import Layout
from quickstudy.studies.comparison import require_same_settings, require_same_simulator


class Done(NamedTuple):
    steps: int
    wants_more: bool = False  # whatever the learner's steps, if there is time
    score: float | None = None
    seconds: float = 0.0  # of the last iteration, without compiling, which the next is spared
    compiling: float = 0.0  # seconds so far


Ask = Callable[[Done], bool]


class _Enough(Exception):
    """It ends a training, which saves as for any error."""


class Learner(NamedTuple):
    name: str
    role: Role
    run: Run

    @property
    def folder(self) -> RunFolder:
        assert self.run.folder is not None
        return self.run.folder

    def steps(self) -> int:
        if "last" not in self.folder.checkpoint_names():
            return 0
        return load(self.folder.name, checkpoint="last")._checkpoint.progress.env_steps

    def work(self, ask: Ask) -> None:
        steps, compiled_before = 0, compile_seconds()
        worked = time.monotonic() - compiled_before

        def callback(metrics: Metrics) -> None:
            nonlocal steps, worked
            steps, compiled = int(metrics["env_steps"]), compile_seconds()
            before, worked = worked, time.monotonic() - compiled
            times = worked - before, compiled - compiled_before
            if not ask(Done(steps, False, metrics.get("return"), *times)):
                raise _Enough

        run = dataclasses.replace(self.run, start=None) if self.folder.holds_run() else self.run
        with suppress(_Enough):
            run.train(callback, Timetable())
        self.folder.write_config(dataclasses.replace(run.config, budget=Budget(steps=steps)))


def learners(run: Run, root: RunFolder) -> list[Learner]:
    """belief, and its controls from the same code, options and seed."""
    found, algorithm = [], run.algorithm
    roles: dict[str, Role] = {"belief": "method", "blind": "non-adapting", "oracle": "oracle"}
    for name, role in roles.items():
        changes = algorithm.capabilities.controls.get(role, {})  # type: ignore[attr-defined]
        own, family = dataclasses.replace(algorithm, **changes), run.family  # type: ignore[type-var]
        config = dataclasses.replace(run.config, options={**run.config.options, **changes})
        if role == "oracle":
            try:
                family = revealed(family)
            except InputError as reason:
                warn(f"There is no oracle: {str(reason).partition(' Leave out')[0]}")
                continue
            recipe = dataclasses.replace(config.recipe, reveal_task=True)
            spec = dataclasses.replace(config.spec, observation=family.spaces[0])
            config = dataclasses.replace(config, recipe=recipe, spec=spec)
        folder = RunFolder(Path(root.name, name))
        if folder.holds_run():
            require_same_settings(folder, config, own)
            if role == "method":
                require_same_simulator(folder, run)
        found.append(
            Learner(name, role, Run(own, family, config, folder, run.start, run.fingerprint))
        )
    return found


class Tuning(NamedTuple):
    baseline: Baseline
    family: Family
    layout: Layout
    root: Path
    deadline: float
    actions: bytes = b""  # that it took in a trial episode

    @property
    def name(self) -> str:
        return self.baseline.name

    def work(self, ask: Ask) -> Tuned:
        file, played = self._memory()

        def go_on(steps: int, generations: int) -> bool:
            write_atomically(file, json.dumps(played).encode())
            # What an earlier command played is gone through again at once, to the same end.
            is_further = any(key.startswith(f"{generations + 1} ") for key in played)
            return is_further or ask(Done(steps, generations < generations_for(self.baseline)))

        with activity.doing("", deadline=self.deadline):
            tuned = tune(self.baseline, self.family, self.layout, go_on, played)
        write_atomically(file, json.dumps(played).encode())
        return tuned

    def _memory(self) -> tuple[Path, dict[str, Any]]:
        """Its name changes with the baseline's code and actions, so an edited one is tuned anew."""
        own = f"{self.name} {self.baseline.arguments} {self.family.recipe.on_failure}".encode()
        digest = hashlib.sha256(source_digest(self.baseline.code) + self.actions + own).hexdigest()
        file = self.root / "tuning" / f"{digest[:16]}.json"
        played = read_json(file) if file.exists() else {}
        return file, played if isinstance(played, dict) else {}
