"""A fit from start to end: read the logs, fit each, fit them together, and write the folder."""

import itertools
import json
import math
import os
import time
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quickstudy.core import activity
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family, as_family
from quickstudy.core.files import read_json, read_text, write_atomically
from quickstudy.core.logs import NONE, Log, log_names, read_log, stretches_of
from quickstudy.core.machine import usable_cores
from quickstudy.core.options import checked_value, flag
from quickstudy.core.protocols import TaskFamily
from quickstudy.core.types import Names
from quickstudy.fitting.model import Keys, Probe
from quickstudy.fitting.page import Curves, fit_page
from quickstudy.fitting.problem import Point, Problem
from quickstudy.fitting.ranges import study_ranges
from quickstudy.fitting.replay import pool_for
from quickstudy.fitting.result import FIT_FILE, RANGES_FILE, Fit, Key
from quickstudy.fitting.search import Found, polished, search
from quickstudy.fitting.summary import curves_of, keys_at, log_notes, model_notes, summary_of
from quickstudy.plants.column_names import column_names
from quickstudy.plants.distributions import Distribution
from quickstudy.plants.transforms.imperfections import BIAS, DELAY, LAG, measured_columns
from quickstudy.report.page import require_writable, write_page
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.sampling.layout import Layout, can_use_workers

MINUTES = 5
REPORT_FILE = "report.html"

_SEARCHING = 0.7  # the share of the minutes for the search; the intervals need the rest
_FEWEST_SIMULATIONS = 30  # of all logs, that the minutes must hold

File = str | os.PathLike[str]


def fit(
    tasks: TaskFamily,
    logs: File | Sequence[File],
    *,
    column: Mapping[str, str] | None = None,
    time: str | None = None,
    minutes: float | None = None,
    out: File | None = None,
    seed: int = 0,
    workers: int | None = None,
    worker_timeout: float | None = None,
) -> Fit:
    """Fit the keys that `tasks` varies to a plant's logs, within their bounds.

    `column` gives a log's names for the simulator's columns, and `time` its column of time. With
    `out`, that folder gets the page, the result, and ranges.toml for a study.
    """
    family, layout = as_family(tasks), Layout(workers, None, worker_timeout)
    files = [logs] if isinstance(logs, str | os.PathLike) else list(logs)
    if not files or not all(isinstance(x, str | os.PathLike) for x in files):
        raise InputError("Give one or more logs, each as the path of a CSV file.")
    minutes = checked_value("minutes", MINUTES if minutes is None else minutes, float, above=0)
    seed, folder = (
        checked_value("seed", seed, int, at_least=0),
        None if out is None else RunFolder(out),
    )
    _require_fit_to_fit(family)
    if folder is not None:
        _require_replaceable(folder)
    with layout.patience(minutes):
        request = _Request([Path(x).expanduser() for x in files], column or {}, time, minutes, seed)
        result, curves = _fit(family, request, layout)
    if folder is not None:
        write_page(folder.path / REPORT_FILE, fit_page(result, curves))
        write_atomically(folder.path / FIT_FILE, json.dumps(result.to_dict(), indent=2).encode())
        write_atomically(folder.path / RANGES_FILE, result.ranges_text().encode())
    return result


def _require_fit_to_fit(family: Family) -> None:
    recipe = family.recipe
    if family.team is not None:
        raise InputError(
            f"fit is for one agent with steps of one length, and {family.name} is not."
        )
    if not (family.has_keys and recipe.vary):
        raise InputError(
            'Say what to fit, with its bounds, as in --vary "loss=loguniform(0.01,1)".'
        )
    if recipe.conditions:
        raise InputError("fit takes no --conditions. Give each key's bounds with --vary.")
    for name in (LAG, DELAY, BIAS):
        if isinstance(getattr(recipe, name), Distribution):
            raise InputError(f"Give {flag(name)} as it is known, or leave it out for fit to find.")


def _require_replaceable(folder: RunFolder) -> None:
    """An earlier fit is replaced, unless its ranges have been edited."""
    if not (folder.path / FIT_FILE).exists():
        folder.require_unused()
    elif (file := folder.path / RANGES_FILE).exists():
        is_ours = False
        with suppress(tomllib.TOMLDecodeError, KeyError, TypeError):
            is_ours = tomllib.loads(read_text(file)) == read_json(folder.path / FIT_FILE)["ranges"]
        if not is_ours:
            raise InputError(f"{Path(folder.name, RANGES_FILE)} was edited. Give another --out.")
    require_writable(folder.path / REPORT_FILE)


class _Request(NamedTuple):
    paths: list[Path]
    column: Mapping[str, str]
    time: str | None
    minutes: float
    seed: int


