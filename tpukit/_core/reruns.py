"""Warns when a notebook's cell runs again and creates a second resource with no name."""

from __future__ import annotations

from dataclasses import dataclass

from tpukit._core import registry
from tpukit._core.resource import Resource
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.tracker import Tracker
from tpukit._locks import new_lock
from tpukit._model.notices import listener, warn
from tpukit._model.snapshots import DEAD, Phase, Snapshot
from tpukit._overlap import deadline
from tpukit._render.ipython import CellRun, running_cell

_OVER = (*DEAD, Phase.DELETING, Phase.GONE)
# A warning is not worth a longer delay of the create.
_READ_SECONDS = 2


@dataclass(frozen=True, eq=False)
class _Created:
    by: CellRun
    context: Context
    tracker: Tracker


_lock = new_lock()
_created: list[_Created] = []


def note_unnamed(resource: Resource) -> None:
    """Call before the create is sent. Several creates in one run of a cell are deliberate."""
    run, context = running_cell(), resource.context
    if run is None or listener.get():  # A widget's create belongs to no cell.
        return
    with _lock:
        _created[:] = [each for each in _created if each.tracker.snapshot.phase not in _OVER]
        of_cell = [e for e in _created if e.by.cell == run.cell and e.context is context]
    is_first_of_run = all(each.by != run for each in of_cell)
    if is_first_of_run and (left := _existing(context, [each.tracker for each in of_cell])):
        warn(_warning(left))
    with _lock:
        _created.append(_Created(run, context, resource.tracker))


def _existing(context: Context, trackers: list[Tracker]) -> list[Snapshot]:
    """Asks Google, since a ttl or another kernel may have deleted them. Silence counts as yes."""
    with deadline(context.clock, _READ_SECONDS):
        answers = context.poller.read([each.snapshot.ref for each in trackers])
    snapshots = [each.snapshot for each in trackers]
    return [each for each in snapshots if answers.get(each.ref) and each.phase not in _OVER]


def _warning(left: list[Snapshot]) -> str:
    ref = left[0].ref
    kind = registry.kind_of(ref.driver).name
    arguments = repr(ref.name) if kind == "tpu" else f"{ref.name!r}, kind={kind!r}"
    names = ", ".join(str(each.ref) for each in left)
    return (
        f"This cell creates one more each time it runs, and each one bills. Still there from "
        f"before: {names}. To delete one: tpukit.attach({arguments}).delete(). With .name(...) in "
        "the spec, running the cell again attaches instead."
    )
