"""Split a delimited file into Arrow columns: numbers where all cells are plain, or else text."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from quickstudy.core.delimited import is_skipped, records, wrong_width
from quickstudy.core.errors import InputError
from quickstudy.data.demos.csv_layout import Header

_BLOCK_BYTES = 4 << 20
_TEXT_ROLES = ("episode", "env", "step", "task")  # Arrow would take some of these for dates


class CsvColumns:
    """Those that have a role, without the blank rows. A blank cell is null."""

    def __init__(self, name: str, header: Header, content: bytes) -> None:
        self._name, self._header, self._content = name, header, content
        names, width = header.names, header.width
        if any(names[width:]):
            raise self._wrong_width(next(self._rows())[0], width)
        places = [*map(names.index, header.roles.names), *range(len(names), width)]
        columns = list(map(_tidied, self._split(places).columns))
        self._kept = np.arange(len(columns[0]))
        if all(each.null_count for each in columns):
            self._kept = np.flatnonzero(np.any([mask(x.is_valid()) for x in columns], axis=0))
            columns = [each.take(self._kept) for each in columns]
        self.by_name = dict(zip(header.roles.names, columns, strict=False))
        for nameless in columns[len(self.by_name) :]:
            if nameless.null_count < len(nameless):
                raise self._wrong_width(self.line(int(mask(nameless.is_valid()).argmax())), width)

    def line(self, row: int) -> int:
        return next(islice(self._rows(), self._kept[row], None), (0, []))[0]

    def _split(self, places: list[int]) -> Any:
        header, scalars = self._header, self._header.roles.scalars
        texts = [header.names.index(scalars[role]) for role in _TEXT_ROLES if role in scalars]
        body = pa.py_buffer(self._content).slice(header.body)

        def odd_row(row: Any) -> str:
            return "skip" if is_skipped(row.text, row.text.split(header.delimiter)) else "error"

        def read(handler: Any) -> Any:
            return pyarrow.csv.read_csv(
                pa.BufferReader(body if body.size else b"\n"),
                pyarrow.csv.ReadOptions(
                    use_threads=handler is None,  # which must not call back into Python
                    block_size=_BLOCK_BYTES,
                    column_names=list(map(str, range(header.width))),
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=header.delimiter,
                    newlines_in_values=self._content.find(b'"', header.body) >= 0,
                    invalid_row_handler=handler,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types={str(place): pa.string() for place in texts},
                    include_columns=list(map(str, places)),
                    null_values=[""],
                ),
            )

        try:
            return read(None)
        except pa.ArrowInvalid:
            pass  # perhaps only for a comment, or a short blank row
        try:
            return read(odd_row)
        except pa.ArrowInvalid as error:
            odd = ((line, len(row)) for line, row in self._rows() if len(row) != header.width)
            if (found := next(odd, None)) is None:
                raise InputError(f"{self._name} is damaged: {str(error)[:200]}.") from error
            raise self._wrong_width(*found) from None

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """As Arrow counts them, with their lines. This is slow, and only for messages."""
        body = self._content[self._header.body :].decode()
        for line, _, row in records(body, self._header.delimiter):
            if len(row) == self._header.width or not is_skipped(row[0], row):
                yield self._header.lines + line, row

    def _wrong_width(self, line: int, found: int) -> InputError:
        return wrong_width(self._name, line, found, len(self._header.names))


def mask(flags: Any) -> np.ndarray:
    return np.asarray(pc.fill_null(flags, False), bool)


def _tidied(column: Any) -> Any:
    if column.type in (pa.float64(), pa.int64(), pa.bool_(), pa.null()):
        return pc.cast(column, pa.float64(), safe=False)
    texts = pc.utf8_trim_whitespace(pc.cast(column, pa.string()))
    return pc.if_else(pc.equal(texts, ""), None, texts)
