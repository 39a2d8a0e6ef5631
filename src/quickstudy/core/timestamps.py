"""From a log's timestamps to seconds."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime

import numpy as np
from dateutil import parser

from quickstudy.core.errors import InputError

_DAY = 86_400
# dateutil takes 50 µs for a stamp, so it reads only the distinct dates, and this reads the clocks.
_STAMP = re.compile(
    r"(?P<date>.*?)(?:(?<![\d:])(?P<h>\d+):(?P<m>\d\d?)(?::(?P<s>\d\d?))?(?P<part>[.,:]\d+)?"
    r"\s*(?P<half>[ap](?=\.?m\b))?(?:\.?m\b\.?)?\s*(?:z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<zh>\d\d?):?(?P<zm>\d\d)?)?(?P<rest>.*))?",
    re.IGNORECASE,
)
_COMPACT = re.compile(r"^((?:19|20)\d{6})T?(\d\d)(\d\d)(\d\d)")
_DOTTED_CLOCK = re.compile(r"(?<=\d )(\d\d?)\.(\d\d)\.(\d\d)(?=$|[ .,])")


def is_compact_stamp(text: str) -> bool:
    """As 20240301120000, which is no number."""
    return bool(_COMPACT.match(text))


def seconds_of(texts: Sequence[str], place: Callable[[int], str]) -> np.ndarray:
    """From an arbitrary origin. `place` names a row's cell."""
    parsed = [_date_and_clock(text) for text in texts]
    dates = list(dict.fromkeys(date for date, _ in parsed))
    number = {date: n for n, date in enumerate(dates)}
    index = np.array([number[date] for date, _ in parsed])
    clocks = np.array([clock for _, clock in parsed])
    readings = [np.array([_day(x, day_first) for x in dates])[index] for day_first in (False, True)]
    if (unread := np.isnan(clocks) | np.isnan(readings[0])).any():
        row = int(unread.argmax())
        raise InputError(
            f"{place(row)} is {texts[row][:60]!r}, which is no time. Write it as "
            "2024-03-01 14:30:00, or name another column with --time."
        )
    if dates == [""]:  # a clock alone starts again at midnight
        return np.unwrap(clocks, period=_DAY) if clocks.max() < _DAY else clocks
    if "" in dates:
        raise InputError(f"{place(int(np.argmax(index == number[''])))} lacks its date. Add it.")
    # Only intervals matter. If 01/02 is followed by 02/02, the wrong reading jumps by a month.
    times = [(days - days[0]) * _DAY + clocks for days in readings]
    travelled = [np.abs(np.diff(each)).sum() for each in times]
    if travelled[0] != travelled[1] and len(dates) == len(texts):
        raise InputError(
            f"{place(0)} is {texts[0]!r}, and the log does not show whether the day or the month "
            "comes first. Write dates as 2024-03-01."
        )
    return times[int(np.argmin(travelled))]


def _date_and_clock(text: str) -> tuple[str, float]:
    text = _DOTTED_CLOCK.sub(r"\1:\2:\3", _COMPACT.sub(r"\1 \2:\3:\4", text))
    found = _STAMP.fullmatch(" ".join(text.split()))
    assert found is not None  # every part is optional
    date, hours, minutes, seconds, part, half, sign, zone_hours, zone_minutes, rest = found.groups()
    date = f"{date.removesuffix('T')} {rest or ''}".strip(" ,_-")
    if hours is None:
        return date, 0.0 if date else np.nan
    if seconds is None and part:  # a spreadsheet's 12:30.5 is minutes and seconds
        hours, minutes, seconds = "0", hours, minutes
    clock = int(hours) % 12 + 12 * (half.lower() == "p") if half else int(hours)
    zone = int(f"{sign}1") * (60 * int(zone_hours) + int(zone_minutes or 0)) if sign else 0
    fraction = float(f"0.{part[1:]}") if part else 0.0
    return date, 60 * (60 * clock + int(minutes) - zone) + int(seconds or 0) + fraction


def _day(date: str, day_first: bool) -> float:
    """A named zone is ignored, as is the order asked for where the year comes first."""
    if not date:
        return 0
    try:
        day_first &= not re.match(r"\d{4}", date)
        day = parser.parse(
            f"00:00 {date}",
            default=datetime(2000, 1, 1),
            dayfirst=day_first,
            fuzzy=True,
            ignoretz=True,
        )
    except (ValueError, OverflowError):
        return np.nan
    return day.toordinal() if re.search(r"\d", date) else np.nan
