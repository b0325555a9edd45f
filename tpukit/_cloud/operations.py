"""Waiting for an operation of any of Google's APIs."""

from __future__ import annotations

from collections.abc import Callable

from tpukit._clock import Clock
from tpukit._model.orders import Outcome
from tpukit._overlap import StillWorkingError, seconds_left
from tpukit.errors import WaitTimeoutError


def await_outcome(
    clock: Clock,
    read: Callable[[], Outcome],
    action: str,
    *,
    patience: float = 20 * 60,
    pause: float = 1,
) -> None:
    """Call `read` until the operation is done, and raise if it failed. Times are in seconds."""
    until = clock.monotonic() + patience
    while not (outcome := read()).done:
        if clock.monotonic() > until:
            raise WaitTimeoutError(f"Google is still working to {action}.", hint="Check it later.")
        clock.sleep(min(pause, seconds_left()))
        if not seconds_left():
            raise StillWorkingError(f"Google is still working to {action}.")
    if outcome.error:
        raise outcome.error
