"""What a study measures besides its comparison, and its form in `findings.json`."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from quickstudy.core.files import read_json, write_atomically
from quickstudy.runs.storage.folder import RunFolder

FINDINGS_FILE = "findings.json"

Series = dict[str, list[float]]  # by a controller's name, or by a column's


@dataclass(frozen=True)
class Sweep:
    """Each controller's return in a first episode, as one thing changes."""

    name: str
    values: list[float]
    returns: Series
    trained: list[float] | None = None  # the trained range's ends
    is_log: bool = False
    labels: list[str] | None = None  # a choice's options, which `values` then only number


@dataclass(frozen=True)
class Trace:
    """A first episode, from one start."""

    title: str
    task: str
    steps: Series  # the steps that were kept of each controller's episode
    columns: dict[str, Series]  # by the column's name, and then by the controller's
    estimates: dict[str, Series]  # by key: belief's "mean" and "std", and the "truth"
    jump: int | None = None  # the step at which the conditions change
    set_points: Series = field(default_factory=dict)  # of tracked columns, at belief's steps
    limits: Series = field(default_factory=dict)  # the bounds on each column
    modes: list[str] | None = None  # in a hand-over, who is in control at each step


@dataclass
class Findings:
    sweeps: list[Sweep] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    decay: list[Sweep] = field(default_factory=list)  # against noise, and against delay
    exports: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # for each missing part, the reason

    def write(self, folder: RunFolder) -> None:
        text = json.dumps({"format_version": 1, **dataclasses.asdict(self)}) + "\n"
        write_atomically(folder.path / FINDINGS_FILE, text.encode())

    @classmethod
    def read(cls, folder: RunFolder) -> "Findings":
        data: Any = read_json(folder.path / FINDINGS_FILE)
        sweeps, decay = ([Sweep(**each) for each in data[name]] for name in ("sweeps", "decay"))
        traces = [Trace(**each) for each in data["traces"]]
        return cls(sweeps, traces, decay, list(data["exports"]), dict(data["missing"]))
