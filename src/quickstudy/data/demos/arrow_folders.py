"""Folders of Arrow or Parquet tables: Minari's, and the datasets that imitation now saves."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from quickstudy.data.demos.episodes import Episode
from quickstudy.data.demos.guards import damage_reported, require_within_limit
from quickstudy.data.demos.minari_episodes import minari_episode
from quickstudy.data.demos.roles import Columns, natural_order

_LZ4_AND_ZSTD_MARKS = (0x184D2204, 0xFD2FB528)
_MINARI_COLUMNS = ("observations", "actions", "rewards", "terminations")


def read_minari_tables(name: str, data: Path, columns: Columns) -> list[Episode]:
    """A folder for each episode. In its last row, all but the observation is padding."""
    files = [x for x in data.glob("*/part-*") if x.parent.name.isdecimal()]
    files.sort(key=natural_order)
    episodes: list[Episode] = []
    image_sizes: list[int] = []
    with damage_reported(name, "Minari dataset"):
        for file, table in zip(files, read_tables(name, files), strict=True):
            arrays: dict[str, np.ndarray] = {}
            for column in _MINARI_COLUMNS:
                rows = slice(None if column == "observations" else -1)
                arrays |= {k: x[rows] for k, x in _by_path(column, table[column].combine_chunks())}
            place = f"{name}, episode {file.parent.name}"
            episodes.append(minari_episode(place, arrays, columns, image_sizes))
    return episodes


def read_imitation_tables(name: str, folder: Path) -> list[Episode]:
    """A row for each episode. Its `infos` are pickles in JSON, and are left alone."""
    episodes = []
    with damage_reported(name, "imitation dataset"):
        for table in read_tables(name, sorted(folder.glob("*.arrow"), key=natural_order)):
            wanted = [x for x in ("obs", "acts", "rews") if x in table.schema.names]
            for row in table.select(wanted).to_pylist():
                rewards = np.array(row["rews"]) if "rews" in row else None
                episodes.append(Episode(np.array(row["obs"]), np.array(row["acts"]), rewards))
    return episodes


def read_tables(name: str, files: list[Path]) -> Iterator[Any]:
    total = 0.0
    for file in files:
        with file.open("rb") as stream:
            start = stream.read(6)
        if start.startswith(b"PAR1"):
            parquet = pyarrow.parquet.ParquetFile(file)
            groups = map(parquet.metadata.row_group, range(parquet.metadata.num_row_groups))
            values = (x.column(i).num_values for x in groups for i in range(x.num_columns))
            total += max(8 * sum(values), file.stat().st_size)
            require_within_limit(name, total)
            yield parquet.read()
        else:
            require_within_limit(name, total + file.stat().st_size)
            content = file.read_bytes()
            total += len(content) + _unpacked_bytes(content)
            require_within_limit(name, total)
            reader = pa.ipc.open_file if start == b"ARROW1" else pa.ipc.open_stream
            yield reader(pa.py_buffer(content)).read_all()


def _unpacked_bytes(content: bytes) -> float:
    """Arrow aligns a compressed buffer to 8 bytes, and puts its unpacked length before it."""
    words = np.frombuffer(content, "<u8", len(content) // 8)
    lengths = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _LZ4_AND_ZSTD_MARKS)]
    return float(lengths[lengths < 2**44].sum())  # a larger one is data that looks like a mark


def _by_path(path: str, column: Any) -> Iterator[tuple[str, np.ndarray]]:
    if pa.types.is_struct(column.type):
        for field, values in zip(column.type, column.flatten(), strict=True):
            yield from _by_path(f"{path}/{field.name}", values)
    elif pa.types.is_fixed_size_list(column.type):
        yield path, column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)
    else:
        yield path, column.to_numpy(zero_copy_only=False)
