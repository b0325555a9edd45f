"""Deletes a plan's resources together, except where one must go before another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tpukit._core.resource import Resource
from tpukit._core.rivals import rival_rows
from tpukit._lifecycle.supervisor_leases import cancel_supervisors
from tpukit._lifecycle.teardown import tear_down
from tpukit._lifecycle.timeout import Timeout
from tpukit._manifests.planner import Task
from tpukit._manifests.targets import ManifestTarget
from tpukit._model.notices import warn
from tpukit._model.snapshots import Phase
from tpukit._overlap import or_error, overlap


def delete_in_order(tasks: Iterable[Task], force: bool, timeout: float | None = None) -> None:
    """Each task must come before those that it depends on. `timeout` is for each resource."""
    for batch in _batches(tasks):
        if not (resources := [task.resource for task in batch if task.resource]):
            continue
        names = ", ".join(each.snapshot.ref.name for each in resources)
        with Timeout(resources[0].context.clock, timeout).over(f"The delete of {names}"):
            if len(resources) == 1:
                resources[0].delete(force)
            else:
                _delete_together(resources, force)


def _batches(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    batch: list[Task] = []
    for task in tasks:
        if any(_goes_first(each.target, task.target) for each in batch):
            yield batch
            batch = []
        batch.append(task)
    yield batch


def _goes_first(one: ManifestTarget, other: ManifestTarget) -> bool:
    """Kinds never share a batch: a VM can use a reservation that it does not name."""
    if one.backend is not other.backend or one.description.kind != other.description.kind:
        return True
    needs = (*one.description.origin.after, *one.description.depends_on)
    return any(name in (other.name, other.description.origin.name) for _, name in needs)


def _delete_together(resources: Sequence[Resource], force: bool) -> None:
    backend, context = resources[0].backend, resources[0].context
    # The plan may be old, and a teardown would leave a refused delete to the guard.
    protectable = [each.snapshot.ref for each in resources if each.can_be_undeletable]
    overlap(context.clock, or_error(context.poller.refresh), protectable)
    for each in resources:
        is_there = each.snapshot.phase is not Phase.GONE
        if is_there and (refusal := each.driver.why_undeletable(each.snapshot)):
            raise refusal
        backend.require_own(each.snapshot, force)
    snapshots = [each.snapshot for each in resources]
    rows = [context.row_for(each) for each in snapshots]
    cancel_supervisors(context, rows)
    for each in resources:
        each.before_delete()
    with rival_rows(backend, snapshots) as rivals, backend.progress() as report:
        together = {(row.ref, row.uid): row for row in (*rivals, *rows)}
        notices = tear_down(context, list(together.values()), report)
    for notice in notices:
        warn(notice)
