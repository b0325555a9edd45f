"""A user's `timeout`, which counts from the call through all of its steps."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from tpukit._clock import Clock
from tpukit._model.durations import format_duration
from tpukit._overlap import StillWorkingError, deadline, recent_rate_limit, seconds_left
from tpukit.errors import CloudError, TeardownError, WaitTimeoutError

# The last read is sent as the timeout passes, and has this long.
GRACE_SECONDS = 2
_SLOW_HINT = "Check the network, or allow a longer timeout."


class Timeout:
    """It begins when it is made. Without `seconds`, it never passes."""

    def __init__(self, clock: Clock, seconds: float | None = None) -> None:
        self.seconds = seconds
        self._clock = clock
        self._until = clock.monotonic() + (math.inf if seconds is None else seconds)

    def __str__(self) -> str:
        seconds = self.seconds or 0
        return format_duration(seconds) if seconds >= 1 else f"{seconds:g}s"

    @property
    def left(self) -> float:
        return max(self._until - self._clock.monotonic(), 0)

    @contextlib.contextmanager
    def over(self, what: str) -> Iterator[None]:
        """Make it hold for the block's calls to Google. `what` is the subject of the error."""
        with deadline(self._clock, self.left + GRACE_SECONDS):
            try:
                yield
            except (CloudError, TeardownError) as error:
                if seconds_left() or self.seconds is None:
                    raise
                late = f"{what} had not ended after {self}."
                if isinstance(error, TeardownError | StillWorkingError):
                    raise WaitTimeoutError(f"{late} {error.message}", hint=error.hint) from error
                slow = WaitTimeoutError(f"{late} {error.message}", hint=_SLOW_HINT)
                raise blaming_rate_limit(late) or slow from error


def blaming_rate_limit(late: str) -> WaitTimeoutError | None:
    """The timeout's error, if the time went into retries after a rate limit."""
    if not (cause := recent_rate_limit()):
        return None
    return WaitTimeoutError(
        f"{late} {cause.message}",
        hint="Wait a minute and try again, or allow a longer timeout.",
        google_message=cause.google_message,
    )
