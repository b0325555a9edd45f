"""One create call, from its row in the ledger until its resource is ready or has failed."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from tpukit._lifecycle.absence import DOUBT_SECONDS, HOLD_SECONDS, create_error
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.ledger import Mode, Row
from tpukit._lifecycle.poller import Answer
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.removal import is_gone
from tpukit._locks import new_lock
from tpukit._model import labels
from tpukit._model.durations import format_duration
from tpukit._model.orders import Order, Outcome
from tpukit._model.snapshots import DEAD, GRANTED, Phase, Ref, Snapshot
from tpukit.errors import CloudError, ConflictError, NotFoundError, PreemptedError, TpukitError

_OPERATION_CHECK_SECONDS = 120
_APPEARING_SECONDS = 30
_RACE_SEND_ROUNDS = 3
# How long to wait for the create operation to say why its resource has stopped.
_CAUSE_SECONDS = 120


class Attempt:
    """One candidate of an acquisition.

    The resource's state decides success or failure. The create operation only explains a failure,
    and a slow operation is not a failure.

    Attributes:
        order: What to send to try again. None if only the resource is known.
        sent: This process sent the create, so an interrupt deletes the resource.
        unexplained: The resource has stopped or vanished, and the reason is not known yet.
        stalled: The resource was stopped or needs repair, so this create must not delete it.
    """

    def __init__(
        self, context: Context, order: Order | None, snapshot: Snapshot, row: Row, *, sent: bool
    ) -> None:
        self._context = context
        self._driver = context.drivers(row.driver)
        self._operation_checked_at = context.clock.monotonic()
        self._stopped_at: float | None = None
        self._partial_since: float | None = None
        self._unconfirmed_tries = 0
        self._row_lock = new_lock()
        self.order = order
        self.snapshot = snapshot
        self.row = row
        self.sent = sent
        self.unexplained = self.stalled = False

    @classmethod
    def new(cls, context: Context, order: Order, mode: Mode) -> Attempt:
        now = context.clock.now()
        row = Row(
            uid=order.uid,
            **order.ref._asdict(),
            mode=mode,
            process=str(Process.current()),
            written_at=now,
            race=order.marks.get(labels.RACE),
            doubt_until=now + DOUBT_SECONDS,
        )
        return cls(context, order, context.drivers(row.driver).expected(order), row, sent=True)

    @classmethod
    def found(cls, context: Context, order: Order | None, snapshot: Snapshot) -> Attempt:
        row = replace(context.row_for(snapshot), google_id=snapshot.google_id)
        return cls(context, order, snapshot, row, sent=False)

    def submit(self, order: Order) -> None:
        """Send the create. The row must already be in the ledger."""
        try:
            operation = self._send(order)
            now = self._context.clock.now()
            self.update_row(operation=operation, written_at=now, **self._doubt_changes())
        except ConflictError as error:
            if not self._unconfirmed_tries:
                self.update_row(doubt_until=0)
                raise
            # An earlier try of this call, whose reply was lost, may have taken the name.
            found = None
            with contextlib.suppress(CloudError):
                found = self._context.poller.look(self.row.ref)
            if found and found.uid != self.row.uid:
                raise error from None
            self._unconfirmed_tries -= found is not None
            self.update_row(**self._doubt_changes())
        except TpukitError:
            self.update_row(**self._doubt_changes())
            raise
        finally:
            self._context.poller.changed(self.row.ref)
        self._operation_checked_at = self._context.clock.monotonic()

    def _send(self, order: Order) -> str | None:
        """Returns the operation, or None if the create took effect but no reply came.

        In a race, an unanswered create is sent again, so that the zone stays in the race.
        """
        rounds = _RACE_SEND_ROUNDS if order.description.races else 1
        while True:
            try:
                return self._driver.submit(order, self._on_unconfirmed)
            except CloudError as error:
                if not (error.transient and self._unconfirmed_tries):
                    raise
                rounds -= 1
                appeared = self._has_appeared()
                if appeared:
                    return None
                if appeared is None or not rounds:
                    raise

    def _has_appeared(self) -> bool | None:
        """Whether the resource exists. None if Google cannot be read, or only parts exist."""
        clock = self._context.clock
        until = clock.monotonic() + HOLD_SECONDS
        with contextlib.suppress(TpukitError):
            while True:
                found = self._context.poller.look(self.row.ref)
                is_ours = found is not None and found.uid == self.row.uid
                if found and is_ours and not self._driver.is_partial(found):
                    return True
                if clock.monotonic() >= until:
                    return None if is_ours else False
                clock.sleep(HOLD_SECONDS / 4)
        return None

    def update_row(self, **changes: object) -> None:
        if changes:
            with self._row_lock:
                self.row = replace(self.row, **changes)  # type: ignore[arg-type]
            self._context.update_row(self.row, **changes)

    def _on_unconfirmed(self) -> None:
        self._unconfirmed_tries += 1
        self.update_row(doubt_until=self._context.clock.now() + DOUBT_SECONDS)

    def _doubt_changes(self) -> dict[str, float]:
        """Clears the row's `doubt_until` if every try of the create was answered."""
        return {} if self._unconfirmed_tries else {"doubt_until": 0}

    def check_reading(self, answer: Answer) -> TpukitError | None:
        """Take in a read of the resource. Returns the error if the attempt has failed.

        Raises only if Google cannot be read, which says nothing about the resource.
        """
        if isinstance(answer, TpukitError):
            raise answer
        if answer is None or not answer.is_same(self.row.uid, self.row.google_id):
            self.unexplained = bool(self.row.google_id)
            return self._check_missing(answer)
        self.snapshot, now = answer, self._context.clock.monotonic()
        if answer.google_id != self.row.google_id:
            self.update_row(google_id=answer.google_id)
        self.unexplained = answer.phase in DEAD or is_stalled(answer)
        if self.unexplained:
            return self._check_stopped()
        self._stopped_at = None
        if self._is_abandoned_halfway():
            return CloudError(f"The create of {answer.ref} stopped halfway.", hint="Try again.")
        overdue = now - self._operation_checked_at >= _OPERATION_CHECK_SECONDS
        if answer.phase in (Phase.PROVISIONING, Phase.BUSY) and self.row.operation and overdue:
            self._operation_checked_at = now
            return create_error(self._outcome())
        return None

    def _is_abandoned_halfway(self) -> bool:
        """Whether only some parts exist, and the process that should create the rest has died."""
        if self.sent or self.row.operation or not self._driver.is_partial(self.snapshot):
            self._partial_since = None
            return False
        now = self._context.clock.monotonic()
        self._partial_since = self._partial_since or now
        has_lasted = now - self._partial_since >= _APPEARING_SECONDS
        return has_lasted and Process.parse(self.row.process).is_dead()

    def _outcome(self) -> Outcome:
        return self._driver.outcome(self.row.ref, self.row.operation, "create")

    def _check_stopped(self) -> TpukitError | None:
        snapshot, now = self.snapshot, self._context.clock.monotonic()
        self._stopped_at = now if self._stopped_at is None else self._stopped_at
        explained = snapshot.error or snapshot.phase is Phase.LOST
        is_early = now - self._stopped_at < HOLD_SECONDS
        if not explained and is_early and self._driver.is_partial(snapshot):
            return None  # The other parts may be too new to be visible.
        if not explained and (self.sent or self.row.operation):
            outcome = self._outcome()
            cause = create_error(outcome)
            # A spot VM that was found stopped may have run for days before it was preempted.
            if cause and (self.sent or not isinstance(cause, PreemptedError)):
                return cause
            if not outcome.done and now - self._stopped_at < _CAUSE_SECONDS:
                return None
        self.stalled = is_stalled(snapshot)
        return not_ready_error(snapshot)

    def _check_missing(self, holder: Snapshot | None) -> TpukitError | None:
        context, row, outcome = self._context, self.row, self._outcome()
        if cause := create_error(outcome):
            # The latest operation for this name may belong to an earlier create, so trust it only
            # if it is this row's own, or the resource stays missing.
            if row.operation or self._missing_for():
                return cause
            return None
        if not row.google_id:
            if not outcome.done:
                overdue = context.clock.monotonic() - self._operation_checked_at >= DOUBT_SECONDS
                return deleted_early(row.ref) if overdue else None
            return deleted_early(row.ref) if self._missing_for(_APPEARING_SECONDS) else None
        if self._driver.was_preempted(self.snapshot):
            message = f"Google took back {row.ref} as it was starting."
            return PreemptedError(message, hint="Try again.")
        if outcome.done:
            gone = is_gone(context, replace(row, operation=None), holder)
        else:
            gone = self._missing_for(DOUBT_SECONDS)
        return deleted_early(row.ref) if gone else None

    def _missing_for(self, seconds: float = HOLD_SECONDS) -> bool:
        row = self.row
        return self._context.poller.absences.missing_for(row.ref, row.uid, row.google_id, seconds)


