"""The source of time. Tests replace it, so that hours of queueing take milliseconds."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from tpukit._locks import new_lock
from tpukit._tracebacks import short_interrupts

# Both clocks keep counting while the machine sleeps: the first on Linux, the second on macOS.
_CLOCK_ID = getattr(time, "CLOCK_BOOTTIME", getattr(time, "CLOCK_MONOTONIC", None))
_JUMP_SECONDS = 2
_FRESH_SECONDS = 30


class Clock:
    """This machine's time. Deadlines use `now`; waits and timeouts use `monotonic`."""

    def now(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    def monotonic(self) -> float:
        """Seconds since an arbitrary start. Setting or correcting `now` does not change it."""
        return time.monotonic() if _CLOCK_ID is None else time.clock_gettime(_CLOCK_ID)

    def sync(self, max_age: float = _FRESH_SECONDS) -> bool:
        """Set `now` to the server's time. Call this before writing or checking a deadline.

        A request is sent only if no reply has come for `max_age` seconds, or if the local clock has
        jumped. Returns False if the server did not answer, so that `now` is a guess.
        """
        return True

    @short_interrupts()
    def sleep(self, seconds: float) -> None:
        time.sleep(max(seconds, 0.0))

    def wait(self, event: threading.Event, seconds: float) -> bool:
        """Wait in a background thread. Returns True if the event is set, False on timeout."""
        return event.wait(max(seconds, 0.0))

    def begin(self, work: Callable[[], None]) -> None:
        """Let the work pass its time beside the caller's."""
        try:
            threading.Thread(target=work, name="tpukit-call", daemon=True).start()
        except RuntimeError:  # Python is exiting, or has no thread left. A delete must still go.
            work()


class SimulatedClock(Clock):
    """Time that passes only when a caller sleeps or calls `advance`.

    Background threads use `wait`, which does not move the time, so a watcher cannot advance it.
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

    def begin(self, work: Callable[[], None]) -> None:
        """Do the work now. Threads would move the time in an order that no seed decides."""
        work()


class ServerClock(Clock):
    """The server's time: the date in its last reply, plus the local time since that reply.

    A laptop's clock can be wrong by hours, and can jump, so it is used only until the first reply.

    Attributes:
        local: This machine's clock, which does the waiting.
        request_time: Sends any request, and passes the date of the reply to `record_reply`.
    """

    def __init__(self, local: Clock | None = None) -> None:
        self.local = local or Clock()
        self.request_time: Callable[[], None] | None = None
        self._offset: float | None = None
        self._local_offset = 0.0
        self._last_reply_at = 0.0

    def now(self) -> float:
        return self.local.now() if self._offset is None else self.monotonic() + self._offset

    def monotonic(self) -> float:
        return self.local.monotonic()

    def sleep(self, seconds: float) -> None:
        self.local.sleep(seconds)

    def wait(self, event: threading.Event, seconds: float) -> bool:
        return self.local.wait(event, seconds)

    def begin(self, work: Callable[[], None]) -> None:
        self.local.begin(work)

    def sync(self, max_age: float = _FRESH_SECONDS) -> bool:
        if self.request_time and not self._is_fresh(max_age):
            asked = self.monotonic()
            self.request_time()
            return self._offset is not None and self._last_reply_at >= asked
        return self._is_fresh(max_age)

    def record_reply(self, date: float, sent: float) -> None:
        """Record a reply's Date header. `sent` is when the request left, by `monotonic`."""
        self._last_reply_at = received = self.monotonic()
        self._local_offset = self.local.now() - received
        # The header has whole seconds only, and was written at some moment during the request.
        lowest, highest = date - received, date + 1 - sent
        for known in (self._offset, self._local_offset):
            if known is not None and lowest - 1 <= known <= highest + 1:
                self._offset = known
                return
        self._offset = lowest + 0.5

    def _is_fresh(self, max_age: float) -> bool:
        here = self.monotonic()
        jumped = abs(self.local.now() - here - self._local_offset) > _JUMP_SECONDS
        return self._offset is not None and here - self._last_reply_at <= max_age and not jumped
