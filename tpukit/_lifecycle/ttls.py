"""Has the guard enforce a TPU's ttl when the watchdog on the TPU cannot.

Each TPU that a guard watches has a row in the ledger's ttl section. The row exists from the create
until the TPU is gone, or until the owner has exited and the watchdog is trusted.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tpukit._lifecycle.absence import DOUBT_SECONDS
from tpukit._lifecycle.context import Context, WatchdogStatus
from tpukit._lifecycle.expiry import start_ttl
from tpukit._lifecycle.ledger import TTL_SECTION, Mode, Row
from tpukit._lifecycle.poller import FAST, SLOW
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.removal import Removal, is_gone
from tpukit._lifecycle.steps import Steps
from tpukit._lifecycle.sweeper import log
from tpukit._lifecycle.tracker import Tracker
from tpukit._locks import new_event
from tpukit._model.durations import format_moment, moment
from tpukit._model.notices import warn
from tpukit._model.snapshots import DEAD, Phase, Ref, Snapshot, Unenforced
from tpukit._overlap import overlap
from tpukit.errors import LedgerError, TpukitError

_CHECK_SECONDS = 60
_TRUSTED_CHECK_SECONDS = 300
# How long after the deadline the guard still leaves the delete to the watchdog.
_PERMITTED_GRACE_SECONDS = 120
_UNVERIFIED_GRACE_SECONDS = 15
_EXTEND_GRACE_SECONDS = 600
_ACCOUNT_WAIT_SECONDS = 1
_LONG_CREATE_SECONDS = 10
_ENDED_PHASES = (*DEAD, Phase.DELETING, Phase.GONE)
_GUARD_ENFORCES = (
    "tpukit's guard enforces the ttl instead, but only while this machine is on and online"
)


def watch(context: Context, snapshot: Snapshot) -> bool:
    """Write a ttl row before a create: the owner may have exited before the watchdog fails.

    Returns whether a row was written. If so, the caller must arm the guard.
    """
    if context.guard.outlives_owner and context.watchdogs.applies_to(snapshot):
        with contextlib.suppress(LedgerError):
            _write_ttl_row(context, snapshot)
            return True
    return False


def watch_before_start(context: Context, snapshot: Snapshot) -> None:
    """Before a stopped TPU is started, make sure that a guard watches its ttl."""
    if not is_covered(context, snapshot) and watch(context, snapshot):
        context.guard.arm()


def enforce_by_guard(context: Context, snapshot: Snapshot, *, is_new: bool) -> None:
    """If the watchdog is known to fail, have the guard enforce the ttl, and warn the user once."""
    problem = context.watchdogs.status(snapshot).problem
    if not problem:
        return
    now, remedy, unreliable_reason = context.clock.now(), _GUARD_ENFORCES, None
    try:
        if is_new or not is_covered(context, snapshot):
            # A user who attaches to an overdue TPU may want to save work from it first.
            late = not is_new and (snapshot.expires or math.inf) < now + _EXTEND_GRACE_SECONDS
            _write_ttl_row(context, snapshot, now + _EXTEND_GRACE_SECONDS if late else 0)
            context.guard.arm()
            if late:
                when = format_moment(moment(now + _EXTEND_GRACE_SECONDS))
                remedy += f", and not before {when}, so that you can extend() it"
            unreliable_reason = context.guard.unreliable_reason()
    except LedgerError as error:
        unreliable_reason = error.message
    if unreliable_reason:
        reason = unreliable_reason.removesuffix(".")
        remedy = f"Delete it yourself, and do not count on tpukit: {reason}"
    warn_once(context, snapshot.ref, _notice(snapshot.ref, problem, remedy))


def warn_once(context: Context, ref: Ref, notice: str) -> None:
    """Warn once for each name, however many zones are tried."""
    if context.warned.setdefault(ref.name, mark := object()) is mark:
        warn(notice)


def is_covered(context: Context, snapshot: Snapshot) -> bool:
    """Whether a guard on this machine watches the TPU's ttl."""
    with contextlib.suppress(LedgerError):
        row = context.ledger.section(TTL_SECTION).find(snapshot.ref, snapshot.uid)
        return row is not None and context.guard.covers(row.process)
    return False


def unenforced(
    context: Context, snapshots: Sequence[Snapshot], looks: int | None = None
) -> dict[Ref, Unenforced]:
    """The TPUs whose ttl nothing in the cloud enforces. At most `looks` watchdogs are read."""
    watchdogs = context.watchdogs
    with_watchdog = [each for each in snapshots if watchdogs.applies_to(each)]
    max_age = 0 if looks is None else _TRUSTED_CHECK_SECONDS
    stale = [s for s in with_watchdog if s.phase is Phase.READY and watchdogs.age(s) >= max_age]
    overlap(
        context.clock, watchdogs.refresh, sorted(stale, key=watchdogs.age, reverse=True)[:looks]
    )
    found = {}
    for each in with_watchdog:
        if each.phase is Phase.STOPPED:
            found[each.ref] = Unenforced("It is stopped.", guarded=False)
        elif problem := watchdogs.status(each).problem:
            found[each.ref] = Unenforced(problem, is_covered(context, each))
    return found


