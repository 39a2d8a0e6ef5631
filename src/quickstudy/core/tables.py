"""A table of measured units, however it was saved: a row each, under a header of any names."""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from quickstudy.core.errors import InputError
from quickstudy.core.files import read_text

# The rows of a CSV or TSV file, and the lines that they are on.


def records(
    text: str, delimiter: str, padded: bool = False
) -> Iterator[tuple[int, int, list[str]]]:
    """Each row that is not an empty line, with its first line and its last. With `padded`, spaces
    may come before a cell's opening quote."""
    lines, last_line = io.StringIO(text, newline=""), 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded)
    limit = csv.field_size_limit(len(text) + 1)
    try:
        for cells in reader:
            first_line, last_line = last_line + 1, reader.line_num
            if cells:
                yield first_line, last_line, cells
    finally:
        csv.field_size_limit(limit)


def is_skipped(start: str, cells: list[str]) -> bool:
    """A comment, the fence around pasted text, or a blank row."""
    return start.startswith(("# ", "```")) or not any(cell.strip() for cell in cells)


def wrong_width(name: object, line: int, found: int, wanted: int) -> InputError:
    cause = (
        "The file may be truncated: mend or delete that line."
        if found < wanted
        else "Put quotes around a vector, or a number with a decimal comma."
    )
    return InputError(f"{name}, line {line} has {found} cells, and the header {wanted}. {cause}")


# The text of one cell, as people and their programs write numbers, flags and vectors.

_NUMERIC_FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.ASCII)
# What NumPy and PyTorch print around their values.
_WRAPPING = re.compile(r"(np\.\w+|array|tensor)\(|,\s*(dtype|device|shape)=(\(.*?\)|[^,)]*)|[][()]")
_BARE_COMMA, _OTHER_GAP = re.compile(r"\d,\d"), re.compile(r"[\d.](\s*;|,?\s)\s*[-+\d.]")
_NOT_BRACKETS = re.compile(r"[^][()]+")
_PADDED_PAIR = re.compile(r"[+-]?\d+,0\d+|-0,\d+")  # nobody writes whole numbers so

DECIMAL_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
DECIMAL_POINT = r"^[+-]?\d*\.\d+([eE][+-]?\d+)?$"
THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"


def cell_values(text: str, decimal_commas: bool = False) -> list[float]:
    """One value, or a vector's. A ValueError's message goes on from "the cell is ...,"."""
    text = text.strip().lower().replace("−", "-")
    if "..." in text or "…" in text:
        raise ValueError("a vector with its middle left out. Save every value, as with .tolist()")
    if not _is_balanced(text):
        raise ValueError("whose brackets do not match. It may be cut short: mend that row")
    bare = _WRAPPING.sub("", text).strip()
    if (
        (decimal_commas and re.match(DECIMAL_COMMA, bare))
        or _PADDED_PAIR.fullmatch(bare)
        or (_BARE_COMMA.search(bare) and _OTHER_GAP.search(re.sub(r"\]\s*,\s*\[", ",", text)))
    ):
        raise ValueError("where a comma could be a decimal mark or a gap. Use decimal points")
    if re.fullmatch(r"\([\d.,]+\)", text) and "," not in text:
        raise ValueError("which could be a negative amount. Use a minus sign, or no brackets")
    return [_value(word) for word in re.split(r"\s*[,;]\s*|\s+", bare.rstrip(","))]


def is_data(text: str) -> bool:
    """Does it begin as a number, a flag or a vector does? A blank one counts."""
    bare = _WRAPPING.sub("", text[:200].lower().replace("−", "-")).strip()
    words = re.split(r"[\s,;]+", bare)[: 3 if len(text) > 200 else None]
    return all(_NUMBER.fullmatch(x) or x in _NUMERIC_FLAGS or x in _MISSING for x in words)


def _is_balanced(text: str) -> bool:
    brackets = _NOT_BRACKETS.sub("", text)
    while (fewer := brackets.replace("[]", "").replace("()", "")) != brackets:
        brackets = fewer
    return not brackets


def _value(word: str) -> float:
    if _NUMBER.fullmatch(word):
        return float(word)
    if word in _NUMERIC_FLAGS or word in _MISSING:
        return _NUMERIC_FLAGS.get(word, math.nan)
    raise ValueError("which is not a number. Write plain numbers, without units or notes")


# From the texts of a table's cells to numbers, flags, lists and labels.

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


# Find the delimiter, the header and the rows of a table whose names are not known beforehand.

