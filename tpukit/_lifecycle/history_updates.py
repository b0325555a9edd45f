"""Asks Google what became of the requests whose end this machine has not seen."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence

from tpukit._lifecycle.absence import DOUBT_SECONDS, create_error, is_newer_resource
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.ledger import Row
from tpukit._model import lives
from tpukit._model.lives import Life, Milestone
from tpukit._model.snapshots import Snapshot
from tpukit._overlap import or_error, overlap
from tpukit.errors import AuthenticationError, CloudError, LedgerError, TpukitError

# Google forgets operations, so older requests are not asked about.
_REMEMBERED_SECONDS = 60 * 86400
_MOST_ASKED = 50
# A read can lack a resource that is younger than this.
_YOUNG_SECONDS = 60


def catch_up(context: Context) -> None:
    """Bring the history up to date. Raises the first failure, after doing what can be done."""
    history, rows = context.history, {}
    with contextlib.suppress(LedgerError):
        rows = {row.uid: row for row in context.ledger.rows()}
    history.adopt(rows.values())
    history.flush()
    oldest = context.clock.now() - _REMEMBERED_SECONDS
    unended = [life for life in history.file.unsettled(oldest) if life.ended is None]
    failures = _read_again(context, unended, rows)
    history.flush()
    vague = [
        life
        for life in history.file.unsettled(oldest)
        if life.ended is not None or (life.ready_noticed and not life.asked)
    ]

    def explain(life: Life) -> None:
        found = _milestones(context, life)
        history.change(life.ref, life.uid, functools.partial(Life.explained_by, milestones=found))

    overlap(context.clock, explain, vague[-_MOST_ASKED:])
    if failures:
        raise failures[0]


def _read_again(
    context: Context, unended: Sequence[Life], rows: Mapping[str, Row]
) -> list[TpukitError]:
    for life in unended:
        context.poller.changed(life.ref)
    answers, present = context.poller.read([life.ref for life in unended]), list[Snapshot]()

    def judge(life: Life) -> None:
        answer = answers[life.ref]
        if isinstance(answer, TpukitError):
            raise answer
        if answer and answer.is_same(life.uid, life.google_id):
            present.append(answer)
        elif _is_gone(context, life, rows.get(life.uid), answer):
            context.history.ended(life.ref, life.uid)

    failures = [each for each in overlap(context.clock, or_error(judge), unended) if each]
    context.history.seen(present, at_once=True)
    return failures


def _is_gone(context: Context, life: Life, row: Row | None, holder: Snapshot | None) -> bool:
    """This does not wait, as a delete does: the history reopens a request that is seen again."""
    age = context.clock.now() - life.requested
    if life.ready is None and row and row.operation:
        outcome = context.drivers(life.driver).outcome(life.ref, row.operation, "create")
        if cause := create_error(outcome):
            context.history.decide(life.ref, life.uid, *lives.cause_of(cause))
            return True
        if not outcome.done:
            return False
    if age > (_YOUNG_SECONDS if life.google_id else DOUBT_SECONDS):
        return True
    if life.google_id and is_newer_resource(holder, life.requested):
        return True
    return life.own_milestones(_milestones(context, life))[1] is not None


def _milestones(context: Context, life: Life) -> list[Milestone]:
    try:
        return context.drivers(life.driver).milestones(life.ref)
    except (CloudError, AuthenticationError):
        raise
    except TpukitError:
        return []  # The caller may not list operations.
