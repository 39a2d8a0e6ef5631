"""The one reader of CSV and TSV, as people and spreadsheets save them.

`TableText` finds the delimiter, the header and the rows. `read_table` gives a small table's cells
as Python values, and `columns.NumericColumns` gives a large one's as arrays.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from quickstudy.core.cells import is_blank, is_numeric, is_value, typed_columns
from quickstudy.core.errors import InputError
from quickstudy.core.files import read_text

COMMENT_MARKS = ("# ", "##", "//", "```")  # the last is the fence around pasted text

_DELIMITERS = "\t;|,"  # the comma is last, as it is also a decimal mark
_ONE_COLUMN = "\0"
_ROWS_SEARCHED, _CHARACTERS_SEARCHED = 200, 2 << 20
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
_NAMELESS = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # pandas' name for a nameless column
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|mean|average|avg|std ?(dev)?):?")


class NoHeader(InputError):
    """No header was found, so the text may not be a table."""


class Row(NamedTuple):
    line: int
    cells: list[str]
    after_gap: bool  # a blank row or a comment is above it
    is_comment: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


class TableText:
    """A table's text, whose layout is found from its first rows.

    `is_header` recognizes the header's names, where the caller knows them. If it `is_sure`, the
    rows below need not be mostly numbers.
    """

    def __init__(
        self,
        name: object,
        text: str,
        is_header: Callable[[list[str]], bool] | None = None,
        is_sure: bool = False,
    ) -> None:
        candidates = _DELIMITERS
        if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.IGNORECASE):
            text = text[declared.end() :]
            candidates = declared[1] if declared[1] in candidates else candidates
        self.name, self.text = name, text
        self._units: Row | None = None
        find = _sure_header if is_sure else _known_header
        if known := is_header and find(text, candidates, is_header):
            self.delimiter, self.header = known
            self._find_units(list(_top_rows(text, self.delimiter)) if is_sure else [])
            return
        self.delimiter = candidates if len(candidates) == 1 else _delimiter(text)
        if self.delimiter == _ONE_COLUMN and (tabbed := _aligned_with_spaces(text)):
            self.text, self.delimiter = tabbed, "\t"
        if not (top := list(_top_rows(self.text, self.delimiter))):
            raise NoHeader(f"{name} is empty. Give a header, and rows below it.")
        self.header = _header(name, top)
        self._find_units(top)

    def unit_below(self, name: str) -> str:
        """A column's entry in the row of units, if there is one."""
        units = dict(zip(self.header.cells, self._units.cells if self._units else (), strict=False))
        return units.get(name, "").strip("[]()")

    def first_row(self) -> Row | None:
        return next(filter(self._is_in_body, _top_rows(self.text, self.delimiter)), None)

    def body(self) -> Iterator[Row]:
        """The rows below the header, unchecked and one at a time."""
        return filter(self._is_in_body, _rows(self.text, self.delimiter))

    def rows(self) -> list[Row]:
        """The rows below the header, without footnotes. Each has a cell for every name."""
        _require_closed_quotes(self.name, self.text, self.delimiter)
        rows, names = list(self.body()), self.header.cells
        _refuse_ambiguous_comments(self.name, self.header, rows)
        rows = _without_footnotes(self.header, rows)
        width = max((place + 1 for place, name in enumerate(names) if name), default=0)
        for line, cells, *_ in rows:
            if len(cells) < width or any(cells[len(names) :]):
                fix = "Put quotes around a vector, or a number with a decimal comma."
                if len(cells) < width:
                    fix = "The file may be truncated: mend or delete that line."
                counts = f"has {len(cells)} cells, and the header {width}"
                raise InputError(f"{self.name}, line {line} {counts}. {fix}")
        return rows

    def _find_units(self, top: list[Row]) -> None:
        below = list(filter(self._is_in_body, top))
        self._units = below[0] if below and _is_units(below[0], below[1:]) else None

    def _is_in_body(self, row: Row) -> bool:
        is_comment = row.is_comment and not _has_hashed_label(self.header, row)
        is_repeat = row.cells == self.header.cells  # as in files that were joined
        return row.line > self.header.line and not (is_comment or is_repeat or row == self._units)


class Table(NamedTuple):
    columns: dict[str, list[Any]]  # numbers, flags, lists of numbers, None where blank, or text
    lines: list[int]  # of each row in the file


def read_table(path: Path) -> Table:
    """A small table, such as one of measured units, under a header of any names."""
    table = TableText(path, read_text(path, "a table"))
    if not (rows := table.rows()):
        raise InputError(f"{path} has no rows below its header, on line {table.header.line}.")
    for row in rows:
        refuse_summary(path, row.line, next(filter(None, row.cells), ""))
    lines, texts = [row.line for row in rows], _named_columns(path, table.header, rows)

    def place(row: int, column: str) -> str:
        return f"{path}, line {lines[row]}, column {column!r}"

    return Table(typed_columns(texts, table.delimiter, place), lines)


def refuse_summary(name: object, line: int, label: str) -> None:
    if _SUMMARY.fullmatch(label.lower()):
        raise InputError(
            f"{name}, line {line} begins with {label!r}, so it may sum up the other rows. "
            "Delete it, or if it is a row like them, give it another label."
        )


