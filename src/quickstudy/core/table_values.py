"""From the texts of a table's cells to numbers, flags, lists and labels."""

import json
import re
from collections.abc import Callable
from typing import Any

from quickstudy.core.cells import cell_values, is_data
from quickstudy.core.errors import InputError

Place = Callable[[str, int], str]  # of a column's row, for a message

# A spreadsheet writes its flags in the language of its user.
_FLAGS = dict.fromkeys(("true", "wahr", "vrai", "verdadero"), True)
_FLAGS |= dict.fromkeys(("false", "falsch", "faux", "falso"), False)
_BLANK = {"", "n/a", "#n/a"}
_BLANK_AMONG_VALUES = _BLANK | {"na", "<na>", "n.a.", "nan", "-nan", "null", "none", "-", "—", "?"}
_SIGNS = str.maketrans("−–－\xa0\u202f\u2009’．０１２３４５６７８９", "---   '.0123456789")
_SERIAL = re.compile(r"0[0-9]+")
_LIST = re.compile(r"(np\.)?(array\(|tensor\()?\[|\(.*, .*\)$")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?((\d{{1,300}}|[1-9]\d{{0,2}}(?P<gap>[{other} '])(\d\d,)*\d{{3}}((?P=gap)\d{{3}})"
        rf"{{0,9}})([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?",
        re.ASCII | re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


def is_value(text: str) -> bool:
    """A number, a flag or a list, which no header holds."""
    return bool(_readings(text)) or text.lower() in _FLAGS or _is_list(text)


def is_blank(text: str) -> bool:
    return text.lower().translate(_SIGNS) in _BLANK_AMONG_VALUES


def column_values(
    texts: dict[str, list[str]], delimiter: str, place: Place
) -> dict[str, list[Any]]:
    readings = {name: list(map(_readings, column)) for name, column in texts.items()}
    shown = {
        name: {mark for each in column if len(each) == 1 for mark in each}
        for name, column in readings.items()
    }
    in_file = set().union(*shown.values())
    columns = {}
    for name, column in texts.items():
        # Between semicolons a comma is a decimal mark. Elsewhere, among points, it may be a gap.
        marks = in_file if "," in shown[name] and delimiter != ";" else shown[name] or in_file
        has_labels = not all(is_blank(x) or is_value(x) for x in column)
        has_serials = any(map(_SERIAL.fullmatch, column)) and not shown[name]
        values: list[Any] = []
        for row, (text, numbers) in enumerate(zip(column, readings[name], strict=True)):
            try:
                if text.lower() in _BLANK or (is_blank(text) and not has_labels):
                    values.append(None)
                elif numbers and not has_serials:
                    values.append(_number(text, numbers, marks, delimiter))
                else:
                    values.append(_list(text) if _is_list(text) else _FLAGS.get(text.lower(), text))
            except ValueError as problem:
                raise InputError(f"{place(name, row)} is {text[:60]!r}, {problem}.") from None
        columns[name] = _as_floats(values) if _has_float(values) else values
    return columns


def _readings(text: str) -> dict[str, int | float]:
    """The number that it is, under each decimal mark that makes it one."""
    text, found = text.translate(_SIGNS), {}
    for mark, pattern in _NUMBERS.items():
        if match := pattern.fullmatch(text):
            plain = (text.replace(match["gap"], "") if match["gap"] else text).replace(mark, ".")
            found[mark] = int(plain) if plain.lstrip("+-").isdigit() else float(plain)
    return found


def _number(
    text: str, readings: dict[str, int | float], marks: set[str], delimiter: str
) -> int | float:
    """`marks` are the decimal marks that other cells have shown."""
    if "," not in text and ("." not in text or len(readings) == 1):
        return next(iter(readings.values()))
    marks = marks or {"," if delimiter == ";" else "."} & set(text)
    if len(marks) == 1 and (mark := min(marks)) in readings:
        return readings[mark]
    raise ValueError(
        "and the rest of the file does not settle what its marks mean. Use decimal points "
        "throughout, no thousands separators, and [brackets] around a list"
    )


def _is_list(text: str) -> bool:
    return bool(_LIST.match(text) and re.search(r"\d", text)) and is_data(
        text.replace("...", "0").replace("…", "0")
    )


def _list(text: str) -> list[Any]:
    if text.count("[") > 1:
        try:
            return json.loads(text.translate(_SIGNS))
        except (ValueError, RecursionError):
            raise ValueError("which is not a list. Write one as [[1, 2], [3, 4]]") from None
    if ";" in text and not re.search(r"\.|, |,\d*,", text):
        text = text.replace(",", ".")
    values = cell_values(text)
    are_whole = "." not in text and all(x.is_integer() for x in values)
    return [int(x) for x in values] if are_whole else values


def _has_float(value: Any) -> bool:
    return any(map(_has_float, value)) if isinstance(value, list) else isinstance(value, float)


def _as_floats(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_floats, value))
    return float(value) if type(value) is int else value
