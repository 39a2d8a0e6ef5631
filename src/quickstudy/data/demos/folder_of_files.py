"""A folder of files, or of numbered folders, read as one dataset."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from quickstudy.core.errors import InputError, warn
from quickstudy.data.demos.checking import checked, require_alike
from quickstudy.data.demos.episodes import Demonstrations, members
from quickstudy.data.demos.folder_listing import SUFFIXES, files_in, folders_below, series_of
from quickstudy.data.demos.guards import require_within_limit
from quickstudy.data.demos.npz_file import read_array_files
from quickstudy.data.demos.parquet_file import is_rllib_part, read_parquet
from quickstudy.data.demos.roles import (
    Columns,
    MissingRole,
    listed,
    plain_name,
    stem,
)
from quickstudy.data.demos.single_file import read_file, with_left_out_named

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