_DELIMITERS = "\t;|,"  # the comma is last, as it is also a decimal mark
_ONE_COLUMN = "\0"
_ROWS_SEARCHED = 200
_RULE = re.compile(r"[-=_|:+,;\s]*(---|===)[-=_|:+,;\s]*")
# "#7" is a unit's number, "#" a column's name, and "#DIV/0!" a spreadsheet's failed formula.
_TIGHT_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])[^\W\d]")
_SYMBOL = (
    r"([pnuµμmcdhkMG]?(m|g|s|A|K|mol|Hz|N|Pa|J|W|Wh|V|F|Ω|Ω|[Oo]hms?|H|Wb|T|[lL]|bar|Ah|rad|t)s?"
    r"|Nms?|sec|min|hr?|d|days?|deg ?[CF]?|°[CF]?|C|%|rpm|psi|ppm|lbs?|lbf|ft|in|mph|dB|pcs"
    r"|EUR|USD|[€$£])(\^?-?\d|[²³])?"
)
_UNIT = re.compile(rf"[\[(][^\d\[(].*[\])]|(1/)?{_SYMBOL}([ /*·.-]\(?{_SYMBOL}\)?){{0,5}}")
_AMOUNT = re.compile(r"[-+−~<>$€£]?[\d.,]*\d ?(.*)")


class Row(NamedTuple):
    line: int
    cells: list[str]
    after_gap: bool  # a blank row or a comment is above it
    is_comment: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def find_layout(name: object, text: str) -> tuple[str, Row, list[Row]]:
    """The delimiter, the header, and the rows below it."""
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.IGNORECASE):
        text = text[declared.end() :]
    delimiter = declared[1] if declared and declared[1] in _DELIMITERS else _delimiter(text)
    if delimiter == _ONE_COLUMN:
        tabbed = re.sub(r"(?<=[^\s#]) +(?=\S)", "\t", text)
        rows = [x for x in islice(_rows(tabbed, "\t"), _ROWS_SEARCHED) if not x.is_comment]
        widths = {len(x.cells) for x in rows}
        if len(widths) == 1 and min(widths) > 1 and any(map(_has_value, rows)):
            text, delimiter = tabbed, "\t"  # aligned with spaces
    _require_closed_quotes(name, text, delimiter)
    rows = list(_rows(text, delimiter))
    if not rows:
        raise InputError(f"{name} is empty. Give a header, and a row for each unit.")
    header = _header(name, rows[:_ROWS_SEARCHED])
    body = [x for x in rows if x.line > header.line]
    _refuse_half_comments(name, header, body)
    body = [x for x in body if not x.is_comment or _has_hashed_label(header, x)]
    body = [x for x in body if x.cells != header.cells]  # files that were joined repeat it
    if body and _is_units(body[0], body[1:_ROWS_SEARCHED]):
        del body[0]
    return delimiter, header, _without_footnotes(header, body)


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    lines, previous = text.split("\n"), 0
    for line, last_line, cells in records(text, delimiter, padded=True):
        start = lines[line - 1].lstrip()
        if is_skipped("", cells) or _RULE.fullmatch(start):
            continue
        cells = [re.sub(r'^="(.*)"$', r"\1", x.strip().strip("\ufeff\u200b\x1a")) for x in cells]
        is_comment = is_skipped(start, cells) or start.startswith(("//", "##")) or start == "#"
        is_comment |= bool(_TIGHT_COMMENT.match(start)) and not any(map(is_value, cells))
        yield Row(line, cells, line > previous + 1, is_comment)
        previous = previous if is_comment else last_line


