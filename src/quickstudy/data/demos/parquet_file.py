"""Parquet with a row for each step, as RLlib and pandas write it, or with RLlib's episodes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from quickstudy.core.errors import InputError
from quickstudy.data.demos.arrow_folders import read_tables
from quickstudy.data.demos.episodes import Demonstrations
from quickstudy.data.demos.guards import damage_reported
from quickstudy.data.demos.rllib_episodes import rllib_episodes
from quickstudy.data.demos.rllib_packing import REFUSAL, Unpacker, is_packed
from quickstudy.data.demos.roles import Columns, find_roles
from quickstudy.data.demos.steps import split_episodes
from quickstudy.data.demos.tables import ArrayTable

_EPISODES = ["item"]  # Ray's name for a column of bare values


def is_rllib_part(path: Path) -> bool:
    """Its episodes run on from one file into the next."""
    if path.suffix.lower() != ".parquet":
        return False
    try:
        names = pyarrow.parquet.read_schema(path).names
    except (pa.ArrowException, ValueError):
        return False  # reading it will say what it is
    return "eps_id" in names or names == _EPISODES


def read_parquet(name: str, files: list[Path], columns: Columns) -> Demonstrations:
    with damage_reported(name, "Parquet file"):
        tables = [table for table in read_tables(name, files) if table.num_rows]
        if not tables:
            return Demonstrations(name, "parquet", [])
        if tables[0].schema.names == _EPISODES:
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
        raise InputError(f"{what} {REFUSAL}")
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
