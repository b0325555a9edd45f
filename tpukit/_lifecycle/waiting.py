"""Waits until a resource is ready."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from tpukit._clock import Clock
from tpukit._lifecycle.absence import create_error
from tpukit._lifecycle.acquisition import Acquisition
from tpukit._lifecycle.attempt import is_stalled, not_ready_error
from tpukit._lifecycle.context import Context, Report
from tpukit._lifecycle.exchanges import silence_note
from tpukit._lifecycle.expiry import start_ttl
from tpukit._lifecycle.poller import FAST, SLOW
from tpukit._lifecycle.tracker import Tracker
from tpukit._model.durations import format_duration
from tpukit._model.events import Progress
from tpukit._model.snapshots import DEAD, Phase
from tpukit._overlap import OutOfTimeError, deadline, in_time, recent_rate_limit, seconds_left
from tpukit.errors import CloudError, TeardownError, TpukitError, WaitTimeoutError

# The last read is sent as the timeout passes, and has this long.
GRACE_SECONDS = 2
_SLOW_HINT = "Check the network, or allow a longer timeout."


@contextlib.contextmanager
def timing_out(clock: Clock, timeout: float | None, what: str, spent: float = 0) -> Iterator[None]:
    """Make a timeout hold for the block's calls to Google. `what` is the subject of the error.

    `spent` is the part of the timeout that has passed already.
    """
    seconds = None if timeout is None else max(timeout - spent, 0) + GRACE_SECONDS
    with deadline(clock, seconds):
        try:
            yield
        except (CloudError, TeardownError) as error:
            if seconds_left():
                raise
            late = f"{what} had not ended after {format_duration(timeout or 0)}."
            if isinstance(error, TeardownError):
                raise WaitTimeoutError(f"{late} {error.message}", hint=error.hint) from error
            slow = WaitTimeoutError(f"{late} {error.message}", hint=_SLOW_HINT)
            raise _blaming_rate_limit(late) or slow from error


def _blaming_rate_limit(late: str) -> WaitTimeoutError | None:
    """The timeout's error, if the time went into retries after a rate limit."""
    if not (cause := recent_rate_limit()):
        return None
    return WaitTimeoutError(
        f"{late} {cause.message}",
        hint="Wait a minute and try again, or allow a longer timeout.",
        google_message=cause.google_message,
    )


def wait_until_ready(
    context: Context,
    tracker: Tracker,
    acquisition: Acquisition | None,
    timeout: float | None,
    report: Report,
    spent: float = 0,
) -> None:
    """Keeps waiting through outages: only an answer from Google or the timeout ends the wait."""
    until = math.inf if timeout is None else context.clock.monotonic() + timeout - spent
    with timing_out(context.clock, timeout, f"The wait for {tracker.snapshot.ref}", spent):
        if _becomes_ready(context, tracker, acquisition, until, report):
            return
        snapshot = tracker.snapshot
        what = f"{snapshot.ref} was still {snapshot.state}"
        if acquisition and not acquisition.is_placed:
            what = f"Google had confirmed no create of {snapshot.ref.name}"
        late = f"{what} after {format_duration(timeout or 0)}."
        slow = WaitTimeoutError(late, hint="Allow a longer timeout, or give more zones.")
        standings = acquisition.standings if acquisition and not acquisition.finished else {}
        if standings.get(snapshot.ref) == Progress(snapshot.ref, snapshot.state):
            raise slow  # Google answers for this one, whatever another zone has met.
        raise _blaming_rate_limit(late) or slow


def _becomes_ready(
    context: Context,
    tracker: Tracker,
    acquisition: Acquisition | None,
    until: float,
    report: Report,
) -> bool:
    clock = context.clock
    is_acquiring = acquisition and (acquisition.failed or not acquisition.finished)
    acquiring = acquisition if is_acquiring else None
    if acquiring is None:
        context.poller.changed(tracker.snapshot.ref)
    while True:
        if acquiring:
            ready, interval = acquiring.step(report), acquiring.interval
            if acquiring.finished and not ready:
                raise not_ready_error(tracker.snapshot)
        else:
            interval = SLOW if tracker.snapshot.phase is Phase.WAITING else FAST
            ready = _is_ready(context, tracker, interval, report)
        if ready or clock.monotonic() >= until:
            return ready
        clock.sleep(min(context.poller.until_tick(interval), until - clock.monotonic()))


def _is_ready(context: Context, tracker: Tracker, interval: float, report: Report) -> bool:
    ref = tracker.snapshot.ref
    try:
        answer = in_time(context.clock, lambda: context.poller.read([ref], interval))[ref]
    except OutOfTimeError as error:
        answer = error
    if isinstance(answer, CloudError):
        report(Progress(ref, tracker.snapshot.state, silence_note()))
        return False
    if isinstance(answer, TpukitError):
        raise answer
    snapshot = tracker.snapshot
    report(Progress(ref, snapshot.state))
    if tracker.missing:
        return False
    if snapshot.phase in (*DEAD, Phase.DELETING, Phase.GONE) or is_stalled(snapshot):
        is_explained = snapshot.error or snapshot.phase in (Phase.LOST, Phase.GONE)
        if tracker.creating and not is_explained:
            try:
                outcome = context.drivers(ref.driver).outcome(ref, None, "create")
            except CloudError:
                return False
            if not outcome.done:
                return False
            raise create_error(outcome) or not_ready_error(snapshot)
        raise not_ready_error(snapshot)
    if snapshot.phase is Phase.READY:
        start_ttl(context, tracker)
    return snapshot.phase is Phase.READY
