"""Keeps two creates of one name from making two resources.

Google refuses a second resource with the same name only within one zone and one API. So each create
writes its ledger row under a lock on the name, and only after it has checked whether the other rows
with that name have a resource.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from tpukit._lifecycle.absence import HOLD_SECONDS
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.ledger import DISMISSED, LEAVING, Row
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.removal import is_gone
from tpukit._lifecycle.teardown import hand_over
from tpukit._locks import machine_lock
from tpukit._model.orders import Order
from tpukit._model.snapshots import DEAD, Phase, Ref, Snapshot
from tpukit._overlap import Call, or_error, overlap
from tpukit.errors import CloudError, ConflictError, LedgerError, TpukitError

_EXISTS_WITHOUT_NAME = re.compile(r"(^|entity |resource |node |instance |pool )already exists")


class FoundLateError(ConflictError):
    """A slow zone has the name after all, so the create must withdraw and begin again."""

    zone = ""


@dataclass
class NameClaim:
    """One create's claim to a name that the user chose.

    Attributes:
        zones: The zones in which another resource with this name matters. None means all zones.
        match: Returns the order that an existing resource with this name satisfies, or None to
            ignore the resource. Raises ConflictError if this create can neither use nor ignore it.
        may_clear: Whether this create may delete an unusable resource with this name.
        late_looks: The looks for this name that were still unanswered when the create went on.
        on_join: Called if this create joins another create before it has sent anything, or
            joins a resource that was not made on this machine.
    """

    context: Context
    name: str
    drivers: Collection[str]
    zones: Collection[str] | None
    match: Callable[[Snapshot], Order | None]
    may_clear: Callable[[Snapshot], bool]
    late_looks: list[Call[Snapshot | None]] = field(default_factory=list)
    on_join: Callable[[], None] = lambda: None
    _checked_uids: set[str] = field(default_factory=set)
    _being_freed: set[Ref] = field(default_factory=set)
    _tried_again: set[Ref] = field(default_factory=set)
    _taken: dict[Ref, tuple[TpukitError, float]] = field(default_factory=dict)

    def mark_checked(self, uids: Iterable[str]) -> None:
        """Record ids that this create need not check again."""
        self._checked_uids.update(uids)

    def judge_late_looks(self) -> None:
        """Raise if a slow zone has answered with a live resource that this create does not know."""
        for call in [each for each in self.late_looks if each.done or each.orphaned]:
            self.late_looks.remove(call)
            holder = None
            with contextlib.suppress(TpukitError):
                holder = call.result()
            is_live = holder and holder.phase not in (*DEAD, Phase.DELETING)
            if holder and is_live and holder.uid not in self._checked_uids:
                error = FoundLateError(
                    f"{holder.ref} already exists, but its zone was slow to say so.",
                    hint="Create it again to attach to it, or use another name.",
                )
                error.zone = holder.ref.zone
                raise error

    def write(self, row: Row) -> bool:
        """Put the row in the ledger. Returns False if another create came first."""
        context = self.context
        with machine_lock(context.ledger.path.parent, "name", context.project, self.name):
            if self._taken or self._unchecked_rows():
                return False
            self._checked_uids.add(row.uid)
            context.ledger.put(row)
            return True

    def refused(self, ref: Ref, error: TpukitError) -> None:
        """Record that Google says the name is taken, perhaps by a resource not in this ledger."""
        self._taken[ref] = (error, self.context.clock.monotonic() + HOLD_SECONDS)

    def other_creates(self) -> tuple[list[tuple[Order, Snapshot]], bool]:
        """Returns the live resources of other creates, and whether more may still appear."""
        rows: list[Row] = []
        with contextlib.suppress(LedgerError):  # If the error matters, `write` raises it.
            rows = self._unchecked_rows()
        holders: dict[Ref, Snapshot] = {}
        more_may_appear = False
        refs = list(dict.fromkeys([*self._taken, *(row.ref for row in rows)]))
        answers = overlap(self.context.clock, or_error(self.context.poller.look), refs)
        for ref, answer in zip(refs, answers, strict=True):
            try:
                if isinstance(answer, TpukitError):
                    raise answer
                holder = answer
                if holder and self.context.was_deleted(holder):
                    holder = None
                if holder and is_being_assembled(self.context, holder):
                    more_may_appear = True
                    continue
                settled = [self._is_settled(row, holder) for row in rows if row.ref == ref]
            except CloudError:
                more_may_appear = True
                continue
            except TpukitError as error:
                if error.ends_search and ref in self._taken:
                    raise
                holder, settled = None, []
                self.mark_checked(row.uid for row in rows if row.ref == ref)
            more_may_appear |= not all(settled)
            self._wait_for_free_name(ref, holder)
            if holder and holder.phase not in (*DEAD, Phase.DELETING):
                holders[ref] = holder
        found = [(order, each) for each in holders.values() if (order := self.match(each))]
        for _, snapshot in found:
            if snapshot.uid not in self._checked_uids:
                self.on_join()  # It was there first, so `with` must not delete it.
            self._checked_uids.add(snapshot.uid)
            self._taken.pop(snapshot.ref, None)
        for refusal, until in self._taken.values():
            if self.context.clock.monotonic() >= until:
                raise refusal
        return found, more_may_appear or bool(self._taken)

    def _wait_for_free_name(self, ref: Ref, holder: Snapshot | None) -> None:
        """Keep waiting for a taken name while a create is deleting the resource that has it."""
        is_due = ref in self._taken and self.context.clock.monotonic() >= self._taken[ref][1]
        if holder and is_due and holder.phase in DEAD and self.may_clear(holder):
            hand_over(self.context, [replace(self.context.row_for(holder), race=DISMISSED)])
        if holder and ref in self._taken and self.context.row_for(holder).race == DISMISSED:
            self._being_freed.add(ref)
            self.refused(ref, self._taken[ref][0])
        elif holder is None and ref in self._being_freed:
            self._being_freed.remove(ref)
            self._taken.pop(ref, None)
        elif holder is None and is_due and ref not in self._tried_again:
            # The conflict may have come from a lagging read of a resource that was just deleted.
            self._tried_again.add(ref)
            del self._taken[ref]

    def _unchecked_rows(self) -> list[Row]:
        return [
            row
            for row in self.context.ledger.rows()
            if row.name == self.name
            and row.driver in self.drivers
            and (self.zones is None or row.zone in self.zones)
            and row.uid not in self._checked_uids
            and not (row.mode in LEAVING or self.context.is_leaving(row))
        ]

    def _is_settled(self, row: Row, holder: Snapshot | None) -> bool:
        """Whether it is known by now if the row's resource exists or not."""
        if not (holder and holder.is_same(row.uid, row.google_id)):
            now = self.context.clock.now()
            if row.is_being_sent(now):
                return False
            if not is_gone(self.context, row, holder):
                return False
            if row.google_id and now >= row.doubt_until:
                self.context.remove_row(row)
        self._checked_uids.add(row.uid)
        return True


def is_being_assembled(context: Context, snapshot: Snapshot) -> bool:
    """Whether only some parts exist, and a create on this machine is still making the rest."""
    driver, now = context.drivers(snapshot.ref.driver), context.clock.now()
    with contextlib.suppress(TpukitError):
        if not driver.is_partial(snapshot):
            return False
        row = context.ledger.find(snapshot.ref, snapshot.uid)
        if row is None or row.mode in LEAVING:
            return False
        if not row.operation:
            return now < row.doubt_until and not Process.parse(row.process).is_dead()
        is_new = now < row.written_at + HOLD_SECONDS
        return is_new or not driver.outcome(row.ref, row.operation, "create").done
    return False


def is_name_taken(error: TpukitError, ref: Ref) -> bool:
    """Whether the error is about the resource's own name.

    If something else "already exists", such as an address, another zone may still work.
    """
    if not isinstance(error, ConflictError):
        return False
    message = (error.google_message or error.message).lower()
    name = ref.name.rpartition("/")[2]
    is_about_resource = name in message or _EXISTS_WITHOUT_NAME.search(message)
    return " is taken" in message or bool("already exists" in message and is_about_resource)
