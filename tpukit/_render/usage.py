"""A frame of `metrics()`, reduced to what charts, the host grid and `tpukit top` show."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tpukit._model.cost import dollars
from tpukit._model.durations import format_duration
from tpukit._model.results import worker_ranges
from tpukit._render.text import coarse, percent

if TYPE_CHECKING:
    import pandas as pd

NEEDED = ("time", "worker", "duty_cycle", "hbm_used", "hbm_total")
# Every line has this many points, so a chart's size does not grow with its hours.
POINTS = 120
# Readings further apart than this are not joined.
_LONGEST_STEP_SECONDS = 150
_SHORTEST_SPAN_SECONDS = 10
# A host stands out if it is this many percentage points from the median, over its last readings.
_APART = 15
_READINGS_COMPARED = 3
_WASTE_SECONDS = 300

Line = Sequence[float | None]


@dataclass(frozen=True)
class HostUse:
    """One host's newest reading: the mean duty cycle of its devices, and the fullest one's HBM."""

    duty_cycle: float | None = None
    hbm_used: float | None = None
    hbm_total: float | None = None

    @property
    def hbm_percent(self) -> float | None:
        if self.hbm_used is None or not self.hbm_total:
            return None
        return 100 * self.hbm_used / self.hbm_total

    @property
    def hbm_text(self) -> str | None:
        if self.hbm_used is None or not self.hbm_total:
            return None
        return f"{self.hbm_used / 2**30:.1f} of {self.hbm_total / 2**30:.1f} GiB"


@dataclass(frozen=True)
class Measure:
    """One figure in percent, for each worker. What could not be read is None.

    Attributes:
        lines: `POINTS` values, evenly spaced in time.
        recent: The median of the last few readings, so that one odd reading marks no host.
    """

    lines: Mapping[int, Line] = field(default_factory=dict)
    recent: Mapping[int, float] = field(default_factory=dict)

    @property
    def typical(self) -> float | None:
        # Of two hosts, the busier is the typical one.
        return statistics.median_high(self.recent.values()) if self.recent else None

    @property
    def apart(self) -> list[int]:
        """The workers that stand out, the furthest first."""
        typical = self.typical or 0
        distance = {worker: abs(value - typical) for worker, value in self.recent.items()}
        return sorted((w for w in distance if distance[w] >= _APART), key=lambda w: -distance[w])

    @property
    def is_empty(self) -> bool:
        return all(value is None for line in self.lines.values() for value in line)

    def across(self, without: Sequence[int] = ()) -> list[list[float]]:
        """For each point in time, the values that are known."""
        lines = [line for worker, line in self.lines.items() if worker not in without]
        return [[v for v in values if v is not None] for values in zip(*lines, strict=True)]


@dataclass(frozen=True)
class Usage:
    """A TPU's chips from `start` to `end`, in seconds since the epoch."""

    start: float = 0
    end: float = 0
    hosts: Mapping[int, HostUse] = field(default_factory=dict)
    duty_cycle: Measure = field(default_factory=Measure)
    hbm: Measure = field(default_factory=Measure)

    @property
    def mean_duty_cycle(self) -> float | None:
        known = [each.duty_cycle for each in self.hosts.values() if each.duty_cycle is not None]
        return statistics.fmean(known) if known else None

    @property
    def fullest(self) -> HostUse:
        known = (each for each in self.hosts.values() if each.hbm_percent is not None)
        return max(known, key=lambda each: each.hbm_percent or 0, default=HostUse())

    @property
    def unread(self) -> list[int]:
        return [worker for worker, each in self.hosts.items() if each.duty_cycle is None]

    @property
    def straggling(self) -> str | None:
        """A sentence on the hosts whose duty cycle stands out."""
        measure = self.duty_cycle
        if not (apart := measure.apart):
            return None
        low, high = (percent(f(measure.recent[w] for w in apart)) for f in (min, max))
        level = low if low == high else f"{low} to {high}"
        who = f"Worker {apart[0]} is" if len(apart) == 1 else f"Workers {worker_ranges(apart)} are"
        return f"{who} at {level} duty cycle, and the median host at {percent(measure.typical)}."

    def time_at(self, point: int) -> float:
        return self.start + (self.end - self.start) * point / (POINTS - 1)


