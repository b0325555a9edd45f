"""A window of maintenance on a node or a VM."""

from __future__ import annotations

from collections.abc import Callable

from tpukit._emulator.timeline import Timeline
from tpukit._emulator.times import timestamp


class Maintenance:
    """`notice` is its JSON, which says that it is ongoing by the time `begin` is called."""

    def __init__(
        self,
        timeline: Timeline,
        start_in: float,
        duration: float,
        begin: Callable[[], None],
        end: Callable[[], None],
    ) -> None:
        start = timeline.now + start_in
        self.notice = {
            "type": "SCHEDULED",
            "maintenanceStatus": "PENDING",
            "windowStartTime": timestamp(start),
            "latestWindowStartTime": timestamp(start),
            "windowEndTime": timestamp(start + duration),
        }
        self._events = [
            timeline.at(start, lambda: self.notice.update(maintenanceStatus="ONGOING")),
            timeline.at(start, begin),
            timeline.at(start + duration, end),
        ]

    def cancel(self) -> None:
        for event in self._events:
            event.cancel()
