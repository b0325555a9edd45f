"""One create call, from its row in the ledger until its resource is ready or has failed."""

from __future__ import annotations

from dataclasses import replace

from tpukit._lifecycle.context import Context
from tpukit._lifecycle.ledger import Mode, Row
from tpukit._lifecycle.poller import Answer
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.removal import DOUBT_SECONDS
from tpukit._model import labels
from tpukit._model.orders import Order
from tpukit._model.snapshots import DEAD, GRANTED, Phase, Ref, Snapshot
from tpukit.errors import CloudError, ConflictError, NotFoundError, PreemptedError, TpukitError

_OPERATION_CHECK_SECONDS = 120
_APPEARING_SECONDS = 30


class Attempt:
    """Judges by the resource. Its operation only explains a failure, and a slow one means nothing.

    Attributes:
        order: What to send to try again; None where only the resource is known.
        sent: This process sent it, so an interrupt withdraws it.
    """

    def __init__(
        self, context: Context, order: Order | None, snapshot: Snapshot, row: Row, *, sent: bool
    ) -> None:
        self._context = context
        self._kind = context.kinds(row.kind)
        self._checked = context.clock.now()
        self._doubts = 0
        self.order = order
        self.snapshot = snapshot
        self.row = row
        self.sent = sent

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
        return cls(context, order, context.kinds(row.kind).expected(order), row, sent=True)

    @classmethod
    def found(cls, context: Context, order: Order | None, snapshot: Snapshot) -> Attempt:
        row = replace(context.row_for(snapshot), google_id=snapshot.google_id)
        return cls(context, order, snapshot, row, sent=False)

    def submit(self, order: Order) -> None:
        """Send the create. Its row must be in the ledger."""
        try:
            self.amend(operation=self._kind.submit(order, self._doubt), **self._settled())
        except ConflictError as error:
            if not self._doubts:
                self.amend(doubt_until=0)
                raise
            # The name may have been taken by this very call, whose first reply was lost.
            found = self._context.poller.refresh(self.row.ref)
            if found and found.uid != self.row.uid:
                raise error from None
            self._doubts -= found is not None
            self.amend(**self._settled())
        except TpukitError:
            self.amend(**self._settled())
            raise
        finally:
            self._context.poller.changed(self.row.ref)
        self._checked = self._context.clock.now()

    def amend(self, **changes: object) -> None:
        if changes:
            self.row = replace(self.row, **changes)  # type: ignore[arg-type]
            self._context.note(self.row, **changes)

    def _doubt(self) -> None:
        self._doubts += 1
        self.amend(doubt_until=self._context.clock.now() + DOUBT_SECONDS)

    def _settled(self) -> dict[str, float]:
        return {} if self._doubts else {"doubt_until": 0}

    def judge(self, answer: Answer) -> TpukitError | None:
        """Take in a reading, and return why it has failed, if it has.

        Raises only when Google cannot be read, which says nothing of the resource.
        """
        if isinstance(answer, TpukitError):
            raise answer
        if answer is None or not answer.is_same(self.row.uid, self.row.google_id):
            return self._judge_absence()
        self.snapshot, now = answer, self._context.clock.now()
        if answer.google_id != self.row.google_id:
            self.amend(google_id=answer.google_id)
        if answer.phase in DEAD or is_stalled(answer):
            return ending(answer)
        overdue = now - self._checked >= _OPERATION_CHECK_SECONDS
        if answer.phase in (Phase.PROVISIONING, Phase.BUSY) and self.row.operation and overdue:
            self._checked = now
            return self._kind.outcome(answer.ref, self.row.operation, "create").error
        return None

    def _judge_absence(self) -> TpukitError | None:
        ref = self.row.ref
        outcome = self._kind.outcome(ref, self.row.operation, "create")
        if outcome.error:
            return outcome.error
        if self.row.google_id and self._kind.was_preempted(self.snapshot):
            return PreemptedError(f"Google took back {ref} as it was starting.", hint="Try again.")
        waited = self._context.clock.now() - self._checked
        if self.row.google_id or waited >= (_APPEARING_SECONDS if outcome.done else DOUBT_SECONDS):
            return deleted_early(ref)
        return None


def deleted_early(ref: Ref) -> NotFoundError:
    return NotFoundError(f"{ref} was deleted before it was ready.", hint="Create it again.")


def rank(snapshot: Snapshot) -> int:
    """Its standing in a race; the lowest leads."""
    return 0 if snapshot.phase is Phase.READY else 1 if snapshot.phase in GRANTED else 2


def is_stalled(snapshot: Snapshot) -> bool:
    """Whether it exists and may be wanted, but will not become ready by itself."""
    return snapshot.phase is Phase.STOPPED or (
        snapshot.phase is Phase.BUSY and bool(snapshot.error)
    )


def ending(snapshot: Snapshot) -> TpukitError:
    """The error for a resource that is not going to be ready."""
    ref, state = snapshot.ref, snapshot.state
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
    return NotFoundError(
        f"{ref} is {state}: it was deleted, or its ttl ran out.", hint="Create it again."
    )
