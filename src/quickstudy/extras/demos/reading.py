"""Read demonstrations from a file, a dataset, a folder of files or a list."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from quickstudy.core.columns import NumericColumns
from quickstudy.core.errors import InputError, warn
from quickstudy.core.files import decoded
from quickstudy.core.tables import NoHeader, TableText
from quickstudy.extras.demos import arrow_files
from quickstudy.extras.demos.episodes import (
    PICKLE_ADVICE,
    Demonstrations,
    Episode,
    SequenceGuess,
    SizeBudget,
    UnmarkedEpisode,
    checked,
    damage_reported,
    observation_bytes,
    require_alike,
    require_within_limit,
)
from quickstudy.extras.demos.hdf5_file import read_hdf5
from quickstudy.extras.demos.json_lines import is_json, read_json_lines
from quickstudy.extras.demos.npz_file import read_array_files, read_npz
from quickstudy.extras.demos.roles import (
    Columns,
    MissingRole,
    checked_columns,
    find_roles,
    has_roles,
    listed,
    natural_order,
    plain_name,
    require_only,
    series_of,
    stem,
)
from quickstudy.extras.demos.steps import split_episodes

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".npz", ".npy", ".hdf5", ".h5", ".parquet")
_DEEPEST = 3  # levels of folders that are searched
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_REFUSED_MAGIC = {
    rb"\x80[\x02-\x05]|\([dl]p0\n|[]}]q\x00": f"is a pickle. {PICKLE_ADVICE}",
    rb"\x93NUMPY": "is one bare array. Save named ones: numpy.savez(file, obs=..., actions=...)",
    rb"ARROW1": "is one table of a dataset. Give the dataset's folder, or save it as Parquet.",
}
_FORMATS = "Give Minari, HDF5, npz or Parquet, or else JSON Lines, CSV or TSV in UTF-8."

Reader = Callable[[Columns], Demonstrations]
Part = tuple[Demonstrations, Reader]  # a file's episodes, and its reader, for reordering columns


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
        return checked(Demonstrations("your list", "python", given))
    if not str(source).strip():
        raise InputError("The path of the demonstrations is empty. Name a file or a folder.")
    name, path, roles = str(source), Path(source).expanduser(), checked_columns(columns)
    try:
        read = _read_folder if path.is_dir() else _read_file
        return checked(_warn_of_left_out(read(name, path, roles, horizon)))
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from error


def read_in_sequence(
    source: str | os.PathLike[str] | Sequence[Episode],
    columns: Mapping[str, str | Sequence[str]] | None,
    horizon: int,
) -> Demonstrations:
    """Read for adapting, which needs the true order of the steps. A guess at it is refused,
    except that an unmarked table no longer than the horizon is one episode."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SequenceGuess)
        found = read_demonstrations(source, columns, horizon)
    are_short = all(len(each.actions) <= horizon for each in found.episodes)
    for each in caught:
        if each.category is SequenceGuess or (each.category is UnmarkedEpisode and not are_short):
            raise InputError(f"Adapting needs to know which step follows which. {each.message}")
        warnings.warn(each.message, stacklevel=2)
    return found


def _read_file(
    name: str, path: Path, columns: Columns, horizon: int | None, in_series: bool = False
) -> Demonstrations:
    """Pick the reader by content. `in_series` marks a numbered file, likely a single episode."""
    require_within_limit(name, path.stat().st_size)
    if not path.is_file():
        raise InputError(f"{name} is a pipe or a device. Save its content in a file.")
    with path.open("rb") as file:
        start = file.read(4096)
    for pattern, problem in _REFUSED_MAGIC.items():
        if re.match(pattern, start):
            raise InputError(f"{name} {problem}")
    if any(start.startswith(_HDF5_MAGIC, offset) for offset in (0, 512, 1024, 2048)):
        return read_hdf5(name, path, columns, horizon, in_series)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return read_npz(name, path, columns, in_series)
    if start.startswith(b"PAR1"):
        if path.parent.name.isdecimal() and (path.parent / "metadata.json").exists():
            raise InputError(f"{name} is one table of a Minari dataset. Give the dataset's folder.")
        return arrow_files.read_parquet(name, [path], columns)

    text = decoded(name, path.read_bytes(), _FORMATS)
    if not text or text.isspace():
        raise InputError(f"{name} is empty. Record some episodes first.")
    return (read_json_lines if is_json(text) else _read_csv)(name, text, columns)


