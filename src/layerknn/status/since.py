"""Reads the moment that a user gives as `since`."""

import re
import time
from datetime import date, datetime, timedelta
from numbers import Real
from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, Either

_SPAN = re.compile(r"(\d+(?:\.\d+)?) *(h|hours?|d|days?|w|weeks?)")
_SECONDS = {"h": 3_600, "d": 86_400, "w": 604_800}
# In 1973. A smaller number was not meant as seconds since 1970.
_EARLIEST, _LATEST = 1e8, 1e11


def seconds(since: Any) -> float:
    """Since 1970. A moment without a time zone is local, and a span counts back from now."""
    given = since
    if isinstance(since, np.datetime64 | np.timedelta64):
        since = since.astype(f"{since.dtype.kind}8[us]").item()
    try:
        if isinstance(since, str):
            if span := _SPAN.fullmatch(text := since.strip().lower()):
                return time.time() - float(span[1]) * _SECONDS[span[2][0]]
            since = datetime.fromisoformat(text.upper())
        if isinstance(since, timedelta) and since >= timedelta(0):
            return time.time() - since.total_seconds()
        if isinstance(since, date):
            clock = since.timetz() if isinstance(since, datetime) else datetime.min.time()
            return datetime.combine(since, clock).timestamp()
    except (ValueError, OverflowError):
        pass
    if isinstance(since, Real) and _EARLIEST < float(since) < _LATEST:
        return float(since)
    raise ArgumentError(
        Either("since", "--since"),
        ' must be a date or time such as "2026-03-01" or "2026-03-01 14:00", or a span such as '
        f'"7d" or "12h", not {given!r}.',
    )
