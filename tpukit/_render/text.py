"""Plain text that cards, tables and forms share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import timedelta

from tpukit._model.durations import format_duration


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.0f}%"


def coarse(seconds: float) -> str:
    """A duration in whole minutes, so that it seldom needs to be redrawn."""
    return "<1m" if seconds < 60 else format_duration(seconds // 60 * 60)


def text_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Plain columns that are never cut short, so that names can be copied and piped."""

    def cell(value: object) -> str:
        if isinstance(value, timedelta):
            return format_duration(value.total_seconds())
        return "-" if value is None else str(value)

    lines = [header, *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def aligned(title: str, rows: Sequence[tuple[str, str]]) -> str:
    width = max((len(key) for key, _ in rows), default=0)
    text = "\n".join([title, *(f"  {key:{width}}  {value}" for key, value in rows)])
    # Text from the cloud must not send control characters to a terminal.
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)