def _delimiter(text: str) -> str:
    """The one that gives a header, and the most rows of one width that hold values."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows = list(islice(_rows(text, delimiter), _ROWS_SEARCHED))
        width = _usual_width(rows)
        worded = [x for x in rows if not _has_value(x)]
        if width > 1 and (not worded or any(len(x.cells) > 1 for x in worded)):
            usual = [x for x in rows if len(x.cells) == width and not x.is_comment]
            scores[delimiter] = (sum(map(_has_value, usual)), len(usual))
    rows = list(islice(_rows(text, _ONE_COLUMN), _ROWS_SEARCHED))
    best = max(scores, key=lambda each: scores[each], default=_ONE_COLUMN)
    return best if scores and scores[best][0] >= sum(map(_has_value, rows)) else _ONE_COLUMN


def _usual_width(rows: list[Row]) -> int:
    rows = [x for x in rows if not x.is_comment]
    widths = Counter(len(x.cells) for x in [x for x in rows if _has_value(x)] or rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _header(name: object, rows: list[Row]) -> Row:
    """The fullest row of words that fits the rows of values. What is above it is a title."""
    width, plain = _usual_width(rows), [x for x in rows if not x.is_comment]
    worded = [x for x in plain if not _has_value(x) and not all(map(is_blank, x.cells))]
    fitting = [x for x in worded if not any(x.cells[width:]) and (x.filled > 1 or width < 3)]
    if not fitting:  # NumPy writes its header as a comment
        above = takewhile(lambda x: x.is_comment or not _has_value(x), rows)
        for row in reversed([x for x in above if x.is_comment and len(x.cells) == width]):
            return row._replace(cells=[row.cells[0].lstrip("#/ "), *row.cells[1:]])
    if not (worded := fitting or worded):
        raise InputError(
            f"{name} has no header above line {(plain or rows)[0].line}. Add a row that names "
            "each column in words, such as: unit,mass,length"
        )
    first = max(worded, key=lambda x: x.filled)
    below = [x for x in plain if x.line > first.line]
    run = list(takewhile(lambda x: not _has_value(x), below))
    values = below[len(run) :]
    # In a column of words, the rows of words below the header are its values.
    numeric = _numeric_columns(values)
    rivals = [
        x
        for x in run
        if x in worded and x.filled == first.filled and x.cells != first.cells
        if numeric and not any(is_blank(cell) for i, cell in enumerate(x.cells) if i in numeric)
        if not _is_units(x, values)
    ]
    if not rivals:
        return first
    last = rivals[-1]
    if last.after_gap or (" " in "".join(first.cells) and " " not in "".join(last.cells)):
        return last
    raise InputError(
        f"In {name}, line {first.line} and line {last.line} could each be the header, as neither "
        "has a number. Put '# ' before a title or a row of notes, or mend the row's values."
    )


def _has_value(row: Row) -> bool:
    amounts = (_AMOUNT.fullmatch(x) for x in row.cells)
    return any(map(is_value, row.cells)) or any(x and _UNIT.fullmatch(x[1]) for x in amounts)


def _numeric_columns(rows: list[Row]) -> set[int]:
    counts = Counter(i for row in rows for i, cell in enumerate(row.cells) if is_value(cell))
    return {i for i, count in counts.items() if 2 * count > len(rows)}


def _is_units(row: Row, below: list[Row]) -> bool:
    if set(row.cells) <= {"-", ""}:
        return True
    numeric = _numeric_columns(below)
    cells = [x for i, x in enumerate(row.cells) if i in numeric and x != "1" and not is_blank(x)]
    units = sum(bool(_UNIT.fullmatch(x)) for x in cells)
    return 0 < len(cells) <= 2 * units and not any(map(is_value, cells))


def _has_hashed_label(header: Row, row: Row) -> bool:
    label = row.cells[0]
    is_hashed = re.match(r"#\d", label) or _TIGHT_COMMENT.match(label)
    return bool(is_hashed) and (len(row.cells) == len(header.cells) > 1 or not row.is_comment)


def _refuse_half_comments(name: object, header: Row, body: list[Row]) -> None:
    hashed = [x for x in body if _has_hashed_label(header, x)]
    if hashed and any(not x.is_comment and not _has_hashed_label(header, x) for x in body):
        raise InputError(
            f"{name}, line {hashed[0].line} begins with {hashed[0].cells[0][:60]!r}, and could be "
            "a comment or a row. Put a space after the # to leave it out, or delete the #."
        )


def _without_footnotes(header: Row, body: list[Row]) -> list[Row]:
    """They are set apart, below the table, and have words in the first cell alone."""
    if header.filled > 1:
        notes = takewhile(lambda x: not any(x.cells[1:]) and not _has_value(x), reversed(body))
        if starts := [x.line for x in notes if x.after_gap]:
            return [x for x in body if x.line < min(starts)]
    return body


def _require_closed_quotes(name: object, text: str, delimiter: str) -> None:
    """An open one would take the rows below it into its cell."""
    lines = text.split("\n")
    for line, last_line, cells in records(text, delimiter, padded=True):
        if any("\n" in cell for cell in cells):
            own = lines[line - 1 : last_line]
            try:
                list(csv.reader(own, delimiter=delimiter, skipinitialspace=True, strict=True))
            except csv.Error:
                raise InputError(
                    f"{name}, line {line} opens a quote that is not closed. Close or delete it."
                ) from None


# A table of measured units, however it was saved: a row each, under a header of any names.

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
