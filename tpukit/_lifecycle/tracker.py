"""One resource as a handle sees it: the latest snapshot, its history and its listeners."""

from __future__ import annotations

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable

from tpukit._clock import Clock
from tpukit._lifecycle.absence import HOLD_SECONDS
from tpukit._lifecycle.poller import Poller, Reading
from tpukit._locks import new_lock
from tpukit._model import lives
from tpukit._model.durations import moment
from tpukit._model.events import Event, changes, ready_condition
from tpukit._model.snapshots import Phase, Snapshot
from tpukit.errors import TpukitError

_MAX_HISTORY = 10_000
_UNSEEN_SECONDS = 120
_CUT_OFF = (Phase.LOST, Phase.ENDED)
_COMING = (Phase.WAITING, Phase.PROVISIONING)
_ENDING = (Phase.DELETING, Phase.GONE)

_log = logging.getLogger("tpukit")


class Tracker:
    """Follows one resource. A later resource with the same name means that this one is gone.

    Attributes:
        seen_at: When Google last answered.
        error: Why the last read failed, if it did.
        expires: The last known deadline. A queued request that has lost its nodes reports none.
        ended_unseen: The resource has ended at an unknown time.
        missing: The last read did not find the resource, but it is not yet certainly gone.
        creating: The resource has been seen provisioning, and has not been ready since.
        maintenances: How many of the changes seen happened during maintenance.
        choosing: An acquisition is still choosing a candidate, so readings are ignored.
    """

    def __init__(
        self, poller: Poller, clock: Clock, snapshot: Snapshot, *, choosing: bool = False
    ) -> None:
        self._poller = poller
        self._clock = clock
        self._lock = new_lock()
        self._listeners: list[tuple[str | None, Callable[[Event], object]]] = []
        self._sequence = -1
        self._left_at: dict[str, float] = {}
        self.snapshot = snapshot
        self.choosing = choosing
        self.missing = False
        self.creating = snapshot.phase is Phase.PROVISIONING
        self.maintenances = 0
        self.expires = snapshot.expires
        self.ended_unseen = snapshot.phase in _CUT_OFF
        self.seen_at = clock.now()
        self.error: TpukitError | None = None
        now = moment(self.seen_at)
        self.condition = ready_condition(snapshot, None, now)
        # A snapshot without Google's JSON is of a create that is only about to be sent.
        first = changes(None, snapshot, now, unseen=bool(snapshot.raw))
        self.history = deque(first, maxlen=_MAX_HISTORY)
        poller.follow(self)

    def listen(self, event: str | None, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call back on that event, or on all if None. Returns a function that cancels this."""
        entry = (event, callback)

        def cancel() -> None:
            with self._lock:
                self._listeners = [each for each in self._listeners if each is not entry]
                self._update_polling()

        with self._lock:
            self._listeners = [*self._listeners, entry]
            self._update_polling()
        return cancel

    def receive(self, reading: Reading) -> None:
        current, answer = self.snapshot, reading.answer
        if self.choosing or current.phase is Phase.GONE:
            return
        if answer is None or (
            isinstance(answer, Snapshot) and not answer.is_same(current.uid, current.google_id)
        ):
            if not current.raw:  # It has never been seen, so it may still appear.
                return
            answer = self._poller.final_snapshot(current, answer, creating=self.creating)
        with self._lock:
            if self.snapshot.phase is Phase.GONE or reading.sequence < self._sequence:
                return
            if answer is None:
                self.missing = True
                return
            if isinstance(answer, TpukitError):
                self.error = answer
                return
            if self._lags(answer):
                return
            self._sequence = reading.sequence
            events = self._record(answer)
        self._notify_listeners(events)

    def set_snapshot(self, snapshot: Snapshot) -> None:
        """Make this the latest snapshot, even if it is of another resource."""
        with self._lock:
            events = self._record(snapshot)
        self._notify_listeners(events)

    def announce(self, event: Event) -> None:
        """Record an event that the hosts have reported, and not Google's API."""
        with self._lock:
            self.history.append(event)
        self._notify_listeners([event])

    def _lags(self, snapshot: Snapshot) -> bool:
        """Whether it shows a ready resource in a state that it has just left on its way there."""
        left = self._left_at.get(snapshot.state, -math.inf)
        is_back = self.snapshot.phase is Phase.READY and snapshot.phase in _COMING
        return is_back and self._clock.monotonic() - left < HOLD_SECONDS

    def _record(self, snapshot: Snapshot) -> list[Event]:
        if self.snapshot.phase in _COMING:
            self._left_at[self.snapshot.state] = self._clock.monotonic()
        ended = snapshot.phase in _ENDING and self.snapshot.phase not in _ENDING
        gap = self._clock.now() - self.seen_at
        was_unseen = gap > _UNSEEN_SECONDS
        self.ended_unseen |= (ended and was_unseen) or snapshot.phase in _CUT_OFF
        self.expires = snapshot.expires or self.expires
        self.seen_at, self.error = self._clock.now(), None
        now = moment(self.seen_at)
        events = list(changes(self.snapshot, snapshot, now, unseen=gap > lives.UNSEEN_SECONDS))
        self.snapshot, self.missing = snapshot, False
        if snapshot.phase in (Phase.PROVISIONING, Phase.READY):
            self.creating = snapshot.phase is Phase.PROVISIONING
        self.maintenances += bool(events) and snapshot.under_maintenance
        self.condition = ready_condition(snapshot, self.condition, now)
        self.history.extend(events)
        if events and self._listeners:
            self._update_polling()
        return events

    def _update_polling(self) -> None:
        self._poller.background.watch(
            self, bool(self._listeners) and self.snapshot.phase is not Phase.GONE
        )

    def _notify_listeners(self, events: list[Event]) -> None:
        listeners = self._listeners

        def call_all() -> None:
            for event, entry in itertools.product(events, listeners):
                wanted, callback = entry
                if wanted in (None, event.type) and any(each is entry for each in self._listeners):
                    try:
                        callback(event)
                    except BaseException:
                        _log.exception("A %r callback of %s failed", event.type, event.name)

        if events and listeners:
            self._poller.callbacks.call(call_all)