def _read_csv(name: str, text: str, columns: Columns) -> Demonstrations:
    try:
        table = TableText(name, text, lambda names: has_roles(name, names, columns))
    except NoHeader as error:
        raise MissingRole(f"{error} For example: episode,obs_0,obs_1,action,reward") from None
    if [x.lower() for x in table.header.cells[:3]] == ["r", "l", "t"] and not columns:
        raise InputError(
            f"{name} is a Stable-Baselines monitor log. It has each episode's return, and no "
            "observations or actions. Record the steps themselves."
        )
    roles = find_roles(name, table.header.cells, columns)
    vectors = [x[0] for role in roles.vectors.values() for x in role.values() if len(x) == 1]
    episodes = split_episodes(NumericColumns(table, roles.names, vectors), roles)
    return Demonstrations(name, "csv", episodes, roles=roles)


def _read_folder(name: str, path: Path, columns: Columns, horizon: int | None) -> Demonstrations:
    for data in (path / "data", path):
        if (data / "main_data.hdf5").exists():
            found = _read_file(name, data / "main_data.hdf5", columns, horizon)
        elif (data / "metadata.json").exists() and any(data.glob("*/part-*")):
            require_only(name, columns, "obs")
            episodes = arrow_files.read_minari_tables(name, data, columns)
            found = Demonstrations(name, "minari", episodes, "obs" in columns)
        else:
            continue
        _require_all_episodes(found, data / "metadata.json")
        return found
    if (path / "state.json").exists() and any(path.glob("*.arrow")):
        require_only(name, columns)
        return Demonstrations(name, "imitation", arrow_files.read_imitation_tables(name, path))
    if (path / "checkpoints").is_dir():
        raise InputError(f"{name} is a run. Record its episodes with `quickstudy demos record`.")
    try:  # the folder's own files if they hold episodes, and otherwise its subfolders' files
        return _read_files(name, path, [path], columns, horizon)
    except MissingRole:
        if not (folders := _folders_below(name, path)):
            raise
    return _read_files(name, path, folders, columns, horizon)


def _require_all_episodes(found: Demonstrations, metadata: Path) -> None:
    """Check Minari's episode count. Other metadata is not used, since `env_spec` names code."""
    if metadata.is_file():
        with damage_reported(found.name, "Minari dataset"):
            require_within_limit(metadata, metadata.stat().st_size)
            total = json.loads(metadata.read_bytes()).get("total_episodes", 0)
            if total > len(found.episodes):
                raise ValueError(f"it has {len(found.episodes)} of its {total} episodes")


def _read_files(
    name: str, root: Path, folders: list[Path], columns: Columns, horizon: int | None
) -> Demonstrations:
    files = [file for folder in folders for file in _files_in(folder)]
    if not files:
        raise MissingRole(
            f"{name} is no Minari dataset, and has no {', '.join(_SUFFIXES)} files. Give the "
            "folder that holds them."
        )
    require_within_limit(name, sum(file.stat().st_size for file in files))
    tables = [file for file in files if file.suffix.lower() == ".parquet"]
    if tables and arrow_files.is_rllib_part(tables[0]):
        return arrow_files.read_parquet(name, tables, columns)

    parts: list[Demonstrations] = []
    skipped: list[Path] = []
    budget = SizeBudget(name)
    for folder in folders:
        own = str(Path(name, folder.relative_to(root)))
        for part, read in _read_each(own, folder, columns, horizon, skipped):
            part = checked(_warn_of_left_out(part))
            if parts:
                require_alike(part.name, part.episodes[0], parts[0].episodes[0])
                if order := _reordered_columns(part, parts[0]):
                    part = checked(read({**columns, **order}))
            parts.append(part)
            budget.add(observation_bytes(part.episodes))
    if names := list(dict.fromkeys(file.name for file in skipped)):
        warn(f"In {name}, {listed(names)} is left out, as it has no observations and actions.")
    formats = "+".join(sorted({part.format for part in parts}))
    episodes = [episode for part in parts for episode in part.episodes]
    return Demonstrations(name, formats, episodes, all(part.ordered for part in parts))