@contextlib.contextmanager
def checking_account(context: Context, tracker: Tracker) -> Iterator[None]:
    """During a create, check in a thread that the TPU's service account may delete the TPU.

    If it may not, the guard takes over the ttl.
    """
    watchdogs, requested = context.watchdogs, tracker.snapshot
    checked, create_ended = new_event(), new_event()
    failed = False

    def check() -> None:
        try:
            watchdogs.check_account(requested, 0)
        finally:
            checked.set()
        # A wait in a queue can take hours, and an alternative can have an account of its own.
        while not create_ended.wait(_LONG_CREATE_SECONDS):
            if tracker.snapshot.raw and watchdogs.status(tracker.snapshot).problem:
                enforce_by_guard(context, tracker.snapshot, is_new=True)
                return
        if not failed:
            watchdogs.check_account(tracker.snapshot, math.inf)
            if requested.ref.name not in context.warned:
                enforce_by_guard(context, tracker.snapshot, is_new=True)

    context.warned.pop(requested.ref.name, None)
    if not watchdogs.applies_to(requested):
        yield
        return
    run = contextvars.copy_context().run
    threading.Thread(target=run, args=[check], name="tpukit-account", daemon=True).start()
    try:
        failed = True
        yield
        failed = False
        checked.wait(_ACCOUNT_WAIT_SECONDS)
        enforce_by_guard(context, tracker.snapshot, is_new=True)
        _warn_if_guard_unreliable(context, tracker.snapshot)
    finally:
        create_ended.set()


def _warn_if_guard_unreliable(context: Context, snapshot: Snapshot) -> None:
    """Warn if the watchdog's permission is unknown and the guard is unreliable too."""
    is_permitted = context.watchdogs.status(snapshot).permitted
    already_warned = context.row_for(snapshot).mode is not Mode.KEPT
    if is_permitted or already_warned or not context.watchdogs.applies_to(snapshot):
        return
    if unreliable_reason := context.guard.unreliable_reason():
        doubt = f"Whether {snapshot.ref} may delete itself at its ttl is not known yet"
        notice = f"{doubt}, and tpukit may not do it instead: {unreliable_reason}"
        warn_once(context, snapshot.ref, notice)


def _notice(ref: Ref, problem: str, remedy: str = _GUARD_ENFORCES) -> str:
    # The problem goes last, since it can end in a command.
    return f"{ref} may not delete itself at its ttl. {remedy}. {problem}"


def _write_ttl_row(context: Context, snapshot: Snapshot, not_before: float = 0) -> None:
    row, process = context.row_from_labels(snapshot), str(Process.current())
    row = replace(row, mode=Mode.KEPT, process=process, delete_after=not_before)
    context.ledger.section(TTL_SECTION).put(row, wait_long=False)


@dataclass(eq=False)
class _WatchedTpu:
    """One TPU whose ttl a guard watches.

    Attributes:
        check_at: When to check the TPU next, by the monotonic clock.
        unconfirmed: What the last check showed ("over" or "due"), for a second check to confirm.
        released: The guard no longer needs to watch the TPU.
        was_failing: Whether the watchdog was failing when the TPU last ran.
    """

    row: Row
    check_at: float = 0
    seen: bool = False
    unconfirmed: str = ""
    last_logged: str = ""
    removal: Removal | None = None
    released: bool = False
    was_failing: bool = False

    @property
    def is_gone(self) -> bool:
        return self.removal is not None and self.removal.gone


