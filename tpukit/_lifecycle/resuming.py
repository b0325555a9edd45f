"""Lets the guard take up a race whose owner has died."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tpukit._lifecycle.acquisition import Acquisition
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.ledger import Row
from tpukit._lifecycle.teardown import hand_over
from tpukit._model.orders import Waves
from tpukit._model.snapshots import Snapshot
from tpukit._overlap import deadline, or_error, overlap
from tpukit.errors import CloudError, NotFoundError, TpukitError

_RESUMING_SECONDS = 10


def resume_race(context: Context, waves: Waves, rows: Sequence[Row]) -> Acquisition:
    """Continue a race whose owner has died, from the race's rows in the ledger."""
    orders = {order.ref: order for wave in reversed(waves) for order in wave}
    found = []
    with deadline(context.clock, _RESUMING_SECONDS):
        answers = overlap(context.clock, or_error(context.poller.look), [r.ref for r in rows])
    for row, snapshot in zip(rows, answers, strict=True):
        order = orders.get(row.ref)
        is_only_silent = order and isinstance(snapshot, CloudError)
        if isinstance(snapshot, TpukitError) and not is_only_silent:
            raise snapshot
        if isinstance(snapshot, Snapshot) and snapshot.is_same(row.uid, row.google_id):
            found.append((order, snapshot))
        elif order:  # The read may lag, so keep the candidate and check it like any other.
            expected = context.drivers(row.driver).expected(replace(order, uid=row.uid))
            found.append((order, replace(expected, google_id=row.google_id)))
        else:  # Its create may have been interrupted, and may still take effect.
            hand_over(context, [row])
    if not found:
        raise NotFoundError("None of the race's queued requests exists any more.")
    return Acquisition(context, waves, scoped=False, found=found)
