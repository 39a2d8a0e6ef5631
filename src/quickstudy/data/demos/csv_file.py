"""CSV and TSV. Arrow reads plain numbers; `core/cells.py` reads the rest."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quickstudy.core import cells
from quickstudy.core.errors import InputError
from quickstudy.data.demos.csv_columns import CsvColumns, mask
from quickstudy.data.demos.csv_layout import Header, find_header
from quickstudy.data.demos.episodes import Demonstrations
from quickstudy.data.demos.roles import Columns
from quickstudy.data.demos.steps import split_episodes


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
                commas = pc.match_substring_regex(texts, cells.DECIMAL_COMMA)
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
            name: matching(cells.DECIMAL_COMMA, name)
            for name in (*values, *roles.scalars.values())
            if name in self._texts
        }
        commas = {name: found for name, found in commas.items() if found.any()}
        if not commas:
            return False
        single = [name for name in commas if name not in may_be_pairs or not commas[name].all()]
        points = any(
            (
                matching(cells.DECIMAL_POINT, x) if x in self._texts else self.numbers(x) % 1 > 0
            ).any()
            for x in values
        )
        if points and not single:
            return False
        fraction = any((commas[x] & ~matching(cells.THOUSANDS, x)).any() for x in commas)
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
                found = cells.cell_values(text, self._has_decimal_commas())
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
