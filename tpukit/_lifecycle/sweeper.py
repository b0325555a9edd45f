"""The guard's deletes: removes the resources that one process left, however long that takes."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

from tpukit._lifecycle.context import Context
from tpukit._lifecycle.ledger import GUARDED, Mode, Row
from tpukit._lifecycle.poller import SLOW
from tpukit._lifecycle.removal import Removal, is_gone
from tpukit._lifecycle.steps import Steps
from tpukit.errors import LedgerError, TpukitError

_SYNC_SECONDS = 300

log = logging.getLogger("tpukit.guard")


class Sweeper:
    """Deletes one process's resources. Keeps their rows in memory, in case the ledger is lost."""

    def __init__(
        self, context: Context, owner: str, ledger_is_new: Callable[[], bool] = lambda: False
    ) -> None:
        """`ledger_is_new` must call `restore` before it returns True."""
        self._ledger_is_new = ledger_is_new
        self._context = context
        self._owner = owner
        self._rows: dict[str, Row] = {}
        self._removals: dict[str, Removal] = {}
        self._checks = Steps[Row, bool](context.clock)
        self._steps = Steps[Removal, None](context.clock)
        self._finished: set[Row] = set()
        self._last_logged: dict[str, str] = {}
        self._retry_at: dict[str, float] = {}

    @property
    def busy(self) -> bool:
        return bool(self._removals)

    def read(self) -> bool:
        """Read the ledger again. Returns whether there is work, now or later."""
        try:
            if self._context.ledger.path.exists():
                mine = (row for row in self._context.ledger.rows() if row.process == self._owner)
                rows = {row.uid: row for row in mine if row.mode in GUARDED}
                # A ledger that could not be written still has the rows of finished deletes.
                self._finished &= set(rows.values())
                for row in self._finished:
                    self._context.remove_row(rows.pop(row.uid))
                missing = [row for uid, row in self._rows.items() if uid not in rows]
                if missing and self._ledger_is_new():
                    rows |= {row.uid: row for row in missing}
                self._rows = rows
                self._context.history.adopt(rows.values())
        except LedgerError as error:
            self._log_once("ledger", error.message)
        self._removals = {uid: each for uid, each in self._removals.items() if uid in self._rows}
        self._steps.stop(lambda each: each.row.uid not in self._rows and not each.gone)
        return bool(self._rows) or self._steps.busy

    def restore(self) -> None:
        """Write the remembered rows into a replaced ledger, unless it has newer ones."""
        for row in self._rows.values():
            if self._context.ledger.find(row.ref, row.uid) is None:
                self._context.ledger.put(row, wait_long=False)

    def sweep(self, *, owner_is_dead: bool) -> None:
        now = self._context.clock.monotonic()
        rows = [
            row
            for uid, row in self._rows.items()
            if (owner_is_dead or row.mode is Mode.DOOMED) and now >= self._retry_at.get(uid, 0)
        ]
        new = [row for row in rows if row.uid not in self._removals]
        due = [row for row in new if not row.delete_after]
        checks = {row: functools.partial(self._is_due, row) for row in new if row.delete_after}
        for row, check in self._checks.take(checks).items():
            with self._retrying(row):
                if check.result() and row in new:  # The row may have changed during the check.
                    due.append(row)
        for row in due:
            with self._retrying(row):
                self._removals[row.uid] = Removal(self._context, row)
        removals = [self._removals[row.uid] for row in rows if row.uid in self._removals]
        is_batch = len(removals) > 1
        steps = {each: functools.partial(each.step, batched=is_batch) for each in removals}
        for removal, step in self._steps.take(steps).items():
            with self._retrying(removal.row):
                step.result()
                self._after_step(removal)

    @contextlib.contextmanager
    def _retrying(self, row: Row) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Retry any error: giving up would leave it billing.
            self._retry_at[row.uid] = self._context.clock.monotonic() + SLOW
            unexpected = not isinstance(error, TpukitError)
            self._log_once(row.uid, f"{row.ref}: {error}", unexpected=unexpected)

    def _after_step(self, removal: Removal) -> None:
        row = removal.row
        detail = f" ({removal.obstacle.message})" if removal.obstacle else ""
        if removal.gone and not removal.finished:
            detail = " (watching, since a create went unanswered)"
        self._log_once(row.uid, f"{row.ref}: {removal.state}{detail}")
        if removal.finished and self._removals.get(row.uid) is removal:
            self._finished.add(self._rows.pop(row.uid))
            del self._removals[row.uid]

    def _is_due(self, row: Row) -> bool:
        clock = self._context.clock
        if not clock.sync(_SYNC_SECONDS):
            self._retry_at[row.uid] = clock.monotonic() + SLOW
            return False
        if row.delete_after > clock.now():
            return False
        # Another machine can extend the deadline, and only the label shows that.
        snapshot = self._context.poller.look(row.ref)
        if snapshot is None and not is_gone(self._context, row):
            self._retry_at[row.uid] = clock.monotonic() + SLOW
            return False
        if not snapshot or snapshot.uid != row.uid or snapshot.expires == row.expires:
            return True
        if (snapshot.expires or 0) <= clock.now():
            return True
        self._context.update_row(row, delete_after=snapshot.expires, expires=snapshot.expires)
        self._retry_at[row.uid] = clock.monotonic() + SLOW
        return False

    def _log_once(self, topic: str, message: str, *, unexpected: bool = False) -> None:
        if self._last_logged.get(topic) != message:
            self._last_logged[topic] = message
            log.info(message, exc_info=unexpected)
