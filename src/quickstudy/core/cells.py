"""From the text of a table's cells to numbers, flags, vectors and labels.

The message of a ValueError raised here continues the sentence "the cell is '...', ".
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from quickstudy.core.errors import InputError

# A spreadsheet writes its flags in the language of its user.
_FLAGS = dict.fromkeys(("true", "wahr", "vrai", "verdadero"), True)
_FLAGS |= dict.fromkeys(("false", "falsch", "faux", "falso"), False)
_BLANK = {"", "n/a", "#n/a"}
_MISSING = _BLANK | {"nan", "-nan", "na", "null", "none"}
_BLANK_IN_NUMERIC_COLUMN = _MISSING | {"<na>", "n.a.", "-", "—", "?"}
_WORD_VALUES = {**_FLAGS, "yes": True, "no": False, **dict.fromkeys(_MISSING, math.nan)}
_SWITCHES = {"on": 1, "off": 0, "open": 1, "closed": 0, "running": 1, "stopped": 0}
_TO_ASCII = str.maketrans("−–－\xa0\u202f\u2009’．０１２３４５６７８９", "---   '.0123456789")

# A number under each decimal mark. The other mark may then separate its thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?((\d{{1,300}}|[1-9]\d{{0,2}}(?P<gap>[{other} '])(\d\d,)*\d{{3}}((?P=gap)\d{{3}})"
        rf"{{0,9}})([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?",
        re.ASCII | re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}
FRACTION = {mark: rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$" for mark in ".,"}
FRACTION_OR_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_ANY_FRACTION = re.compile("|".join(FRACTION.values()))
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.ASCII)
_SERIAL = re.compile(r"0[0-9]+")
_AMBIGUOUS_MARKS = (
    "and the rest of the file does not settle what its marks mean. Use decimal points "
    "throughout, no thousands separators, and [brackets] around a vector"
)

_LIST = re.compile(r"(np\.)?(array\(|tensor\()?\[|\(.*, .*\)$")
# What NumPy and PyTorch print around their values.
_WRAPPING = re.compile(r"(np\.\w+|array|tensor)\(|,\s*(dtype|device|shape)=(\(.*?\)|[^,)]*)|[][()]")
_BARE_COMMA, _OTHER_GAP = re.compile(r"\d,\d"), re.compile(r"[\d.](\s*;|,?\s)\s*[-+\d.]")
_NOT_BRACKETS = re.compile(r"[^][()]+")
_PADDED_PAIR = re.compile(r"[+-]?\d+,0\d+|-0,\d+")  # as 1,05: a decimal comma, not a pair


def is_value(text: str) -> bool:
    """Whether a cell is a number, a flag or a list, which no header holds."""
    return bool(_readings(text)) or text.lower() in _FLAGS or _is_list(text)


def is_blank(text: str) -> bool:
    return text.lower().translate(_TO_ASCII) in _BLANK_IN_NUMERIC_COLUMN


def is_numeric(text: str) -> bool:
    """Whether a cell is blank, or begins as a number, a flag or a vector does."""
    bare = _WRAPPING.sub("", text[:200].lower().translate(_TO_ASCII)).strip()
    words = re.split(r"[\s,;]+", bare)[: 3 if len(text) > 200 else None]
    return all(_PLAIN_NUMBER.fullmatch(x) or x in _WORD_VALUES for x in words)


def word_value(text: str) -> float:
    """1 or 0 for the state of a switch, and NaN for any other word."""
    return float((_WORD_VALUES | _SWITCHES).get(text.lower(), math.nan))


def decimal_marks(shown: Mapping[str, set[str]], commas_may_separate: bool) -> dict[str, set[str]]:
    """The marks that may be each column's decimal mark, given those that each column has shown.

    The whole file decides for a column that shows none, or whose commas may separate two numbers.
    """
    in_file = set[str]().union(*shown.values())
    return {
        name: in_file if not own or ("," in own and commas_may_separate) else own
        for name, own in shown.items()
    }


def typed_columns(
    texts: Mapping[str, list[str]], delimiter: str, place: Callable[[int, str], str]
) -> dict[str, list[Any]]:
    """Numbers, flags, lists, None where blank, or else text. `place` names a row's cell."""
    readings = {name: list(map(_readings, column)) for name, column in texts.items()}
    shown = {
        name: {mark for each in column if len(each) == 1 for mark in each}
        for name, column in readings.items()
    }
    marks, columns = decimal_marks(shown, commas_may_separate=delimiter != ";"), {}
    for name, column in texts.items():
        has_labels = not all(is_blank(x) or is_value(x) for x in column)
        has_serials = any(map(_SERIAL.fullmatch, column)) and not shown[name]
        values: list[Any] = []
        for row, (text, numbers) in enumerate(zip(column, readings[name], strict=True)):
            try:
                if text.lower() in _BLANK or (is_blank(text) and not has_labels):
                    values.append(None)
                elif numbers and not has_serials:
                    values.append(_number(text, numbers, marks[name], delimiter))
                else:
                    values.append(_list(text) if _is_list(text) else _FLAGS.get(text.lower(), text))
            except ValueError as problem:
                raise InputError(f"{place(row, name)} is {text[:60]!r}, {problem}.") from None
        columns[name] = _as_floats(values) if _has_float(values) else values
    return columns


