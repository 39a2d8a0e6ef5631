"""Recognize a file or a folder of demonstrations by its content, and read it."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, warn
from quickstudy.core.text_files import decoded, refuse_other_things
from quickstudy.data.demos import arrow_folders
from quickstudy.data.demos.csv_file import read_csv
from quickstudy.data.demos.episodes import Demonstrations, Episode, each_member, members, shapes_of
from quickstudy.data.demos.guards import PICKLE_ADVICE, damage_reported, require_within_limit
from quickstudy.data.demos.hdf5_file import read_hdf5
from quickstudy.data.demos.json_lines import is_json, read_json_lines
from quickstudy.data.demos.npz_file import read_npz
from quickstudy.data.demos.roles import (
    Columns,
    checked_columns,
    listed,
    natural_order,
    plain_name,
    require_only,
    stem,
)
from quickstudy.data.demos.tables import numeric

_HDF5 = b"\x89HDF\r\n\x1a\n"
_IN_FOLDERS = (".csv", ".tsv", ".jsonl", ".ndjson", ".npz", ".hdf5", ".h5")
_OTHER_THINGS = {
    (
        b"\x80\x02",
        b"\x80\x03",
        b"\x80\x04",
        b"\x80\x05",
        b"(dp0\n",
        b"(lp0\n",
        b"}q\x00",
        b"]q\x00",
    ): (f"is a pickle. {PICKLE_ADVICE}"),
    (b"\x93NUMPY",): "is one bare array. Save named ones: numpy.savez(file, obs=..., actions=...)",
    (
        b"PAR1",
        b"ARROW1",
    ): "is one table of a dataset. Give the dataset's folder, or save it as CSV.",
}


def read_episodes(
    path: str | os.PathLike[str], *, columns: Mapping[str, str | Sequence[str]] | None = None
) -> list[Episode]:
    """Read a file or a folder of demonstrations. `columns` gives your own names for its roles."""
    return read_demonstrations(path, columns).episodes


def read_demonstrations(
    source: str | os.PathLike[str] | Sequence[Episode],
    columns: Mapping[str, str | Sequence[str]] | None = None,
    horizon: int | None = None,
) -> Demonstrations:
    """`horizon` is the environment's, which a D4RL file may need."""
    if not isinstance(source, str | os.PathLike):
        given: list[Any] = list(source) if isinstance(source, Sequence) else [None]
        if not all(isinstance(each, Episode) for each in given):
            raise InputError("Give demonstrations as a path, or as a list of qs.Episode.")
        return _checked(Demonstrations("your list", "python", given))
    if not str(source).strip():
        raise InputError("The path of the demonstrations is empty. Name a file or a folder.")
    name, path, roles = str(source), Path(source).expanduser(), checked_columns(columns)
    try:
        read = _read_folder if path.is_dir() else _read_file
        return _checked(read(name, path, roles, horizon))
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from error


def _read_file(name: str, path: Path, columns: Columns, horizon: int | None) -> Demonstrations:
    found = _read_by_content(name, path, columns, horizon)
    if found.roles and (
        left_out := [x for x in found.roles.left_out if x not in found.roles.names]
    ):
        warn(
            f"In {name}, {listed(left_out)} is not read as part of the observation or the action. "
            "To take it or to leave it, list their columns in order, as in --columns obs=NAME,NAME."
        )
    return found


def _read_by_content(
    name: str, path: Path, columns: Columns, horizon: int | None
) -> Demonstrations:
    require_within_limit(name, path.stat().st_size)
    if not path.is_file():
        raise InputError(f"{name} is a pipe or a device. Save its content in a file.")
    with path.open("rb") as file:
        start = file.read(4096)
    refuse_other_things(name, start)
    for marks, verdict in _OTHER_THINGS.items():
        if start.startswith(marks):
            raise InputError(f"{name} {verdict}")
    if any(start.startswith(_HDF5, offset) for offset in (0, 512, 1024, 2048)):
        return read_hdf5(name, path, columns, horizon)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return read_npz(name, path, columns)

    content = decoded(path.read_bytes()).encode()
    if b"\0" in content:
        raise InputError(
            f"{name} is damaged, or in no format that quickstudy reads: Minari, HDF5, npz, "
            "JSON Lines, CSV or TSV."
        )
    if not content or content.isspace():
        raise InputError(f"{name} is empty. Record some episodes first.")
    if is_json(content):
        return read_json_lines(name, content.decode(), columns)
    return read_csv(name, content, columns)


