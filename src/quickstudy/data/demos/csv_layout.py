"""Find a delimited file's header and delimiter, and the lines that its rows are on."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from quickstudy.core.errors import InputError
from quickstudy.data.demos.cells import cell_values
from quickstudy.data.demos.roles import Columns, MissingRole, Roles, find_roles

_DELIMITERS = ",;\t|"
_ROWS_SEARCHED = 100
_BYTES_SEARCHED = 2 << 20


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    roles: Roles
    lines: int  # up to its end
    body: int  # the offset of the bytes below it
    width: int  # of the first row below it


def find_header(name: str, content: bytes, columns: Columns) -> Header:
    """The first row that names observations and actions. Titles above it do not."""
    top, refusals = content[:_BYTES_SEARCHED].decode(errors="ignore"), []
    for delimiter in _DELIMITERS:
        rows = list(islice(records(top, delimiter), _ROWS_SEARCHED))
        for number, (_, last_line, cells) in enumerate(rows):
            names = [cell.strip() for cell in (cells[0].lstrip("# "), *cells[1:])]
            if len(names) < 2 or all(map(_is_data, names)):
                continue
            if [each.lower() for each in names[:3]] == ["r", "l", "t"] and not columns:
                raise InputError(
                    f"{name} is a Stable-Baselines monitor log. It has each episode's return, and "
                    "no observations or actions. Record the steps themselves."
                )
            try:
                roles = find_roles(name, names, columns)
            except MissingRole as missing:
                refusals.append((sum(not _is_data(each) for each in names), missing))
                continue
            below = (len(row) for *_, row in rows[number + 1 :] if not is_skipped(row[0], row))
            above = "".join(islice(io.StringIO(top, newline=""), last_line))
            body = len(above.encode())
            return Header(delimiter, names, roles, last_line, body, next(below, len(names)))
    if refusals:
        raise max(refusals, key=lambda each: each[0])[1]
    raise InputError(
        f"{name} has no header with commas, semicolons or tabs between the names, and is in no "
        "other format that quickstudy reads. Add one, such as: episode,obs_0,obs_1,action,reward"
    )


def records(text: str, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each row that is not an empty line, with its first line and its last."""
    reader, last_line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), 0
    limit = csv.field_size_limit(len(text) + 1)
    try:
        for cells in reader:
            first_line, last_line = last_line + 1, reader.line_num
            if cells:
                yield first_line, last_line, cells
    finally:
        csv.field_size_limit(limit)


def is_skipped(start: str, cells: list[str]) -> bool:
    """A comment or a blank row."""
    return start.startswith("# ") or not any(cell.strip() for cell in cells)


def _is_data(cell: str) -> bool:
    try:
        cell_values(cell[:200])
    except ValueError:
        return False
    return True
