"""`train` and `resume`, as Python calls them."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from typing import Any

from quickstudy.core.errors import InputError
from quickstudy.core.family import as_family
from quickstudy.core.protocols import Algorithm, TaskFamily
from quickstudy.core.specifications import Specified
from quickstudy.learning.registry import check_algorithm_class
from quickstudy.runs.agent import Agent
from quickstudy.runs.baselines.baseline import Given
from quickstudy.runs.loop import Callback
from quickstudy.runs.run import prepare_run, prepare_to_resume
from quickstudy.runs.settings import Settings, layered, preset_of
from quickstudy.runs.storage.config import Budget, Inputs, RunOptions
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.runs.timetable import Timetable
from quickstudy.sampling.jax_setup import Device
from quickstudy.sampling.layout import Layout


def train(
    algorithm: Algorithm[Any],
    tasks: TaskFamily,
    *,
    iterations: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    workers: int | None = None,
    num_envs: int | None = None,
    worker_timeout: float | None = None,
    validate_every: int | None = None,
    validation_tasks: int | None = None,
    keep_every: int | None = None,
    ray: str | None = None,
    device: Device | None = None,
    demos: Any = None,
    init: Any = None,
    reset_std: bool = False,
    skills: Any = None,
    baseline: Given | None = None,
    baseline_arg: Mapping[str, Any] | None = None,
    track: Any = (),
    limit: Any = (),
    risk: float | None = None,
    max_rate: Any = (),
    safe_action: Any = (),
) -> Agent:
    """Train until the first of the given totals, and return the agent that validated best.

    `callback` gets each iteration's metrics. With `out`, the run is saved as it goes. `demos` is a
    path or a list of episodes, and `init` and `skills` are each a run's path or an agent.
    `belief` starts from a `baseline`, which is your own controller. The specifications, from
    `track` on, are also options of `Belief`.
    An algorithm from `preset` brings its budget and validation, unless they are given here.
    """
    timetable = Timetable(asked=minutes is not None)
    if isinstance(algorithm, type):
        raise InputError(f"Pass an instance of the algorithm: {algorithm.__name__}().")
    check_algorithm_class(type(algorithm))
    preset = preset_of(algorithm)
    if preset.name:  # a copy carries no preset, so neither will the agent's algorithm
        algorithm = dataclasses.replace(algorithm)  # type: ignore[type-var]
    if num_envs is not None and hasattr(algorithm, "num_envs"):  # its batch, as well as the cap
        algorithm = dataclasses.replace(algorithm, num_envs=num_envs)  # type: ignore[type-var]
    asked = Specified(
        track=track, limit=limit, risk=risk, max_rate=max_rate, safe_action=safe_action
    )
    if specified := asked.specified():
        if not isinstance(algorithm, Specified):
            raise InputError(f"Only belief is trained for {min(specified)}. Give it to evaluate.")
        algorithm = dataclasses.replace(algorithm, **specified)
    given = {
        **vars(Budget(iterations, steps, minutes)),
        **vars(RunOptions(seed, validate_every, validation_tasks, keep_every)),
        **Layout(workers, num_envs, worker_timeout, ray, device).settings(),
    }
    values = layered(preset.values, {name: x for name, x in given.items() if x is not None})
    inputs = Inputs(demos, None, init, reset_std, skills, baseline, baseline_arg)
    settings = Settings.of(algorithm, values, inputs, preset.name)
    with settings.layout.patience(minutes):
        run = prepare_run(settings, as_family(tasks), None if out is None else RunFolder(out))
        if preset.name:
            print(f"Training with the preset {preset.name}", file=sys.stderr)
        return run.train(callback, timetable)[0]


def resume(
    run: str | os.PathLike[str],
    tasks: TaskFamily,
    *,
    iterations: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    callback: Callback | None = None,
    algorithm: Any = None,
    ray: str | None = None,
    device: Device | None = None,
    worker_timeout: float | None = None,
) -> Agent:
    """Go on from a run's last checkpoint, to new totals or to those that it was started with."""
    timetable, folder = Timetable(asked=minutes is not None), RunFolder(run)
    recorded, budget = folder.read_config().layout, Budget(iterations, steps, minutes)
    layout = recorded.relaunched(ray=ray, device=device, worker_timeout=worker_timeout)
    with layout.patience(minutes):
        resumed = prepare_to_resume(folder, as_family(tasks), algorithm, budget, layout)
        return resumed.train(callback, timetable)[0]