@dataclass(frozen=True)
class Use:
    """What one look at a TPU's chips found.

    Attributes:
        idle_seconds: For how long it had been idle. None if it is busy, or if that is unknown.
        idle_timeout: Without one, `idle_seconds` speaks only of the chips, and not of the CPUs.
        error: Why the last look failed. `usage` is then from an earlier one.
        unenforced: Why nothing enforces its idle timeout, which then counts as none.
    """

    usage: Usage = field(default_factory=Usage)
    idle_seconds: float | None = None
    idle_timeout: float | None = None
    error: str | None = None
    unenforced: str | None = None

    @property
    def is_wasting(self) -> bool:
        """Idle for longer than a pause between two commands."""
        return self.idle_seconds is not None and self.idle_seconds >= _WASTE_SECONDS

    def idling(self, per_hour: float | None) -> str | None:
        """A sentence on how long it has been idle, and at what cost."""
        if self.idle_seconds is None:
            return None
        cost = self.idle_cost(per_hour)
        money = f", which has cost about {dollars(cost)}" if cost else ""
        if self.idle_timeout is None:
            doubt = " Nothing enforces its idle timeout." if self.unenforced else ""
            return f"No chip has worked for {coarse(self.idle_seconds)}{money}.{doubt}"
        limit = format_duration(self.idle_timeout)
        return f"Idle for {coarse(self.idle_seconds)}{money}. Its idle timeout is {limit}."

    def idle_cost(self, per_hour: float | None) -> float | None:
        if per_hour is None or self.idle_seconds is None:
            return None
        return per_hour * self.idle_seconds / 3600


def by_host(metrics: pd.DataFrame) -> pd.DataFrame:
    """A row for each host and time, oldest first, with the time in seconds since the epoch."""
    import pandas as pd

    figures = pd.DataFrame(metrics[["duty_cycle", "hbm_used", "hbm_total"]]).astype("float64")
    figures["time"] = (metrics["time"] - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    figures["worker"] = metrics["worker"].astype("int64")
    summary = {"duty_cycle": "mean", "hbm_used": "max", "hbm_total": "max"}
    return figures.groupby(["time", "worker"], as_index=False).agg(summary)


def usage_of(rows: pd.DataFrame) -> Usage:
    """`rows` are from `by_host`."""
    if rows.empty:
        return Usage()
    end = float(rows["time"].max())
    start = min(float(rows["time"].min()), end - _SHORTEST_SPAN_SECONDS)
    step = (end - start) / (POINTS - 1)
    rows = rows.assign(
        point=((rows["time"] - start) / step).round().astype("int64"),
        hbm=100 * rows["hbm_used"] / rows["hbm_total"].where(rows["hbm_total"] > 0),
    )
    fresh = rows[rows["time"] >= end - _LONGEST_STEP_SECONDS]
    hosts = dict.fromkeys(sorted(rows["worker"].unique().tolist()), HostUse())
    for row in fresh.drop_duplicates("worker", keep="last").to_dict("records"):
        figures = (_known(row[key]) for key in ("duty_cycle", "hbm_used", "hbm_total"))
        hosts[row["worker"]] = HostUse(*figures)
    last_few = fresh.groupby("worker").tail(_READINGS_COMPARED).groupby("worker")
    reach = max(math.ceil(_LONGEST_STEP_SECONDS / step), 1)

    def measure(column: str, answering: Iterable[int]) -> Measure:
        means = rows.groupby(["worker", "point"], as_index=False)[[column]].mean()
        points: dict[int, dict[int, float | None]] = {worker: {} for worker in hosts}
        for worker, point, value in means.itertuples(index=False):
            points[worker][point] = _known(value)
        recent = last_few[column].median()
        return Measure(
            {worker: _line(each, reach) for worker, each in points.items()},
            {worker: float(recent[worker]) for worker in answering},
        )

    return Usage(
        start,
        end,
        hosts,
        measure("duty_cycle", (w for w, each in hosts.items() if each.duty_cycle is not None)),
        measure("hbm", (w for w, each in hosts.items() if each.hbm_percent is not None)),
    )


def _known(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _line(readings: Mapping[int, float | None], reach: int) -> Line:
    """Fill the points between readings that are both known, and at most `reach` points apart."""
    line = [readings.get(point) for point in range(POINTS)]
    # Hosts are not read at the same instant, so the last reading holds until the end.
    held = {POINTS - 1: readings[max(readings)], **readings}
    for left, right in itertools.pairwise(sorted(held)):
        first, last = held[left], held[right]
        if first is not None and last is not None and right - left <= reach:
            for point in range(left + 1, right + 1):
                line[point] = first + (last - first) * (point - left) / (right - left)
    return line
