"""How often and how fast calls are sent."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import tenacity

from tpukit._clock import Clock
from tpukit._cloud.refusals import RateLimitError
from tpukit._locks import new_lock
from tpukit.errors import CloudError

T = TypeVar("T")

_ATTEMPTS = 7
_FAULT_SECONDS = 45
# Rate limits are counted by the minute, so patience must outlast one.
_RATE_LIMIT_SECONDS = 180


def retrying(attempt: Callable[[], T], clock: Clock) -> T:
    """Call until it succeeds, fails for good, or has used up its time."""
    started = clock.monotonic()

    def spent(state: tenacity.RetryCallState) -> bool:
        elapsed = clock.monotonic() - started
        if state.outcome and isinstance(state.outcome.exception(), RateLimitError):
            return elapsed >= _RATE_LIMIT_SECONDS
        return state.attempt_number >= _ATTEMPTS or elapsed >= _FAULT_SECONDS

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, CloudError) and e.transient),
        wait=tenacity.wait_random_exponential(multiplier=0.25, min=0.05, max=15),
        stop=spent,
        sleep=clock.sleep,
        reraise=True,
    )(attempt)


class Throttle:
    """A token bucket. One project measured Google's limit at 91 creates a minute.

    The burst and a minute's refill add up to 90, so that no minute holds more.
    """

    BURST = 50
    PER_SECOND = 40 / 60

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = new_lock()
        self._tokens = float(self.BURST)
        self._counted = clock.monotonic()

    def take(self) -> None:
        with self._lock:
            now = self._clock.monotonic()
            refill = max(now - self._counted, 0) * self.PER_SECOND
            self._tokens, self._counted = min(self._tokens + refill, self.BURST) - 1, now
            debt = -self._tokens
        if debt > 0:
            self._clock.sleep(debt / self.PER_SECOND)
