"""Read demonstrations from a file, a dataset, a folder of files or a list."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quickstudy.core.errors import InputError
from quickstudy.extras.demos import arrow_files
from quickstudy.extras.demos.episodes import (
    Demonstrations,
    Episode,
    SequenceGuess,
    UnmarkedEpisode,
    damage_reported,
    require_within_limit,
)
from quickstudy.extras.demos.folders import checked, read_file, read_folder_of_files
from quickstudy.extras.demos.roles import Columns, checked_columns, require_only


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
        read = _read_folder if path.is_dir() else read_file
        return checked(read(name, path, roles, horizon))
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from error


def read_in_sequence(
    source: str | os.PathLike[str] | Sequence[Episode],
    columns: Mapping[str, str | Sequence[str]] | None,
    horizon: int,
) -> Demonstrations:
    """For a use that takes each step as the outcome of the one before. A guess at that is refused,
    unless it is only that a table is one episode, and it is no longer than one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SequenceGuess)
        found = read_demonstrations(source, columns, horizon)
    are_short = all(len(each.actions) <= horizon for each in found.episodes)
    for each in caught:
        if each.category is SequenceGuess or (each.category is UnmarkedEpisode and not are_short):
            raise InputError(f"Adapting needs to know which step follows which. {each.message}")
        warnings.warn(each.message, stacklevel=2)
    return found


def _read_folder(name: str, path: Path, columns: Columns, horizon: int | None) -> Demonstrations:
    for data in (path / "data", path):
        if (data / "main_data.hdf5").exists():
            found = read_file(name, data / "main_data.hdf5", columns, horizon)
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

    return read_folder_of_files(name, path, columns, horizon)


def _require_all_episodes(found: Demonstrations, metadata: Path) -> None:
    """Nothing else is taken from the metadata: its `env_spec` names code."""
    if metadata.is_file():
        with damage_reported(found.name, "Minari dataset"):
            require_within_limit(metadata, metadata.stat().st_size)
            total = json.loads(metadata.read_bytes()).get("total_episodes", 0)
            if total > len(found.episodes):
                raise ValueError(f"it has {len(found.episodes)} of its {total} episodes")
