"""Ending a race when a user deletes one of its requests."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

from tpukit._core import registry
from tpukit._core.backend import Backend
from tpukit._core.fleet import gather
from tpukit._lifecycle import races
from tpukit._lifecycle.ledger import Row
from tpukit._model import labels
from tpukit._model.notices import warn
from tpukit._model.snapshots import Phase, Snapshot
from tpukit.errors import TpukitError


@contextlib.contextmanager
def rival_rows(backend: Backend, deleted: Iterable[Snapshot]) -> Iterator[list[Row]]:
    """The other requests to delete with these. After the block, warns of any that stay."""
    rows, warnings = list[Row](), list[str]()
    survey = functools.cache(backend.context.poller.survey)
    for snapshot in (each for each in deleted if labels.RACE in each.labels):
        drivers = tuple(registry.kind_of(snapshot.ref.driver).drivers)
        listed, is_complete = list[Snapshot](), False
        with contextlib.suppress(TpukitError):  # A failed listing must not block the delete.
            listed, silent = gather(survey(drivers))
            is_complete = not silent
        if not is_complete and snapshot.phase is Phase.WAITING:
            warnings.append(f"Not every zone answered, so {snapshot.ref.name} may remain in one.")
        rivals, remaining = races.end_race(backend.context, snapshot, listed)
        rows += rivals
        warnings += remaining
    yield rows
    for each in warnings:
        warn(each)
