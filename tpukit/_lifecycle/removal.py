"""Deletes one resource, one step at a time, until Google confirms that it is gone."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tpukit._lifecycle.absence import DOUBT_SECONDS, HOLD_SECONDS, create_error, is_newer_resource
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.driver import InUseError
from tpukit._lifecycle.ledger import Mode, Row
from tpukit._lifecycle.poller import FAST, SLOW
from tpukit._model.snapshots import DELETED, Phase, Snapshot
from tpukit._overlap import OutOfTimeError, overlap, seconds_left
from tpukit.errors import (
    CloudError,
    ConflictError,
    NotFoundError,
    PreemptedError,
    TeardownError,
    TpukitError,
)


class Removal:
    """Deletes the resource that has the row's id, and never another resource with the same name.

    Attributes:
        seen: The resource has been seen to exist.
        in_transition: The resource is changing state, so Google may refuse the delete.
        gone: The resource does not exist now.
        finished: The resource is gone and cannot appear any more, so its row is removed.
        obstacle: The error, perhaps temporary, that blocks the delete.
    """

    def __init__(self, context: Context, row: Row, *, was_used: bool = True) -> None:
        """Without `was_used` no work has run on its hosts, so they have nothing to copy."""
        self._context = context
        self._driver = context.drivers(row.driver)
        self._operation: str | None = None
        self._holder: Snapshot | None = None
        self._deleted_snapshot: Snapshot | None = None
        self._deleted_at: float | None = None
        self._has_parts = False
        self._is_copied: Callable[[], bool] | None = None if was_used else lambda: True
        self._is_copying = False
        self.seen = bool(row.google_id)
        self._next_step_at = 0.0
        self.row = row
        self.state = "DELETING"
        self.in_transition = False
        self.gone = False
        self.finished = False
        self.obstacle: TpukitError | None = None
        self._blocked_since = 0.0

    @property
    def blocked_for(self) -> float:
        """For how many seconds `obstacle` has blocked the delete."""
        return self._context.clock.monotonic() - self._blocked_since

    @property
    def is_under_way(self) -> bool:
        """Whether Google has accepted the delete."""
        return self._operation is not None

    @property
    def is_refused_for_now(self) -> bool:
        """Whether Google refuses the delete until the resource has finished changing state."""
        return isinstance(self.obstacle, ConflictError) and self.in_transition

    @property
    def is_held_up(self) -> bool:
        """Whether the delete waits for an obstacle or for the last copy of the outputs."""
        return self.obstacle is not None or self._is_copying

    def step(self, *, batched: bool = False) -> None:
        """Do the next step, if it is due. Raises only for errors that waiting will not fix.

        With `batched`, the next step confirms the delete, so that the batch shares one listing.
        """
        now = self._context.clock.monotonic()
        if self.finished or now < self._next_step_at:
            return
        try:
            self._advance(batched)
            self.obstacle = None
        except (ConflictError, CloudError) as error:
            if self.obstacle is None:
                self._blocked_since = now
            self.obstacle = error
        waiting_long = self.gone or (self.obstacle and self.blocked_for > 2 * SLOW)
        self._next_step_at = now + SLOW if waiting_long else 0

    def _advance(self, batched: bool) -> None:
        if self._is_copying:  # That can take minutes, so a batch shares one listing meanwhile.
            self._is_copying = False  # If the listing fails, the next step reads by name.
            snapshot = self._read(fresh=False)
            if (
                snapshot
                and snapshot.phase is not Phase.DELETING
                and not self._last_copy_is_over(snapshot)
            ):
                return
        snapshot = self._read(fresh=self._operation is None)
        if snapshot and snapshot.phase is not Phase.DELETING and self._operation is not None:
            if not self._last_delete_is_over():
                return
            snapshot = self._read(fresh=True)
        if snapshot and self._is_stale(snapshot):
            return
        if snapshot and snapshot.phase is not Phase.DELETING:
            self.state = snapshot.state
            self.in_transition = snapshot.phase not in (Phase.READY, Phase.STOPPED)
            if refusal := self._driver.why_undeletable(snapshot):
                self._context.update_row(self.row, mode=Mode.KEPT)
                self.finished = True
                raise TeardownError(refusal.message, hint=refusal.hint)
            if not self._last_copy_is_over(snapshot):
                return
            self._send_delete(snapshot)
            snapshot = snapshot if batched else self._read(fresh=True)
        if snapshot is None:
            self._on_missing()
        else:
            self.state, self._operation = "DELETING", self._operation or ""

    def _send_delete(self, snapshot: Snapshot) -> None:
        history = self._context.history
        history.deleting(self.row, snapshot)
        try:
            self._operation = self._driver.delete(snapshot)
            self._deleted_snapshot, self._deleted_at = snapshot, None
        except NotFoundError:
            self._operation = ""
        except InUseError:
            history.kept(self.row)
            raise
        except CloudError as error:
            if not (seconds_left() or error.google_message or isinstance(error, OutOfTimeError)):
                self._context.abandoned_delete(self.row.ref).record(True)
            raise
        history.ended(self.row.ref, self.row.uid)
        self._context.poller.changed(self.row.ref)

    def _last_copy_is_over(self, snapshot: Snapshot) -> bool:
        self._is_copied = self._is_copied or self._context.outputs.last_copy(snapshot)
        self._is_copying = not self._is_copied()
        return not self._is_copying

    def _read(self, *, fresh: bool) -> Snapshot | None:
        poller, ref = self._context.poller, self.row.ref
        answer = poller.look(ref) if fresh else poller.read([ref], FAST)[ref]
        if isinstance(answer, TpukitError):
            raise answer
        if answer is None or not answer.is_same(self.row.uid, self.row.google_id):
            self._holder = answer
            return None
        self.seen, self.gone = True, False
        self._has_parts |= self._driver.has_parts(answer)
        return answer

    def _last_delete_is_over(self) -> bool:
        if self._operation:
            outcome = self._driver.outcome(self.row.ref, self._operation, "delete")
            if not outcome.done:
                return False
            if outcome.error and not isinstance(outcome.error, NotFoundError):
                self._operation = None
                raise outcome.error
            self._deleted_at = self._context.clock.monotonic()
        self._operation = None
        return True

    def _is_stale(self, snapshot: Snapshot) -> bool:
        """Whether a lagging read shows what was just deleted. The name may have been reused."""
        deleted = self._deleted_snapshot
        if self._deleted_at is None or deleted is None or snapshot.raw != deleted.raw:
            return False
        return self._context.clock.monotonic() - self._deleted_at < HOLD_SECONDS

    def _on_missing(self) -> None:
        context, row = self._context, self.row
        absences, in_doubt = context.poller.absences, context.clock.now() < row.doubt_until
        if self._operation and not absences.is_expected(row.ref, row.uid):
            self._last_delete_is_over()
        if self._deleted_at is not None:
            absences.expect(row.ref, row.uid, row.google_id)
        if self._has_parts and context.clock.now() < row.written_at + HOLD_SECONDS:
            return  # One part is gone, but another part may be too new to be visible.
        certain = is_gone(context, row, self._holder)
        if certain and self.seen and not self.gone:
            context.last_change("delete", row.ref).record(row.uid)
        # After an unanswered create nothing more can be learnt, so the row stays and is watched.
        if certain or (in_doubt and not (self.seen or row.operation)):
            if not self.gone:
                context.history.ended(row.ref, row.uid)
            self.state, self.gone, self._operation = DELETED, True, None
        if certain and not in_doubt:
            context.remove_row(row)
            self.finished = True


def is_gone(context: Context, row: Row, holder: Snapshot | None = None) -> bool:
    """Call after a read did not find the row's resource. Returns whether it is certainly gone.

    That is certain once its delete is known, or once its create has ended and it has stayed
    missing. `holder` is the resource that has the name now. Raises CloudError if the create's
    operation cannot be read.
    """
    absences, driver = context.poller.absences, context.drivers(row.driver)
    if absences.is_expected(row.ref, row.uid) or is_newer_resource(holder, row.written_at):
        return True
    if row.operation:
        outcome = driver.outcome(row.ref, row.operation, "create")
        cause = create_error(outcome)
        if cause and not isinstance(cause, PreemptedError) and driver.leaves_nothing(row.ref):
            return True
        if not outcome.done and row.google_id:
            return absences.missing_for(row.ref, row.uid, row.google_id, DOUBT_SECONDS)
        if not outcome.done and context.clock.now() < row.written_at + DOUBT_SECONDS:
            return False
    return absences.missing_for(row.ref, row.uid, row.google_id)


def confirm_gone(context: Context, rows: Iterable[Row]) -> tuple[list[Row], list[Snapshot]]:
    """Read each row's resource until it is found or certainly gone. Returns (gone, found).

    A row is in neither list if Google cannot be read, or if its create is still running.
    """

    def judge(row: Row) -> Snapshot | bool | None:
        try:
            holder = context.poller.look(row.ref)
            if holder and holder.is_same(row.uid, row.google_id):
                return holder
            return is_gone(context, row, holder)
        except TpukitError:
            return None

    pending, gone, found = list(rows), list[Row](), list[Snapshot]()
    until = None
    while pending:
        is_last = until is not None and context.clock.monotonic() >= until
        verdicts = overlap(context.clock, judge, pending)
        for row, verdict in zip(list(pending), verdicts, strict=True):
            if isinstance(verdict, Snapshot):
                found.append(verdict)
            elif verdict:
                gone.append(row)
            elif verdict is False and not is_last:
                continue
            pending.remove(row)
        if pending:
            until = until or context.clock.monotonic() + HOLD_SECONDS
            context.clock.sleep(HOLD_SECONDS / 4)
    return gone, found