def cell_numbers(text: str, marks: set[str], delimiter: str, may_be_vector: bool) -> list[float]:
    """A cell that must hold a number or a vector. A thousands separator is refused here, because
    a vector may be written without brackets."""
    is_pair = may_be_vector and marks == {"."} and "," in text
    plain = text if text.isascii() else text.translate(_TO_ASCII)
    if _ANY_FRACTION.match(plain) and not is_pair:
        number = float(plain.replace(",", "."))
        if number != _number(plain, _readings(plain), marks, delimiter):
            raise ValueError(_AMBIGUOUS_MARKS)
        return [number]
    numbers = _vector(text, decimal_commas="," in marks)
    if len(numbers) > 1 and not may_be_vector and not text.startswith(("[", "(", "arr", "ten")):
        raise ValueError("which is not one number. Use no thousands separators")
    return numbers


def _readings(text: str) -> dict[str, int | float]:
    """A cell's number, under each decimal mark that makes it one."""
    text, found = text.translate(_TO_ASCII), {}
    for mark, pattern in _NUMBERS.items():
        if match := pattern.fullmatch(text):
            plain = (text.replace(match["gap"], "") if match["gap"] else text).replace(mark, ".")
            found[mark] = int(plain) if plain.lstrip("+-").isdigit() else float(plain)
    return found


def _number(
    text: str, readings: Mapping[str, int | float], marks: set[str], delimiter: str
) -> int | float:
    if readings and "," not in text and ("." not in text or len(readings) == 1):
        return next(iter(readings.values()))
    marks = marks or {"," if delimiter == ";" else "."} & set(text)
    if len(marks) == 1 and (mark := min(marks)) in readings:
        return readings[mark]
    raise ValueError(_AMBIGUOUS_MARKS)


def _vector(text: str, decimal_commas: bool = False) -> list[float]:
    """The numbers in a cell, as people, NumPy or PyTorch write them."""
    text = text.strip().lower()
    text = text if text.isascii() else text.translate(_TO_ASCII)
    if "..." in text or "…" in text:
        raise ValueError("a vector with its middle left out. Save every value, as with .tolist()")
    if not _is_balanced(text):
        raise ValueError("whose brackets do not match. It may be cut short: mend that row")
    bare = _WRAPPING.sub("", text).strip()
    if (
        (decimal_commas and re.match(FRACTION[","], bare))
        or _PADDED_PAIR.fullmatch(bare)
        or (_BARE_COMMA.search(bare) and _OTHER_GAP.search(re.sub(r"\]\s*,\s*\[", ",", text)))
    ):
        raise ValueError("where a comma could be a decimal mark or a gap. Use decimal points")
    if re.fullmatch(r"\([\d.]+\)", text):
        raise ValueError("which could be a negative amount. Use a minus sign, or no brackets")
    words = re.split(r"\s*[,;]\s*|\s+", bare.rstrip(","))
    try:
        return [float(x if _PLAIN_NUMBER.fullmatch(x) else _WORD_VALUES[x]) for x in words]
    except KeyError:
        problem = "which is not a number. Write plain numbers, without units or notes"
        raise ValueError(problem) from None


def _is_balanced(text: str) -> bool:
    brackets = _NOT_BRACKETS.sub("", text)
    while (fewer := brackets.replace("[]", "").replace("()", "")) != brackets:
        brackets = fewer
    return not brackets


def _is_list(text: str) -> bool:
    has_form = _LIST.match(text) and re.search(r"\d", text)
    return bool(has_form) and is_numeric(text.replace("...", "0").replace("…", "0"))


def _list(text: str) -> list[Any]:
    if text.count("[") > 1:
        try:
            return json.loads(text.translate(_TO_ASCII))
        except (ValueError, RecursionError):
            raise ValueError("which is not a list. Write one as [[1, 2], [3, 4]]") from None
    if ";" in text and not re.search(r"\.|, |,\d*,", text):
        text = text.replace(",", ".")
    values = _vector(text)
    are_whole = "." not in text and all(x.is_integer() for x in values)
    return [int(x) for x in values] if are_whole else values


def _has_float(value: Any) -> bool:
    return any(map(_has_float, value)) if isinstance(value, list) else isinstance(value, float)


def _as_floats(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_floats, value))
    return float(value) if type(value) is int else value
