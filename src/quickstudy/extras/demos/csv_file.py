"""CSV and TSV. Arrow reads plain numbers; `core/cells.py` reads the rest."""

import io
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from quickstudy.core import tables
from quickstudy.core.errors import InputError
from quickstudy.core.tables import is_data, is_skipped, records, wrong_width
from quickstudy.extras.demos.episodes import Demonstrations
from quickstudy.extras.demos.roles import Columns, MissingRole, Roles, find_roles
from quickstudy.extras.demos.steps import split_episodes

# Find a delimited file's header and delimiter.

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


# Split a delimited file into Arrow columns: numbers where all cells are plain, or else text.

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


# CSV and TSV.


def read_csv(name: str, content: bytes, columns: Columns) -> Demonstrations:
    """`content` is UTF-8."""
    header = find_header(name, content, columns)
    table = _Table(name, header, CsvColumns(name, header, content))
    episodes = split_episodes(table, header.roles)
    return Demonstrations(name, "csv", episodes, roles=header.roles)


class _Table:
    has_blanks = True

    def __init__(self, name: str, header: Header, columns: CsvColumns) -> None:
        self.name, self._header, self._columns = name, header, columns
        self._texts = {k: x for k, x in columns.by_name.items() if x.type == pa.string()}
        self._numbers: dict[str, np.ndarray] = {}
        self._decimal_commas: bool | None = None

    def numbers(self, column: str) -> np.ndarray:
        if column not in self._numbers:
            texts = self._columns.by_name[column]
            values = _plain_numbers(texts)
            if values is None and self._has_decimal_commas():
                commas = pc.match_substring_regex(texts, tables.DECIMAL_COMMA)
                texts = pc.if_else(commas, pc.replace_substring(texts, ",", "."), texts)
                values = _plain_numbers(texts)
            self._numbers[column] = self._cell_by_cell(column, texts) if values is None else values
        return self._numbers[column]

    def labels(self, column: str) -> np.ndarray:
        texts = self._texts[column]
        if texts.null_count:
            place = self.place(int(mask(texts.is_null()).argmax()), column)
            raise InputError(f"{place} is blank. Fill it in.")
        distinct = pc.unique(texts)
        whole = pc.replace_substring_regex(distinct, r"^(\d+)[.,]0+$", r"\1")
        return np.asarray(pc.index_in(whole, whole))[np.asarray(pc.index_in(texts, distinct))]

    def cell(self, row: int, column: str) -> object:
        return self._texts[column][row].as_py()

    def place(self, row: int, column: str) -> str:
        return f"{self.name}, line {self._columns.line(row)}, column {column!r}"

    def _has_decimal_commas(self) -> bool:
        if self._decimal_commas is None:
            self._decimal_commas = self._judge_commas()
        return self._decimal_commas

    def _judge_commas(self) -> bool:
        """Is 1,250 a fraction, over a thousand or a pair? The rest of the file must settle it."""
        delimiter, _, roles, *_ = self._header
        vectors = [names for role in roles.vectors.values() for names in role.values()]
        reward = [roles.scalars["reward"]] if "reward" in roles.scalars else []
        values = [name for names in vectors for name in names] + reward
        may_be_pairs = {names[0] for names in vectors if len(names) == 1 and delimiter != ";"}

        def matching(pattern: str, name: str) -> np.ndarray:
            return mask(pc.match_substring_regex(self._texts[name], pattern))

        commas = {
            name: matching(tables.DECIMAL_COMMA, name)
            for name in (*values, *roles.scalars.values())
            if name in self._texts
        }
        commas = {name: found for name, found in commas.items() if found.any()}
        if not commas:
            return False
        single = [name for name in commas if name not in may_be_pairs or not commas[name].all()]
        points = any(
            (
                matching(tables.DECIMAL_POINT, x) if x in self._texts else self.numbers(x) % 1 > 0
            ).any()
            for x in values
        )
        if points and not single:
            return False
        fraction = any((commas[x] & ~matching(tables.THOUSANDS, x)).any() for x in commas)
        if single and not points and (fraction or delimiter == ";"):
            return True
        column = next(iter(single or commas))
        row = int(commas[column].argmax())
        raise InputError(
            f"{self.place(row, column)} is {self._texts[column][row].as_py()!r}, and the rest of "
            "the file does not settle what that comma means. Use decimal points throughout, no "
            "thousands separators, and [brackets] around vectors."
        )

    def _cell_by_cell(self, column: str, texts: Any) -> np.ndarray:
        distinct = pc.unique(texts := pc.fill_null(texts, ""))
        rows, values, width = np.asarray(pc.index_in(texts, distinct)), [], 0
        is_alone = [column] in (x for r in self._header.roles.vectors.values() for x in r.values())
        for number, text in enumerate(distinct.to_pylist()):
            try:
                found = tables.cell_values(text, self._has_decimal_commas())
                if len(found) > 1 and not is_alone and text[0] not in "[(at":
                    raise ValueError("which is not one number. Use no thousands separators")
                if (is_filled := len(found) > 1 or found[0] == found[0]) and not width:
                    width = len(found)
                if is_filled and len(found) != width:
                    raise ValueError(f"of width {len(found)}, not {width} as above. Mend that row")
            except ValueError as problem:
                place = self.place(int((rows == number).argmax()), column)
                raise InputError(f"{place} is {text[:60]!r}, {problem}.") from None
            values.append(found)
        table = np.array([each if len(each) == width else each * max(width, 1) for each in values])
        return table[rows] if width > 1 else table[rows, 0]


def _plain_numbers(column: Any) -> np.ndarray | None:
    try:
        return np.asarray(pc.cast(column, pa.float64()))
    except pa.ArrowInvalid:
        return None
