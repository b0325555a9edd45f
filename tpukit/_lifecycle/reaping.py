"""Finds the caller's own leftover resources, by the ledger and by their labels."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tpukit._lifecycle.absence import DOUBT_SECONDS
from tpukit._lifecycle.attempt import rank
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.guard import guarded_processes
from tpukit._lifecycle.ledger import Mode, Row
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.removal import confirm_gone
from tpukit._model import labels
from tpukit._model.snapshots import DEAD, GRANTED, Listing, Phase, Ref, Snapshot
from tpukit.errors import TpukitError

LOST_ITS_RACE = "another zone won its race"
_MAX_PROVISIONING_SECONDS = 6 * 3600

_Lister = Callable[[], Listing | TpukitError]


@dataclass(frozen=True)
class Leftover:
    snapshot: Snapshot
    row: Row
    reason: str


def find_leftovers(context: Context, snapshots: Iterable[Snapshot], owner: str) -> list[Leftover]:
    """The resources that tpukit created for that owner label and that are no longer wanted."""
    rows = context.ledger.rows()
    by_id = {(row.ref, mark): row for row in rows for mark in (row.uid, row.google_id) if mark}
    own = []
    for snapshot in snapshots:
        row = by_id.get((snapshot.ref, snapshot.uid))
        # If someone has replaced the labels, only a ledger row can prove that tpukit created it.
        proved = row is not None or {labels.ID, labels.OWNER} <= snapshot.labels.keys()
        is_own = proved and snapshot.labels.get(labels.OWNER, owner) == owner
        if is_own and snapshot.phase is not Phase.DELETING:
            own.append((snapshot, row or context.row_from_labels(snapshot)))
    losers = _abandoned_losers(context, own)
    leftovers = []
    instances = functools.cache(lambda: context.poller.survey(["instance"])["instance"])
    for snapshot, row in own:
        if row in losers:
            leftovers.append(Leftover(snapshot, row, LOST_ITS_RACE))
        elif reason := _leftover_reason(context, snapshot, row, instances):
            leftovers.append(Leftover(snapshot, row, reason))
    return leftovers


def _leftover_reason(
    context: Context, snapshot: Snapshot, row: Row, instances: _Lister
) -> str | None:
    if context.drivers(row.driver).why_undeletable(snapshot):
        return None
    # Until a create ends, its first part looks like a leftover.
    if snapshot.phase in DEAD and not row.is_being_sent(context.clock.now()):
        return f"it is {snapshot.state}, and cannot be used again"
    if (snapshot.expires or row.expires or _latest_deadline(snapshot)) <= context.clock.now():
        return "its ttl has run out"
    if context.is_leaving(row):
        dead = row.mode is Mode.SCOPED
        return "the process that held it is dead" if dead else "its delete was not finished"
    if _has_lost_its_driver_vm(context, snapshot, instances):
        return "the driver VM of its run is gone"
    return None


def _has_lost_its_driver_vm(context: Context, snapshot: Snapshot, instances: _Lister) -> bool:
    """Only Google's own answer counts, since the run may be days into its work."""
    if not (zone := snapshot.labels.get(labels.DRIVER_ZONE)):
        return False
    with contextlib.suppress(TpukitError):
        vms = instances()
        if isinstance(vms, Listing) and zone not in vms.unreachable:
            runs = {each.labels.get(labels.RUN) for each in vms.snapshots}
            name = labels.driver_name(snapshot.ref.name)
            is_listed = snapshot.labels.get(labels.RUN) in runs
            return not (is_listed or context.poller.look(Ref("instance", zone, name)))
    return False


def _latest_deadline(snapshot: Snapshot) -> float:
    """The latest possible deadline, for a ttl whose start was never recorded."""
    started = snapshot.running_since
    running = snapshot.phase in (Phase.READY, Phase.STOPPED) and snapshot.enforcer != "google"
    if started and snapshot.ttl and running:
        return started.timestamp() + _MAX_PROVISIONING_SECONDS + snapshot.ttl
    return math.inf


def _abandoned_losers(context: Context, own: Sequence[tuple[Snapshot, Row]]) -> list[Row]:
    """The losers of races that have a winner but that no process runs any more."""
    racing = [(snapshot, row) for snapshot, row in own if row.mode is Mode.RACING]
    guarded = guarded_processes(context) if racing else set()
    losers = []
    for race in {row.race for _, row in racing}:
        candidates = [(snapshot, row) for snapshot, row in racing if row.race == race]
        candidates.sort(key=lambda each: rank(each[0]))
        has_winner = candidates[0][0].phase in GRANTED
        if has_winner and all(_is_abandoned(row, guarded) for _, row in candidates):
            losers += [row for _, row in candidates[1:]]
    return losers


def _is_abandoned(row: Row, guarded: set[str]) -> bool:
    return Process.parse(row.process).is_dead() and row.process not in guarded


def close_stale_rows(
    context: Context, present: Sequence[Snapshot], drivers: Sequence[str]
) -> list[Snapshot]:
    """Remove those drivers' rows whose resources are gone. Returns what the listing missed."""
    listed = {(snapshot.ref, snapshot.uid) for snapshot in present}
    rows = [row for row in context.ledger.rows() if row.driver in drivers]
    context.history.adopt(rows)
    rows = [row for row in rows if (row.ref, row.uid) not in listed]
    gone, found = confirm_gone(context, rows)
    now = context.clock.now()
    for row in gone:
        if now >= max(row.doubt_until, 0 if row.google_id else row.written_at + DOUBT_SECONDS):
            context.remove_row(row)
    return [each for each in found if (each.ref, each.uid) not in listed]


def suspected_leftovers(context: Context) -> list[Row]:
    """The rows that look like leftovers by the ledger alone, with no call to Google."""
    rows, now = context.ledger.rows(), context.clock.now()
    guarded = guarded_processes(context) if rows else set()
    return [
        row
        for row in rows
        if (row.mode is not Mode.KEPT and _is_abandoned(row, guarded)) or (row.expires or now) < now
    ]
