"""A table of measured units, however it was saved: a row each, under a header of any names."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from quickstudy.core.delimited import wrong_width
from quickstudy.core.errors import InputError
from quickstudy.core.table_layout import Row, find_layout
from quickstudy.core.table_values import column_values, is_value
from quickstudy.core.text_files import read_text

_NAMELESS = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # as pandas reads and saves one again
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|mean|average|avg|std ?(dev)?):?")


class Table(NamedTuple):
    columns: dict[str, list[Any]]  # numbers, flags, lists of numbers, None where blank, or text
    lines: list[int]  # of each row in the file


def read_table(path: Path) -> Table:
    delimiter, header, rows = find_layout(path, read_text(path, "a table"))
    if not rows:
        raise InputError(
            f"{path} has no rows below its header, on line {header.line}. Add one for each unit."
        )
    names = [" ".join(x.split()) for x in header.cells]
    width = max(place for place, name in enumerate(names) if name) + 1
    for row in rows:
        if len(row.cells) < width or any(row.cells[len(names) :]):
            raise wrong_width(path, row.line, len(row.cells), width)
    _refuse_summary(path, rows)
    lines = [row.line for row in rows]
    texts = _named_columns(path, header._replace(cells=names), rows)
    columns = column_values(texts, delimiter, lambda x, i: f"{path}, line {lines[i]}, column {x!r}")
    return Table(columns, lines)


def _named_columns(path: Path, header: Row, rows: list[Row]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for place, name in enumerate(header.cells):
        texts = [row.cells[place] if place < len(row.cells) else "" for row in rows]
        if _NAMELESS.fullmatch(name):
            if not any(texts) or (not columns and all(x.isdecimal() for x in texts)):
                continue  # empty, or pandas' index
            if columns or "index" in header.cells or all(map(is_value, texts)):
                row = next(row for row, text in zip(rows, texts, strict=True) if text)
                raise InputError(
                    f"{path}, line {row.line} has {row.cells[place][:60]!r} in column {place + 1}, "
                    f"which has no name on line {header.line}. Name the column or delete it; a "
                    "number with a decimal comma needs quotes."
                )
            name = "index"
        if name in columns:
            raise InputError(
                f"{path}, line {header.line} has two columns called {name!r}. Rename or delete one."
            )
        columns[name] = texts
    if not columns:
        raise InputError(f"{path}, line {header.line} names no column. Give each a name.")
    return columns


def _refuse_summary(path: Path, rows: list[Row]) -> None:
    for row in rows:
        if _SUMMARY.fullmatch((label := next(filter(None, row.cells), "")).lower()):
            raise InputError(
                f"{path}, line {row.line} begins with {label!r}, so it may sum up the other rows. "
                "Delete it, or if it is a unit, give it another label."
            )
