"""Things that are due to happen, and the order in which they do."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tpukit._clock import Clock


@dataclass(order=True)
class Event:
    """A scheduled action. Events due at the same time run in the order they were scheduled."""

    time: float
    serial: int
    action: Callable[[], object] | None = field(compare=False)

    def cancel(self) -> None:
        self.action = None


class Timeline:
    """Runs each event at its own time, however far the clock jumped past it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._events: list[Event] = []
        self._serials = itertools.count()
        self.now = clock.now()

    def at(self, time: float, action: Callable[[], object]) -> Event:
        event = Event(max(time, self.now), next(self._serials), action)
        if time < math.inf:
            heapq.heappush(self._events, event)
        return event

    def after(self, seconds: float, action: Callable[[], object]) -> Event:
        return self.at(self.now + seconds, action)

    def catch_up(self) -> None:
        """Run all that is due, including what those events schedule in turn."""
        target = max(self._clock.now(), self.now)
        while self._events and self._events[0].time <= target:
            event = heapq.heappop(self._events)
            self.now = event.time
            if event.action:
                event.action()
        self.now = target
