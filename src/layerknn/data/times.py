"""Points in time as users have them, read as seconds since 1970.

A time without a zone is in this machine's, as it is in Python's `datetime`.
"""

import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from numbers import Real
from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, Either
from layerknn.core.samples import is_gap
from layerknn.core.tasks import Place
from layerknn.data.schema import GAPS

# In 1973. An earlier time is a placeholder, or a number that was not meant as seconds.
EARLIEST = 1e8
# A time that is read in the wrong zone is off by up to 26 hours.
MOST_AHEAD = 2 * 86_400
_MONTHS = "january february march april may june july august september october november december"
_CLOCK = (
    r"(?:(?:,? at |,? |t)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"(?: ?(?P<half>[ap])\.?m\.?)? ?(?P<utc>z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?)?"
)
_WEEKDAY, _YEAR = r"(?:[a-z]{3,9},? )?", r"(?P<year>\d{4}|\d\d)"
_DAY, _MONTH = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<month>[a-z]{3,9})\.?"
_EITHER_ORDER = re.compile(rf"(?P<one>\d\d?)(?P<mark>[./-])(?P<two>\d\d?)(?P=mark){_YEAR}{_CLOCK}")
_FORMS = [
    re.compile(rf"(?P<year>\d{{4}})[./-](?P<month>\d\d?)[./-](?P<day>\d\d?){_CLOCK}"),
    re.compile(rf"{_WEEKDAY}{_DAY}[ /-]{_MONTH},?[ /-]{_YEAR}{_CLOCK}"),
    re.compile(rf"{_WEEKDAY}{_MONTH} {_DAY},? {_YEAR}{_CLOCK}"),
    _EITHER_ORDER,
]
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?(h|hours?|d|days?|w|weeks?)")
_SPAN_SECONDS = {"h": 3_600, "d": 86_400, "w": 604_800}
_SPELLING = "Write it like 2026-01-31 or 2026-01-31 14:30:00+01:00."


class _NoTime(Exception):
    """Says why a value is not taken, as the rest of a sentence."""


def seconds(values: Sequence[Any], place: Place) -> np.ndarray:
    """Each of a column's `values`, or NaN where it is missing. `place` names a row in a refusal.

    Whether the day or the month comes first is taken from the dates that allow only one order.
    """
    found, latest = np.empty(len(values)), time.time() + MOST_AHEAD
    texts = (_EITHER_ORDER.fullmatch(_tidy(x)) for x in values if isinstance(x, str))
    pairs = {(int(x["one"]) > 12, int(x["two"]) > 12) for x in texts if x}
    orders = {first for first, second in pairs if first != second}
    day_first = orders.pop() if len(orders) == 1 else None
    for row, value in enumerate(values):
        try:
            found[row] = moment = _seconds(value, day_first)
            if moment > latest:
                raise _NoTime("is in the future. Give the time when the input arose, or none.")
            if moment < EARLIEST:
                raise _NoTime("is before 1973. If it stands for a missing time, clear it.")
        except _NoTime as error:
            raise ArgumentError(f'{place(row)}: the time "{value!s:.60}" {error}') from None
    return found


def beginning(since: Any) -> float:
    """A user's `since`, which is a time as in a column, or a span back from now."""
    value = since.astype("timedelta64[us]").item() if isinstance(since, np.timedelta64) else since
    if isinstance(value, str) and (span := _SPAN.fullmatch(_tidy(value))):
        return time.time() - float(span[1]) * _SPAN_SECONDS[span[2][0]]
    if isinstance(value, timedelta) and value >= timedelta(0):
        return time.time() - value.total_seconds()
    with suppress(_NoTime):
        if not math.isnan(moment := _seconds(value, None)):
            return moment
    raise ArgumentError(
        Either("since", "--since"),
        ' must be a date or time such as "2026-03-01" or "2026-03-01 14:00", or a span such as '
        f'"7d" or "12h", not {since!r}.',
    )


def _seconds(value: Any, day_first: bool | None) -> float:
    try:
        if isinstance(value, np.datetime64):
            value = value.astype("datetime64[us]").item()
        if is_gap(value):
            return math.nan
        if isinstance(value, str):
            if value.strip() in GAPS or value == "NaT":
                return math.nan
            value = _parsed(_tidy(value), day_first)
        if isinstance(value, datetime):
            # pandas' own method would take a time without a zone for UTC.
            return datetime.timestamp(value)
        if isinstance(value, date):
            return datetime(value.year, value.month, value.day).timestamp()
        if isinstance(value, Real):
            return _counted(float(value))
    except (ValueError, OverflowError, OSError) as error:
        raise _NoTime(f"does not exist ({error}). Correct it.") from None
    raise _NoTime(f"is neither a date nor a time. {_SPELLING}")


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())


def _counted(number: float) -> float:
    """Programs also count milliseconds, microseconds or nanoseconds, which the size shows."""
    if math.isnan(number) or EARLIEST <= number < 1e11:
        return number
    for unit in (1e3, 1e6, 1e9):
        if 1e9 <= number / unit < 1e10:
            return number / unit
    raise _NoTime(
        "is no number of seconds since 1970. If a spreadsheet counted days, format that column "
        "as dates."
    )


def _parsed(text: str, day_first: bool | None) -> datetime | float:
    if _NUMBER.fullmatch(text) and len(text) != len("20260131"):
        return float(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper())
    if not (found := next(filter(None, (x.fullmatch(text) for x in _FORMS)), None)):
        raise _NoTime(f"is no date in a form that can be read. {_SPELLING}")
    day, month = _ordered(found, day_first) if found.re is _EITHER_ORDER else _named(found)
    hour, year = int(found["hour"] or 0), found["year"].rjust(3, "0").rjust(4, "2")
    if found["half"] and hour <= 12:
        hour = hour % 12 + 12 * (found["half"] == "p")
    clock = f"{hour:02}:{found['minute'] or '00'}:{found['second'] or '00'}"
    zone = "Z" if found["utc"] else ""
    if found["sign"]:
        zone = f"{found['sign']}{found['hours']:0>2}:{found['minutes'] or '00'}"
    return datetime.fromisoformat(f"{year}-{month:02}-{day:02}T{clock}{zone}")


def _named(found: re.Match[str]) -> tuple[int, int]:
    """The day and the month of a date whose form tells them apart."""
    if found["month"].isdecimal():
        return int(found["day"]), int(found["month"])
    for number, name in enumerate(_MONTHS.split(), 1):
        if name.startswith(found["month"]):
            return int(found["day"]), number
    raise _NoTime(f"names no month in English. {_SPELLING}")


def _ordered(found: re.Match[str], day_first: bool | None) -> tuple[int, int]:
    """The day and the month of a date that begins with both as numbers."""
    one, two = int(found["one"]), int(found["two"])
    if one == two or max(one, two) > 12:
        return max(one, two), min(one, two)
    if day_first is None and found["mark"] != ".":  # Where people write points, the day is first.
        raise _NoTime(
            f"may have the day or the month first, and no other row tells which. {_SPELLING}"
        )
    return (two, one) if day_first is False else (one, two)
