"""Find the delimiter, the header and the rows of a table whose names are not known beforehand."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from quickstudy.core.delimited import is_skipped, records
from quickstudy.core.errors import InputError
from quickstudy.core.table_values import is_blank, is_value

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
