"""NumPy archives: imitation's, Stable-Baselines', OpenAI Baselines' and plain ones."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from quickstudy.core.errors import InputError
from quickstudy.data.demos.episodes import Episode
from quickstudy.data.demos.guards import PICKLE_ADVICE, damage_reported, require_within_limit
from quickstudy.data.demos.roles import Columns, Roles, find_roles
from quickstudy.data.demos.steps import ArrayTable, split_episodes

VERSION_KEY, VERSION = "quickstudy_format", 1


def read_npz(name: str, path: Path, columns: Columns) -> tuple[str, list[Episode]]:
    with damage_reported(name, "npz file"), zipfile.ZipFile(path) as archive:
        require_within_limit(name, sum(member.file_size for member in archive.infolist()))
        arrays = _Arrays(name, archive)
        if VERSION_KEY in arrays and arrays[VERSION_KEY] > VERSION:
            raise InputError(f"{name} is from a newer quickstudy. Upgrade quickstudy.")
        if {"obs", "acts", "indices"} <= arrays.keys():
            return "imitation", _imitation(name, arrays, columns)
        if len(arrays) == 1:
            arrays[next(iter(arrays))]  # often a pickled dict, which is then the thing to say
        roles = find_roles(name, list(arrays), columns)
        episodes = array_episodes(name, {key: arrays[key] for key in roles.names}, roles)
        if "episode_returns" in arrays and "episode_starts" in arrays:
            _require_returns(name, episodes, arrays["episode_returns"])
            return "stable-baselines", episodes
        return "baselines" if "ep_rets" in arrays else "npz", episodes


def array_episodes(name: str, arrays: dict[str, np.ndarray], roles: Roles) -> list[Episode]:
    """Of arrays [steps, ...] or [episodes, steps, ...]."""
    obs, actions = (arrays[next(iter(roles.vectors[x].values()))[0]] for x in ("obs", "action"))
    scalars = [arrays[column] for column in roles.scalars.values()]
    if scalars:
        stacked = scalars[0].ndim > 1 and scalars[0].shape[1] > 1
    else:
        stacked = min(obs.ndim - 1, actions.ndim) > 1 and obs.shape[1] - actions.shape[1] in (0, 1)
    if not stacked:
        return split_episodes(ArrayTable(name, arrays), roles)

    # An ending inside a row means that the first axis may be time, and the second environments.
    flags = [arrays[x] for role, x in roles.scalars.items() if role not in ("reward", "step")]
    if (
        any(x.ndim < 2 or x[:, 1:-1].any() for x in flags)
        or len(set(map(len, arrays.values()))) > 1
    ):
        raise InputError(
            f"{name}'s arrays have two leading axes, and are not one whole episode in each row. "
            "Join the episodes, without padding, into arrays of shape [steps, ...]."
        )
    own = Roles(roles.vectors, {**roles.scalars, "episode": ""})
    tables = (
        ArrayTable(
            f"{name}, episode {number}",
            {key: x[number] for key, x in arrays.items()} | {"": np.zeros(actions.shape[1])},
        )
        for number in range(len(actions))
    )
    return [episode for table in tables for episode in split_episodes(table, own)]


class _Arrays(Mapping[str, np.ndarray]):
    """Reads only the arrays that are asked for, so a pickle among the others does no harm."""

    def __init__(self, name: str, archive: zipfile.ZipFile) -> None:
        self._name, self._archive = name, archive
        names = archive.namelist()
        self._keys = [x.removesuffix(".npy") for x in names if x.endswith(".npy")]
        if any(x.endswith((".pkl", ".pth")) for x in names):
            raise InputError(f"{name} is a saved model or a PyTorch pickle. {PICKLE_ADVICE}")
        if "[Content_Types].xml" in names or "content.xml" in names:
            raise InputError(f"{name} is a spreadsheet. Save its sheet as CSV.")
        if not self._keys:
            raise InputError(f"{name} is a zip archive without arrays. Unpack it first.")

    def __getitem__(self, key: str) -> np.ndarray:
        with self._archive.open(key + ".npy") as file:
            old = npy.read_magic(file) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
                file
            )
            if dtype.hasobject:
                raise InputError(f"{self._name} holds {key} as a pickle. {PICKLE_ADVICE}")
            require_within_limit(self._name, math.prod(shape) * dtype.itemsize)
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _imitation(name: str, arrays: _Arrays, columns: Columns) -> list[Episode]:
    """Its `terminal` is also true at a time limit, so it says nothing."""
    read = {key: arrays[key] for key in ("obs", "acts", "rews") if key in arrays}
    cuts, steps = arrays["indices"].astype(np.int64), len(read["acts"])
    if (np.diff([0, *cuts, steps]) < 1).any():
        raise InputError(f"{name} is damaged: its indices do not rise within its {steps} steps.")
    read["episode"] = np.searchsorted(cuts, np.arange(steps), side="right")
    return split_episodes(ArrayTable(name, read), find_roles(name, list(read), columns))


def _require_returns(name: str, episodes: list[Episode], recorded: np.ndarray) -> None:
    returns = [each.rewards.sum() for each in episodes if each.rewards is not None]
    same_count = len(returns) == recorded.size
    if returns and not (same_count and np.allclose(returns, recorded.ravel(), 1e-3, 1e-3)):
        raise InputError(
            f"{name}'s episode_returns are not the sums of its rewards between its "
            "episode_starts, so one of them is wrong. Record it again, or delete episode_returns."
        )
