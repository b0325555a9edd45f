"""Durations and moments, as people write and read them."""

from __future__ import annotations

import math
import re
from datetime import UTC, datetime, timedelta

from tpukit._model.notices import warn
from tpukit.errors import InvalidSpecError

Duration = str | float | timedelta

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = (
    r"([0-9]+(?:\.[0-9]+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)
_LONGEST = 3650 * _UNITS["d"]
# Creating a resource takes about this long, so a shorter life is seldom meant.
_SHORTEST_LIKELY_LIFETIME = 300


def parse_duration(value: Duration, what: str, *, zero: bool = False) -> float:
    """Seconds, from ``"1h30m"``, a number of seconds or a timedelta."""
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(value)
    elif isinstance(value, str) and re.fullmatch(f"(?:{_PART})+", text := value.strip().lower()):
        seconds = sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_PART, text))
    if not (0 < seconds <= _LONGEST or (zero and seconds == 0)):
        # Text may come from a flag or a file, where it cannot be a Python value.
        others = "" if isinstance(value, str) else ", as seconds or as a timedelta"
        raise InvalidSpecError(
            f"{what} must be a positive duration, not {value!r}.",
            hint=f"Write it as '90s', '30m', '8h' or '1d12h'{others}.",
        )
    return seconds


def parse_lifetime(value: Duration, what: str) -> float:
    """Like `parse_duration`, and warns of a bare number that probably means hours or minutes."""
    seconds = parse_duration(value, what)
    if isinstance(value, int | float) and seconds < _SHORTEST_LIKELY_LIFETIME:
        warn(
            f"{what} is only {value:g} seconds, since a bare number means seconds. "
            f"Write '{value:g}h' for hours, '{value:g}m' for minutes or '{value:g}s' for seconds."
        )
    return seconds


def parse_timeout(value: Duration | None) -> float | None:
    return None if value is None else parse_duration(value, "timeout", zero=True)


def format_duration(seconds: float, *, parts: int = 2) -> str:
    """``1h30m``: the largest units, as `parse_duration` reads them."""
    left, pieces = max(round(seconds), 0), list[str]()
    for unit, size in _UNITS.items():
        count, left = divmod(left, size)
        if count or pieces:
            pieces.append(f"{count}{unit}" if count else "")
    return "".join(pieces[:parts]) or "0s"


def moment(seconds: float) -> datetime:
    """A clock reading as a UTC time."""
    return datetime.fromtimestamp(seconds, UTC)


def parse_moment(text: str | None) -> datetime | None:
    """One of Google's RFC 3339 times, in UTC."""
    try:
        return datetime.fromisoformat(text).astimezone(UTC) if text else None
    except ValueError:
        return None


def rfc3339(time: datetime) -> str:
    """A UTC time as Google takes it, to the second."""
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def format_moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"
