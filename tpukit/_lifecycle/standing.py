"""Standing orders: a supervisor's intent to replace a TPU, which a deliberate delete calls off.

Between two tries nothing exists in the cloud for a delete to find. So the last TPU of each
supervisor has a second row in the ledger, in a scope of its own that no guard or reaper reads.
Its `doubt_until` is the time of the next try.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from tpukit._lifecycle.context import Context
from tpukit._lifecycle.ledger import Ledger, Mode, Row
from tpukit._lifecycle.poller import FAST
from tpukit._lifecycle.process import Process
from tpukit._model.snapshots import Snapshot
from tpukit.errors import LedgerError, NotFoundError


class StandingOrder:
    """The supervisor's side. A ledger that fails must not cost it its job."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._row: Row | None = None

    def follow(self, snapshot: Snapshot) -> None:
        """From now on, it is this TPU that would be replaced."""
        self.require_wanted()
        self.withdraw()
        row = self._context.row_from_labels(snapshot)
        self._row = replace(row, mode=Mode.KEPT, process=str(Process.current()))
        with contextlib.suppress(LedgerError):
            _book(self._context).put(self._row)

    def pause(self, seconds: float) -> None:
        """Wait between two tries, and raise as soon as someone calls it off."""
        clock, book = self._context.clock, _book(self._context)
        until = clock.now() + seconds
        assert self._row
        with contextlib.suppress(LedgerError):
            book.update(self._row, doubt_until=until)
        while (left := until - clock.now()) > 0:
            clock.sleep(min(left, FAST))
            self.require_wanted()

    def require_wanted(self) -> None:
        with contextlib.suppress(LedgerError):
            row = self._row and _book(self._context).find(self._row.ref, self._row.uid)
            if row and row.mode is Mode.DOOMED:
                raise NotFoundError(f"{row.ref} was deleted on purpose, so it is not replaced.")

    def withdraw(self) -> None:
        if self._row:
            with contextlib.suppress(LedgerError):
                _book(self._context).close(self._row)


def between_tries(context: Context) -> list[Row]:
    """The lost TPUs whose supervisors have nothing else just now that could be deleted."""
    return [row for row in _standing_orders(context) if row.doubt_until > context.clock.now()]


def _standing_orders(context: Context) -> list[Row]:
    """Those of living supervisors. The others' are cleared away."""
    living = []
    with contextlib.suppress(LedgerError):
        for row in _book(context).rows():
            if Process.parse(row.process).is_dead():
                _book(context).close(row)
            else:
                living.append(row)
    return living


def call_off(context: Context, rows: Iterable[Row]) -> None:
    """Whoever supervises those resources is to replace them no more."""
    unwanted = {row.uid for row in rows}
    for order in _standing_orders(context):
        if order.uid in unwanted:
            with contextlib.suppress(LedgerError):
                _book(context).update(order, mode=Mode.DOOMED)


def _book(context: Context) -> Ledger:
    return context.ledger.aside("supervised")
