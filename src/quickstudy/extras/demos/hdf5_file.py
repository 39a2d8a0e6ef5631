"""HDF5: D4RL's, robomimic's and Minari's layouts, and plain ones."""

import io
import math
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, warn
from quickstudy.extras.demos.episodes import (
    TASK_KEY,
    Demonstrations,
    Episode,
    SizeBudget,
    chosen_members,
    damage_reported,
    each_member,
    episode_from_paths,
    flat,
    from_extra,
    guess,
    marked_task,
    numeric,
    on_task,
    require_within_limit,
    with_last,
)
from quickstudy.extras.demos.npz_file import array_episodes, per_step_arrays
from quickstudy.extras.demos.roles import (
    ENDINGS,
    Columns,
    Roles,
    find_roles,
    has_roles,
    listed,
    natural_order,
    picked,
    require_only,
    series_of,
)
from quickstudy.extras.demos.steps import ArrayTable, split_episodes

Datasets = dict[str, Any]  # by path, not yet read

_DEEPEST = 4  # levels at which groups of episodes are looked for
MINARI_KEYS = ("observations", "actions", "rewards", "terminations")
_JPEG_MAGIC = b"\xff\xd8\xff"


def read_hdf5(
    name: str, path: Path, columns: Columns, horizon: int | None, in_series: bool = False
) -> Demonstrations:
    h5py = from_extra("h5py", f"{name} is HDF5, which")
    with damage_reported(name, "HDF5 file"), h5py.File(path, "r") as file:
        datasets = _checked_datasets(h5py, name, file)
        groups = _groups(datasets, r"episode_\d+")
        if groups and all(map(_is_minari, groups.values())):
            return _minari(name, file, groups, columns)
        groups = _groups(datasets, r"data/demo_\d+")
        if groups and any(_is_robomimic(group, columns) for group in groups.values()):
            require_only(name, columns, "obs", "action")
            episodes = [_robomimic(f"{name}, {key}", x, columns) for key, x in groups.items()]
            return Demonstrations(name, "robomimic", episodes, "obs" in columns)
        chunks = list(_groups(datasets, r"virtual/\d+").values())  # of a large D4RL file
        if not chunks and (groups := _episode_groups(name, datasets, columns)):
            return _read_groups(name, groups, columns)
        chunks = chunks or [datasets]
        roles = _hdf5_roles(name, chunks[0], columns)
        arrays, *more = (_read(chunk, roles.names) for chunk in chunks)
        if more:
            arrays = {key: np.concatenate([x[key] for x in (arrays, *more)]) for key in arrays}
    if roles.scalars.get("terminated") != "terminals":
        episodes = array_episodes(name, arrays, roles, in_series)
        return Demonstrations(name, "hdf5", episodes, "obs" in columns, roles)

    arrays["terminals"] = _d4rl_terminals(name, arrays)
    if "truncated" not in roles.scalars and horizon is None:
        warn(f"{name} does not mark time limits, so episodes may be joined. Give --env.")
    limit = None if "truncated" in roles.scalars else horizon
    episodes = split_episodes(ArrayTable(name, arrays), roles, limit)
    return Demonstrations(name, "d4rl", episodes, "obs" in columns, roles)


def _checked_datasets(h5py: Any, name: str, file: Any) -> Datasets:
    """All datasets, unread. Links to other files and oversized data are refused."""
    links: dict[str, int] = {}
    file.id.links.visit(lambda path, info: links.update({path.decode(): info.type}), info=True)
    foreign = [k for k, x in links.items() if x not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)]
    datasets = {}
    if not foreign:
        datasets = {path: x for path in links if isinstance(x := file.get(path), h5py.Dataset)}
        foreign = [key for key, x in datasets.items() if x.external or _maps_other_file(x)]
    if foreign:
        raise InputError(
            f"{name} links {foreign[0]!r} to another file, which quickstudy never follows. Copy "
            "the data itself into the file."
        )
    # A chunk is unpacked whole, however little of it the dataset covers.
    sizes = (
        max(np.prod(shape or (), dtype=float) for shape in (x.shape, x.chunks)) * x.dtype.itemsize
        for x in datasets.values()
    )
    require_within_limit(name, sum(sizes))
    return datasets


def _maps_other_file(dataset: Any) -> bool:
    return dataset.is_virtual and any(x.file_name != "." for x in dataset.virtual_sources())


def _groups(datasets: Datasets, pattern: str) -> dict[str, Datasets]:
    """The groups whose paths match, in natural order."""
    groups: dict[str, Datasets] = {}
    for path, dataset in datasets.items():
        if match := re.fullmatch(f"({pattern})/(.+)", path, re.DOTALL):
            groups.setdefault(match[1], {})[match[2]] = dataset
    return {key: groups[key] for key in sorted(groups, key=natural_order)}


def _read(datasets: Datasets, keys: Iterable[str]) -> dict[str, np.ndarray]:
    return {key: np.asarray(datasets[key][()]) for key in keys}


def _is_minari(group: Datasets) -> bool:
    heads = {path.partition("/")[0] for path in group}
    return heads.issuperset(MINARI_KEYS) and "next_observations" not in heads


def _minari(name: str, file: Any, groups: dict[str, Datasets], columns: Columns) -> Demonstrations:
    require_only(name, columns, "obs")
    episodes, budget = [], SizeBudget(name)
    for key, group in groups.items():
        arrays = _read(group, (x for x in group if not x.startswith("infos/")))
        episode = minari_episode(f"{name}, {key}", arrays, columns, budget)
        mark = file[key].attrs.get(TASK_KEY)
        episodes.append(episode if mark is None else on_task(episode, marked_task(mark)))
    return Demonstrations(name, "minari", episodes, "obs" in columns)


