"""A table of units as people save it: the clean one's values, or a message with a place."""

import contextlib
import zipfile
from pathlib import Path

import pytest
from demo_files import text_of
from hypothesis import given, settings
from hypothesis import strategies as st

from quickstudy.core.errors import InputError
from quickstudy.core.tables import read_table

NAMES = ["unit", "serial", "mass", "poles", "gains", "worn", "built"]
ROWS = [
    ["Müller", "007", "1250.5", "4", "[1, 2]", "true", "2026-01-02"],
    ["B, spare", "120", "-0.25", "12000", "[3, 4]", "FALSE", ""],
    ["25 °C", "031", "3", "6", "[5, 6]", "n/a", "2026-03-04"],
]
CLEAN = [NAMES, *ROWS]
EXPECTED = {
    "unit": ["Müller", "B, spare", "25 °C"],
    "serial": ["007", "120", "031"],
    "mass": [1250.5, -0.25, 3.0],
    "poles": [4, 12000, 6],
    "gains": [[1, 2], [3, 4], [5, 6]],
    "worn": [True, False, None],
    "built": ["2026-01-02", None, "2026-03-04"],
}
TEXT = text_of(CLEAN)
COMMAS = text_of(CLEAN, ";").replace(".", ",")


def read(content):
    Path("units.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(Path("units.csv"))


SAVED_AS = {
    "clean": TEXT,
    **{x: TEXT.encode(x) for x in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")},
    "crlf": text_of(CLEAN, ending="\r\n"),
    "old mac": text_of(CLEAN, ending="\r"),
    "tabs": text_of(CLEAN, "\t"),
    "decimal commas": COMMAS,
    "quoted decimal commas": text_of([[x.replace(".", ",") for x in row] for row in CLEAN]),
    "declared": "sep=;\n" + COMMAS,
    "titles": "Units, as measured\nCount,3\n\n" + TEXT,
    "padded title": "Units,,,,,,\n,,,,,,\n" + TEXT,
    "units": text_of([NAMES, ["", "", "kg", "-", "N·m/rad", "", ""], *ROWS]),
    "bracketed units": text_of([NAMES, ["", "", "[stone]", "1", "", "", ""], *ROWS]),
    "comments": "#bench 2\n" + text_of([NAMES, ROWS[0], ["# gone", *ROWS[0][1:]], *ROWS[1:]]),
    "numpy's header": "# " + TEXT,
    "blank rows": text_of([NAMES, [], ROWS[0], [""] * 7, [" "], *ROWS[1:], []]),
    "empty columns": text_of([["", *row, "", ""] for row in CLEAN]),
    "index": text_of([["", *NAMES], *([str(i), *x] for i, x in enumerate(ROWS))]),
    "spaces": "".join(", ".join(f'"{x} "' for x in row) + "\n" for row in CLEAN),
    "thousands": TEXT.replace("1250.5", '"1,250.5"').replace("12000", '"12,000"'),
    "thousands with points": COMMAS.replace("1250", "1.250").replace("12000", "12.000"),
    "thousands with spaces": COMMAS.replace("1250", "1\u202f250").replace("12000", "12 000"),
    "minus": TEXT.replace("-0.25", "−0.25"),
    "numpy's print": TEXT.replace("[1, 2]", "[1 2]"),
    "joined": text_of([NAMES, ROWS[0], NAMES, *ROWS[1:]]),
    "footnote": TEXT + "\nMeasured on bench 2\n",
    "markdown": "".join(f"| {' | '.join(x)} |\n" for x in [NAMES, ["---"] * 7, *ROWS]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_saved_table_reads_like_the_clean_one(form):
    assert repr(read(SAVED_AS[form]).columns) == repr(EXPECTED)  # which tells 3 from 3.0


SMALL = {
    "mass\n1\n2.5\n": {"mass": [1.0, 2.5]},
    "mass\n1,5\n2,25\n": {"mass": [1.5, 2.25]},
    "Units, as measured\nmass\nkg\n1\n2\n": {"mass": [1, 2]},
    "mass\n1\n\x1a": {"mass": [1]},
    "mass\nn/a\n2\n": {"mass": [None, 2]},
    "unit,m\n×,21.9\n": {"unit": ["×"], "m": [21.9]},
    "m,l\n-,-\n１．５,2\n": {"m": [1.5], "l": [2]},
    "m\n1\n#DIV/0!\n": {"m": [1, "#DIV/0!"]},
    "m\n1.250\n": {"m": [1.25]},
    "m,l\n1,250\n": {"m": [1], "l": [250]},
    "m;l\n1,250;2\n": {"m": [1.25], "l": [2]},
    "metal\nsteel\nnone\n": {"metal": ["steel", "none"]},
    "unit,metal\n#1,steel\n#2,cast iron\n": {"unit": ["#1", "#2"], "metal": ["steel", "cast iron"]},
    "# m l\n1e0 2\n3   4\n": {"m": [1.0, 3.0], "l": [2, 4]},
    ",m\nA,1\nB,2 kg\n": {"index": ["A", "B"], "m": [1, "2 kg"]},
    'k;m\n"[0,5; 1]";0,5\n': {"k": [[0.5, 1.0]], "m": [0.5]},
    'k\n"[[1, 2], [3, 4]]"\n': {"k": [[[1, 2], [3, 4]]]},
}


@pytest.mark.parametrize("text", SMALL)
def test_small_tables(text):
    assert repr(read(text).columns) == repr(SMALL[text])


def test_lines_are_the_files_own():
    assert read('sep=,\nTitle\n\nnote,m\n"a\nb",1\n# c\n\nd,2\n').lines == [5, 9]


REFUSED = {
    'unit,m\nA,"1,250"\n': "line 2, column 'm' is '1,250'.*decimal points",
    "unit;m\nA;1.250\n": "line 2, column 'm' is '1.250'",
    "unit;m\nA;1.5\nB;2,5\n": "line 3, column 'm' is '2,5'",
    'k,m\n"1,2",0.5\n': "line 2, column 'k'.*brackets",
    "unit,m\nA,1,5\nB,2,5\n": "line 2 has 3 cells.*decimal comma",
    "unit,m,\nA,1,5\n": "line 2 has '5' in column 3",
    "unit,m,l\nA,1,2\nB,1\n": "line 3 has 2 cells.*truncated",
    'm,note\n1,"a\n2,b\n': "line 2 opens a quote",
    "m,k\n1,[1 2\n": "line 2, column 'k'.*brackets do not match",
    "m,k\n1,[1 ... 2]\n": "line 2, column 'k'.*left out",
    "m,l, m\n1,2,3\n": "line 1 has two columns called 'm'",
    "unit,m\nA,1\nB,2\nTotal,3\n": "line 4 begins with 'Total'",
    "unit,mass\nA,heavy\nB,2\n": "line 1 and line 2 could each be the header",
    "unit,m\nA,1\n#B,2\n": "line 3.*a comment or a row",
    "unit,m\n": "no rows",
    "1,2,3\n4,5,6\n": "no header",
    " \n": "is empty",
    "PAR1\0\0\1\2\0": "binary",
}


@pytest.mark.parametrize("text", REFUSED)
def test_a_refusal_names_the_place(text):
    with pytest.raises(InputError, match=rf"units\.csv.*{REFUSED[text]}"):
        read(text)


def test_a_workbook_and_a_huge_file_are_refused():
    with zipfile.ZipFile("units.xlsx", "w") as workbook:
        workbook.writestr("[Content_Types].xml", "<Types/>")
    with pytest.raises(InputError, match=r"workbook.*as CSV"):
        read_table(Path("units.xlsx"))
    with Path("huge.csv").open("wb") as file:
        file.truncate(17 << 20)
    with pytest.raises(InputError, match="over 16 MiB"):
        read_table(Path("huge.csv"))


@settings(max_examples=300)
@given(st.text('a1,;.\n"# []-\t|e\ufeff', max_size=30))
def test_any_text_is_read_or_refused_and_never_crashes(text):
    with contextlib.suppress(InputError):
        columns, lines = read(text)
        assert lines and {len(x) for x in columns.values()} == {len(lines)}
