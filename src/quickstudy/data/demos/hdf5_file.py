"""HDF5: D4RL's, robomimic's and Minari's layouts, and plain ones."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, warn
from quickstudy.data.demos import task_marks
from quickstudy.data.demos.episode_groups import Datasets, episode_groups, hdf5_roles, read_groups
from quickstudy.data.demos.episodes import Demonstrations, Episode, with_last
from quickstudy.data.demos.guards import damage_reported, from_extra, require_within_limit
from quickstudy.data.demos.minari_episodes import minari_episode
from quickstudy.data.demos.npz_file import array_episodes
from quickstudy.data.demos.roles import (
    Columns,
    natural_order,
    picked,
    require_only,
)
from quickstudy.data.demos.steps import split_episodes
from quickstudy.data.demos.tables import ArrayTable, flat, numeric
from quickstudy.data.demos.task_marks import marked_task, on_task

_MINARI = {"observations", "actions", "rewards", "terminations"}


def read_hdf5(
    name: str, path: Path, columns: Columns, horizon: int | None, alone: bool = False
) -> Demonstrations:
    h5py = from_extra("h5py", f"{name} is HDF5, which")
    with damage_reported(name, "HDF5 file"), h5py.File(path, "r") as file:
        datasets = _own_datasets(h5py, name, file)
        groups = _numbered(datasets, "episode_")
        if groups and all(map(_is_minari, groups.values())):
            return _minari(name, file, groups, columns)
        groups = _numbered(datasets, "data/demo_")
        if groups and any(_is_robomimic(group, columns) for group in groups.values()):
            require_only(name, columns, "obs", "action")
            episodes = [_robomimic(f"{name}, {key}", x, columns) for key, x in groups.items()]
            return Demonstrations(name, "robomimic", episodes, "obs" in columns)
        chunks = list(_numbered(datasets, "virtual/").values())
        if not chunks and (groups := episode_groups(name, datasets, columns)):
            return read_groups(name, groups, columns)
        chunks = chunks or [datasets]
        roles = hdf5_roles(name, chunks[0], columns)
        read = [_read(name, {key: chunk[key] for key in roles.names}) for chunk in chunks]
    with damage_reported(name, "HDF5 file"):
        arrays = (
            read[0]
            if len(read) == 1
            else {key: np.concatenate([each[key] for each in read]) for key in roles.names}
        )
    if roles.scalars.get("terminated") != "terminals":
        episodes = array_episodes(name, arrays, roles, alone)
        return Demonstrations(name, "hdf5", episodes, "obs" in columns, roles)

    arrays["terminals"] = _true_endings(name, arrays)
    if "truncated" not in roles.scalars and horizon is None:
        warn(f"{name} does not mark time limits, so episodes may be joined. Give --env.")
    limit = None if "truncated" in roles.scalars else horizon
    episodes = split_episodes(ArrayTable(name, arrays), roles, limit)
    return Demonstrations(name, "d4rl", episodes, "obs" in columns, roles)


def _own_datasets(h5py: Any, name: str, file: Any) -> Datasets:
    """Links are listed without following them, and sizes added up without reading."""
    links: list[tuple[bytes, int]] = []
    file.id.links.visit(lambda path, info: links.append((path, info.type)), info=True)
    foreign = [path for path, kind in links if kind not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)]
    datasets = {}
    if not foreign:
        found = {path.decode(errors="replace"): file.get(path) for path, _ in links}
        datasets = {key: x for key, x in found.items() if isinstance(x, h5py.Dataset)}
        foreign = [key.encode() for key, x in datasets.items() if x.external or _leaves_file(x)]
    if foreign:
        raise InputError(
            f"{name} links {foreign[0].decode(errors='replace')!r} to another file, which "
            "quickstudy never follows. Copy the data itself into the file."
        )
    # A chunk is unpacked whole, however little of it the dataset covers.
    sizes = (
        max(np.prod(shape or (), dtype=float) for shape in (x.shape, x.chunks)) * x.dtype.itemsize
        for x in datasets.values()
    )
    require_within_limit(name, sum(sizes))
    return datasets


def _leaves_file(dataset: Any) -> bool:
    return dataset.is_virtual and any(x.file_name != "." for x in dataset.virtual_sources())


def _numbered(datasets: Datasets, prefix: str) -> dict[str, Datasets]:
    groups: dict[str, Datasets] = {}
    for path, dataset in datasets.items():
        if match := re.fullmatch(rf"({prefix}\d+)/(.+)", path):
            groups.setdefault(match[1], {})[match[2]] = dataset
    return {key: groups[key] for key in sorted(groups, key=natural_order)}


def _read(name: str, datasets: Datasets) -> dict[str, np.ndarray]:
    return {key: np.asarray(x[()]) for key, x in datasets.items() if not key.startswith("infos/")}


def _is_minari(group: Datasets) -> bool:
    heads = {path.partition("/")[0] for path in group}
    return heads >= _MINARI and "next_observations" not in heads


def _minari(name: str, file: Any, groups: dict[str, Datasets], columns: Columns) -> Demonstrations:
    require_only(name, columns, "obs")
    episodes: list[Episode] = []
    sizes: list[int] = []
    for key, group in groups.items():
        episode = minari_episode(f"{name}, {key}", _read(name, group), columns, sizes)
        mark = file[key].attrs.get(task_marks.KEY)
        episodes.append(episode if mark is None else on_task(episode, marked_task(mark)))
    return Demonstrations(name, "minari", episodes, "obs" in columns)


def _is_robomimic(group: Datasets, columns: Columns) -> bool:
    """A raw one too, whose `states` are the simulator's."""
    if any(path.startswith("obs/") for path in group):
        return True
    has_own = any(re.match(r"obs$|state$|observations?(/|$)", path) for path in group)
    return not has_own and "obs" not in columns