def minari_episode(
    name: str, arrays: dict[str, np.ndarray], columns: Columns, budget: SizeBudget
) -> Episode:
    """Minari's Arrow storage has this layout too. Decoded images count towards `budget`."""
    arrays = {path.replace("/_index_", "/"): x for path, x in arrays.items()}  # a Tuple's members
    episode = episode_from_paths(name, arrays, columns, arrays["terminations"].reshape(-1)[-1])
    decode = partial(_decoded_images, name, budget)
    return episode._replace(observations=each_member(decode, episode.observations))


def _decoded_images(name: str, budget: SizeBudget, values: np.ndarray) -> np.ndarray:
    """Minari stores each image as a row of JPEG bytes. Other arrays are returned as they are."""
    is_bytes = values.dtype.kind == "O" or (values.dtype == np.uint8 and values.ndim == 2)
    if not is_bytes or not all(bytes(row[:3]) == _JPEG_MAGIC for row in values):
        return values
    pillow, frames = from_extra("PIL.Image", f"{name} has JPEG images, which"), []
    for row in values:
        with pillow.open(io.BytesIO(bytes(row)), formats=["JPEG"]) as image:
            budget.add(math.prod(image.size) * len(image.getbands()))
            frames.append(np.asarray(image))
    return np.stack(frames)


def _is_robomimic(group: Datasets, columns: Columns) -> bool:
    """Also true of a raw dataset, whose `states` are simulator states and not observations."""
    if any(path.startswith("obs/") for path in group):
        return True
    has_plain_obs = any(re.match(r"obs$|state$|observations?(/|$)", path) for path in group)
    return not has_plain_obs and "obs" not in columns


def _robomimic(name: str, datasets: Datasets, columns: Columns) -> Episode:
    """robomimic's `dones` also mark success, so they are ignored."""
    members = chosen_members(name, datasets, "obs", columns)
    if not members or "" in members:
        raise InputError(
            f"{name} has simulator states and no observations. Extract those first, with "
            "robomimic's dataset_states_to_obs.py."
        )
    obs: Any = _read(members, members)
    if all(f"next_obs/{key}" in datasets for key in obs):
        obs = with_last(obs, {key: datasets[f"next_obs/{key}"][-1:] for key in obs})
    keys = picked(name, list(datasets), columns.get("action", ["actions"]))
    parts = [datasets[key][()] for key in keys]
    actions = parts[0] if len(parts) == 1 else np.hstack([flat(x) for x in parts])
    rewards = datasets["rewards"][()] if "rewards" in datasets else None
    return Episode(obs, actions, rewards)


def _d4rl_terminals(name: str, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """The real terminations. D4RL's ant mazes flag every step near the goal, and go on."""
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


def _episode_groups(name: str, datasets: Datasets, columns: Columns) -> dict[str, Datasets]:
    """The outermost numbered groups that hold steps, with their siblings of the same name."""
    if has_roles(name, list(datasets), columns):
        return {}
    largest: dict[str, Datasets] = {}
    for depth in range(1, _DEEPEST + 1):
        groups = _groups(datasets, "/".join(["[^/]+"] * depth))
        numbered = {key: x for key, x in groups.items() if re.search(r"\d[^/]*$", key)}
        with_steps = {key for key, x in groups.items() if has_roles(name, list(x), columns)}
        if with_steps & numbered.keys():
            series = set(map(_series, with_steps))
            return {key: x for key, x in groups.items() if _series(key) in series}
        largest = max(largest, numbered, key=len)
    # No group has steps. If numbered groups hold most datasets, the refusal shows their names.
    return largest if 2 * sum(map(len, largest.values())) > len(datasets) else {}


def _group_episode(name: str, datasets: Datasets, columns: Columns) -> tuple[Episode, bool]:
    """A group's episode, and whether an ending flag is set and cleared before its last step."""
    roles = _hdf5_roles(name, datasets, columns)
    arrays, roles = per_step_arrays(_read(datasets, roles.names), roles)
    early = False
    for key in (roles.scalars[role] for role in ENDINGS if role in roles.scalars):
        flags = ArrayTable(name, arrays).numbers(key).reshape(-1)
        early |= bool(flags[:-1][flags[1:] == 0].any())
        arrays[key] = flags * (np.arange(len(flags)) == len(flags) - 1)
    kept = {role: x for role, x in roles.scalars.items() if role in ("reward", "task", *ENDINGS)}
    own = roles._replace(scalars=kept)
    return split_episodes(ArrayTable(name, arrays), own, as_one=True)[0], early


def _read_groups(name: str, groups: dict[str, Datasets], columns: Columns) -> Demonstrations:
    read = {key: _group_episode(f"{name}, {key}", x, columns) for key, x in groups.items()}
    early = [key for key, (_, is_early) in read.items() if is_early]
    if early and "episode" not in columns:
        guess(
            f"In {name}, a flag ends {listed(early)} before the last step, as one for success "
            "may. Each group is read as one episode; if it holds more, give each its own. If "
            "not, give --columns episode=none."
        )
    roles = _hdf5_roles(name, next(iter(groups.values())), columns)
    return Demonstrations(name, "hdf5", [x for x, _ in read.values()], "obs" in columns, roles)


def _hdf5_roles(name: str, datasets: Datasets, columns: Columns) -> Roles:
    roles = find_roles(name, list(datasets), columns)
    if len(roles.vectors["action"]) > 1:
        raise InputError(
            f"{name}'s actions have the parts {listed(roles.columns_of('action'))}, and HDF5 "
            "keeps no order. Choose them, in order, with --columns action=KEY,KEY."
        )
    return roles


def _series(path: str) -> tuple[str, str]:
    parent, _, own = path.rpartition("/")
    return parent, series_of(own)
