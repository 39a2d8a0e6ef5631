"""What `adapt --from` asks of a plant's recording: the controller's pace, and a familiar plant."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.logs import has_columns, interval_of, log_names, read_log, stretches_of
from quickstudy.core.types import Names, Spec
from quickstudy.extras.demos.episodes import Demonstrations, Episode
from quickstudy.extras.demos.reading import read_in_sequence
from quickstudy.extras.demos.roles import MissingRole
from quickstudy.runs.controller import Controller

_SAME_PACE = 0.05
_MOST_WATCHED, _MOST_UNFAMILIAR = 3000, 0.25  # steps; and their share, beyond which it refuses
_REWARD = "reward"


def recorded(
    source: Any, spec: Spec, columns: Any, column: Mapping[str, str], time: str | None
) -> Demonstrations:
    """Episodes by their roles, or else a log whose columns have the simulator's names."""
    is_path, names = isinstance(source, str | os.PathLike), spec.names
    path = Path(source).expanduser() if is_path else Path()
    if column or (time and not columns):
        if columns or not (names and is_path):
            raise InputError(
                "--column and --time are for a belief run and a CSV log. For other recordings, "
                "give --columns alone."
            )
        return _from_log(path, spec, names, column, time)
    try:
        found = read_in_sequence(source, columns, spec.horizon)
    except MissingRole:
        if columns or not (names and has_columns(path, names)):
            raise
        return _from_log(path, spec, names, column, time)
    step = names.sample_seconds if names else None
    if step and found.format == "csv" and (interval := interval_of(path, time)):
        _require_pace(found.name, interval, step)
    return found


def require_familiar(
    name: str, controller: Controller, spec: Spec, episodes: Sequence[Episode]
) -> None:
    """The controller watches the episodes, whose actions are in a policy's units."""
    flags: list[bool] = []
    for episode in episodes:
        steps = range(min(len(episode.actions), _MOST_WATCHED - len(flags)))
        for step, obs in zip(steps, np.asarray(episode.observations, np.float32), strict=False):
            controller._act_on_flat(obs, None)
            flags.append(controller.unfamiliar)
            controller.applied(spec.action.legal(episode.actions[step]))
            reward = 0.0 if episode.rewards is None else episode.rewards[step]
            controller.observe(reward, done=step == steps[-1])
    if np.mean(flags) > _MOST_UNFAMILIAR:
        raise InputError(
            f"The plant in {name} is unlike any that this controller was trained on, in "
            f"{np.mean(flags):.0%} of the steps, so its estimate would be wrong. Check the log's "
            "units. Or find the plant's ranges with `quickstudy fit`, and study those."
        )


def _from_log(
    path: Path, spec: Spec, names: Names, column: Mapping[str, str], time: str | None
) -> Demonstrations:
    """Rows that are closer than the steps are thinned. Each gap begins another episode."""
    seen = [*names.observation, *[_REWARD] * (not spec.hides_reward)]
    renamed = log_names(names._replace(observation=tuple(seen)), column)
    log = read_log(path, [*seen, *names.action], seen, renamed, time)
    step = names.sample_seconds or log.interval or 1.0
    _require_pace(log.name, max(log.interval or step, step), step)
    episodes = []
    for stretch in stretches_of(log, names, spec.action, seen, step):
        is_read, steps = np.isfinite(stretch.readings).T, np.arange(len(stretch.actions) + 1)
        if is_read.any(axis=1).all():
            pairs = zip(stretch.readings.T, is_read, strict=True)
            rows = np.array([np.interp(steps, stretch.at[x], own[x]) for own, x in pairs]).T
            rewards = None if spec.hides_reward else rows[:-1, -1]
            episodes.append(
                Episode(rows[:, : len(names.observation)], stretch.actions, rewards, None)
            )
    if not episodes:
        raise InputError(f"No part of {log.name} has all of the columns. Give a fuller log.")
    return Demonstrations(log.name, "csv", episodes)


def _require_pace(name: str, interval: float, step: float) -> None:
    if not math.isclose(interval, step, rel_tol=_SAME_PACE):
        raise InputError(
            f"The rows of {name} are {interval:.3g} s apart, and the controller steps every "
            f"{step:g} s, so it would take the plant for another. Export a row for each step. If "
            "that column is no time in seconds, give --time none."
        )