def _fit(family: Family, request: _Request, layout: Layout) -> tuple[Fit, list[Curves]]:
    began, plain, seconds = activity.command_started(), family.plain, 60 * request.minutes
    keys, (task,) = Keys(plain.variation.drawn), plain.sample(np.random.default_rng(0), 1, "train")
    names, workers = column_names(plain), _workers(plain, layout)
    renamed = log_names(names, request.column)
    with pool_for(plain, task, workers) as pool:
        probe = Probe(plain, pool, keys, task)
        logs, columns = _read(request, names, probe.driven_sensors, renamed)
        step, notes = _step_seconds(family.name, names, logs)
        stretches = [stretches_of(log, names, plain.spaces[1], columns, step) for log in logs]
        model = probe.model(family.recipe, names, columns, [x for own in stretches for x in own])
        steps = np.cumsum([sum(len(x.actions) for x in own) for own in stretches])
        if (
            needed := _FEWEST_SIMULATIONS * probe.step_seconds * steps[-1] / (workers or 1)
        ) > seconds:
            raise InputError(
                f"The logs have {steps[-1]:,} steps, which {family.name} needs at least "
                f"{activity.in_words(needed)} to fit. Give more --minutes, or shorter logs."
            )
        # The logs share the time by their lengths, and the fit to all of them has a share too.
        ends = began + _SEARCHING * seconds * steps / steps[-1] * (0.8 if logs[1:] else 1)
        fits, summaries, curves = [], [], []
        for log, own, end in zip(logs, stretches, ends, strict=True):
            with activity.doing(f"fitting {log.name}"):
                fits.append(found := search(Problem(model, own, end), request.seed))
                notes += log_notes(log, found, names, is_late=time.monotonic() > end)
                summaries.append(summary_of(family.name, log, found, columns))
                curves.append(curves_of(found, names, None if log.times is None else step))
        joint = (
            _joint_keys(fits, began + _SEARCHING * seconds) if logs[1:] else summaries[0].log.keys
        )
    notes += model_notes(family.name, model, joint, any(x.is_random for x in summaries))
    each = [x.log for x in summaries]
    sensors = [names.observation[x] for x in measured_columns(plain.spaces[0])]
    ranges = study_ranges(family.recipe, keys, joint, each, [x.flaws for x in summaries], sensors)
    missing = {name: x for log in reversed(each) for name, x in log.missing.items()}
    return Fit(
        family.name, joint, each, all(x.explains for x in each), missing, ranges, notes
    ), curves


def _workers(family: Family, layout: Layout) -> int:
    if not (family.has_instances and can_use_workers(family)):
        return 0
    return (
        (usable_cores() if usable_cores() > 1 else 0) if layout.workers is None else layout.workers
    )


def _read(
    request: _Request, names: Names, sensors: Sequence[int], renamed: Mapping[str, str]
) -> tuple[list[Log], list[str]]:
    """The logs, and the sensors that they have."""
    wanted = [names.observation[x] for x in sensors]
    logs = [read_log(path, names.action, wanted, renamed, request.time) for path in request.paths]
    columns = [name for name in wanted if any(name in log.columns for log in logs)]
    for log, name in itertools.product(logs, columns):
        if name not in log.columns:
            raise InputError(
                f"{log.name} has no column for {name}, as another log has. To leave it out of "
                f"all, give --column {name}={NONE}."
            )
    return logs, columns


def _step_seconds(env: str, names: Names, logs: Sequence[Log]) -> tuple[float, list[str]]:
    """The time of a step, and a note on each log whose rows are not plainly the steps."""
    intervals = [log.interval for log in logs]
    step, notes = names.sample_seconds or next(filter(None, intervals), 1.0), []
    if names.sample_seconds is None and any(intervals):
        notes.append(f"{env} has no step_size or dt, so a step is taken to be a row: {step:g} s.")
    for log, interval in zip(logs, intervals, strict=True):
        if interval is None:
            notes.append(
                f"{log.name} has no column of time, so each row is a step. If it has, give --time."
            )
        elif not math.isclose(interval, step, rel_tol=0.05):
            notes.append(
                f"The rows of {log.name} are {interval:.3g} s apart, and a step is {step:g} s."
            )
    return step, notes


def _joint_keys(fits: Sequence[Found], deadline: float) -> dict[str, Key]:
    stretches = [x for found in fits for x in found.problem.stretches]
    problem = Problem(fits[0].problem.model, stretches, deadline)
    longest = max(fits, key=lambda found: found.problem.steps)
    point = Point(longest.plain.shared, np.concatenate([x.plain.local for x in fits]))
    with activity.doing("fitting all logs together"):
        return keys_at(problem, polished(problem, point, ()))
