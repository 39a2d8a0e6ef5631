"""NumPy archives: imitation's, Stable-Baselines', OpenAI Baselines' and plain ones."""

import contextlib
import math
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from quickstudy.core.errors import InputError
from quickstudy.core.files import SPREADSHEET
from quickstudy.extras.demos.episodes import (
    PICKLE_ADVICE,
    Demonstrations,
    Episode,
    SizeBudget,
    damage_reported,
    guess,
    numeric,
    require_within_limit,
)
from quickstudy.extras.demos.roles import ENDINGS, Columns, Roles, find_roles
from quickstudy.extras.demos.steps import ArrayTable, split_episodes

VERSION_KEY, VERSION = "quickstudy_format", 1

Loaders = dict[str, Callable[[], np.ndarray]]


def read_npz(name: str, path: Path, columns: Columns, in_series: bool = False) -> Demonstrations:
    """`in_series` makes the file one episode, unless it marks episodes itself."""
    with damage_reported(name, "npz file"), zipfile.ZipFile(path) as archive:
        require_within_limit(name, sum(member.file_size for member in archive.infolist()))
        arrays = _loaders(name, archive)
        if VERSION_KEY in arrays and arrays[VERSION_KEY]() > VERSION:
            raise InputError(f"{name} is from a newer quickstudy. Upgrade quickstudy.")
        if {"obs", "acts", "indices"} <= arrays.keys():
            return Demonstrations(name, "imitation", _imitation(name, arrays, columns))
        if len(arrays) == 1:
            arrays[next(iter(arrays))]()  # often a pickled dict, which gets a clearer refusal
        roles = find_roles(name, list(arrays), columns)
        loaded = {key: arrays[key]() for key in roles.names}
        episodes = array_episodes(name, loaded, roles, in_series)
        kind = "baselines" if "ep_rets" in arrays else "npz"
        if "episode_returns" in arrays and "episode_starts" in arrays:
            _require_returns(name, episodes, arrays["episode_returns"]())
            kind = "stable-baselines"
        return Demonstrations(name, kind, episodes, roles=roles)


def read_array_files(name: str, files: list[Path], columns: Columns) -> Demonstrations:
    """An episode whose arrays are spread over files, such as obs.npy and actions.npy."""
    with damage_reported(name, "array file"), contextlib.ExitStack() as stack:
        loaders: Loaders = {}
        for file in files:
            if file.suffix.lower() == ".npy":
                loaders[file.stem] = partial(_array, name, file.stem, partial(file.open, "rb"))
            else:
                own = _loaders(name, stack.enter_context(zipfile.ZipFile(file)))
                for key in own:
                    is_nameless = len(own) == 1 and key in ("arr_0", "data")
                    if (known_as := file.stem if is_nameless else key) in loaders:
                        known_as = f"{file.name}:{key}"
                    loaders[known_as] = own[key]
        roles, arrays, budget = find_roles(name, list(loaders), columns), {}, SizeBudget(name)
        for key in roles.names:
            arrays[key] = loaders[key]()
            budget.add(arrays[key].nbytes)
        return Demonstrations(name, "npz", array_episodes(name, arrays, roles, True), roles=roles)


def per_step_arrays(
    arrays: dict[str, np.ndarray], roles: Roles
) -> tuple[dict[str, np.ndarray], Roles]:
    """Put an episode's single ending flag on its last step, and drop its single id or time."""
    steps = np.shape(arrays[roles.columns_of("action")[0]])[:1] or (1,)
    arrays, scalars = dict(arrays), dict(roles.scalars)
    for role, key in roles.scalars.items():
        if role in ENDINGS and arrays[key].size == 1 and arrays[key].dtype.kind in "biuf":
            arrays[key] = arrays[key].item() * (np.arange(steps[0]) == steps[0] - 1)
        elif role in ("episode", "env", "step") and arrays[key].size == 1:
            del scalars[role], arrays[key]
    return arrays, roles._replace(scalars=scalars)


