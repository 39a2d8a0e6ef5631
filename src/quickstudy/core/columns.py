"""A large table's columns as arrays. It is apart from `tables` so that a worker needs no Arrow."""

import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from quickstudy.core.cells import (
    FRACTION,
    FRACTION_OR_THOUSANDS,
    cell_numbers,
    decimal_marks,
    word_value,
)
from quickstudy.core.errors import InputError
from quickstudy.core.tables import COMMENT_MARKS, Row, TableText, refuse_summary

_BLOCK_BYTES = 4 << 20
_BEGINS_AS_NUMBER = re.compile(r"[-+−–.,(\s]*\d")
_BEGINS_AS_VALUE = r"^(array|tensor|np\.\w+)?[-+.\[( ]*\d"


class NumericColumns:
    """Some columns of a table, without the rows in which all of them are blank.

    The cells of `vectors` may hold several numbers without brackets. With `words`, a cell such as
    "Bad Input" is NaN, and not an error.
    """

    has_blanks = True

    def __init__(
        self, table: TableText, names: Sequence[str], vectors: Collection[str], words: bool = False
    ) -> None:
        self._has_words = words
        self.name, self._table, self._vectors = str(table.name), table, vectors
        self._places = list(map(table.header.cells.index, names))
        if (columns := _split_by_arrow(table, self._places)) is None:
            rows = [row.cells for row in table.rows() if any(row.cells[x] for x in self._places)]
            columns = [pa.array([row[x] or None for row in rows], "string") for x in self._places]
        self._cells = dict(zip(names, columns, strict=True))
        self._numbers: dict[str, np.ndarray] = {}
        if 0 in self._places:
            labels = columns[self._places.index(0)][-2:].to_pylist()
            if len(set(labels)) > 1:
                refuse_summary(self.name, table.text.rstrip().count("\n") + 1, str(labels[-1]))

    def numbers(self, column: str) -> np.ndarray:
        """[rows] or [rows, width], with NaN where a cell is blank."""
        if column not in self._numbers:
            values = self._cast(column)
            self._numbers[column] = self._cell_by_cell(column) if values is None else values
        return self._numbers[column]

    def labels(self, column: str) -> np.ndarray:
        """A code for each row's label. 3 and 3.0 are the same label."""
        texts = pc.cast(self._cells[column], pa.string())
        if texts.null_count:
            place = self.place(pc.index(texts.is_null(), True).as_py(), column)
            raise InputError(f"{place} is blank. Fill it in.")
        distinct = pc.unique(texts)
        whole = pc.replace_substring_regex(distinct, r"^(\d+)[.,]0+$", r"\1")
        return np.asarray(pc.index_in(whole, whole))[np.asarray(pc.index_in(texts, distinct))]

    def is_blank(self, column: str) -> np.ndarray:
        return np.asarray(self._cells[column].is_null())

    def texts(self, column: str) -> list[str]:
        return pc.fill_null(pc.cast(self._cells[column], pa.string()), "").to_pylist()

    def cell(self, row: int, column: str) -> object:
        return self._cells[column][row].as_py()

    def place(self, row: int, column: str) -> str:
        """A cell's file, line and column. Arrow keeps no line numbers, so this rereads the text."""
        lines = (
            x.line
            for x in self._table.body()
            if any(x.cells[i] for i in self._places if x.cells[i:])
        )
        return f"{self.name}, line {next(islice(lines, row, None), '?')}, column {column!r}"

    @cached_property
    def _marks(self) -> dict[str, set[str]]:
        if self._table.delimiter == "," and '"' not in self._table.text:  # no cell has a comma
            return {name: {"."} for name in self._cells}
        return decimal_marks({x: self._shown(x) for x in self._cells}, commas_may_separate=True)

    def _shown(self, column: str) -> set[str]:
        """The decimal marks that a column's own cells show."""
        if (texts := self._cells[column]).type != pa.string():
            return {"."}
        shown = {x for x in ".," if _has(texts, x) and _any_match(texts, FRACTION[x])}
        if "," in shown and self._table.delimiter != ";":
            commas = texts.filter(pc.match_substring_regex(texts, FRACTION[","]))
            may_be_pairs = column in self._vectors and len(commas) == len(texts)
            if may_be_pairs or _all_match(commas, FRACTION_OR_THOUSANDS):
                shown.remove(",")
        return shown

    def _cast(self, column: str) -> np.ndarray | None:
        """The column as floats by Arrow's cast, or None unless all cells are plain numbers."""
        texts, marks = self._cells[column], self._marks[column]
        if marks == {","} and not _has(texts, "."):
            texts = pc.replace_substring(texts, ",", ".")
        elif "," in marks and texts.type == pa.string():
            return None
        with suppress(pa.ArrowInvalid):
            pc.cast(texts[:1], pa.float64())  # a cast is slow to fail on a whole column
            return np.asarray(pc.cast(texts, pa.float64()))
        return None

    def _cell_by_cell(self, column: str) -> np.ndarray:
        distinct = pc.unique(texts := pc.fill_null(self._cells[column], ""))
        rows, values, width = np.asarray(pc.index_in(texts, distinct)), [], 0
        reading = self._marks[column], self._table.delimiter, column in self._vectors
        for number, text in enumerate(distinct.to_pylist()):
            try:
                is_word = self._has_words and not _BEGINS_AS_NUMBER.match(text)
                found = [word_value(text)] if is_word else cell_numbers(text, *reading)
                values.append(found)
                if len(found) > 1 or not math.isnan(found[0]):
                    if width and len(found) != width:
                        raise ValueError(
                            f"of width {len(found)}, not {width} as above. Mend that row"
                        )
                    width = len(found)
            except ValueError as problem:
                place = self.place(int((rows == number).argmax()), column)
                raise InputError(f"{place} is {text[:60]!r}, {problem}.") from None
        table = np.array([each if len(each) == width else each * max(width, 1) for each in values])
        return table[rows] if width > 1 else table[rows, 0]


