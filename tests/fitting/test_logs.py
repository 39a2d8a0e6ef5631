"""A log as historians and spreadsheets save it reads like a clean one."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

import quickstudy as qs
from quickstudy.core.logs import read_log, stretches_of
from quickstudy.core.spaces import Box
from quickstudy.core.types import Names

TIMES = np.arange(12) * 30.0
LEVELS, PUMPS = 1.25 + np.arange(12) / 4, np.arange(12) % 3 * 50.0
BEGAN = datetime(2024, 2, 1, 23, 57)  # it passes midnight, on a date that reads both ways
NAMES, SPACE = Names(("level",), ("pump",)), Box((1,), (0.0,), (100.0,), "float64")


def read(text, **options):
    Path("log.csv").write_text(text)
    return read_log(Path("log.csv"), ["pump"], ["level"], options.pop("renamed", {}), **options)


def table(header="Time,level,pump", stamp=lambda t: f"{t:g}", row="{},{:g},{:g}"):
    rows = (row.format(stamp(t), *x) for t, *x in zip(TIMES, LEVELS, PUMPS, strict=True))
    return "\n".join([header, *rows, ""])


def written(form):
    return lambda t: (BEGAN + timedelta(seconds=t)).strftime(form)


def assert_clean(log):
    np.testing.assert_allclose(log.times, TIMES, atol=1e-3)
    np.testing.assert_array_equal([log.columns["level"], log.columns["pump"]], [LEVELS, PUMPS])


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.250Z", "%Y-%m-%dT%H:%M:%S+01:00"),
        *("%d.%m.%Y %H:%M:%S", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%m/%d/%y %H:%M:%S"),
        *("%d-%b-%y %H:%M:%S.000", '"%b %d, %Y %I:%M:%S %p"', "%a %b %d %H:%M:%S CET %Y"),
        *("%Y/%m/%d %H:%M:%S UTC", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%S", "%d.%m.%Y %H.%M.%S"),
        *("%H:%M:%S", "%H:%M:%S %d/%m/%Y", "%s"),
    ],
)
def test_timestamps(form):
    assert_clean(read(table("Timestamp,level,pump", written(form))))


@pytest.mark.parametrize(
    "text",
    [
        table("Time (min),Level [m],PUMP (%)", lambda t: t / 60),
        table("time_ms,level,pump", lambda t: int(1000 * t)),
        table("Time,level,pump\nh,m,%", lambda t: t / 3600),
        table("Date,Time,level,pump", written("%d/%m/%Y,%H:%M:%S")),
        table("Zeit;level;pump", written("%d/%m/%Y %H:%M:%S"), "{};{:g};{:g}").replace(".", ","),
        table("Export of unit 3\nTags:,level,pump\nInterval,30\n\nTime,level,pump"),
        table("Time,Mode,level,Status,pump,Shift", row="{},AUTO,{:g},Good,{:g},night"),
        "\n".join(["Time,level,pump", *table().splitlines()[:0:-1]]),
        table() + "\nEnd of report\n",
        table() + table().splitlines()[-1],
    ],
    ids=[
        *("units", "suffix", "row of units", "date apart", "decimal comma", "titles"),
        *("text columns", "newest first", "footer", "repeated row"),
    ],
)
def test_layouts(text):
    assert_clean(read(text))


def test_a_change_of_zone_is_no_jump():
    def stamp(t):
        return written("%FT%T+01:00")(t) if t < 150 else written("%FT%T+02:00")(t + 3600)

    assert_clean(read(table(stamp=stamp)))


def test_names_of_the_logs_own():
    names = {"level": "LIC1.PV", "pump": "LIC1.OP"}
    assert_clean(read(table("When,LIC1.PV (m),LIC1.OP"), renamed=names, time="When"))


def test_words_are_no_readings_and_a_blank_action_holds():
    rows = [
        "0,Bad Input,Bad Input",
        "1,1,on",
        "2,I/O Timeout,1",
        "3,3,Off",
        "4,#N/A,7",
        "5,5,",
        "6,6,7",
    ]
    log = read("\n".join(["t,level,pump", *rows]))
    (stretch,) = stretches_of(log, NAMES, SPACE, ["level"], 1)
    assert stretch.actions.ravel().tolist() == [1, 1, 0, 7, 7] and log.rows == 7
    np.testing.assert_array_equal(stretch.readings.ravel(), [1, np.nan, 3, np.nan, 5, 6])


@pytest.mark.parametrize("step", [10, 45, 60])
def test_a_step_gets_the_mean_of_the_action_over_its_time(step):
    (stretch,) = stretches_of(read(table()), NAMES, SPACE, ["level"], step)
    each_second = np.repeat([*PUMPS, PUMPS[-1]], 30)[: step * len(stretch.actions)]
    np.testing.assert_allclose(stretch.actions.ravel(), each_second.reshape(-1, step).mean(axis=1))
    np.testing.assert_allclose(stretch.at, TIMES / step)


def test_an_action_that_is_long_unknown_is_a_gap():
    rows = [f"{t},{t},{'Comm Fail' if 10 <= t < 20 else 1}" for t in range(30)]
    stretches = stretches_of(read("\n".join(["t,level,pump", *rows])), NAMES, SPACE, ["level"], 1)
    assert [(x.start, len(x.at)) for x in stretches] == [(0, 10), (20, 10)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table(stamp=written("%d/%m/%Y %H:%M")), "line 3.*repeats the time"),
        (table(stamp=lambda t: t % 200), "line 9.*earlier than the row above"),
        (table(stamp=lambda t: f"{1 + t // 30:.0f}/1/2024"), "day or the month"),
        (table(stamp=lambda t: "soon" if t == 60 else written("%T")(t)), "line 4.*'soon'.*no time"),
        (table(row="{},{:g} m,{:g}"), "line 2, column 'level'.*without units"),
        (table(stamp=lambda t: 45_000 + t / 86_400), "count of days"),
        (table(row="{},high,{:g}"), "'level' holds no numbers"),
        (table("Time,level (m),level (ft),pump", row="{0},{1},{1},{2}"), "two columns for level"),
        (table("Time,height,pump"), "no column 'level'.*--column level=NAME"),
        ("Time,level,pump\n", "no numbers|rows"),
    ],
)
def test_an_ambiguous_log_names_its_cause(text, message):
    with pytest.raises(qs.InputError, match=message):
        read(text)


def test_times_in_another_unit_are_refused():
    days = read(table(stamp=lambda t: t / 86_400))
    with pytest.raises(qs.InputError, match=r"covers 0 steps.*Time \(min\)"):
        stretches_of(days, NAMES, SPACE, ["level"], 30)
