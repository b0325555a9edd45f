"""Finding the caller's own leftovers, by the ledger and by label."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tpukit._lifecycle.context import Context
from tpukit._lifecycle.ledger import Mode, Row
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.removal import DOUBT_SECONDS
from tpukit._model import labels
from tpukit._model.snapshots import DEAD, Phase, Snapshot
from tpukit.errors import TpukitError


@dataclass(frozen=True)
class Leftover:
    snapshot: Snapshot
    row: Row
    reason: str


def find_leftovers(context: Context, snapshots: Iterable[Snapshot], owner: str) -> list[Leftover]:
    """Those of the snapshots that tpukit made for that owner label and that nobody wants."""
    rows = {(row.ref, row.uid): row for row in context.ledger.rows()}
    leftovers = []
    for snapshot in snapshots:
        if snapshot.labels.get(labels.OWNER) != owner or labels.ID not in snapshot.labels:
            continue
        row = rows.get((snapshot.ref, snapshot.uid)) or context.row_from_labels(snapshot)
        if snapshot.phase is not Phase.DELETING and (reason := _reason(context, snapshot, row)):
            leftovers.append(Leftover(snapshot, row, reason))
    return leftovers


def _reason(context: Context, snapshot: Snapshot, row: Row) -> str | None:
    if context.kinds(row.kind).why_undeletable(snapshot):
        return None
    if snapshot.phase in DEAD:
        return f"it is {snapshot.state}, and cannot be used again"
    if snapshot.expires is not None and snapshot.expires <= context.clock.now():
        return "its ttl has run out"
    if context.is_leaving(row):
        dead = row.mode is Mode.SCOPED
        return "the process that held it is dead" if dead else "its delete was not finished"
    return None


def close_stale_rows(
    context: Context, present: Sequence[Snapshot], kinds: Sequence[str]
) -> list[Snapshot]:
    """Close those kinds' rows whose resources are gone. Returns what the listing missed."""
    listed = {(snapshot.ref, snapshot.uid) for snapshot in present}
    now, missed = context.clock.now(), []
    for row in context.ledger.rows():
        if row.kind in kinds and (row.ref, row.uid) not in listed:
            with contextlib.suppress(TpukitError):
                found = context.poller.refresh(row.ref)
                settled = now if row.google_id else row.written_at + DOUBT_SECONDS
                if found and found.is_same(row.uid, row.google_id):
                    missed += [found] if (found.ref, found.uid) not in listed else []
                elif now >= max(row.doubt_until, settled):
                    context.forget(row)
    return missed


def suspected_leftovers(context: Context) -> list[Row]:
    """What the ledger alone suggests, with no call to Google."""
    rows, now = context.ledger.rows(), context.clock.now()
    guards = context.ledger.guards().values() if rows else ()
    guarded = {owner for owner, guard in guards if not Process.parse(guard).is_dead()}

    def abandoned(row: Row) -> bool:
        unattended = Process.parse(row.process).is_dead() and row.process not in guarded
        return row.mode is not Mode.KEPT and unattended

    return [row for row in rows if abandoned(row) or (row.expires or now) < now]