def _split_by_arrow(table: TableText, places: list[int]) -> list[Any] | None:
    """The columns, with null where blank. None if some row needs the slower `TableText.rows`."""
    first, names = table.first_row(), table.header.cells
    if first is None or any(names[len(first.cells) :]):
        return None
    nameless = range(len(names), len(first.cells))
    if (read := _read(table, first, {0, *places, *nameless})) is None:
        return None
    if any(read[place].null_count < len(read[place]) for place in nameless):
        return None
    columns = [read[place] for place in places]
    if all(each.null_count for each in columns):
        filled = np.any([np.asarray(each.is_valid()) for each in columns], axis=0)
        columns = [each.filter(filled) for each in columns]
    # Arrow reads a full-width comment, a repeated header or a footnote as a row. Detect those.
    has_values = any(x.type != pa.string() and not x.null_count for x in columns)
    has_values = has_values or any(_all_match(x, _BEGINS_AS_VALUE) for x in columns)
    has_comments = any(x in table.text for x in "#/`") and _any_match(read[0], "^[#/`]")
    return columns if has_values and not has_comments else None


def _read(table: TableText, first: Row, places: set[int]) -> dict[int, Any] | None:
    body = table.text.encode()
    if (has_quotes := b'"' in body) and body.count(b'"') % 2:
        return None
    is_padded = b" " in body or (b"\t" in body and table.delimiter != "\t")
    as_text = {str(place): pa.string() for place in places}
    fractions = (x for x in places if re.fullmatch(r"-?\d+\.\d*[1-9]", first.cells[x]))
    as_numbers = as_text | {str(place): pa.float64() for place in fractions}

    def skip_comment(row: Any) -> str:
        is_blank = not row.text.replace(table.delimiter, "").strip()
        return "skip" if is_blank or row.text.startswith(COMMENT_MARKS) else "error"

    for types, handler in ((as_numbers, None), (as_numbers, skip_comment), (as_text, skip_comment)):
        with suppress(pa.ArrowInvalid):
            read = pyarrow.csv.read_csv(
                pa.BufferReader(body),
                pyarrow.csv.ReadOptions(
                    use_threads=handler is None,  # threads must not call back into Python
                    block_size=_BLOCK_BYTES,
                    skip_rows=first.line - 1,
                    column_names=list(map(str, range(len(first.cells)))),
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=table.delimiter,
                    newlines_in_values=has_quotes,
                    invalid_row_handler=handler,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
            return {x: _trimmed(read[str(x)]) if is_padded else read[str(x)] for x in places}
    return None


def _trimmed(texts: Any) -> Any:
    if texts.type != pa.string():
        return texts
    texts = pc.utf8_trim_whitespace(texts)
    is_blank = pc.equal(texts, "")
    return pc.if_else(is_blank, None, texts) if pc.any(is_blank).as_py() else texts


def _has(texts: Any, mark: str) -> bool:
    return bool(pc.any(pc.match_substring(texts, mark)).as_py())


def _any_match(texts: Any, pattern: str) -> bool:
    return any(
        pc.any(pc.match_substring_regex(x.cast("string"), pattern)).as_py()
        for x in (texts[:100], texts)
    )


def _all_match(texts: Any, pattern: str) -> bool:
    parts = (pc.match_substring_regex(x.cast("string"), pattern) for x in (texts[:100], texts))
    return all(pc.all(x, skip_nulls=False).as_py() for x in parts)
