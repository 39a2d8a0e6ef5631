"""The rows of a CSV or TSV file, and the lines that they are on."""

import csv
import io
from collections.abc import Iterator

from quickstudy.core.errors import InputError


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
