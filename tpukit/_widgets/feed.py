"""A project's resources, kept current by the backend's poller."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tpukit._core import fleet, registry, supervisors
from tpukit._core.backend import Backend
from tpukit._lifecycle import reaping, ttls
from tpukit._lifecycle.poller import Poller, Survey
from tpukit._lifecycle.supervisor_leases import Waiting
from tpukit._locks import new_event, new_lock
from tpukit._model.durations import moment
from tpukit._model.events import Event, changes
from tpukit._model.snapshots import Ref, Snapshot
from tpukit._render.fleet_table import Entry
from tpukit.errors import TpukitError

# Ages and costs change every second. They are recomputed this often, or when a resource changes.
RECOMPUTE_SECONDS = 60
_LONGEST_HISTORY = 200
# Each listing asks this many TPUs whether they can enforce their ttl, so a large fleet takes turns.
_WATCHDOG_READS = 4

Identity = tuple[Ref, str]


def identity(snapshot: Snapshot) -> Identity:
    """Distinguishes a resource from a later one of the same name."""
    return snapshot.ref, snapshot.uid


@dataclass(frozen=True)
class Inventory:
    """The last good listing of one kind, and any error since.

    Attributes:
        silent: The zones that did not answer. Their entries are from an earlier listing.
        denied: The messages of the APIs that are disabled, or forbidden to the caller.
    """

    entries: Sequence[Entry] = ()
    histories: dict[Identity, deque[Event]] = field(default_factory=dict)
    silent: Sequence[str] = ()
    seen_at: float | None = None
    computed_at: float = 0
    error: Exception | None = None
    denied: Sequence[str] = ()


class Feed:
    """Keeps an `Inventory` of each kind. Only the kind that is shown is polled."""

    def __init__(self, backend: Backend, kind: str, changed: Callable[[], None]) -> None:
        self.backend = backend
        self._changed = changed
        self._lock = new_lock()
        self._inventory_lock = new_lock()
        self._poller: Poller | None = None
        self._inventories: dict[str, Inventory] = {}
        self.kind = kind
        self.waiting: Sequence[Waiting] = ()
        self.closed = new_event()

    @property
    def inventory(self) -> Inventory:
        return self.inventory_of(self.kind)

    def inventory_of(self, kind: str) -> Inventory:
        return self._inventories.get(kind) or Inventory()

    def switch_to(self, kind: str) -> None:
        self.kind = kind
        self._subscribe()

    def fetch(self, kind: str | None = None) -> None:
        """List now. The first call also logs in, which is why the constructor does not."""
        if self.closed.is_set():
            return
        kind = kind or self.kind
        try:
            self._poller = self.backend.context.poller
            try:
                self._update(kind, self._poller.survey(registry.drivers(kind)))
            finally:
                self._subscribe()
        except Exception as error:
            self._record_error(kind, error)
        self._changed()

    def close(self) -> None:
        self.closed.set()
        self._subscribe()

    def _subscribe(self) -> None:
        with self._lock:
            if self._poller:
                drivers = () if self.closed.is_set() else registry.drivers(self.kind)
                self._poller.background.watch_all(self._receive, drivers)

    def _receive(self, survey: Survey) -> None:
        kind = self.kind
        drivers = registry.drivers(kind)
        if all(each in survey for each in drivers):
            try:
                self._update(kind, {each: survey[each] for each in drivers})
            except Exception as error:
                self._record_error(kind, error)
            self._changed()

    def _record_error(self, kind: str, error: Exception) -> None:
        with self._inventory_lock:
            self._inventories[kind] = replace(self.inventory_of(kind), error=error)

    def _update(self, kind: str, survey: Survey) -> None:
        if registry.kind(kind).supervised:
            self.waiting = supervisors.waiting(self.backend, kind)
        snapshots, silent = fleet.gather(survey)
        backend, now = self.backend, self.backend.clock.now()
        unenforced = ttls.unenforced(backend.context, snapshots, _WATCHDOG_READS)
        with self._inventory_lock:
            last = self.inventory_of(kind)
            before = {identity(each.snapshot): each.snapshot for each in last.entries}
            refused = {k: each for k, each in survey.items() if isinstance(each, TpukitError)}
            # An API that has listed something is in use, and its rows must not just vanish.
            for ref, _ in before:
                if ref.driver in refused:
                    raise refused[ref.driver]
            denied = sorted({each.message for each in refused.values()})
            listed = {each.ref for each in snapshots}
            kept = {s.ref: s for s in before.values() if s.ref.zone in silent}
            snapshots += [each for ref, each in kept.items() if ref not in listed]
            # Reading the owner's label can call Google, so it is done here and never in drawing.
            found = reaping.find_leftovers(backend.context, snapshots, backend.owner_label)
            reasons = {each.snapshot.ref: each.reason for each in found}
            unchanged = (
                now - last.computed_at < RECOMPUTE_SECONDS
                and silent == last.silent
                and [(each.snapshot, each.leftover, each.unenforced) for each in last.entries]
                == [(each, reasons.get(each.ref), unenforced.get(each.ref)) for each in snapshots]
            )
            if unchanged:
                self._inventories[kind] = replace(last, seen_at=now, error=None, denied=denied)
                return
            rows, histories = fleet.fleet_rows(self.backend, snapshots), {}
            for each in snapshots:
                key = identity(each)
                histories[key] = last.histories.get(key) or deque(maxlen=_LONGEST_HISTORY)
                histories[key].extend(changes(before.get(key), each, moment(now)))
            entries = [
                Entry(
                    each,
                    row,
                    backend.owns(each),
                    reasons.get(each.ref),
                    each.ref not in listed,
                    unenforced.get(each.ref),
                )
                for each, row in zip(snapshots, rows, strict=True)
            ]
            self._inventories[kind] = Inventory(entries, histories, silent, now, now, None, denied)
