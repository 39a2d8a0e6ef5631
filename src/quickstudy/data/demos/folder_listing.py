"""Which files of a folder hold its episodes."""

import re
from pathlib import Path

from quickstudy.core.errors import InputError
from quickstudy.data.demos.roles import listed, natural_order

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".npz", ".npy", ".hdf5", ".h5", ".parquet")

_DEEPEST = 3


def files_in(folder: Path) -> list[Path]:
    return [x for x in _entries(folder) if x.suffix.lower() in SUFFIXES and not x.is_dir()]


def folders_below(name: str, folder: Path, depth: int = _DEEPEST) -> list[Path]:
    """Those with files: numbered ones such as episode_3, perhaps inside an only folder."""
    inner = [x for x in _entries(folder) if x.is_dir()] if depth else []
    numbered = [x for x in inner if re.search(r"\d", x.name)] or inner
    found = {
        x: [x] if files_in(x) else folders_below(str(Path(name, x.name)), x, depth - 1)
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


def series_of(name: str) -> str:
    """What episode_3 and episode_10 share."""
    return re.split(r"\d", name.lower(), maxsplit=1)[0]


def _entries(folder: Path) -> list[Path]:
    shown = (x for x in folder.iterdir() if not x.name.startswith((".", "~", "__MACOSX")))
    return sorted(shown, key=lambda x: natural_order(x.name))
