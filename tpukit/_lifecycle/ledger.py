"""The durable record of what was created, written before each create is sent."""

from __future__ import annotations

import contextlib
import enum
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any

from tpukit._lifecycle.process import Process
from tpukit._locks import delaying_forks
from tpukit._model.snapshots import Ref
from tpukit.errors import LedgerError

FORMAT_VERSION = 1
TTL_SECTION = "ttl"
"""The section for the ttls that guards enforce. Removing a resource's row removes its ttl row."""
DISMISSED = "dismissed"
"""A value of `Row.race`: the candidate failed or lost, so a create that follows it moves on."""
# How long to wait for the database's lock: in total; if the lock's holder writes nothing; and if
# that holder has already made a wait time out, as a suspended process does.
_BUSY_SECONDS = 60
_IDLE_HOLDER_SECONDS = 3.0
_STUCK_HOLDER_SECONDS = 0.02
_SCHEMA = (
    """CREATE TABLE resources (
        endpoint TEXT NOT NULL, project TEXT NOT NULL, uid TEXT NOT NULL,
        kind TEXT NOT NULL, zone TEXT NOT NULL, name TEXT NOT NULL,
        mode TEXT NOT NULL, process TEXT NOT NULL, written_at REAL NOT NULL,
        google_id TEXT NOT NULL, race TEXT, operation TEXT,
        doubt_until REAL NOT NULL, delete_after REAL NOT NULL, expires REAL,
        PRIMARY KEY (endpoint, project, kind, zone, name, uid))""",
    "CREATE TABLE guards (token TEXT PRIMARY KEY, owner TEXT NOT NULL, process TEXT NOT NULL)",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_IN_PROJECT = "endpoint = :endpoint AND project = :project"
_IN_TTL_SECTION = f"endpoint = :endpoint || ' {TTL_SECTION}' AND project = :project"
_IN_PROJECT_OR_TTLS = f"(({_IN_PROJECT}) OR ({_IN_TTL_SECTION}))"
_SAME_RESOURCE = "kind = :kind AND zone = :zone AND name = :name AND uid = :uid"
_SAME_ROW = f"{_IN_PROJECT} AND {_SAME_RESOURCE}"


class Mode(enum.StrEnum):
    """What should happen to a resource."""

    KEPT = "kept"  # stays until someone deletes it
    RACING = "racing"  # stays if it wins its race
    SCOPED = "scoped"  # is deleted when its process ends
    CLOSING = "closing"  # is being deleted by its process
    DOOMED = "doomed"  # is deleted by the guard, at `delete_after` or later


GUARDED = (Mode.SCOPED, Mode.CLOSING, Mode.DOOMED)
LEAVING = (Mode.CLOSING, Mode.DOOMED)


@dataclass(frozen=True, kw_only=True)
class Row:
    """The record of one create call.

    Attributes:
        uid: The unique id that tpukit puts on the resource.
        doubt_until: Until this time, an unanswered create may still make the resource appear.
    """

    uid: str
    driver: str
    zone: str
    name: str
    mode: Mode
    process: str
    written_at: float
    google_id: str = ""
    race: str | None = None
    operation: str | None = None
    doubt_until: float = 0
    delete_after: float = 0
    expires: float | None = None

    @property
    def ref(self) -> Ref:
        return Ref(self.driver, self.zone, self.name)

    def is_being_sent(self, now: float) -> bool:
        """Whether a living process still waits for the answer to this create."""
        unanswered = not (self.operation or self.google_id) and now < self.doubt_until
        return unanswered and not Process.parse(self.process).is_dead()


_FIELDS = [each.name for each in fields(Row)]
# In the file's format, the column that holds the driver is called "kind".
_COLUMNS = ["kind" if name == "driver" else name for name in _FIELDS]
_stuck_stamps: dict[Path, int] = {}


class _LockedError(LedgerError):
    pass


class Ledger:
    """The rows of one endpoint and project. It never reads or changes the rows of others.

    Each call opens its own connection, so threads, forks and other kernels all work the same way. A
    lock must not delay a delete: a write soon gives up, and a read goes ahead without the lock.
    """

    def __init__(self, home: Path, endpoint: str, project: str) -> None:
        self.path = home / "ledger.sqlite3"
        self.endpoint = endpoint
        self._scope = {"endpoint": endpoint, "project": project}

    def section(self, name: str) -> Ledger:
        """A ledger for the same project, whose rows are kept apart from these."""
        endpoint, project = self._scope["endpoint"], self._scope["project"]
        return Ledger(self.path.parent, f"{endpoint} {name}", project)

    def modified_at(self) -> int:
        """A number that changes with every write. Reading it takes no lock."""
        try:
            return self.path.stat().st_mtime_ns
        except OSError:
            return 0

    def require_writable(self) -> None:
        with self._transaction():
            pass

    def put(self, row: Row, *, wait_long: bool = True) -> None:
        """Write a row. By default this waits long for the lock, because a create needs its row."""
        values = self._values(row)
        names, places = ", ".join(values), ", ".join(f":{name}" for name in values)
        with self._transaction(wait_long=wait_long) as db:
            db.execute(f"INSERT OR REPLACE INTO resources ({names}) VALUES ({places})", values)

    def update(self, row: Row, **changes: Any) -> None:
        """Change some columns of a row, if the row still exists."""
        self.update_all([row], **changes)

    def update_all(self, rows: Sequence[Row], **changes: Any) -> None:
        """Like `update`, with one write to the disk for all."""
        assignments = ", ".join(f"{column} = :{column}" for column in changes)
        with self._transaction() as db:
            values = [self._values(row) | changes for row in rows]
            db.executemany(f"UPDATE resources SET {assignments} WHERE {_SAME_ROW}", values)

    def remove(self, row: Row) -> None:
        with self._transaction() as db:
            statement = f"DELETE FROM resources WHERE {_IN_PROJECT_OR_TTLS} AND {_SAME_RESOURCE}"
            db.execute(statement, self._values(row))

    def rows(self) -> list[Row]:
        if not self.path.exists():
            return []
        with self._reading() as db:
            return self._select(db, _IN_PROJECT, self._scope)

    def find(self, ref: Ref, uid: str, google_id: str = "") -> Row | None:
        for row in self.rows():
            if row.ref == ref and (row.uid == uid or row.google_id == (google_id or None)):
                return row
        return None

    def mark_winner(self, winner: Row, losers: Sequence[Row]) -> bool:
        """Mark a race's losers for deletion. Returns False if the winner is so marked already."""
        with self._transaction() as db:
            if any(r.mode in LEAVING for r in self._select(db, _SAME_ROW, self._values(winner))):
                return False
            for row in losers:
                closing = self._values(row) | {"mode": Mode.CLOSING}
                db.execute(f"UPDATE resources SET mode = :mode WHERE {_SAME_ROW}", closing)
            return True

    def keep(self, row: Row) -> None:
        """Mark a race's winner as kept, unless someone has asked to delete it meanwhile."""
        modes = {"mode": Mode.KEPT, "was": Mode.RACING}
        with self._transaction() as db:
            statement = f"UPDATE resources SET mode = :mode WHERE {_SAME_ROW} AND mode = :was"
            db.execute(statement, self._values(row) | modes)

    def guards(self) -> dict[str, tuple[str, str]]:
        """The owner's process and the guard's process for each registered guard, by its token."""
        with self._reading() as db:
            return {token: (owner, own) for token, owner, own in db.execute("SELECT * FROM guards")}

    def register_guard(self, token: str, owner: str, process: str) -> None:
        with self._transaction() as db:
            db.execute("INSERT OR REPLACE INTO guards VALUES (?, ?, ?)", (token, owner, process))

    def unregister_guard(self, token: str, owner: str) -> bool:
        """Unregister a guard. Returns False, and keeps it, if its owner has rows that need it."""
        with self._transaction() as db:
            rows = [r for r in self._select(db, _IN_PROJECT, self._scope) if r.mode in GUARDED]
            rows += self._select(db, _IN_TTL_SECTION, self._scope)
            if any(row.process == owner for row in rows):
                return False
            db.execute("DELETE FROM guards WHERE token = ?", (token,))
            return True

    def _values(self, row: Row) -> dict[str, Any]:
        return dict(zip(_COLUMNS, astuple(row), strict=True)) | self._scope

    def _select(self, db: sqlite3.Connection, where: str, values: dict[str, Any]) -> list[Row]:
        found = db.execute(f"SELECT {', '.join(_COLUMNS)} FROM resources WHERE {where}", values)
        rows = [Row(**dict(zip(_FIELDS, record, strict=True))) for record in found]
        return [replace(row, mode=Mode(row.mode)) for row in rows]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        with contextlib.ExitStack() as stack:
            try:
                db = stack.enter_context(self._transaction("DEFERRED"))
            except _LockedError:
                # The lock's holder has stopped writing, so the file is safe to read without a lock.
                db = stack.enter_context(self._connection("?immutable=1"))
            yield db

    @contextlib.contextmanager
    def _transaction(
        self, locking: str = "IMMEDIATE", *, wait_long: bool = False
    ) -> Iterator[sqlite3.Connection]:
        def begin() -> None:
            db.rollback()
            db.execute(f"BEGIN {locking if self._version(db) else 'IMMEDIATE'}")
            if self._version(db) == 0:
                for statement in _SCHEMA:
                    db.execute(statement)

        with self._connection() as db:
            self._retry_while_locked(begin, wait_long)
            yield db
            self._retry_while_locked(db.commit, wait_long)
        if locking == "IMMEDIATE":
            _stuck_stamps.pop(self.path, None)

    @contextlib.contextmanager
    def _connection(self, options: str = "") -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            is_stuck = _stuck_stamps.get(self.path) == self.modified_at()
            wait = _STUCK_HOLDER_SECONDS if is_stuck else _IDLE_HOLDER_SECONDS
            # Keep the default journal: write-ahead logging fails on network home folders.
            address = self.path.absolute().as_uri() + options
            with delaying_forks():
                db = sqlite3.connect(address, timeout=wait, isolation_level=None, uri=True)
                with contextlib.closing(db):
                    yield db
        except (sqlite3.Error, OSError, ValueError) as error:
            raise self._ledger_error(error) from error

    def _retry_while_locked(self, step: Callable[[], None], wait_long: bool) -> None:
        until = time.monotonic() + _BUSY_SECONDS
        while True:
            stamp = self.modified_at()
            try:
                step()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > until:
                    raise
                if self.modified_at() == stamp and not wait_long:
                    _stuck_stamps[self.path] = stamp
                    raise
            else:
                return

    def _version(self, db: sqlite3.Connection) -> int:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise LedgerError(
                f"The ledger {self.path} has format {version}, from a newer tpukit.",
                hint="Upgrade tpukit, or set TPUKIT_HOME to another folder.",
            )
        return version

    def _ledger_error(self, error: Exception) -> LedgerError:
        code = getattr(error, "sqlite_errorname", "")
        is_damaged = code in ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_ERROR")
        if is_damaged or isinstance(error, ValueError):
            return LedgerError(
                f"The ledger {self.path} is damaged: {error}.",
                hint="Move it aside, then run `tpukit reap`, which also finds leftovers by label.",
            )
        if code == "SQLITE_BUSY":
            return _LockedError(
                f"The ledger {self.path} is locked by another process.",
                hint="Resume or end any tpukit process that is suspended.",
            )
        return LedgerError(
            f"The ledger {self.path} cannot be written: {error}.",
            hint="Free some disk space, or set TPUKIT_HOME to a folder that you can write to.",
        )