def deleted_early(ref: Ref) -> NotFoundError:
    return NotFoundError(f"{ref} was deleted before it was ready.", hint="Create it again.")


def rank(snapshot: Snapshot) -> int:
    """A candidate's position in a race. The lowest number leads."""
    return 0 if snapshot.phase is Phase.READY else 1 if snapshot.phase in GRANTED else 2


def is_stalled(snapshot: Snapshot) -> bool:
    """Whether the resource exists and may be wanted, but will not become ready by itself."""
    needs_repair = snapshot.phase is Phase.BUSY and bool(snapshot.error)
    return snapshot.phase is Phase.STOPPED or needs_repair


def not_ready_error(snapshot: Snapshot) -> TpukitError:
    """The error for a resource that will not become ready."""
    ref, state = snapshot.ref, snapshot.state
    timeout = snapshot.idle_timeout and format_duration(snapshot.idle_timeout)
    if snapshot.is_ending_idle and snapshot.phase is not Phase.STOPPED:
        return NotFoundError(
            f"{ref} deleted itself, because it was idle for {timeout} (idle_timeout).",
            hint="Create it again, with a longer idle_timeout if this one is too short.",
        )
    if snapshot.error:
        return snapshot.error
    if snapshot.phase is Phase.LOST:
        return PreemptedError(
            f"Google took back {ref}: it is {state}.",
            hint="Create it again, or let tpukit.supervise() do so.",
        )
    if snapshot.phase is Phase.STOPPED:
        return ConflictError(f"{ref} is {state}.", hint="Call start() on its handle.")
    if snapshot.phase is Phase.FAILED:
        return CloudError(f"{ref} is {state}, and Google gave no reason.", hint="Try again.")
    limits = f"ttl or its idle_timeout of {timeout}" if timeout else "ttl"
    message = f"{ref} is {state}: it was deleted, or its {limits} ran out."
    return NotFoundError(message, hint="Create it again.")
