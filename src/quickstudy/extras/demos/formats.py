"""Recognize the format of one file of demonstrations by its content, and read it."""

import re
from pathlib import Path

from quickstudy.core.columns import NumericColumns
from quickstudy.core.errors import InputError
from quickstudy.core.files import decoded
from quickstudy.core.tables import NoHeader, TableText
from quickstudy.extras.demos.arrow_files import read_parquet
from quickstudy.extras.demos.episodes import (
    PICKLE_ADVICE,
    Demonstrations,
    require_within_limit,
)
from quickstudy.extras.demos.hdf5_file import read_hdf5
from quickstudy.extras.demos.json_lines import is_json, read_json_lines
from quickstudy.extras.demos.npz_file import read_npz
from quickstudy.extras.demos.roles import (
    Columns,
    MissingRole,
    find_roles,
    has_roles,
)
from quickstudy.extras.demos.steps import split_episodes

_HDF5 = b"\x89HDF\r\n\x1a\n"
_UNREAD = {
    rb"\x80[\x02-\x05]|\([dl]p0\n|[]}]q\x00": f"is a pickle. {PICKLE_ADVICE}",
    rb"\x93NUMPY": "is one bare array. Save named ones: numpy.savez(file, obs=..., actions=...)",
    rb"ARROW1": "is one table of a dataset. Give the dataset's folder, or save it as Parquet.",
}
_FORMATS = "Give Minari, HDF5, npz or Parquet, or else JSON Lines, CSV or TSV in UTF-8."


def read_file(
    name: str, path: Path, columns: Columns, horizon: int | None, alone: bool = False
) -> Demonstrations:
    """`alone` says that the file is one of a numbered series, and so may well be one episode."""
    require_within_limit(name, path.stat().st_size)
    if not path.is_file():
        raise InputError(f"{name} is a pipe or a device. Save its content in a file.")
    with path.open("rb") as file:
        start = file.read(4096)
    for pattern, problem in _UNREAD.items():
        if re.match(pattern, start):
            raise InputError(f"{name} {problem}")
    if any(start.startswith(_HDF5, offset) for offset in (0, 512, 1024, 2048)):
        return read_hdf5(name, path, columns, horizon, alone)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return read_npz(name, path, columns, alone)
    if start.startswith(b"PAR1"):
        if path.parent.name.isdecimal() and (path.parent / "metadata.json").exists():
            raise InputError(f"{name} is one table of a Minari dataset. Give the dataset's folder.")
        return read_parquet(name, [path], columns)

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
