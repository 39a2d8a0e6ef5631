"""Arrow and Parquet: the datasets of Minari, imitation and RLlib, and plain tables of steps."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from quickstudy.core.errors import InputError
from quickstudy.extras.demos.episodes import Demonstrations, Episode, SizeBudget, damage_reported
from quickstudy.extras.demos.hdf5_file import MINARI_KEYS, minari_episode
from quickstudy.extras.demos.rllib import PICKLE_REFUSAL, Unpacker, is_packed, rllib_episodes
from quickstudy.extras.demos.roles import Columns, find_roles, natural_order
from quickstudy.extras.demos.steps import ArrayTable, split_episodes

_LZ4_AND_ZSTD_MAGIC = (0x184D2204, 0xFD2FB528)
_EPISODE_SCHEMA = ["item"]  # Ray's name for the one column of RLlib's serialized episodes


def read_minari_tables(name: str, data: Path, columns: Columns) -> list[Episode]:
    """Each episode has a folder and a table, whose last row is padding but for the observation."""
    files = [x for x in data.glob("*/part-*") if x.parent.name.isdecimal()]
    files.sort(key=natural_order)
    episodes, images = [], SizeBudget(name)
    with damage_reported(name, "Minari dataset"):
        for file, table in zip(files, _read_tables(name, files), strict=True):
            own, arrays = table.select(MINARI_KEYS), {}
            for path, (_, values) in _leaves(own.schema, own.columns):
                is_list = pa.types.is_fixed_size_list(values.type)
                array = (values.flatten() if is_list else values).to_numpy(zero_copy_only=False)
                array = array.reshape(len(values), -1) if is_list else array
                arrays[path] = array if path.startswith("observations") else array[:-1]
            place = f"{name}, episode {file.parent.name}"
            episodes.append(minari_episode(place, arrays, columns, images))
    return episodes


def read_imitation_tables(name: str, folder: Path) -> list[Episode]:
    """Each row is an episode. The `infos` column holds pickles in JSON, and is not read."""
    episodes = []
    with damage_reported(name, "imitation dataset"):
        for table in _read_tables(name, sorted(folder.glob("*.arrow"), key=natural_order)):
            wanted = [x for x in ("obs", "acts", "rews") if x in table.schema.names]
            for row in table.select(wanted).to_pylist():
                rewards = np.array(row["rews"]) if "rews" in row else None
                episodes.append(Episode(np.array(row["obs"]), np.array(row["acts"]), rewards))
    return episodes


def _read_tables(name: str, files: list[Path]) -> Iterator[Any]:
    budget = SizeBudget(name)
    for file in files:
        with file.open("rb") as stream:
            start = stream.read(6)
        if start.startswith(b"PAR1"):
            parquet = pyarrow.parquet.ParquetFile(file)
            groups = map(parquet.metadata.row_group, range(parquet.metadata.num_row_groups))
            values = (x.column(i).num_values for x in groups for i in range(x.num_columns))
            budget.add(max(8 * sum(values), file.stat().st_size))
            yield parquet.read()
        else:
            budget.add(file.stat().st_size)
            budget.add(_unpacked_bytes(content := file.read_bytes()))
            reader = pa.ipc.open_file if start == b"ARROW1" else pa.ipc.open_stream
            yield reader(pa.py_buffer(content)).read_all()


def _unpacked_bytes(content: bytes) -> float:
    """Arrow aligns a compressed buffer to 8 bytes, and puts its unpacked length before it."""
    words = np.frombuffer(content, "<u8", len(content) // 8)
    lengths = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _LZ4_AND_ZSTD_MAGIC)]
    return float(lengths[lengths < 2**44].sum())  # larger values are data that resembles the magic


def is_rllib_part(path: Path) -> bool:
    """Whether RLlib wrote this Parquet file, so that its episodes may continue in the next."""
    try:
        names = pyarrow.parquet.read_schema(path).names
    except (pa.ArrowException, ValueError):
        return False  # read_file reports the damage
    return "eps_id" in names or names == _EPISODE_SCHEMA


def read_parquet(name: str, files: list[Path], columns: Columns) -> Demonstrations:
    with damage_reported(name, "Parquet file"):
        tables = [table for table in _read_tables(name, files) if table.num_rows]
        if not tables:
            return Demonstrations(name, "parquet", [])
        if tables[0].schema.names == _EPISODE_SCHEMA:
            if _is_pickled(tables[0].schema.field(0)):
                raise InputError(
                    f"{name} holds its episodes as pickles. Loading one can run any code, so "
                    "quickstudy never does. Have RLlib record with output_write_episodes=False."
                )
            rows = (row for table in tables for row in table[0].to_pylist())
            episodes = rllib_episodes(name, rows, columns)
            return Demonstrations(name, "rllib", episodes, "obs" in columns)

        parts = [dict(_leaves(table.schema, table.columns)) for table in tables]
        roles, unpacker = find_roles(name, list(parts[0]), columns), Unpacker(name)
        _require_one_agent(name, parts)
        arrays = {
            key: np.concatenate([_array(f"{name}'s {key}", *x[key], unpacker) for x in parts])
            for key in roles.names
        }
    episodes = split_episodes(ArrayTable(name, arrays, has_blanks=True), roles)
    return Demonstrations(name, "rllib" if "eps_id" in arrays else "parquet", episodes, roles=roles)


def _leaves(fields: Any, columns: Any, path: str = "") -> Iterator[tuple[str, tuple[Any, Any]]]:
    for field, column in zip(fields, columns, strict=True):
        values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        values = getattr(values, "storage", values)
        if pa.types.is_struct(values.type):
            yield from _leaves(values.type, values.flatten(), f"{path}{field.name}/")
        else:
            yield path + field.name, (field, values)


def _is_pickled(field: Any) -> bool:
    return "pickled" in f"{field.type} {(field.metadata or {}).get(b'ARROW:extension:name')}"


def _require_one_agent(name: str, parts: list[dict[str, tuple[Any, Any]]]) -> None:
    agents = {x for part in parts if "agent_id" in part for x in part["agent_id"][1].to_pylist()}
    if len(agents) > 1:
        raise InputError(f"{name} has steps of several agents. Keep the rows of one agent_id.")


def _array(what: str, field: Any, values: Any, unpacker: Unpacker) -> np.ndarray:
    """[rows, ...], with NaN for a row that is null."""
    if _is_pickled(field):
        raise InputError(f"{what} {PICKLE_REFUSAL}")
    if is_packed(values[0].as_py()):
        return np.stack([unpacker.array(text) for text in values.to_pylist()])
    if not pa.types.is_nested(values.type):
        if pa.types.is_boolean(values.type):
            values = values.cast(pa.int8())
        if pa.types.is_temporal(values.type):
            values = values.cast(pa.int64())
        array = values.to_numpy(zero_copy_only=False)
        return array.astype(str) if array.dtype == object else array
    filled = np.asarray(values.is_valid())
    widths = pc.list_value_length(values).drop_null().to_numpy()
    if (odd := widths != widths[:1]).any():
        row = np.flatnonzero(filled)[odd.argmax()]
        raise InputError(f"{what} changes its width at row {row}. Give a row for each step.")
    items = _array(what, field, values.flatten(), unpacker)
    rows = items.reshape(len(widths), -1, *items.shape[1:])
    if filled.all():
        return rows
    padded = np.full((len(values), *rows.shape[1:]), np.nan)
    padded[filled] = rows
    return padded
