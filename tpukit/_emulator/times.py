"""How times and durations are spelled on the wire. The emulator itself counts seconds."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta, timezone

from tpukit._emulator.status import Json

_PACIFIC = timezone(timedelta(hours=-7))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def pacific(seconds: float) -> str:
    """The timestamp of most of Compute Engine's fields."""
    return datetime.fromtimestamp(seconds, _PACIFIC).isoformat(timespec="milliseconds")


def read_timestamp(text: str) -> float:
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise ValueError(f"{text!r} has no time zone")
    return moment.timestamp()


def read_duration(text: str) -> float:
    if not re.fullmatch(r"-?[0-9]{1,11}(\.[0-9]{1,9})?s", text):
        raise ValueError(f"{text!r} is not a number of seconds")
    return float(text[:-1])


def seconds_in(duration: Json) -> float:
    """Compute Engine's durations are messages, where those of other APIs are text."""
    return int(duration.get("seconds", 0)) + int(duration.get("nanos", 0)) / 1e9
