"""Deletes resources while the caller waits, and hands unfinished deletes to the guard."""

from __future__ import annotations

import contextlib
import functools
import math
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tpukit._lifecycle.context import Context, Report
from tpukit._lifecycle.driver import InUseError
from tpukit._lifecycle.ledger import Mode, Row
from tpukit._lifecycle.poller import FAST
from tpukit._lifecycle.process import Process, ephemeral_environment
from tpukit._lifecycle.removal import Removal
from tpukit._lifecycle.steps import Steps
from tpukit._model.events import Progress
from tpukit._model.notices import warn
from tpukit._model.snapshots import DELETED
from tpukit._overlap import deadline, seconds_left
from tpukit.errors import LedgerError, TeardownError, TpukitError

_REFUSAL_SECONDS = 15
_MENTIONED_SECONDS = 10
_OUTAGE_SECONDS = 60
_DELETE_SECONDS = 20 * 60


def tear_down(
    context: Context, rows: Sequence[Row], report: Report, patience: float = math.inf
) -> list[str]:
    """Delete the resources together and confirm it. Returns a notice for each left to the guard.

    After `patience` seconds the guard gets the rest, as soon as that is safe.
    """
    pending = [Removal(context, replace(row, delete_after=0)) for row in rows]
    notices: list[str] = []
    failures: list[tuple[Row, TpukitError]] = []
    started, steps = context.clock.monotonic(), Steps[Removal, bool](context.clock)
    needs_threads, leave_at = len(rows) > 1 or patience < math.inf, started + patience
    try:
        if rows:
            with contextlib.suppress(LedgerError):  # A full disk must not block a delete.
                context.ledger.update_all(rows, mode=Mode.CLOSING, delete_after=0)
        while pending:
            tick = context.clock.monotonic() + context.poller.until_tick(FAST)
            patience_left = leave_at - context.clock.monotonic()
            if patience_left <= 0 and _try_to_hand_over(context, pending):
                steps.stop()
                notices += [_left_to_guard(context, removal) for removal in pending]
                break
            with deadline(context.clock, patience_left if patience_left > 0 else None):
                results = _take_steps(steps, pending, needs_threads)
            for removal, result in results.items():
                try:
                    done = _judge(context, removal, result(), started, notices, pending)
                except TpukitError as error:
                    done = True
                    failures.append((removal.row, error))
                report(_progress_of(removal))
                if done:
                    pending.remove(removal)
            if pending:
                rest = tick - context.clock.monotonic()  # A slow step has used some of the pause.
                pause = rest if steps.busy else context.poller.until_tick(FAST)
                context.clock.sleep(min(pause, seconds_left()))
    except BaseException as interrupt:
        steps.stop()  # The guard takes over, and a late delete could hit a newer resource.
        left = [removal.row for removal in pending] + [row for row, _ in failures]
        interrupt.add_note(str(_unfinished_error(context, left, ())))
        raise
    # The guard would delete it when its user ends, days later perhaps, and surprise its owner.
    refused = [(r, e) for r, e in failures if isinstance(e, InUseError) and r.mode is Mode.KEPT]
    for row, _ in refused:
        context.update_row(row, mode=Mode.KEPT)
    if refused and refused == failures:
        raise refused[0][1]
    if failures:
        causes = [(str(row.ref), error) for row, error in failures]
        left = [row for row, error in failures if (row, error) not in refused]
        raise _unfinished_error(context, left, causes) from failures[0][1]
    for notice in context.outputs.take_notices():
        warn(notice)
    return notices


def hand_over(context: Context, rows: Iterable[Row], after: float = 0) -> str | None:
    """Have the guard delete the resources. Returns the reason, if any, why it may fail to."""
    try:
        for row in rows:
            process = str(Process.current())
            own_row = replace(row, mode=Mode.DOOMED, process=process, delete_after=after)
            context.ledger.put(own_row, wait_long=False)
        context.guard.arm()
        return context.guard.unreliable_reason()
    except LedgerError as error:
        return error.message


def finishing_command(context: Context, row: Row) -> str:
    words = ["tpukit", "down", row.name, "--zone", row.zone, "--project", context.project]
    kind = context.drivers(row.driver).kind
    return shlex.join(words if kind == "tpu" else [*words, "--kind", kind])


