"""Carrying out a plan, through the same code as specs and handles."""

from __future__ import annotations

from dataclasses import replace

from tpukit._core.exporting import rules_for
from tpukit._core.handle import Handle, handle_on
from tpukit._core.resource import Resource
from tpukit._lifecycle.ledger import Mode
from tpukit._lifecycle.poller import SLOW
from tpukit._lifecycle.timeout import Timeout
from tpukit._manifests.deleting import delete_in_order
from tpukit._manifests.planner import Task, Work, changes_of
from tpukit._manifests.results import Result, Results
from tpukit._model.snapshots import Phase
from tpukit.errors import ConflictError

_DEFAULT_WAIT_SECONDS = 3600


def apply(work: Work, timeout: float | None) -> Results:
    work.require_allowed()
    results: list[Result] = []
    try:
        replaced = [task for task in reversed(work.tasks) if task.step.action == "replace"]
        delete_in_order(replaced, force=False, timeout=timeout)
        for task in work.tasks:
            step = task.step
            results.append(Result(step.action, step.kind, step.name, _carry_out(task, timeout)))
    except BaseException as error:
        done = ", ".join(each.name for each in results) or "nothing"
        error.add_note(f"Applied so far, and kept: {done}. Apply again to go on from there.")
        raise
    return Results(results)


def delete(work: Work, force: bool) -> None:
    work.require_allowed()
    delete_in_order([task for task in work.tasks if task.step.action == "delete"], force)


def _carry_out(task: Task, timeout: float | None) -> Handle:
    step, resource = task.step, task.resource
    if resource is None or step.action in ("create", "replace"):
        if resource:
            _wait_until_deletable(resource, timeout)
        created: Handle = task.target.spec.create(timeout=timeout)
        return created
    limit = Timeout(resource.context.clock, timeout)
    with limit.over(f"The update of {resource.snapshot.ref}"):
        _update(task, resource, limit)
    return handle_on(resource)


def _update(task: Task, resource: Resource, timeout: Timeout) -> None:
    step = task.step
    # Time may have passed, and a change must not reach another resource of the same name.
    if resource.existing().phase not in (Phase.READY, Phase.STOPPED):
        _wait_until_ready_or_stopped(resource, timeout)
    if step.action == "acquire":
        # Only the ledger records the acquire. The resource gets no tpukit labels, so reap skips it.
        row = resource.context.row_from_labels(resource.snapshot)
        # This machine's guard must not act on a colleague's `with` block or deadline.
        resource.context.ledger.put(replace(row, mode=Mode.KEPT, race=None, expires=None))
    rules = rules_for(resource)
    wanted = rules.with_implicit_changes(task.target.description)
    with rules.updating(changes_of(resource, wanted) if step.changes else ()):
        if step.changes:
            if dropped := rules.dropped_labels(wanted):
                resource.driver.relabel(resource.snapshot, dict.fromkeys(dropped))
            resource.driver.reconcile(wanted, resource.existing())
    if resource.refresh().snapshot.phase is not Phase.STOPPED:
        _wait_until_ready_or_stopped(resource, timeout)


def _wait_until_deletable(leaving: Resource, timeout: float | None) -> None:
    """Google cannot delete during a create, so an interrupted create can still hold the name."""
    clock = leaving.context.clock
    until = clock.monotonic() + (_DEFAULT_WAIT_SECONDS if timeout is None else timeout)
    with Timeout(clock, timeout).over(f"The wait for {leaving.snapshot.ref}"):
        while leaving.refresh().snapshot.phase is Phase.PROVISIONING and clock.monotonic() < until:
            clock.sleep(min(SLOW, until - clock.monotonic()))


def _wait_until_ready_or_stopped(resource: Resource, timeout: Timeout) -> None:
    try:
        resource.wait(timeout)
    except ConflictError:
        if resource.snapshot.phase is not Phase.STOPPED:
            raise
