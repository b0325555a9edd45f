"""The one source of time, so that hours of queueing can be tested in milliseconds."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from tpukit._locks import new_lock

# The first that this system has. Both count the time for which the machine sleeps, the first on
# Linux and the second on macOS.
_UPTIME = getattr(time, "CLOCK_BOOTTIME", getattr(time, "CLOCK_MONOTONIC", None))
_JUMP_SECONDS = 2
_FRESH_SECONDS = 30


class Clock:
    """This machine's time. Deadlines rest on `now`, and waits and timeouts on `monotonic`."""

    def now(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    def monotonic(self) -> float:
        """Seconds since some moment. Nothing that sets or corrects `now` moves it."""
        return time.monotonic() if _UPTIME is None else time.clock_gettime(_UPTIME)

    def sync(self, max_age: float = _FRESH_SECONDS) -> bool:
        """Make `now` the server's time, before a deadline is written or judged by it.

        It costs a call only if no reply has come for `max_age` seconds, or the local clock has
        jumped since. False if the server did not answer, so that `now` is a guess.
        """
        return True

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
        self._lock = new_lock()

    def now(self) -> float:
        return self._now

    def monotonic(self) -> float:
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


class ServerClock(Clock):
    """The server's time: what its last reply said, plus the time that has passed here since.

    A laptop's clock can be wrong by hours, and can jump. It counts only until the first reply.

    Attributes:
        local: This machine's clock, which does the waiting.
        ask: Makes a call, any call, whose reply goes to `observe`.
    """

    def __init__(self, local: Clock | None = None) -> None:
        self.local = local or Clock()
        self.ask: Callable[[], None] | None = None
        self._offset: float | None = None
        self._local_offset = 0.0
        self._heard = 0.0

    def now(self) -> float:
        return self.local.now() if self._offset is None else self.monotonic() + self._offset

    def monotonic(self) -> float:
        return self.local.monotonic()

    def sleep(self, seconds: float) -> None:
        self.local.sleep(seconds)

    def wait(self, event: threading.Event, seconds: float) -> bool:
        return self.local.wait(event, seconds)

    def sync(self, max_age: float = _FRESH_SECONDS) -> bool:
        if self.ask and not self._is_fresh(max_age):
            asked = self.monotonic()
            self.ask()
            return self._offset is not None and self._heard >= asked
        return self._is_fresh(max_age)

    def observe(self, date: float, sent: float) -> None:
        """A call made at `sent`, by `monotonic`, has just been answered with that Date header."""
        self._heard = received = self.monotonic()
        self._local_offset = self.local.now() - received
        # The header is cut to whole seconds, and was written at some moment of the call.
        least, most = date - received, date + 1 - sent
        for known in (self._offset, self._local_offset):
            if known is not None and least - 1 <= known <= most + 1:
                self._offset = known
                return
        self._offset = least + 0.5

    def _is_fresh(self, max_age: float) -> bool:
        here = self.monotonic()
        jumped = abs(self.local.now() - here - self._local_offset) > _JUMP_SECONDS
        return self._offset is not None and here - self._heard <= max_age and not jumped
