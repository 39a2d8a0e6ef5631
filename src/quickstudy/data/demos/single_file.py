"""Recognize one file of demonstrations by its content, and read it."""

from pathlib import Path

from quickstudy.core.errors import InputError, warn
from quickstudy.core.text_files import decoded, refuse_other_things
from quickstudy.data.demos.csv_file import read_csv
from quickstudy.data.demos.episodes import Demonstrations
from quickstudy.data.demos.guards import PICKLE_ADVICE, require_within_limit
from quickstudy.data.demos.hdf5_file import read_hdf5
from quickstudy.data.demos.json_lines import is_json, read_json_lines
from quickstudy.data.demos.npz_file import read_npz
from quickstudy.data.demos.parquet_file import read_parquet
from quickstudy.data.demos.roles import (
    Columns,
    listed,
)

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
