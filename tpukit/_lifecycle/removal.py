"""Deleting one resource, a step at a time, until Google confirms that it is gone."""

from __future__ import annotations

from tpukit._lifecycle.context import Context
from tpukit._lifecycle.ledger import Mode, Row
from tpukit._lifecycle.poller import FAST, SLOW
from tpukit._model.snapshots import DELETED, Phase, Snapshot
from tpukit.errors import CloudError, ConflictError, NotFoundError, TeardownError, TpukitError

DOUBT_SECONDS = 600
"""How long an unanswered create stays open: a 404 does not prove that it will not appear."""


class Removal:
    """Deletes the resource that carries the row's id, and never a namesake.

    Attributes:
        seen: It has been seen to exist.
        in_transition: It is between states, where a refusal is to be expected.
        gone: It does not exist now.
        finished: Nor can it still appear, so its row is closed.
        obstacle: What has stood in the way since `blocked_at`, and may pass.
    """

    def __init__(self, context: Context, row: Row) -> None:
        self._context = context
        self._kind = context.kinds(row.kind)
        self._operation: str | None = None
        self.seen = bool(row.google_id)
        self._next = 0.0
        self.row = row
        self.state = "DELETING"
        self.in_transition = False
        self.gone = False
        self.finished = False
        self.obstacle: TpukitError | None = None
        self.blocked_at = self._blocked_since = 0.0

    @property
    def blocked_for(self) -> float:
        """For how many seconds the obstacle has stood."""
        return self._context.clock.monotonic() - self._blocked_since

    def step(self, *, in_company: bool = False) -> None:
        """Do what is due. Raises only for what waiting will not mend.

        Deletes sent `in_company` are confirmed by the next step, where all share one listing.
        """
        now = self._context.clock.monotonic()
        if self.finished or now < self._next:
            return
        try:
            self._advance(in_company)
            self.obstacle = None
        except (ConflictError, CloudError) as error:
            if self.obstacle is None:
                self.blocked_at, self._blocked_since = self._context.clock.now(), now
            self.obstacle = error
        waiting_long = self.gone or (self.obstacle and self.blocked_for > 2 * SLOW)
        self._next = now + SLOW if waiting_long else 0

    def _advance(self, in_company: bool) -> None:
        snapshot = self._look(fresh=self._operation is None)
        if snapshot and snapshot.phase is not Phase.DELETING and self._operation is not None:
            if not self._last_delete_is_over():
                return
            snapshot = self._look(fresh=True)
        if snapshot and snapshot.phase is not Phase.DELETING:
            self.state = snapshot.state
            self.in_transition = snapshot.phase not in (Phase.READY, Phase.STOPPED)
            if objection := self._kind.why_undeletable(snapshot):
                self._context.note(self.row, mode=Mode.KEPT)
                self.finished = True
                raise TeardownError(objection.message, hint=objection.hint)
            try:
                self._operation = self._kind.delete(snapshot)
            except NotFoundError:
                self._operation = ""
            self._context.poller.changed(self.row.ref)
            snapshot = snapshot if in_company else self._look(fresh=False)
        if snapshot is None:
            self._absent()
        else:
            self.state, self._operation = "DELETING", self._operation or ""

    def _look(self, *, fresh: bool) -> Snapshot | None:
        poller, ref = self._context.poller, self.row.ref
        answer = poller.refresh(ref) if fresh else poller.read([ref], FAST)[ref]
        if isinstance(answer, TpukitError):
            raise answer
        if answer is None or not answer.is_same(self.row.uid, self.row.google_id):
            return None
        self.seen, self.gone = True, False
        return answer

    def _last_delete_is_over(self) -> bool:
        if self._operation:
            outcome = self._kind.outcome(self.row.ref, self._operation, "delete")
            if not outcome.done:
                return False
            if outcome.error and not isinstance(outcome.error, NotFoundError):
                self._operation = None
                raise outcome.error
        self._operation = None
        return True

    def _absent(self) -> None:
        row, now = self.row, self._context.clock.now()
        self._operation = None
        if row.operation and not self.seen and now < row.written_at + DOUBT_SECONDS:
            # Google accepted the create, and the resource cannot be read yet.
            over = self._kind.outcome(row.ref, row.operation, "create").done
            if not over or self._look(fresh=True):
                return
        self.state, self.gone = DELETED, True
        if now >= row.doubt_until:
            self._context.forget(row)
            self.finished = True
