"""The one source of time, so that hours of queueing can be tested in milliseconds."""

from __future__ import annotations

import threading
import time


class Clock:
    """Wall-clock time, in seconds since the epoch."""

    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        """Let time pass, for a caller that has nothing else to do."""
        time.sleep(max(seconds, 0.0))

    def wait(self, event: threading.Event, seconds: float) -> bool:
        """Idle in a background thread until the event is set (True) or the time is up."""
        return event.wait(max(seconds, 0.0))


class SimulatedClock(Clock):
    """Time that passes only when a caller sleeps or calls `advance`.

    Background threads `wait` and so never move it: a watcher alone cannot spin it forward.
    """

    def __init__(self, start: float | None = None) -> None:
        self._now = time.time() if start is None else start
        self._lock = threading.Lock()

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        """Move time forward."""
        with self._lock:
            self._now += max(seconds, 0.0)

    def sleep(self, seconds: float) -> None:
        self.advance(seconds)

    def wait(self, event: threading.Event, seconds: float) -> bool:
        until = self._now + seconds
        while self._now < until:
            if event.wait(0.005):
                return True
        return event.is_set()