def _robomimic(name: str, datasets: Datasets, columns: Columns) -> Episode:
    """Its `dones` also mark success, so they end nothing."""
    keys = [path.removeprefix("obs/") for path in datasets if path.startswith("obs/")]
    if not keys:
        raise InputError(
            f"{name} has simulator states and no observations. Extract those first, with "
            "robomimic's dataset_states_to_obs.py."
        )
    keys = picked(name, keys, columns["obs"]) if "obs" in columns else keys
    obs: Any = {key: datasets[f"obs/{key}"][()] for key in keys}
    if all(f"next_obs/{key}" in datasets for key in keys):
        obs = with_last(obs, {key: datasets[f"next_obs/{key}"][-1:] for key in keys})
    parts = [
        datasets[x][()] for x in picked(name, list(datasets), columns.get("action", ["actions"]))
    ]
    actions = parts[0] if len(parts) == 1 else np.hstack([flat(x) for x in parts])
    rewards = datasets["rewards"][()] if "rewards" in datasets else None
    return Episode(obs, actions, rewards)


def _true_endings(name: str, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """D4RL's ant mazes flag every step near the goal, and the episode goes on."""
    shapes = {
        key: numeric(f"{name}'s {key}", arrays[key]).shape
        for key in ("terminals", "timeouts")
        if key in arrays
    }
    if any(arrays[key].size != len(arrays["terminals"]) for key in shapes):
        found = " and ".join(f"{key} of shape {shape}" for key, shape in shapes.items())
        raise InputError(f"{name} has {found}. Each step needs one value.")
    flags = arrays["terminals"].reshape(-1).astype(bool)
    repeated = flags & np.append(flags[1:], False)
    if repeated.sum() <= flags.sum() / 2 or flags.all():
        return arrays["terminals"]
    timed = "timeouts" in arrays and arrays["timeouts"].any()
    warn(
        f"{name}'s terminals come in runs, as in D4RL's ant mazes, so its episodes are ended by "
        + ("timeouts alone." if timed else "the last of each run.")
    )
    return flags & arrays["timeouts"].reshape(-1).astype(bool) if timed else flags & ~repeated
