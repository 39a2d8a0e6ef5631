"""Find a delimited file's header and delimiter."""

import io
from itertools import islice
from typing import NamedTuple

from quickstudy.core.cells import is_data
from quickstudy.core.delimited import is_skipped, records
from quickstudy.core.errors import InputError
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
    """The first row that names observations and actions, with numbers below them. A title may
    name them too. Failing that, the row likeliest to be meant, for the sake of the message."""
    top = content[:_BYTES_SEARCHED].decode(errors="ignore")
    others: list[tuple[tuple[bool, bool, int], Header | InputError]] = []
    for delimiter in _DELIMITERS:
        rows = list(islice(records(top, delimiter), _ROWS_SEARCHED))
        widths = set()  # of the rows so far that could be the header
        for number, (_, last_line, cells) in enumerate(rows):
            names = [cell.strip() for cell in (cells[0].lstrip("# "), *cells[1:])]
            words = sum(not is_data(each) for each in names)
            if len(names) in widths and 2 * words < sum(map(bool, names)):
                break  # a step, which a header further down must not hide
            if len(names) < 2 or not words:
                continue
            _refuse_monitor_log(name, names, columns)
            below = next((x for *_, x in rows[number + 1 :] if not is_skipped(x[0], x)), None)
            fits = below is None or len(below) == len(names)
            try:
                roles = find_roles(name, names, columns)
            except InputError as error:
                if is_named := not isinstance(error, MissingRole):
                    widths.add(len(names))
                others.append(((fits, is_named, words), error))
                continue
            body = len("".join(islice(io.StringIO(top, newline=""), last_line)).encode())
            header = Header(delimiter, names, roles, last_line, body, len(below or names))
            by_name = dict(zip(names, below or (), strict=False))
            vectors = (x for role in ("obs", "action") for x in roles.columns_of(role))
            if fits and below and all(is_data(by_name[x]) for x in vectors):
                return header
            widths.add(len(names))
            is_over_steps = below is None or any(is_data(x) for x in below if x.strip())
            others.append(((fits or is_over_steps, True, words), header))
    if not others:
        raise MissingRole(
            f"{name} has no header with commas, semicolons or tabs between the names, and is in "
            "no other format that quickstudy reads. Add one, such as: "
            "episode,obs_0,obs_1,action,reward"
        )
    likeliest = max(others, key=lambda each: each[0])[1]
    if isinstance(likeliest, InputError):
        raise likeliest
    return likeliest


def _refuse_monitor_log(name: str, names: list[str], columns: Columns) -> None:
    if [each.lower() for each in names[:3]] == ["r", "l", "t"] and not columns:
        raise InputError(
            f"{name} is a Stable-Baselines monitor log. It has each episode's return, and no "
            "observations or actions. Record the steps themselves."
        )
