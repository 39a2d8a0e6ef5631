"""What a report is about: runs, comparisons and studies, read from their folders."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from quickstudy.core.errors import InputError
from quickstudy.core.files import read_json
from quickstudy.proof.comparison_results import Comparison, read_comparison
from quickstudy.proof.findings import Findings
from quickstudy.proof.scores import Method
from quickstudy.report.learning import History, read_history
from quickstudy.report.measuring import Measured
from quickstudy.runs.storage.config import Config
from quickstudy.runs.storage.folder import COMPARISON_FILE, RunFolder


class Run(NamedTuple):
    name: str  # its folder, as the user wrote it
    config: Config
    versions: Mapping[str, Any]
    history: History
    measured: Measured | str = ""  # or the reason why it was not evaluated


class Compared(NamedTuple):
    name: str
    result: Comparison | None  # None until it has finished
    runs: dict[str, list[Run]]  # each method's, by seed

    def featured(self) -> list[Run]:
        """The first seed of each method that is not a control."""
        roles = {x.name: x.role for x in self.result.methods} if self.result else {}
        chosen = [x[0] for name, x in self.runs.items() if roles.get(name, "method") == "method"]
        return chosen or [runs[0] for runs in self.runs.values()][:1]


class Study(NamedTuple):
    name: str
    result: Comparison
    findings: Findings
    runs: dict[str, Run]

    @property
    def ours(self) -> Method:
        return self.result.methods[0]


def read_subject(name: str) -> Run | Compared:
    folder = RunFolder(name)
    if folder.holds_run() or not (folder.path / COMPARISON_FILE).exists():
        return read_run(folder)
    result = read_comparison(folder)
    runs: dict[str, list[Run]] = {method.name: [] for method in (result.methods if result else ())}
    for file in sorted(folder.path.glob("*/seed-*/config.json")):
        method, seed = file.parts[-3:-1]
        run = read_run(RunFolder(f"{name.rstrip('/')}/{method}/{seed}"))
        # The folder may also hold the runs of an earlier, larger comparison.
        if result is None or (method in runs and run.config.run.seed in result.seeds):
            runs.setdefault(method, []).append(run)
    by_seed = {
        k: sorted(own, key=lambda run: run.config.run.seed) for k, own in runs.items() if own
    }
    return Compared(name, result, by_seed)


def read_run(folder: RunFolder) -> Run:
    config, versions = folder.read_config(), read_json(folder.path / "config.json").get("versions")
    versions = versions if isinstance(versions, dict) else {}
    return Run(folder.name, config, versions, read_history(folder))


def read_study(folder: RunFolder, results: RunFolder | None = None) -> Study:
    """`results` is the staging folder, if the results are not yet in their place."""
    if (result := read_comparison(results or folder)) is None:
        raise InputError(f"{folder.name} has not finished. Repeat the study command.")
    learners = result.with_role("method", "non-adapting", "oracle")
    runs = {x.name: read_run(RunFolder(Path(folder.name, Path(x.name).name))) for x in learners}
    return Study(folder.name, result, Findings.read(results or folder), runs)
