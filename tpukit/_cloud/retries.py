"""Retries for calls that fail, and the rate limit for creates."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tpukit._clock import Clock
from tpukit._cloud.refusals import RateLimitError
from tpukit._locks import delaying_forks, new_lock
from tpukit._overlap import deadline, record_rate_limit, request_seconds, seconds_left
from tpukit.errors import CloudError

T = TypeVar("T")

_ATTEMPTS = 7
_FAULT_SECONDS = 45
# Google counts rate limits per minute, so the retries must last longer than a minute.
_RATE_LIMIT_SECONDS = 180


def retrying(attempt: Callable[[], T], clock: Clock) -> T:
    """Call `attempt` until it succeeds, raises a permanent error, or runs out of tries or time."""
    started = clock.monotonic()
    with deadline(clock, request_seconds.get()):
        try:
            return attempt()
        except CloudError as error:
            if not error.transient:
                raise
            failure = error
        return _retried(attempt, clock, started, failure)


def _retried(attempt: Callable[[], T], clock: Clock, started: float, failure: CloudError) -> T:
    """Go on after the first try's `failure`."""
    with delaying_forks():
        import tenacity  # Slow to import, and most processes never retry.

    unreported, was_limited = [failure], False

    def next_try() -> T:
        if unreported:  # So that tenacity counts the first try, and waits after it.
            raise unreported.pop()
        return attempt()

    def should_stop(state: tenacity.RetryCallState) -> bool:
        nonlocal was_limited
        elapsed = clock.monotonic() - started
        error = state.outcome and state.outcome.exception()
        if isinstance(error, RateLimitError):
            was_limited = True
            record_rate_limit(error)
            return not seconds_left() or elapsed >= _RATE_LIMIT_SECONDS
        if was_limited and seconds_left():  # The last try is cut short by the deadline itself.
            record_rate_limit(None)
        return not seconds_left() or state.attempt_number >= _ATTEMPTS or elapsed >= _FAULT_SECONDS

    tries = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, CloudError) and e.transient),
        wait=tenacity.wait_random_exponential(multiplier=0.25, min=0.05, max=15),
        stop=should_stop,
        sleep=lambda seconds: clock.sleep(min(seconds, seconds_left())),
        reraise=True,
    )
    answer = tries(next_try)
    if was_limited:
        record_rate_limit(None)
    return answer


class Throttle:
    """A token bucket. One project measured Google's limit at 91 creates a minute.

    The burst and one minute's refill add up to 90, so no minute has more creates than that.
    """

    BURST = 50
    PER_SECOND = 40 / 60

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = new_lock()
        self._tokens = float(self.BURST)
        self._refilled_at = clock.monotonic()

    def take(self) -> None:
        """Wait for a turn, or until the deadline."""
        with self._lock:
            now = self._clock.monotonic()
            refill = max(now - self._refilled_at, 0) * self.PER_SECOND
            self._tokens, self._refilled_at = min(self._tokens + refill, self.BURST) - 1, now
            debt = -self._tokens
        if debt > 0:
            self._clock.sleep(min(debt / self.PER_SECOND, seconds_left()))
        if not seconds_left():
            with self._lock:
                self._tokens += 1