def _read_folder(name: str, path: Path, columns: Columns, horizon: int | None) -> Demonstrations:
    for data in (path / "data", path):
        if (data / "main_data.hdf5").exists():
            found = _read_file(name, data / "main_data.hdf5", columns, horizon)
        elif (data / "metadata.json").exists() and any(data.glob("*/part-*")):
            require_only(name, columns, "obs")
            episodes = arrow_folders.read_minari_tables(name, data, columns)
            found = Demonstrations(name, "minari", episodes, "obs" in columns)
        else:
            continue
        _require_all_episodes(found, data / "metadata.json")
        return found
    if (path / "state.json").exists() and any(path.glob("*.arrow")):
        require_only(name, columns)
        return Demonstrations(name, "imitation", arrow_folders.read_imitation_tables(name, path))
    if (path / "checkpoints").is_dir():
        raise InputError(f"{name} is a run. Record its episodes with `quickstudy demos record`.")

    files = [x for x in path.iterdir() if x.suffix.lower() in _IN_FOLDERS and x.name[0] not in ".~"]
    if not files:
        raise InputError(
            f"{name} is no Minari dataset, and has no {', '.join(_IN_FOLDERS)} files. Give the "
            "folder that holds them."
        )
    require_within_limit(name, sum(file.stat().st_size for file in files))
    parts: list[Demonstrations] = []
    size = 0
    for file in sorted(files, key=natural_order):
        part = _checked(_read_file(str(Path(name, file.name)), file, columns, horizon))
        if parts:
            _require_alike(part.name, part.episodes[0], parts[0].episodes[0])
            if order := _order_of_first(part, parts[0]):
                part = _checked(_read_file(part.name, file, {**columns, **order}, horizon))
        parts.append(part)
        size += sum(x.nbytes for e in parts[-1].episodes for x in members(e.observations).values())
        require_within_limit(name, size)
    formats = "+".join(sorted({part.format for part in parts}))
    episodes = [episode for part in parts for episode in part.episodes]
    return Demonstrations(name, formats, episodes, all(part.ordered for part in parts))


def _order_of_first(part: Demonstrations, first: Demonstrations) -> Columns:
    """The columns of a folder's file that must be rearranged to match those of its first."""
    order: dict[str, list[str]] = {}
    if part.roles is None or first.roles is None:
        return order
    for role in ("obs", "action"):
        if role == "obs" and "" not in first.roles.vectors[role]:
            continue  # members stay apart, under their names
        own, usual = (each.columns_of(role) for each in (part.roles, first.roles))
        spelt, wanted = {plain_name(x): x for x in own}, list(map(plain_name, usual))
        if spelt.keys() == set(wanted):
            order |= {role: [spelt[x] for x in wanted]} if list(spelt) != wanted else {}
        elif any(len(set(map(stem, names))) > 1 for names in (own, usual)):
            warn(
                f"{part.name}'s {listed(own)} are matched by position with {first.name}'s "
                f"{listed(usual)}. Give them the same names."
            )
    return order


def _require_all_episodes(found: Demonstrations, metadata: Path) -> None:
    """Nothing else is taken from the metadata: its `env_spec` names code."""
    if metadata.is_file():
        with damage_reported(found.name, "Minari dataset"):
            require_within_limit(metadata, metadata.stat().st_size)
            total = json.loads(metadata.read_bytes()).get("total_episodes", 0)
            if total > len(found.episodes):
                raise ValueError(f"it has {len(found.episodes)} of its {total} episodes")


def _checked(found: Demonstrations) -> Demonstrations:
    if not found.episodes:
        raise InputError(f"{found.name} has no episodes. Record some first.")
    episodes = []
    for number, episode in enumerate(found.episodes):
        name = f"{found.name}, episode {number}"
        episodes.append(_checked_episode(name, episode))
        _require_alike(name, episodes[-1], episodes[0])
    return found._replace(episodes=episodes)


def _checked_episode(name: str, episode: Episode) -> Episode:
    def checked(what: str, values: object, *lengths: int) -> np.ndarray:
        try:
            array = numeric(f"{name}: {what}", np.asarray(values))
        except InputError:
            raise
        except ValueError:
            raise InputError(f"{name}: the rows of {what} differ in width.") from None
        if not array.size or (lengths and len(array) not in lengths):
            wanted = f"{lengths[0]} actions, and " if lengths else ""
            raise InputError(f"{name} has {wanted}{what} of shape {array.shape}. Drop or mend it.")
        if not np.isfinite(array).all():
            step = np.argwhere(~np.isfinite(array))[0, 0]
            raise InputError(f"{name} has NaN or infinity in {what}, at step {step}. Mend it.")
        return array

    actions, rewards = checked("actions", episode.actions), episode.rewards
    steps = len(actions)
    obs = each_member(lambda x: checked("observations", x, steps, steps + 1), episode.observations)
    if len(set(map(len, members(obs).values()))) != 1:
        raise InputError(f"{name} has no observations, or their parts differ in length.")
    if rewards is not None:
        rewards = checked("rewards", checked("rewards", rewards, steps).reshape(-1), steps)
    return Episode(obs, actions, rewards, episode.terminated)


def _require_alike(name: str, episode: Episode, first: Episode) -> None:
    shapes, usual = (
        (shapes_of(each.observations), each.actions.shape[1:]) for each in (episode, first)
    )
    if shapes != usual:
        found, wanted = (f"{obs.get('', obs)} and {action}" for obs, action in (shapes, usual))
        raise InputError(
            f"{name} has observations and actions of shapes {found}, but the first episode has "
            f"{wanted}. Keep the recordings of one environment together."
        )