class TtlKeeper:
    """Runs in the guard and enforces ttls. `notify` sends a warning about a TPU to the user."""

    def __init__(self, context: Context, owner: str, notify: Callable[[Ref, str], None]) -> None:
        self._context = context
        self._owners = (owner, str(Process.current()))
        self._notify = notify
        self._ledger = context.ledger.section(TTL_SECTION)
        self._tpus: dict[str, _WatchedTpu] = {}
        self._steps = Steps[_WatchedTpu, float](context.clock)
        self._owner_is_dead = False

    def read(self) -> bool:
        """Read the ledger again, or keep the old rows on failure. Returns whether work remains."""
        with contextlib.suppress(LedgerError):
            if self._ledger.path.exists():
                rows = [row for row in self._ledger.rows() if row.process in self._owners]
                known = {tpu.row: tpu for tpu in self._tpus.values()}
                self._tpus = {row.uid: known.get(row) or _WatchedTpu(row) for row in rows}
                for tpu in self._tpus.values():
                    if tpu.released:
                        self._ledger.remove(tpu.row)
        self._steps.stop(lambda tpu: self._tpus.get(tpu.row.uid) is not tpu and not tpu.is_gone)
        return self._steps.busy or any(not tpu.released for tpu in self._tpus.values())

    def restore(self) -> None:
        """Write the remembered rows into a ledger that has been replaced."""
        for tpu in self._tpus.values():
            self._ledger.put(tpu.row, wait_long=False)

    def enforce(self, *, owner_is_dead: bool) -> None:
        """Check the TPUs that are due. Returns soon, because deletes may be waiting."""
        clock = self._context.clock
        if owner_is_dead and not self._owner_is_dead:
            self._owner_is_dead = True
            for tpu in self._tpus.values():
                tpu.check_at = 0
        now = clock.monotonic()
        due = [tpu for tpu in self._tpus.values() if not tpu.released and tpu.check_at <= now]
        steps = {tpu: functools.partial(self._step, tpu) for tpu in due}
        for tpu, step in self._steps.take(steps).items():
            try:
                pause = step.result()
            except Exception as error:  # Retry any error: giving up would leave it billing.
                pause, tpu.removal = SLOW, None
                self._log_once(tpu, str(error), unexpected=not isinstance(error, TpukitError))
            tpu.check_at = clock.monotonic() + pause

    def _step(self, tpu: _WatchedTpu) -> float:
        return self._remove(tpu, tpu.removal) if tpu.removal else self._check(tpu)

    def _check(self, tpu: _WatchedTpu) -> float:
        """Check one TPU, and delete it if overdue. Returns the seconds until the next check."""
        context, row = self._context, tpu.row
        snapshot = context.poller.look(row.ref)
        unconfirmed, tpu.unconfirmed = tpu.unconfirmed, ""
        age = context.clock.now() - row.written_at
        if snapshot is None or not snapshot.is_same(row.uid, row.google_id):
            may_appear = not (tpu.seen or row.google_id) and age < DOUBT_SECONDS
            tpu.released = not may_appear and is_gone(context, row, snapshot)
            return SLOW
        tpu.seen = True
        if snapshot.phase in _ENDED_PHASES or not context.watchdogs.applies_to(snapshot):
            tpu.released, tpu.unconfirmed = unconfirmed == "over", "over"
            return SLOW
        context.watchdogs.refresh(snapshot)
        verdict = context.watchdogs.status(snapshot)
        is_stopped = snapshot.phase is Phase.STOPPED
        tpu.was_failing = bool(verdict.problem) or (tpu.was_failing and not verdict.trusted)
        if verdict.problem:
            self._log_once(tpu, f"its ttl is this guard's to enforce. {verdict.problem}")
            if age > _LONG_CREATE_SECONDS:  # Before that, the create itself warns.
                self._notify(row.ref, _notice(row.ref, verdict.problem))
        elif self._owner_is_dead and (verdict.trusted or (is_stopped and not tpu.was_failing)):
            self._log_once(tpu, "its ttl is left to worker 0.")
            tpu.released = True
            return 0
        left = self._deadline(snapshot, row, verdict) - context.clock.now()
        if left > 0:
            must_warn_soon = verdict.problem and age <= _LONG_CREATE_SECONDS
            is_undecided = snapshot.phase is Phase.READY and not (verdict.problem or verdict.runs)
            if must_warn_soon or is_undecided:
                return min(left, SLOW)
            return min(left, _TRUSTED_CHECK_SECONDS if verdict.trusted else _CHECK_SECONDS)
        if unconfirmed != "due":  # Check twice: a lagging read would hide an extension.
            tpu.unconfirmed = "due"
            return SLOW
        self._log_once(tpu, "its ttl has run out.")
        tpu.removal = Removal(context, context.row_for(snapshot))
        return self._remove(tpu, tpu.removal)

    def _deadline(self, snapshot: Snapshot, row: Row, verdict: WatchdogStatus) -> float:
        """When the guard deletes the TPU. Like a watchdog, the guard leaves a stopped TPU alone."""
        if snapshot.phase not in (Phase.READY, Phase.BUSY):
            return math.inf
        context = self._context
        expires = snapshot.expires or context.row_for(snapshot).expires
        if expires is None and verdict.problem:
            tracker = Tracker(context.poller, context.clock, snapshot)
            start_ttl(context, tracker)
            expires = tracker.expires
        grace = _PERMITTED_GRACE_SECONDS if verdict.permitted else _UNVERIFIED_GRACE_SECONDS
        return max((expires or math.inf) + (0 if verdict.problem else grace), row.delete_after)

    def _remove(self, tpu: _WatchedTpu, removal: Removal) -> float:
        removal.step()
        self._log_once(tpu, removal.obstacle.message if removal.obstacle else removal.state)
        tpu.released = removal.finished
        if removal.obstacle:  # Check again before the next try: the ttl may be extended.
            tpu.removal, tpu.unconfirmed = None, "due"
        return SLOW if removal.obstacle else FAST

    def _log_once(self, tpu: _WatchedTpu, message: str, *, unexpected: bool = False) -> None:
        if tpu.last_logged != message:
            tpu.last_logged = message
            log.info("%s: %s", tpu.row.ref, message, exc_info=unexpected)
