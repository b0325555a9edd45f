"""Starts, moves and enforces a ttl's deadline, which is kept in a label for all to read."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import replace

from tpukit._lifecycle.context import Context
from tpukit._lifecycle.poller import FAST, SLOW
from tpukit._lifecycle.teardown import hand_over
from tpukit._lifecycle.tracker import Tracker
from tpukit._locks import machine_lock, new_event, new_lock
from tpukit._model import labels
from tpukit._model.snapshots import Phase, Snapshot
from tpukit._overlap import in_time
from tpukit.errors import ConflictError, InvalidSpecError, TpukitError

# Check this often, because a wait pauses while this machine sleeps but a deadline does not.
_CHECK_SECONDS = 30


def start_ttl(context: Context, tracker: Tracker) -> None:
    """Set the deadline, if the resource is ready and has no deadline yet."""
    snapshot = tracker.snapshot
    if snapshot.phase is Phase.READY and snapshot.ttl and snapshot.expires is None:
        expires = math.ceil(context.clock.now() + snapshot.ttl)
        try:
            expires = math.ceil(context.drivers(snapshot.ref.driver).deadline(snapshot) or expires)
            in_time(context.clock, lambda: _label_once(context, snapshot, expires))
        except TpukitError:
            # The enforcer counts the ttl by itself too, so a failed label does not fail the create.
            with_deadline = {**snapshot.labels, labels.EXPIRES: str(expires)}
            tracker.set_snapshot(replace(snapshot, labels=with_deadline))
    if tracker.snapshot.expires:
        context.update_row(context.row_for(snapshot), expires=tracker.snapshot.expires)


def _label_once(context: Context, snapshot: Snapshot, expires: int) -> None:
    with _changing_deadline(context, snapshot) as latest:
        if latest.expires is None:
            _relabel(context, latest, {labels.EXPIRES: str(expires)})


def deadline_of(context: Context, snapshot: Snapshot) -> float | None:
    """The ttl's deadline, or the time set by `keep_for` if that is earlier."""
    deadlines = (snapshot.expires, context.row_for(snapshot).delete_after)
    return min(filter(None, deadlines), default=None)


def extend(context: Context, snapshot: Snapshot, seconds: float, limit: float | None) -> None:
    """Move the deadline later by `seconds`. Raises if that would pass `limit`."""
    with _changing_deadline(context, snapshot) as latest:
        _extend(context, latest, seconds, limit)


def _extend(context: Context, snapshot: Snapshot, seconds: float, limit: float | None) -> None:
    ref, deadline = snapshot.ref, deadline_of(context, snapshot)
    if snapshot.enforcer == "google":
        raise ConflictError(
            f"The deadline of {ref} is Google's own timer, which cannot be changed once it is set.",
            hint="Save a checkpoint, and create another with a longer ttl.",
        )
    if deadline is None and snapshot.ttl:
        raise ConflictError(
            f"The ttl of {ref} has not begun, since it is {snapshot.state}.",
            hint="Extend it once it is ready.",
        )
    if deadline is None:
        raise ConflictError(f"{ref} has no ttl, so it stays until it is deleted.")
    expires = math.ceil(max(deadline, context.clock.now()) + seconds)
    if limit is not None and expires > limit:
        raise InvalidSpecError(f"That would keep {ref} past your profile's `grant_ends`.")
    _relabel(context, snapshot, {labels.EXPIRES: str(expires)})
    row = context.row_for(snapshot)
    context.update_row(row, expires=expires, delete_after=row.delete_after and expires)


def keep_for(context: Context, snapshot: Snapshot, seconds: float) -> tuple[float, str | None]:
    """Keep a `with` block's resource for a while after the block. The guard deletes it later.

    Returns the time of the delete, and the reason, if any, why the guard may fail to do it.
    """
    until = math.ceil(min(context.clock.now() + seconds, snapshot.expires or math.inf))
    row = replace(context.row_for(snapshot), expires=snapshot.expires)
    unreliable_reason = hand_over(context, [row], until)
    try:
        with _changing_deadline(context, snapshot) as latest:
            _relabel(context, latest, {labels.EXPIRES: str(until), labels.PROCESS: None})
    except TpukitError:
        return until, unreliable_reason
    context.update_row(row, expires=until)
    if snapshot.enforcer == "worker-0" and not context.watchdogs.status(snapshot).problem:
        return until, None
    return until, unreliable_reason


def shorten(context: Context, snapshot: Snapshot, deadline: float) -> None:
    """Move the deadline earlier. If Google refuses the label, the later deadline stays."""
    with contextlib.suppress(TpukitError), _changing_deadline(context, snapshot) as latest:
        _relabel(context, latest, {labels.EXPIRES: str(math.ceil(deadline))})
        context.update_row(context.row_for(snapshot), expires=math.ceil(deadline))


@contextlib.contextmanager
def enforcing(context: Context, tracker: Tracker) -> Iterator[None]:
    """During the block, have the guard delete the resource if it outlives its deadline."""
    clock, stop = context.clock, new_event()

    def seconds_left() -> float:
        return (tracker.expires or math.inf) - clock.now()

    def watch() -> None:
        while not clock.wait(stop, min(max(seconds_left(), SLOW), _CHECK_SECONDS)):
            with contextlib.suppress(TpukitError):
                # Only a fresh read shows an extension that was made elsewhere.
                is_fresh = seconds_left() <= 0 and context.poller.refresh(tracker.snapshot.ref)
                if is_fresh and seconds_left() <= 0:
                    with handing_over:
                        if not stop.is_set():
                            hand_over(context, [context.row_for(tracker.snapshot)])
                    return

    handing_over = new_lock()
    threading.Thread(target=watch, name="tpukit-deadline", daemon=True).start()
    try:
        yield
    finally:
        with handing_over:
            stop.set()


@contextlib.contextmanager
def _changing_deadline(context: Context, snapshot: Snapshot) -> Iterator[Snapshot]:
    """Lock the deadline against this machine's other processes. Yields a fresh snapshot."""
    with machine_lock(context.ledger.path.parent, "deadline", context.project, *snapshot.ref):
        last = context.last_change(f"ttl {snapshot.uid}", snapshot.ref)
        latest = context.poller.look(snapshot.ref)
        while last.is_missing_from(latest and latest.labels.get(labels.EXPIRES)):
            context.clock.sleep(FAST)
            latest = context.poller.look(snapshot.ref)
        # If the resource is gone, the change itself will report that.
        yield latest if latest and latest.is_same(snapshot.uid, snapshot.google_id) else snapshot


def _relabel(context: Context, snapshot: Snapshot, changes: dict[str, str | None]) -> None:
    context.drivers(snapshot.ref.driver).relabel(snapshot, changes)
    context.last_change(f"ttl {snapshot.uid}", snapshot.ref).record(changes[labels.EXPIRES])
    context.poller.refresh(snapshot.ref)
