"""Carrying out a plan, through the same paths as specs and handles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from tpukit._lifecycle.ledger import Mode
from tpukit._lifecycle.poller import SLOW
from tpukit._model.durations import format_duration, moment
from tpukit._model.events import Condition
from tpukit._model.snapshots import Phase
from tpukit._render import frames
from tpukit._render.markup import tag
from tpukit._resources.exporting import ready_condition
from tpukit._resources.manifest_changes import changes_of, dropped_labels
from tpukit._resources.manifest_intent import intended, owing_a_start
from tpukit._resources.manifest_plan import Plan, Step
from tpukit.errors import ConflictError

if TYPE_CHECKING:
    import pandas as pd

    from tpukit._resources.handle import Handle

_PATIENCE_SECONDS = 3600
_COLUMNS = {
    **dict.fromkeys(("Name", "Kind", "Action"), frames.TEXT),
    "Age": frames.DURATION,
    **dict.fromkeys(("Ready", "Status"), frames.TEXT),
    "Status Age": frames.DURATION,
    "observedGeneration": frames.COUNT,
}


@dataclass(frozen=True)
class Result:
    """One applied manifest, with the handle on its resource."""

    action: str
    kind: str
    name: str
    handle: Handle

    @property
    def conditions(self) -> list[Condition]:
        """Its Ready condition, whose reason is "UpToDate" if all is well."""
        return [ready_condition(self.handle)]

    @property
    def observed_generation(self) -> int:
        """The ``metadata.generation`` that was applied; 1 for a manifest without one."""
        return self.handle._granted.origin.generation

    def _row(self) -> Mapping[str, Any]:
        def since(time: datetime | None) -> timedelta | None:
            return timedelta(seconds=max(round(now - time.timestamp()), 0)) if time else None

        context, snapshot, [ready] = self.handle._context, self.handle._snapshot, self.conditions
        now, created = context.clock.now(), snapshot.create_time
        if created is None and self.handle._backend.owns(snapshot):  # Google dates no node pool.
            row = context.ledger.find(snapshot.ref, snapshot.uid)
            created = moment(row.written_at) if row else None
        values = (self.name, self.kind, self.action, since(created), ready.status, ready.reason)
        more = (since(ready.last_transition_time), self.observed_generation)
        return dict(zip(_COLUMNS, (*values, *more), strict=True))


class Results(tuple[Result, ...]):
    """What was applied, in its order. It prints as ``kubectl get`` would."""

    __slots__ = ()

    def to_frame(self) -> pd.DataFrame:
        return frames.frame((each._row() for each in self), _COLUMNS)

    def __repr__(self) -> str:
        def cell(value: object) -> str:
            if isinstance(value, timedelta):
                return format_duration(value.total_seconds())
            return "-" if value is None else str(value)

        rows = [list(_COLUMNS), *([cell(v) for v in each._row().values()] for each in self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        return str(tag("pre", repr(self)))


def apply(plan: Plan, timeout: float | None) -> Results:
    plan._require_allowed()
    results: list[Result] = []
    try:
        for step in reversed(plan):
            if step.action == "replace" and step._handle:
                step._handle.delete()
        for step in plan:
            results.append(Result(step.action, step.kind, step.name, _bring_about(step, timeout)))
    except BaseException as error:
        done = ", ".join(each.name for each in results) or "nothing"
        error.add_note(f"Applied so far, and kept: {done}. Apply again to go on from there.")
        raise
    return Results(results)


def delete(plan: Plan, force: bool) -> None:
    plan._require_allowed()
    for step in plan:
        if step.action == "delete" and step._handle:
            step._handle.delete(force)


def _bring_about(step: Step, timeout: float | None) -> Handle:
    handle, wanted = step._handle, step._target.description
    if handle is None or step.action in ("create", "replace"):
        if handle:
            _wait_out(handle, timeout)
        created: Handle = step._target.spec.create(timeout=timeout)
        return created
    # Time may have passed, and a change must not reach a namesake.
    if handle._existing().phase not in (Phase.READY, Phase.STOPPED):
        _settle(handle, timeout)
    if step.action == "acquire":
        # Its row is all that marks it as acquired: without tpukit's labels, reap leaves it alone.
        context = handle._context
        row = context.row_from_labels(handle._snapshot)
        # A colleague's `with` block or deadline is not for this machine's guard to act on.
        context.ledger.put(replace(row, mode=Mode.KEPT, race=None, expires=None))
    wanted = intended(handle, wanted)
    with owing_a_start(handle, changes_of(handle, wanted) if step.changes else ()):
        if step.changes:
            if dropped := dropped_labels(handle, wanted):
                handle._kind.relabel(handle._snapshot, dict.fromkeys(dropped))
            handle._kind.reconcile(wanted, handle._existing())
    if handle.refresh()._snapshot.phase is not Phase.STOPPED:
        _settle(handle, timeout)
    return handle


def _wait_out(leaving: Handle, timeout: float | None) -> None:
    """Google deletes nothing in mid-creation, so what an interrupt withdrew can hold its name."""
    clock = leaving._context.clock
    until = clock.now() + (_PATIENCE_SECONDS if timeout is None else timeout)
    while leaving.refresh()._snapshot.phase is Phase.PROVISIONING and clock.now() < until:
        clock.sleep(SLOW)


def _settle(handle: Handle, timeout: float | None) -> None:
    try:
        handle.wait(timeout)
    except ConflictError:
        if handle._snapshot.phase is not Phase.STOPPED:
            raise
