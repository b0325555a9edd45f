"""Waits until a resource is ready."""

from __future__ import annotations

from tpukit._lifecycle.absence import create_error
from tpukit._lifecycle.acquisition import Acquisition
from tpukit._lifecycle.attempt import is_stalled, not_ready_error
from tpukit._lifecycle.context import Context, Report
from tpukit._lifecycle.exchanges import silence_note
from tpukit._lifecycle.expiry import start_ttl
from tpukit._lifecycle.poller import FAST, SLOW
from tpukit._lifecycle.timeout import Timeout, blaming_rate_limit
from tpukit._lifecycle.tracker import Tracker
from tpukit._model.events import Progress
from tpukit._model.snapshots import DEAD, Phase
from tpukit._overlap import OutOfTimeError, StillWorkingError, in_time, seconds_left
from tpukit.errors import CloudError, TpukitError, WaitTimeoutError


def wait_until_ready(
    context: Context,
    tracker: Tracker,
    acquisition: Acquisition | None,
    timeout: Timeout,
    report: Report,
) -> None:
    """Keeps waiting through outages: only an answer from Google or the timeout ends the wait."""
    until = context.clock.monotonic() + min(timeout.left, seconds_left())
    with timeout.over(f"The wait for {tracker.snapshot.ref}"):
        if _becomes_ready(context, tracker, acquisition, until, report):
            return
        snapshot = tracker.snapshot
        what = f"{snapshot.ref} was still {snapshot.state}"
        if acquisition and not snapshot.raw and snapshot.ref in acquisition.silent:
            what = f"Google had not answered for {snapshot.ref}"
        if acquisition and not acquisition.is_placed:
            what = f"Google had confirmed no create of {snapshot.ref.name}"
        if timeout.seconds is None:  # The deadline is that of a longer step, which reports it.
            raise StillWorkingError(f"{what}.")
        late = f"{what} after {timeout}."
        slow = WaitTimeoutError(late, hint="Allow a longer timeout, or give more zones.")
        standings = acquisition.standings if acquisition and not acquisition.finished else {}
        if standings.get(snapshot.ref) == Progress(snapshot.ref, snapshot.state):
            raise slow  # Google answers for this one, whatever another zone has met.
        raise blaming_rate_limit(late) or slow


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
