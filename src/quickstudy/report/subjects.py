"""What a report is about: runs and comparisons, read from their folders."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.files import read_json
from quickstudy.core.intervals import Estimate
from quickstudy.proof.comparison_results import Comparison, Method
from quickstudy.proof.estimates import Accuracy
from quickstudy.proof.long_run import LongRun
from quickstudy.proof.stages import Stage, adapts
from quickstudy.proof.verdict import Verdict
from quickstudy.report.learning import History, is_drawable, read_history
from quickstudy.report.measuring import Measured
from quickstudy.runs.storage.config import Config
from quickstudy.runs.storage.folder import COMPARISON_FILE, RunFolder


class Run(NamedTuple):
    name: str  # its folder, as the user wrote it
    config: Config
    versions: Mapping[str, Any]
    history: History
    measured: Measured | str = ""  # or why it was not


class Compared(NamedTuple):
    name: str
    result: Comparison | None  # None until it has finished
    runs: dict[str, list[Run]]  # each method's, by seed

    def featured(self) -> list[Run]:
        """The first seed of each method that is not a control."""
        roles = {x.name: x.role for x in self.result.methods} if self.result else {}
        chosen = [x[0] for name, x in self.runs.items() if roles.get(name, "method") == "method"]
        return chosen or [runs[0] for runs in self.runs.values()][:1]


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


def read_comparison(folder: RunFolder) -> Comparison | None:
    document = read_json(folder.path / COMPARISON_FILE)
    try:
        if not document["methods"]:
            return None
        names = (field.name for field in dataclasses.fields(Comparison) if field.name != "verdict")
        fields = {name: document[name] for name in names}
        fields["held_out"] = _flag(fields["held_out"])
        fields |= {name: int(fields[name]) for name in ("tasks", "episodes", "steps")}
        fields["seeds"] = tuple(map(int, fields["seeds"]))
        fields["methods"] = tuple(_method(each, fields["methods"]) for each in fields["methods"])
        if not (fields["seeds"] and all(method.curve for method in fields["methods"])):
            raise ValueError("it has no scores")
        if (verdict := document.get("verdict")) is None:
            return _judged_from_summaries(Comparison(**fields))
        lists = {name: tuple(map(str, verdict[name])) for name in ("vetoes", "reasons", "cautions")}
        return Comparison(**fields, verdict=Verdict(**verdict | lists))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{folder.name}'s {COMPARISON_FILE} is damaged: {problem}. Repeat the compare "
            "command, which keeps the runs and writes it anew."
        ) from error


def _judged_from_summaries(result: Comparison) -> Comparison:
    """Format 1 has no verdict, and no paired leads in a first episode. Welch's stand in."""
    count = len(result.seeds) if result.seeds[1:] else result.tasks

    def completed(ours: Method) -> Method:
        first = ours.curve[0].returns
        leads = {x.name: first.less(x.curve[0].returns, count) for x in result.methods}
        limits = {text: share.mean for text, share in (ours.limits or {}).items()}
        curve = tuple(dataclasses.replace(stage, limits=limits or None) for stage in ours.curve)
        if (run := ours.long_run) is not None and run.reward[0] is not None:
            early, scale = run.reward[0], abs(run.reward[0])
            run = dataclasses.replace(
                run, tripped=run.ended, early=[early], late=[run.late_mean()], scale=scale
            )
        return dataclasses.replace(ours, curve=curve, long_run=run, first_versus=leads)

    unproven = ["Its trips were not counted. Repeat the command, which keeps the runs."]
    methods = tuple(map(completed, result.methods))
    return dataclasses.replace(result, methods=methods).judged(unproven=unproven)


def _method(written: Mapping[str, Any], everyone: list[Any]) -> Method:
    curve = tuple(
        Stage(
            int(stage["stage"]),
            _number(stage["env_steps"]),
            _estimate(stage["return"]),
            _estimate(stage["success"]) if stage["success"] else None,
            _estimate(stage["discounted_return"]) if stage.get("discounted_return") else None,
            worst=None if stage.get("worst") is None else _number(stage["worst"]),
            tripped=_number(stage.get("tripped", 0)),
            truncated_early=_number(stage.get("truncated_early", 0)),
            limits={str(k): _number(x) for k, x in (stage.get("limits") or {}).items()} or None,
        )
        for stage in written["curve"]
    )
    gain, swap_gain = (written.get(x) and _estimate(written[x]) for x in ("gain", "swap_gain"))
    versus = {str(name): _estimate(x) for name, x in written.get("versus", {}).items()}
    if (
        "versus" not in written and len(seeds := written["returns_by_seed"]) > 1
    ):  # an early release's
        lasts = {x["name"]: [_number(seed[-1]) for seed in x["returns_by_seed"]] for x in everyone}
        versus = {k: Estimate.of_difference(lasts[written["name"]], x) for k, x in lasts.items()}
        gain = Estimate.of(np.array([[x[-1] - x[0]] for x in seeds])) if curve[1:] else None
    limits = {str(text): _estimate(x) for text, x in (written.get("limits") or {}).items()}
    return Method(
        str(written["name"]),
        written["role"],
        str(written["algorithm"]),
        _number(written["trained_steps"]),
        _flag(written["held_out"]),
        curve,
        written["trial_return"] and _estimate(written["trial_return"]),
        tuple(tuple(map(_number, seed)) for seed in written["returns_by_seed"]),
        gain=gain,
        swap_gain=swap_gain,
        adapts=adapts(swap_gain, curve[-1].returns) if curve else None,
        versus=versus,
        limits=limits or None,
        arguments=written.get("arguments") and dict(written["arguments"]),
        estimates={str(k): Accuracy(**x) for k, x in (written.get("estimates") or {}).items()},
        worst_tasks=tuple(written.get("worst_tasks", ())),
        long_run=written.get("long_run") and LongRun(**written["long_run"]),
        failures=int(written.get("failures", 0)),
        ended=written.get("ended") and _estimate(written["ended"]),
        first_versus={str(k): _estimate(x) for k, x in written.get("first_versus", {}).items()},
    )


def _flag(written: Any) -> bool | None:
    return None if written is None else bool(written)


def _estimate(written: Mapping[str, Any]) -> Estimate:
    low, high = (None if written["low"] is None else _number(written[x]) for x in ("low", "high"))
    mean, *spread = (_number(written[name]) for name in ("mean", "std", "min", "max"))
    return Estimate(mean, low, high, *spread)


def _number(value: Any) -> float:
    if not is_drawable(value):
        raise ValueError(f"{value!r} is not a finite number")
    return value