def _take_steps(
    steps: Steps[Removal, bool], pending: Sequence[Removal], needs_threads: bool
) -> dict[Removal, Callable[[], bool]]:
    """For each step that has ended, a function that gives its result."""

    def step(removal: Removal) -> bool:
        was_unblocked = not removal.is_held_up
        removal.step(batched=len(pending) > 1)
        return was_unblocked

    work: dict[Removal, Callable[[], bool]] = {r: functools.partial(step, r) for r in pending}
    return {r: call.result for r, call in steps.take(work).items()} if needs_threads else work


def _judge(
    context: Context,
    removal: Removal,
    was_unblocked: bool,
    started: float,
    notices: list[str],
    batch: Sequence[Removal],
) -> bool:
    """Call after a step of a removal. Returns whether the caller can stop waiting for it."""
    row, obstacle, now = removal.row, removal.obstacle, context.clock.monotonic()
    if obstacle and all(isinstance(each.obstacle, InUseError) for each in batch):
        raise obstacle  # No delete of this batch will free it.
    if removal.is_held_up and was_unblocked:
        # The delete must wait, and this process may be killed meanwhile.
        with contextlib.suppress(LedgerError):
            own_row = replace(row, mode=Mode.CLOSING, process=str(Process.current()))
            context.ledger.put(own_row, wait_long=False)
            context.guard.arm()
    if removal.finished:
        return True
    if removal.gone:
        unreliable_reason = hand_over(context, [row])
        if not removal.seen or unreliable_reason:
            problem = f"{row.ref} does not exist now, but a create for it went unanswered."
            remedy = "tpukit's guard watches for it for ten minutes."
            if unreliable_reason:
                remedy = f"Run `tpukit reap` in ten minutes: {unreliable_reason}"
            notices.append(f"{problem} {remedy}")
        return True
    if obstacle and removal.is_refused_for_now:
        if removal.blocked_for < _REFUSAL_SECONDS:
            return False
        if hand_over(context, [row]):
            raise obstacle
        notices.append(_left_to_guard(context, removal))
        return True
    if obstacle and removal.blocked_for >= _OUTAGE_SECONDS:
        raise obstacle
    if not seconds_left():
        raise TeardownError("It was still being deleted when the time ran out.")
    if now - started >= _DELETE_SECONDS:
        raise TeardownError(f"It is still being deleted after {_DELETE_SECONDS // 60} minutes.")
    return False


def _try_to_hand_over(context: Context, pending: Sequence[Removal]) -> bool:
    """Hand the deletes to the guard, unless it may die before one of them is sent."""
    may_be_killed = context.guard.outlives_owner and ephemeral_environment()
    if may_be_killed and not all(each.is_under_way or each.is_refused_for_now for each in pending):
        return False
    return not hand_over(context, [each.row for each in pending])


def _left_to_guard(context: Context, removal: Removal) -> str:
    ref = removal.row.ref
    if removal.is_under_way:
        return f"Google is still deleting {ref}. tpukit's guard checks that the delete ends."
    problem = f"Google has not confirmed the delete of {ref}."
    if removal.is_refused_for_now:
        problem = f"Google refuses to delete {ref} while it is {removal.state}."
    return (
        f"{problem} tpukit's guard keeps trying in the background, and needs this machine to stay "
        f"on. To make sure, run this later: {finishing_command(context, removal.row)}"
    )


def _unfinished_error(
    context: Context, rows: Sequence[Row], causes: Sequence[tuple[str, TpukitError]]
) -> TeardownError:
    unreliable_reason: str | None = "it could not be started."
    with contextlib.suppress(Exception):
        unreliable_reason = hand_over(context, rows)
    guard = "tpukit's guard keeps trying."
    if unreliable_reason:
        guard = f"Do not count on tpukit's guard: {unreliable_reason}"
    tpukit_commands = "".join(f"\n  {finishing_command(context, row)}" for row in rows)
    commands = (context.drivers(row.driver).delete_command(row.ref) for row in rows)
    gcloud_commands = "".join(f"\n  {command}" for command in commands)
    return TeardownError(
        f"{', '.join(str(row.ref) for row in rows)} may still be running and billing.",
        attempts=causes,
        hint=f"{guard} To delete it yourself:{tpukit_commands}\nor:{gcloud_commands}",
    )


def _progress_of(removal: Removal) -> Progress:
    """Google's state is told only if it delays the delete: a half-deleted slice can show any."""
    if removal.state == DELETED:
        return Progress(removal.row.ref, DELETED)
    is_delayed = removal.is_refused_for_now and removal.blocked_for >= _MENTIONED_SECONDS
    note = f"Google refuses while it is {removal.state}" if is_delayed else ""
    return Progress(removal.row.ref, "DELETING", note)
