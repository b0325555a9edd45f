"""How long each resource has been missing. One 404 proves nothing, since a replica can lag."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tpukit._clock import Clock
from tpukit._locks import new_lock
from tpukit._model.orders import Outcome
from tpukit._model.snapshots import Phase, Ref, Snapshot
from tpukit.errors import ConflictError, NotFoundError, TpukitError

T = TypeVar("T")

HOLD_SECONDS = 10
"""How long an absence that nothing explains must last before it is believed."""

DOUBT_SECONDS = 600
"""How long an unanswered create stays open: a 404 does not prove that it will not appear."""

_MOST_NAMES = 10_000
# It was aborted for a change of state, by a person, or for no reason that is given.
_CUT_SHORT = re.compile(
    r"(aborted|cancell?ed)(\W*(\[EID.*)?$"
    r"|.*(delet|shut down|stop|preempt|became|by (the )?(user|caller|client)))",
    re.IGNORECASE,
)


def read_existing(
    clock: Clock, read: Callable[[], T | None], is_it: Callable[[T], bool], what: object
) -> T:
    """The fresh copy that a change starts from. It is gone only if it stays away."""
    until = clock.monotonic() + HOLD_SECONDS
    while (found := read()) is None or not is_it(found):
        if clock.monotonic() >= until:
            raise NotFoundError(f"{what} no longer exists.")
        clock.sleep(HOLD_SECONDS / 5)
    return found


@dataclass
class _Missing:
    google_id: str
    since: float | None = None
    expected: bool = False


class Absences:
    """Shared by all who follow a resource in one session, so that an absence is waited out once."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = new_lock()
        self._missing: dict[Ref, dict[str, _Missing]] = {}

    def saw(self, snapshot: Snapshot) -> None:
        """It exists. If it is being deleted, its absence will come as no surprise."""
        with self._lock:
            missing = self._missing.get(snapshot.ref, {})
            for uid, each in list(missing.items()):
                if snapshot.is_same(uid, each.google_id):
                    del missing[uid]
            if snapshot.phase is Phase.DELETING:
                self.expect(snapshot.ref, snapshot.uid, snapshot.google_id)

    def expect(self, ref: Ref, uid: str, google_id: str) -> None:
        """Its delete is known of, so the next reading that lacks it is believed."""
        with self._lock:
            self._of(ref).setdefault(uid, _Missing(google_id)).expected = True

    def is_expected(self, ref: Ref, uid: str) -> bool:
        with self._lock:
            missing = self._missing.get(ref, {}).get(uid)
            return missing is not None and missing.expected

    def has_held(self, ref: Ref, uid: str, google_id: str, seconds: float = HOLD_SECONDS) -> bool:
        """A reading has just lacked it. Whether every reading has, for that long."""
        now = self._clock.monotonic()
        with self._lock:
            missing = self._of(ref).setdefault(uid, _Missing(google_id))
            missing.since = now if missing.since is None else missing.since
            return now - missing.since >= seconds

    def _of(self, ref: Ref) -> dict[str, _Missing]:
        if ref not in self._missing and len(self._missing) >= _MOST_NAMES:
            del self._missing[next(iter(self._missing))]
        return self._missing.setdefault(ref, {})


def is_successor(holder: Snapshot | None, created: float) -> bool:
    """Whether the name has passed to a later resource. A lagging read may show an earlier one."""
    return bool(holder and holder.create_time and holder.create_time.timestamp() > created)


def cause_in(outcome: Outcome) -> TpukitError | None:
    """A create's error, unless it only says that a delete, stop or preemption cut it short."""
    error = outcome.error
    if isinstance(error, ConflictError) and _CUT_SHORT.search(error.google_message or ""):
        return None
    return error
