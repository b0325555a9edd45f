"""What `plan`, `apply` and `delete` return to users."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Self

from tpukit._core.exporting import manifest_condition
from tpukit._core.handle import Handle, resource_of
from tpukit._model.durations import moment
from tpukit._model.events import Condition
from tpukit._render import frames
from tpukit._render.markup import preformatted
from tpukit._render.text import text_table

if TYPE_CHECKING:
    import pandas as pd


_RESULT_COLUMNS = {
    **dict.fromkeys(("Name", "Kind", "Action"), frames.TEXT),
    "Age": frames.DURATION,
    **dict.fromkeys(("Ready", "Status"), frames.TEXT),
    "Status Age": frames.DURATION,
    "observedGeneration": frames.COUNT,
}


_SIGNS = {
    "create": "+",
    "acquire": "<",
    "update": "~",
    "replace": "-/+",
    "unchanged": "=",
    "refused": "!",
    "delete": "-",
    "abandon": "=",
    "absent": "=",
}
_NO_CHANGE = ("unchanged", "abandon", "absent")
_PLAN_COLUMNS = dict.fromkeys(("action", "kind", "name", "project", "zone"), frames.TEXT) | {
    "changes": "object",
    "notes": "object",
}


@dataclass(frozen=True)
class Step:
    """What is to happen to one resource.

    Attributes:
        action: "create", "acquire", "update", "replace", "unchanged" or "refused". For a delete,
            "delete", "abandon", "absent" or "refused".
        changes: A line for each field that differs, by its path in the manifest.
        notes: How the manifest was interpreted, and the reason if the step is refused.
    """

    action: str
    kind: str
    name: str
    project: str
    zone: str
    changes: tuple[str, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        title = f"{_SIGNS[self.action]} {self.action} {self.kind} {self.name}"
        details = [*self.changes, *(f"# {note}" for note in self.notes)]
        return "\n    ".join([f"{title} ({self.project}, {self.zone})", *details])


class Plan(tuple[Step, ...]):
    """A tuple with each `Step`, in order. It prints as a diff.

    Attributes:
        notices: A line for each document that was skipped.
    """

    notices: Sequence[str] = ()

    def __new__(cls, steps: Iterable[Step], notices: Sequence[str] = ()) -> Self:
        plan = super().__new__(cls, steps)
        plan.notices = notices
        return plan

    @property
    def empty(self) -> bool:
        """Whether there is nothing to do."""
        return all(step.action in _NO_CHANGE for step in self)

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each step."""
        return frames.frame(map(vars, self), _PLAN_COLUMNS)

    def __repr__(self) -> str:
        actions = [step.action for step in self]
        counts = ", ".join(f"{actions.count(each)} {each}" for each in _SIGNS if each in actions)
        lines = [*map(str, self), *(f"# {notice}" for notice in self.notices)]
        return "\n".join([*lines, f"Plan: {counts or 'nothing'}."])

    def _repr_html_(self) -> str:
        return str(preformatted(repr(self)))


@dataclass(frozen=True)
class Result:
    """One applied manifest, with the handle on its resource."""

    action: str
    kind: str
    name: str
    handle: Handle

    @property
    def conditions(self) -> list[Condition]:
        """The resource's Ready condition. Its reason is "UpToDate" if all is well."""
        return [manifest_condition(resource_of(self.handle))]

    @property
    def observed_generation(self) -> int:
        """The ``metadata.generation`` that was applied; 1 for a manifest without one."""
        return resource_of(self.handle).granted.origin.generation


class Results(tuple[Result, ...]):
    """A tuple with each `Result`, in the order of applying. It prints like ``kubectl get``."""

    __slots__ = ()

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each resource."""
        return frames.frame((_result_row(each) for each in self), _RESULT_COLUMNS)

    def __repr__(self) -> str:
        return text_table(list(_RESULT_COLUMNS), [_result_row(each).values() for each in self])

    def _repr_html_(self) -> str:
        return str(preformatted(repr(self)))


def _result_row(result: Result) -> Mapping[str, Any]:
    def since(time: datetime | None) -> timedelta | None:
        return timedelta(seconds=max(round(now - time.timestamp()), 0)) if time else None

    resource, [ready] = resource_of(result.handle), result.conditions
    context, snapshot = resource.context, resource.snapshot
    now, created = context.clock.now(), snapshot.create_time
    if created is None and resource.is_own:  # Google reports no creation time for node pools.
        row = context.ledger.find(snapshot.ref, snapshot.uid)
        created = moment(row.written_at) if row else None
    values = (result.name, result.kind, result.action, since(created), ready.status, ready.reason)
    more = (since(ready.last_transition_time), result.observed_generation)
    return dict(zip(_RESULT_COLUMNS, (*values, *more), strict=True))
