"""Duty cycle and HBM over time, and a host's cell in the grid.

Lines are SVG that stretches to any width. Labels are HTML, so that they keep their size.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tpukit._model.durations import moment
from tpukit._model.results import worker_ranges
from tpukit._render.markup import Html, callout, glyph, join, standalone, stylesheet, tag
from tpukit._render.text import percent
from tpukit._render.usage import (
    NEEDED,
    POINTS,
    Line,
    Measure,
    Usage,
    Use,
    by_host,
    usage_of,
)

if TYPE_CHECKING:
    import pandas as pd

STYLES = Path(__file__).with_name("charts.css")

_MOST_NAMED = 3
_MOST_TICKS = 5
_TICK_SECONDS = (2, 5, 10, 15, 30, *(60 * m for m in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)))
_DAY_SECONDS = 86400
_POINTS_PER_HINT = 3
# In percent of a chart's height.
_LABEL_HEIGHT = 12
_VISIBLY_APART = 10
_POINTS_UNDER_LABEL = 24


def charts(usage: Usage, *callouts: Html) -> Html:
    """Both charts, with the callouts under them."""
    if usage.duty_cycle.is_empty and usage.hbm.is_empty:
        why = "Chips report only while a program holds them, and their hosts answer."
        blank = tag("div.tk-blank", tag("b", "No readings from the chips"), tag("div.tk-sub", why))
        return tag("div.tk-stack", blank, *callouts)
    several, fullest = len(usage.hosts) > 1, usage.fullest
    answering = len(usage.hosts) - len(usage.unread)
    mean_of = f"mean of {answering:,} hosts" if several and answering > 1 else "mean of its devices"
    duty = _heading("Duty cycle", usage.mean_duty_cycle, mean_of)
    hbm = _heading("HBM", fullest.hbm_percent, f"{fullest.hbm_text}, fullest device")
    both = tag(
        "div.tk-charts",
        tag("div.tk-chart.tk-duty", duty, _plot("Duty cycle", usage, usage.duty_cycle)),
        tag("div.tk-chart.tk-hbm", hbm, _plot("HBM", usage, usage.hbm)),
    )
    return tag("div.tk-stack", both, _key(usage), *callouts)


class MetricsSummary:
    """The charts above a frame of `metrics()` that spans some time."""

    def html(self, frame: pd.DataFrame) -> Html:
        if not (usage := self._usage(frame)):
            return Html()
        grid = host_cells(usage) if len(usage.hosts) > 1 else None
        body = charts(usage, *notes(Use(usage), None))
        return join([stylesheet(STYLES), standalone(body, grid and tag("div.tk-stack", grid))])

    def text(self, frame: pd.DataFrame) -> str:
        usage = self._usage(frame)
        return (usage and usage.straggling) or ""

    def _usage(self, frame: pd.DataFrame) -> Usage | None:
        if not set(NEEDED) <= set(frame.columns) or frame["time"].nunique() < 2:
            return None
        return usage_of(by_host(frame.dropna(subset=["time", "worker"])))


def notes(use: Use, per_hour: float | None) -> Iterator[Html]:
    """What deserves a sentence: a failed read, idle money, or a host that stands out."""
    if use.error:
        yield callout("warn", "The chips could not be read", use.error)
    elif idle := use.idling(per_hour):
        yield callout("warn" if use.is_wasting else "idle", idle)
    elif sentence := use.usage.straggling:
        yield callout("warn", sentence, "Hosts that train together go at the pace of the slowest.")


def _heading(title: str, value: float | None, note: str) -> Html:
    figure = tag("span.tk-figure", percent(value))
    words = tag("span.tk-sub", "no reading now" if value is None else note)
    return tag("div", tag("div.tk-label", title), tag("div.tk-reading", figure, words))


def _key(usage: Usage) -> Html:
    keys = []
    if len(usage.hosts) > 1:
        keys += [("tk-key-line", "median host"), ("tk-key-band", "lowest to highest")]
    if usage.duty_cycle.apart or usage.hbm.apart:
        keys.append(("tk-key-apart", "stands out"))
    if not all(usage.duty_cycle.across()):
        keys.append(("tk-key-gap", "no reading"))
    shown = (tag("span.tk-sub", tag(f"span.tk-key.{name}"), words) for name, words in keys)
    return tag("div.tk-legend", *shown, tag("span.tk-sub.tk-last", "Times are UTC"))


def _plot(title: str, usage: Usage, measure: Measure) -> Html:
    named = measure.apart[:_MOST_NAMED]
    everyone, others = measure.across(), measure.across(without=named)
    median = [statistics.median_high(values) if values else None for values in everyone]
    strays = [_where_apart(measure.lines[worker], median) for worker in named]
    high = [max(values, default=None) for values in others]
    # A single host has no range, so the area under its line is filled instead.
    is_single = len(measure.lines) == 1
    low = [0.0 if is_single else min(values, default=None) for values in others]
    drawing = tag(
        "svg",
        tag("path.tk-area" if is_single else "path.tk-band", d=_band(low, high)),
        *(tag("path.tk-apart", d=_path(line)) for line in strays),
        tag("path.tk-median", d=_path(median)),
        viewBox=f"0 0 {POINTS - 1} 100",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{title} over time. The median host is at {percent(measure.typical)}.",
    )
    levels = (tag("span.tk-level", f"{n}%", style=f"bottom:{n}%") for n in (0, 50, 100))
    return tag(
        "div.tk-plot",
        *levels,
        *_gaps(median),
        drawing,
        *_ticks(usage.start, usage.end),
        *_names(measure, named),
        tag("div.tk-hints", *_hints(usage, measure, everyone, named)),
    )


def _where_apart(line: Line, median: Line) -> Line:
    """The line only where it leaves the median, so that the eye finds the moment when it did."""
    far = [
        value is not None and abs(value - (typical or 0)) >= _VISIBLY_APART
        for value, typical in zip(line, median, strict=True)
    ]
    return [value if any(far[max(i - 1, 0) : i + 2]) else None for i, value in enumerate(line)]


def _runs(line: Line, *, known: bool = True) -> Iterator[list[int]]:
    """Each stretch of points that have a value, or else each stretch that have none."""
    for has_value, points in itertools.groupby(range(len(line)), lambda i: line[i] is not None):
        if has_value == known:
            yield list(points)


def _coordinates(line: Line, points: Sequence[int]) -> str:
    return " ".join(f"{i},{100 - min(max(line[i] or 0, 0), 100):.1f}" for i in points)


def _path(line: Line) -> str:
    # "h0" makes a lone reading a dot.
    return "".join(f"M{_coordinates(line, run)}h0" for run in _runs(line))


def _band(low: Line, high: Line) -> str:
    return "".join(
        f"M{_coordinates(high, run)} {_coordinates(low, run[::-1])}Z" for run in _runs(high)
    )


def _gaps(line: Line) -> Iterator[Html]:
    last = POINTS - 1
    for run in _runs(line, known=False):
        left, right = max(run[0] - 1, 0) / last, min(run[-1] + 1, last) / last
        yield tag("span.tk-gap", style=f"left:{left:.1%};width:{right - left:.1%}")


def _ticks(start: float, end: float) -> Iterator[Html]:
    span = end - start
    days = _DAY_SECONDS * math.ceil(span / _MOST_TICKS / _DAY_SECONDS)
    step = next((each for each in _TICK_SECONDS if span / each <= _MOST_TICKS), days)
    form = "%H:%M:%S" if step < 60 else "%H:%M" if step < _DAY_SECONDS else "%m-%d"
    for time in range(math.ceil(start / step) * step, math.floor(end) + 1, step):
        label = moment(time).strftime(form)
        yield tag("span.tk-tick", label, style=f"left:{(time - start) / span:.1%}")


def _names(measure: Measure, named: Sequence[int]) -> Iterator[Html]:
    """A label above the end of each named line, moved aside where two would overlap."""

    def height(worker: int) -> float:
        tail = [v for v in measure.lines[worker][-_POINTS_UNDER_LABEL:] if v is not None]
        return min(max(tail, default=0), measure.recent[worker] + _VISIBLY_APART)

    floor = 0.0
    for index, worker in enumerate(sorted(named, key=height)):
        ceiling = 100 + _LABEL_HEIGHT * (index + 1 - len(named))
        bottom = min(max(height(worker) + 3, floor), ceiling)
        floor = bottom + _LABEL_HEIGHT
        yield tag("span.tk-named.tk-warn", f"worker {worker}", style=f"bottom:{bottom:.0f}%")


def _hints(
    usage: Usage, measure: Measure, everyone: Sequence[Sequence[float]], named: Sequence[int]
) -> Iterator[Html]:
    """Strips that give the figures under the pointer."""
    for point in range(_POINTS_PER_HINT // 2, POINTS, _POINTS_PER_HINT):
        values, words = everyone[point], ["no reading"]
        if len(measure.lines) == 1 and values:
            words = [percent(values[0])]
        elif values:
            spread = f"{percent(min(values))} to {percent(max(values))}"
            words = [f"median {percent(statistics.median_high(values))}, {spread}"]
            words += [f"worker {w}: {percent(measure.lines[w][point])}" for w in named]
        yield tag("span", title="\n".join([f"{moment(usage.time_at(point)):%H:%M:%S}", *words]))


def host_cells(usage: Usage) -> Html:
    """The host grid. A cell's colour is its duty cycle, and its bar is its HBM."""
    apart, cells = usage.duty_cycle.apart, []
    for worker, use in usage.hosts.items():
        classes = ".tk-warn" if worker in apart else ".tk-unread" if use.duty_cycle is None else ""
        figure = [glyph("warn") if worker in apart else None, percent(use.duty_cycle)]
        bar = tag("span", style=f"width:{min(use.hbm_percent or 0, 100):.0f}%")
        duty = "not read" if use.duty_cycle is None else percent(use.duty_cycle)
        cell = tag(
            f"span.tk-cell{classes}",
            tag("span.tk-worker", worker),
            tag("b", *figure),
            tag("span.tk-fill", bar),
            style=f"--tk-duty:{min(use.duty_cycle or 0, 100) / 100:.2f}",
            title=f"Worker {worker}: duty cycle {duty}, HBM {use.hbm_text or 'not read'}",
        )
        cells.append(cell)
    key = [
        tag("span.tk-sub", tag("span.tk-key.tk-key-duty"), "duty cycle"),
        tag("span.tk-sub", tag("span.tk-key.tk-key-hbm"), "HBM"),
    ]
    if usage.unread:
        key.append(tag("span.tk-sub", f"{worker_ranges(usage.unread)}: no reading"))
    return join([tag("div.tk-cells", *cells), tag("div.tk-legend", *key)])
