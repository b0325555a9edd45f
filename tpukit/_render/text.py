"""Plain text that cards, tables and forms share."""

from __future__ import annotations

from collections.abc import Sequence

from tpukit._model.durations import format_duration


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def coarse(seconds: float) -> str:
    """A duration to the minute, so that it seldom needs drawing again."""
    return "<1m" if seconds < 60 else format_duration(seconds // 60 * 60)


def aligned(title: str, rows: Sequence[tuple[str, str]]) -> str:
    width = max((len(key) for key, _ in rows), default=0)
    text = "\n".join([title, *(f"  {key:{width}}  {value}" for key, value in rows)])
    # Text from the cloud must not steer a terminal.
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)