def _read_each(
    name: str, folder: Path, columns: Columns, horizon: int | None, skipped: list[Path]
) -> Iterator[Part]:
    """Read a folder's files. One without steps is skipped, unless named like one with steps."""
    files, series = _files_in(folder), set()
    problems: dict[Path, MissingRole] = {}
    for file in (x for x in files if x.suffix.lower() != ".npy"):
        in_series = bool(re.search(r"\d", folder.name + file.stem))
        read: Reader = partial(
            _read_file, str(Path(name, file.name)), file, horizon=horizon, in_series=in_series
        )
        try:
            yield read(columns), read
            series.add(series_of(file.name))
        except MissingRole as problem:
            problems[file] = problem
    arrays = [x for x in files if x.suffix.lower() in (".npy", ".npz")]
    if not series and len({series_of(x.name) for x in arrays}) > 1:
        read = partial(read_array_files, name, arrays)
        yield read(columns), read
        return
    if not series and not problems:
        raise MissingRole(
            f"{name} has only bare arrays. Save an episode's under their names: "
            "numpy.savez(file, obs=..., actions=...)"
        )
    for file, missing in problems.items():
        if not series or series_of(file.name) in series:
            raise missing
    skipped += problems


def _reordered_columns(part: Demonstrations, first: Demonstrations) -> Columns:
    """The --columns that puts `part` in the column order of `first`; empty if they agree."""
    order: dict[str, list[str]] = {}
    if part.roles is None or first.roles is None:
        return order
    for role in ("obs", "action"):
        if role == "obs" and "" not in first.roles.vectors[role]:
            continue  # named members need no order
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


def _files_in(folder: Path) -> list[Path]:
    return [x for x in _entries(folder) if x.suffix.lower() in _SUFFIXES and not x.is_dir()]


def _folders_below(name: str, folder: Path, depth: int = _DEEPEST) -> list[Path]:
    """The numbered folders with files, such as episode_3, also below a single unnumbered one."""
    inner = [x for x in _entries(folder) if x.is_dir()] if depth else []
    numbered = [x for x in inner if re.search(r"\d", x.name)] or inner
    found = {
        x: [x] if _files_in(x) else _folders_below(str(Path(name, x.name)), x, depth - 1)
        for x in numbered
    }
    filled = [x for x in numbered if found[x]]
    series = {series_of(x.name) for x in filled}
    if len(series) > 1:
        raise InputError(
            f"{name} has the folders {listed([x.name for x in filled])}, which are not numbered "
            "under one name. Give the one that holds the episodes."
        )
    for each in numbered:
        if not found[each] and series_of(each.name) in series:
            raise InputError(f"{Path(name, each.name)} has no episode in it. Mend or delete it.")
    return [each for below in found.values() for each in below]


def _entries(folder: Path) -> list[Path]:
    shown = (x for x in folder.iterdir() if not x.name.startswith((".", "~", "__MACOSX")))
    return sorted(shown, key=lambda x: natural_order(x.name))


def _warn_of_left_out(found: Demonstrations) -> Demonstrations:
    roles = found.roles
    if roles and (left_out := [x for x in roles.left_out if x not in roles.names]):
        warn(
            f"In {found.name}, {listed(left_out)} is not read as part of the observation or the "
            "action. To take it or to leave it, list their columns in order, as in "
            "--columns obs=NAME,NAME."
        )
    return found