def array_episodes(
    name: str, arrays: dict[str, np.ndarray], roles: Roles, in_series: bool = False
) -> list[Episode]:
    """The episodes in arrays [steps, ...] or [episodes, steps, ...]."""
    arrays, roles = per_step_arrays(arrays, roles)
    obs, actions = (arrays[roles.columns_of(x)[0]] for x in ("obs", "action"))
    scalars = [arrays[column] for column in roles.scalars.values()]
    if scalars:
        stacked = scalars[0].ndim > 1 and scalars[0].shape[1] > 1
    else:
        stacked = min(obs.ndim - 1, actions.ndim) > 1 and obs.shape[1] - actions.shape[1] in (0, 1)
    if not stacked:
        as_one = in_series and roles.scalars.keys() <= {"reward"}
        return split_episodes(ArrayTable(name, arrays), roles, as_one=as_one)

    _require_episode_in_each_row(name, arrays, roles)
    tables = (
        ArrayTable(f"{name}, episode {number}", {key: x[number] for key, x in arrays.items()})
        for number in range(len(actions))
    )
    return [episode for table in tables for episode in split_episodes(table, roles, as_one=True)]


def _require_episode_in_each_row(name: str, arrays: dict[str, np.ndarray], roles: Roles) -> None:
    """Tell arrays of [episodes, steps, ...] from those of [steps, environments, ...]."""
    obs, actions = (arrays[roles.columns_of(role)[0]] for role in ("obs", "action"))
    advice = "Join the episodes, without padding, into arrays of shape [steps, ...]."
    refusal = InputError(
        f"{name}'s arrays have two leading axes, and are not one whole episode in each row. "
        + advice
    )
    if any(x.ndim < 2 or not x.size or len(x) != len(actions) for x in arrays.values()):
        raise refusal
    # Axis 1 is time if it has a final observation or a clock, or under OpenAI Baselines' name.
    is_time = obs.shape[1] > actions.shape[1] or roles.columns_of("action") == ["acs"]
    ended = np.zeros(len(actions), bool)
    for role, key in roles.scalars.items():
        values = arrays[key]
        if role in ("episode", "env", "task"):
            misplaced = values != values[:, :1]
        elif role == "step":
            misplaced, is_time = numeric(f"{name}'s {key}", values)[:, 1:] <= values[:, :-1], True
        elif role != "reward":
            flags = numeric(f"{name}'s {key}", values).reshape(*values.shape[:2], -1)[..., 0] != 0
            misplaced = flags[:, 1:] if role == "first" else flags[:, :-1]
            ended |= flags[:, 0 if role == "first" else -1]
        if role != "reward" and misplaced.any():
            raise refusal
    if not ended.all() and _are_padded(obs, actions):
        raise refusal
    if not is_time and not ended.all() and "episode" not in roles.chosen:
        guess(
            f"{name} is read as {len(actions)} episodes of {actions.shape[1]} steps, though no "
            f"flag ends each. That is wrong if its axes are [steps, environments]. {advice} If it "
            "is right, give --columns episode=none."
        )


def _are_padded(obs: np.ndarray, actions: np.ndarray) -> bool:
    """Whether some episodes end in two steps of zeros, which real readings never do."""
    is_used = [(x[:, -2:] != 0).reshape(len(x), -1).any(axis=1) for x in (obs, actions)]
    has_fractions = obs.dtype.kind == "f" and (obs != obs.round()).any()
    return bool(has_fractions and not (is_used[0] | is_used[1]).all())


def _loaders(name: str, archive: zipfile.ZipFile) -> Loaders:
    """A loader for each array. Only those with a role are read, so a pickle beside them is safe."""
    names = archive.namelist()
    if any(x.endswith((".pkl", ".pth")) for x in names):
        raise InputError(f"{name} is a saved model or a PyTorch pickle. {PICKLE_ADVICE}")
    if "[Content_Types].xml" in names or "content.xml" in names:
        raise InputError(f"{name} {SPREADSHEET}")
    if not (keys := [x.removesuffix(".npy") for x in names if x.endswith(".npy")]):
        raise InputError(f"{name} is a zip archive without arrays. Unpack it first.")
    return {key: partial(_array, name, key, partial(archive.open, f"{key}.npy")) for key in keys}


def _array(name: str, key: str, opened: Callable[[], IO[Any]]) -> np.ndarray:
    with opened() as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise InputError(f"{name} holds {key} as a pickle. {PICKLE_ADVICE}")
        require_within_limit(name, math.prod(shape) * dtype.itemsize)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _imitation(name: str, arrays: Loaders, columns: Columns) -> list[Episode]:
    """The imitation library's `terminal` is also true at a time limit, so it is not read."""
    read: dict[str, Any] = {key: arrays[key]() for key in ("obs", "acts", "rews") if key in arrays}
    cuts, steps = arrays["indices"]().astype(np.int64), len(read["acts"])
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
