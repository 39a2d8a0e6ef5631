"""A folder of files, or of numbered folders, read as one dataset."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from quickstudy.core.errors import InputError, warn
from quickstudy.core.files import decoded, refuse_other_things
from quickstudy.extras.demos.arrow_files import is_rllib_part, read_parquet
from quickstudy.extras.demos.csv_file import read_csv
from quickstudy.extras.demos.episodes import (
    PICKLE_ADVICE,
    SUFFIXES,
    Demonstrations,
    Episode,
    each_member,
    files_in,
    folders_below,
    members,
    on_task,
    require_within_limit,
    series_of,
    shapes_of,
    task_of,
)
from quickstudy.extras.demos.hdf5_file import read_hdf5
from quickstudy.extras.demos.json_lines import is_json, read_json_lines
from quickstudy.extras.demos.npz_file import read_array_files, read_npz
from quickstudy.extras.demos.roles import Columns, MissingRole, listed, plain_name, stem
from quickstudy.extras.demos.steps import numeric

# What every episode must be, whichever format held it.


def checked(found: Demonstrations) -> Demonstrations:
    if not found.episodes:
        raise InputError(f"{found.name} has no episodes. Record some first.")
    episodes = []
    for number, episode in enumerate(found.episodes):
        name = f"{found.name}, episode {number}"
        episodes.append(_checked_episode(name, episode))
        require_alike(name, episodes[-1], episodes[0])
    return found._replace(episodes=episodes)


def _checked_episode(name: str, episode: Episode) -> Episode:
    def numbers(what: str, values: object, *lengths: int) -> np.ndarray:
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

    actions, rewards = numbers("actions", episode.actions), episode.rewards
    steps = len(actions)
    obs = each_member(lambda x: numbers("observations", x, steps, steps + 1), episode.observations)
    if len(set(map(len, members(obs).values()))) != 1:
        raise InputError(f"{name} has no observations, or their parts differ in length.")
    if rewards is not None:
        rewards = numbers("rewards", numbers("rewards", rewards, steps).reshape(-1), steps)
    return on_task(Episode(obs, actions, rewards, episode.terminated), task_of(episode))


def require_alike(name: str, episode: Episode, first: Episode) -> None:
    shapes, usual = (
        (shapes_of(each.observations), each.actions.shape[1:]) for each in (episode, first)
    )
    if shapes != usual:
        found, wanted = (f"{obs.get('', obs)} and {action}" for obs, action in (shapes, usual))
        raise InputError(
            f"{name} has observations and actions of shapes {found}, but the first episode has "
            f"{wanted}. Keep the recordings of one environment together."
        )


# Recognize one file of demonstrations by its content, and read it.

_HDF5 = b"\x89HDF\r\n\x1a\n"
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
    (b"ARROW1",): "is one table of a dataset. Give the dataset's folder, or save it as Parquet.",
}


def read_file(
    name: str, path: Path, columns: Columns, horizon: int | None, alone: bool = False
) -> Demonstrations:
    """`alone` says that it is one of a numbered series, and so may well be one episode."""
    return with_left_out_named(_read_by_content(name, path, columns, horizon, alone))


def with_left_out_named(found: Demonstrations) -> Demonstrations:
    if found.roles and (
        left_out := [x for x in found.roles.left_out if x not in found.roles.names]
    ):
        warn(
            f"In {found.name}, {listed(left_out)} is not read as part of the observation or the "
            "action. To take it or to leave it, list their columns in order, as in "
            "--columns obs=NAME,NAME."
        )
    return found


def _read_by_content(
    name: str, path: Path, columns: Columns, horizon: int | None, alone: bool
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
        return read_hdf5(name, path, columns, horizon, alone)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return read_npz(name, path, columns, alone)
    if start.startswith(b"PAR1"):
        if path.parent.name.isdecimal() and (path.parent / "metadata.json").exists():
            raise InputError(f"{name} is one table of a Minari dataset. Give the dataset's folder.")
        return read_parquet(name, [path], columns)

    content = decoded(path.read_bytes()).encode()
    if b"\0" in content:
        raise InputError(
            f"{name} is damaged, or in no format that quickstudy reads: Minari, HDF5, npz, "
            "Parquet, JSON Lines, CSV or TSV."
        )
    if not content or content.isspace():
        raise InputError(f"{name} is empty. Record some episodes first.")
    if is_json(content):
        return read_json_lines(name, content.decode(), columns)
    return read_csv(name, content, columns)


# A folder of files, or of numbered folders, read as one dataset.

Reader = Callable[[Columns], Demonstrations]
Part = tuple[Demonstrations, Reader]  # with the way to read it again, in another order


def read_folder_of_files(
    name: str, path: Path, columns: Columns, horizon: int | None
) -> Demonstrations:
    """Its own files if they hold episodes, and otherwise those of the folders in it."""
    try:
        return _gathered(name, path, [path], columns, horizon)
    except MissingRole:
        if not (folders := folders_below(name, path)):
            raise
    return _gathered(name, path, folders, columns, horizon)


def _gathered(
    name: str, root: Path, folders: list[Path], columns: Columns, horizon: int | None
) -> Demonstrations:
    files = [file for folder in folders for file in files_in(folder)]
    if not files:
        raise MissingRole(
            f"{name} is no Minari dataset, and has no {', '.join(SUFFIXES)} files. Give the "
            "folder that holds them."
        )
    require_within_limit(name, sum(file.stat().st_size for file in files))
    tables = [file for file in files if file.suffix.lower() == ".parquet"]
    if tables and is_rllib_part(tables[0]):
        return with_left_out_named(read_parquet(name, tables, columns))

    parts: list[Demonstrations] = []
    passed_over: list[Path] = []
    size = 0
    for folder in folders:
        own = str(Path(name, folder.relative_to(root)))
        for part, read in _parts(own, folder, columns, horizon, passed_over):
            if parts:
                require_alike(part.name, part.episodes[0], parts[0].episodes[0])
                if order := _order_of_first(part, parts[0]):
                    part = checked(read({**columns, **order}))
            parts.append(part)
            size += sum(x.nbytes for e in part.episodes for x in members(e.observations).values())
            require_within_limit(name, size)
    if names := list(dict.fromkeys(file.name for file in passed_over)):
        warn(f"In {name}, {listed(names)} is left out, as it has no observations and actions.")
    formats = "+".join(sorted({part.format for part in parts}))
    episodes = [episode for part in parts for episode in part.episodes]
    return Demonstrations(name, formats, episodes, all(part.ordered for part in parts))


def _parts(
    name: str, folder: Path, columns: Columns, horizon: int | None, passed_over: list[Path]
) -> Iterator[Part]:
    """A file without steps is passed over, unless it is named like one that has them."""
    files, series = files_in(folder), set()
    problems: dict[Path, MissingRole] = {}
    for file in (x for x in files if x.suffix.lower() != ".npy"):
        alone = bool(re.search(r"\d", folder.name + file.stem))
        read: Reader = partial(
            read_file, str(Path(name, file.name)), file, horizon=horizon, alone=alone
        )
        try:
            yield checked(read(columns)), read
            series.add(series_of(file.name))
        except MissingRole as problem:
            problems[file] = problem
    arrays = [x for x in files if x.suffix.lower() in (".npy", ".npz")]
    if not series and len({series_of(x.name) for x in arrays}) > 1:
        read = partial(read_array_files, name, arrays)
        yield checked(with_left_out_named(read(columns))), read
        return
    if not series and not problems:
        raise MissingRole(
            f"{name} has only bare arrays. Save an episode's under their names: "
            "numpy.savez(file, obs=..., actions=...)"
        )
    for file, missing in problems.items():
        if not series or series_of(file.name) in series:
            raise missing
    passed_over += problems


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
            raise InputError(
                f"{part.name} has the columns {listed(own)}, and {first.name} has "
                f"{listed(usual)}, so they cannot be matched. Give them the same names."
            )
    return order
