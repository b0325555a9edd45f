"""The objects that all parts of the lifecycle share, such as the ledger, poller and guard."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from tpukit._clock import Clock
from tpukit._lifecycle.driver import Driver
from tpukit._lifecycle.history import History
from tpukit._lifecycle.history_file import HistoryFile
from tpukit._lifecycle.ledger import Ledger, Mode, Row
from tpukit._lifecycle.pauses import PauseLog
from tpukit._lifecycle.poller import Poller
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.recent import LastChange
from tpukit._locks import new_lock
from tpukit._model import labels
from tpukit._model.events import Progress
from tpukit._model.idleness import Idleness
from tpukit._model.orders import Race
from tpukit._model.outputs import CopyPlan
from tpukit._model.snapshots import Ref, Snapshot
from tpukit._model.software import SshOptions
from tpukit.errors import LedgerError

# As long as any request is waited for.
_IN_FLIGHT_SECONDS = 30

Report = Callable[[Progress], None]


class Guard(Protocol):
    """Finishes this process's work in the ledger when the process itself cannot."""

    outlives_owner: bool

    def arm(self, race: Race | None = None) -> None:
        """Make sure a guard runs; call after writing a row. The guard also finishes `race`."""

    def covers(self, process: str) -> bool:
        """Whether a guard is running for that process."""

    def unreliable_reason(self) -> str | None:
        """Wait until the guard has started. Returns why it may not outlive this process."""


@dataclass(frozen=True)
class WatchdogStatus:
    """Whether a TPU's watchdog will enforce the ttl. If no field is set, it is too early to tell.

    Attributes:
        problem: Why the watchdog will fail, in sentences for the user.
        runs: As far as can be known, the watchdog is running or will run.
        permitted: The TPU's service account is known to have permission to delete the TPU.
    """

    problem: str | None = None
    runs: bool = False
    permitted: bool = False

    @property
    def trusted(self) -> bool:
        return self.runs and self.permitted


class WatchdogReader(Protocol):
    """What is known about the watchdogs: the scripts on hosts that delete a TPU at its ttl."""

    def applies_to(self, snapshot: Snapshot) -> bool:
        """Whether a watchdog is meant to enforce this resource's ttl."""

    def refresh(self, snapshot: Snapshot) -> None:
        """Ask Google about a fresh snapshot's watchdog. On failure, keep what was known."""

    def age(self, snapshot: Snapshot) -> float:
        """Seconds since the last `refresh`."""

    def check_account(self, snapshot: Snapshot, max_age: float) -> None:
        """Check the service account's permission. Works before the resource exists."""

    def status(self, snapshot: Snapshot) -> WatchdogStatus:
        """Judge the watchdog by what is already known, without a request."""

    def idleness(self, snapshot: Snapshot, max_age: float = ...) -> Idleness:
        """What the hosts report under an idle timeout. Only with `max_age` may it ask Google."""


class OutputCopies(Protocol):
    """Copies what `outputs()` names, and the logs of jobs, off the hosts."""

    def follow(self, snapshot: Snapshot, plan: CopyPlan | None, ssh: SshOptions) -> CopyPlan | None:
        """Copy in the background, by `plan` or this machine's earlier one. Returns that plan."""

    def copy_now(self, snapshot: Snapshot) -> None:
        """Begin a copy as thorough as the last, if this process is copying. This does not wait."""

    def last_copy(self, snapshot: Snapshot) -> Callable[[], bool]:
        """Begin the copy before a delete. Call the result until it says that the copy is over.

        Each call waits briefly. A copy that fails or passes its limit leaves a notice.
        """

    def settle(self, row: Row) -> None:
        """Forget a resource that is gone. Leaves a notice if its last copy was missed."""

    def stored_logs(self, logs: str, job: str, most: int) -> dict[int, tuple[int, bytes]]:
        """The end of a job's log on each worker, from the bucket, and where that end begins."""

    def take_notices(self) -> list[str]:
        """The notices that any process on this machine has left. Each is returned once."""

    def hurry(self, seconds: float) -> None:
        """Give up every last copy that has not ended that many seconds from now."""

    def close(self) -> None:
        """Stop copying."""


@dataclass
class Context:
    """The lifecycle's objects for one project at one endpoint.

    `warned` holds the names of the resources whose ttl the user has been warned about.
    """

    project: str
    clock: Clock
    ledger: Ledger
    drivers: Callable[[str], Driver]
    watchdogs: WatchdogReader
    warned: dict[str, object] = field(default_factory=dict)
    guard: Guard = field(init=False)
    outputs: OutputCopies = field(init=False)
    pauses: PauseLog = field(init=False)
    history: History = field(init=False)
    poller: Poller = field(init=False)

    def __post_init__(self) -> None:
        self._removing = new_lock()
        home = self.ledger.path.parent
        self.pauses = PauseLog(home, self.clock, self.project)
        file = HistoryFile(home, self.ledger.endpoint, self.project)
        self.history = History(file, self.clock, self.pauses)
        self.poller = Poller(self.drivers, self.clock, self._note)

    def _note(self, snapshots: Sequence[Snapshot]) -> None:
        for snapshot in snapshots:
            self.pauses.note(snapshot)
        self.history.seen(snapshots)

    def row_for(self, snapshot: Snapshot) -> Row:
        """The resource's row in the ledger, or else an unsaved row made from its labels."""
        with contextlib.suppress(LedgerError):
            if row := self.ledger.find(snapshot.ref, snapshot.uid, snapshot.google_id):
                self.history.adopt([row])
                # The row's writer may have been killed before it saw the resource.
                return replace(row, google_id=row.google_id or snapshot.google_id)
        return self.row_from_labels(snapshot)

    def row_from_labels(self, snapshot: Snapshot) -> Row:
        process = snapshot.labels.get(labels.PROCESS)
        return Row(
            uid=snapshot.uid,
            **snapshot.ref._asdict(),
            mode=Mode.SCOPED if process else Mode.KEPT,
            process=process or str(Process.current()),
            written_at=self.clock.now(),
            google_id=snapshot.google_id,
            race=snapshot.labels.get(labels.RACE),
            expires=snapshot.expires,
        )

    def update_row(self, row: Row, **changes: Any) -> None:
        """Update a row and ignore ledger errors, so that a full disk never blocks a delete."""
        with contextlib.suppress(LedgerError):
            self.ledger.update(row, **changes)

    def remove_row(self, row: Row) -> None:
        self.history.ended(row.ref, row.uid)
        # Deletes end together, and SQLite would make each of their threads sleep and try again.
        with contextlib.suppress(LedgerError), self._removing:
            self.ledger.remove(row)
        self.outputs.settle(row)

    def last_change(self, topic: str, ref: Ref) -> LastChange:
        return LastChange(self.ledger.path.parent, self.clock, topic, self.project, *ref)

    def abandoned_delete(self, ref: Ref) -> LastChange:
        """A delete that a deadline cut short may still arrive, and hit the name's next holder."""
        key = "abandoned delete", self.project, *ref
        return LastChange(self.ledger.path.parent, self.clock, *key, seconds=_IN_FLIGHT_SECONDS)

    def was_deleted(self, snapshot: Snapshot) -> bool:
        """Whether this machine has just deleted the resource, so only a lagging read shows it."""
        return self.last_change("delete", snapshot.ref).was(snapshot.uid)

    def is_leaving(self, row: Row) -> bool:
        """Whether the row's resource is being deleted, or should be deleted now."""
        if row.mode is Mode.SCOPED:
            return Process.parse(row.process).is_dead()
        return row.mode in (Mode.CLOSING, Mode.DOOMED) and row.delete_after <= self.clock.now()