def _records(text: str, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's first line, last line and cells. Spaces may come before an opening quote."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    limit, last_line = csv.field_size_limit(len(text) + 1), 0
    try:
        for cells in reader:
            first_line, last_line = last_line + 1, reader.line_num
            yield first_line, last_line, cells
    finally:
        csv.field_size_limit(limit)


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows with their cells stripped, without blank rows and ruled lines."""
    lines, previous = text.split("\n"), 0
    for line, last_line, cells in _records(text, delimiter):
        start, cells = lines[line - 1].lstrip(), [x.strip() for x in cells]
        if not any(cells) or _RULE.fullmatch(start):
            continue
        cells = [x.strip("\ufeff\u200b\x1a") for x in cells]
        if '="' in start:  # Excel's way to keep leading zeros
            cells = [re.sub(r'^="(.*)"$', r"\1", x) for x in cells]
        is_comment = start.startswith(COMMENT_MARKS) or start == "#" or not any(cells)
        is_comment |= bool(_TIGHT_COMMENT.match(start)) and not any(map(is_value, cells))
        yield Row(line, cells, line > previous + 1, is_comment)
        previous = previous if is_comment else last_line


def _top_rows(text: str, delimiter: str) -> Iterator[Row]:
    end = text.find("\n", _CHARACTERS_SEARCHED)
    return islice(_rows(text if end < 0 else text[:end], delimiter), _ROWS_SEARCHED)


def _known_header(
    text: str, delimiters: str, is_header: Callable[[list[str]], bool]
) -> tuple[str, Row] | None:
    """The first row with known names that is right above numbers. A title may have them too."""
    for delimiter in reversed(delimiters):  # the commonest first
        for row, below in pairwise(_top_rows(text, delimiter)):
            if len(row.cells) == len(below.cells) > 1 and _is_mostly_numeric(below):
                if is_header((header := _uncommented(row)).cells):
                    return delimiter, header
                if _is_mostly_numeric(row):
                    break  # the data has begun, and a header further down would drop it
    return None


def _sure_header(
    text: str, delimiters: str, is_header: Callable[[list[str]], bool]
) -> tuple[str, Row] | None:
    """The last kind of row with known names, since a title may list them too."""
    for delimiter in reversed(delimiters):
        rows = [x for x in map(_uncommented, _top_rows(text, delimiter)) if is_header(x.cells)]
        if rows:
            return delimiter, next(x for x in rows if x.cells == rows[-1].cells)
    return None


def _is_mostly_numeric(row: Row) -> bool:
    return 2 * sum(map(is_numeric, filter(None, row.cells))) > row.filled


def _uncommented(row: Row) -> Row:
    return row._replace(cells=[row.cells[0].lstrip("#/ "), *row.cells[1:]])


def _aligned_with_spaces(text: str) -> str | None:
    """The text with tabs between its columns, if spaces divide every row alike."""
    tabbed = re.sub(r"(?<=[^\s#]) +(?=\S)", "\t", text)
    rows = [x for x in _top_rows(tabbed, "\t") if not x.is_comment]
    widths = {len(x.cells) for x in rows}
    return tabbed if len(widths) == 1 and min(widths) > 1 and any(map(_has_value, rows)) else None


def _delimiter(text: str) -> str:
    """The delimiter that gives a header, and the most rows of one width that hold values."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows = list(_top_rows(text, delimiter))
        width = _usual_width(rows)
        worded = [x for x in rows if not _has_value(x)]
        if width > 1 and (not worded or any(len(x.cells) > 1 for x in worded)):
            usual = [x for x in rows if len(x.cells) == width and not x.is_comment]
            scores[delimiter] = (sum(map(_has_value, usual)), len(usual))
    rows = list(_top_rows(text, _ONE_COLUMN))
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
            return _uncommented(row)
    if not (worded := fitting or worded):
        raise NoHeader(
            f"{name} has no header above line {(plain or rows)[0].line}. Add a row that names "
            "each column in words."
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
    raise NoHeader(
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


def _refuse_ambiguous_comments(name: object, header: Row, body: list[Row]) -> None:
    hashed = [x for x in body if _has_hashed_label(header, x)]
    if hashed and any(not x.is_comment and not _has_hashed_label(header, x) for x in body):
        raise InputError(
            f"{name}, line {hashed[0].line} begins with {hashed[0].cells[0][:60]!r}, and could be "
            "a comment or a row. Put a space after the # to leave it out, or delete the #."
        )


def _without_footnotes(header: Row, body: list[Row]) -> list[Row]:
    """Footnotes are set apart below the table, and have words in the first cell alone."""
    if header.filled > 1:
        notes = takewhile(lambda x: not any(x.cells[1:]) and not _has_value(x), reversed(body))
        if starts := [x.line for x in notes if x.after_gap]:
            return [x for x in body if x.line < min(starts)]
    return body


def _require_closed_quotes(name: object, text: str, delimiter: str) -> None:
    """Refuse an unclosed quote, which would swallow the rows below it into one cell."""
    lines = text.split("\n")
    for line, last_line, cells in _records(text, delimiter):
        if any("\n" in cell for cell in cells):
            own = lines[line - 1 : last_line]
            try:
                list(csv.reader(own, delimiter=delimiter, skipinitialspace=True, strict=True))
            except csv.Error:
                raise InputError(
                    f"{name}, line {line} opens a quote that is not closed. Close or delete it."
                ) from None


def _named_columns(path: Path, header: Row, rows: list[Row]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for place, name in enumerate(" ".join(x.split()) for x in header.cells):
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
