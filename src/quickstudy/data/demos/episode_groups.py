"""HDF5 with a group for each episode, under any numbered name."""

import re
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.data.demos.episodes import Demonstrations, Episode
from quickstudy.data.demos.folder_listing import series_of
from quickstudy.data.demos.guards import guess
from quickstudy.data.demos.npz_file import for_each_step
from quickstudy.data.demos.roles import (
    ENDINGS,
    Columns,
    MissingRole,
    Roles,
    find_roles,
    listed,
    natural_order,
)
from quickstudy.data.demos.steps import split_episodes
from quickstudy.data.demos.tables import ArrayTable

Datasets = dict[str, Any]  # by path, not yet read

_DEEPEST = 4


def episode_groups(name: str, datasets: Datasets, columns: Columns) -> dict[str, Datasets]:
    """The outermost that have observations and actions, and the rest of their series."""
    if _has_steps(name, datasets, columns):
        return {}
    largest: dict[str, Datasets] = {}
    for depth in range(1, _DEEPEST + 1):
        groups: dict[str, Datasets] = {}
        for path, dataset in datasets.items():
            *above, rest = path.split("/", depth)
            if len(above) == depth:
                groups.setdefault("/".join(above), {})[rest] = dataset
        keys = sorted(groups, key=natural_order)
        numbered = {x: groups[x] for x in keys if re.search(r"\d[^/]*$", x)}
        if any(_has_steps(name, group, columns) for group in numbered.values()):
            series = {_series(x) for x in keys if _has_steps(name, groups[x], columns)}
            return {x: groups[x] for x in keys if _series(x) in series}
        largest = max(largest, numbered, key=len)
    # Their own names are then the ones to show, unless they are parts of something else.
    return largest if 2 * sum(map(len, largest.values())) > len(datasets) else {}


def _episode(name: str, datasets: Datasets, columns: Columns) -> tuple[Episode, bool]:
    """With it, whether a flag rises and falls again before its end."""
    roles = hdf5_roles(name, datasets, columns)
    arrays, roles = for_each_step({x: np.asarray(datasets[x][()]) for x in roles.names}, roles)
    early = False
    for key in (roles.scalars[role] for role in ENDINGS if role in roles.scalars):
        flags = ArrayTable(name, arrays).numbers(key).reshape(-1)
        early |= bool(flags[:-1][flags[1:] == 0].any())
        arrays[key] = flags * (np.arange(len(flags)) == len(flags) - 1)
    kept = {role: x for role, x in roles.scalars.items() if role in ("reward", "task", *ENDINGS)}
    arrays[""] = np.zeros(np.shape(arrays[roles.columns_of("action")[0]])[:1])
    own = roles._replace(scalars=kept | {"episode": ""})
    return split_episodes(ArrayTable(name, arrays), own)[0], early


def read_groups(name: str, groups: dict[str, Datasets], columns: Columns) -> Demonstrations:
    read = {key: _episode(f"{name}, {key}", x, columns) for key, x in groups.items()}
    early = [key for key, (_, is_early) in read.items() if is_early]
    if early and "episode" not in columns:
        guess(
            f"In {name}, a flag ends {listed(early)} before the last step, as one for success "
            "may. Each group is read as one episode; if it holds more, give each its own. If "
            "not, give --columns episode=none."
        )
    roles = hdf5_roles(name, next(iter(groups.values())), columns)
    return Demonstrations(name, "hdf5", [x for x, _ in read.values()], "obs" in columns, roles)


def hdf5_roles(name: str, datasets: Datasets, columns: Columns) -> Roles:
    roles = find_roles(name, list(datasets), columns)
    if len(roles.vectors["action"]) > 1:
        raise InputError(
            f"{name}'s actions have the parts {listed(roles.columns_of('action'))}, and HDF5 "
            "keeps no order. Choose them, in order, with --columns action=KEY,KEY."
        )
    return roles


def _has_steps(name: str, datasets: Datasets, columns: Columns) -> bool:
    try:
        find_roles(name, list(datasets), columns)
    except MissingRole:
        return False
    return True


def _series(path: str) -> tuple[str, str]:
    parent, _, own = path.rpartition("/")
    return parent, series_of(own)
