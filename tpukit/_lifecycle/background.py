"""Polls what handles and dashboards watch. The thread runs only while there is any such thing."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from tpukit._clock import Clock
from tpukit._lifecycle.readings import (
    FAST,
    SLOW,
    STEADY,
    Follower,
    LatestListings,
    Place,
    Reading,
    Survey,
    snapshots_in,
)
from tpukit._lifecycle.steps import Steps
from tpukit._locks import new_event, new_lock
from tpukit._model.snapshots import Phase, Ref, Snapshot

# A listing that comes this soon also answers for the watched resources, which saves their reads.
_LISTING_SECONDS = 3

_log = logging.getLogger("tpukit")


class Reader(Protocol):
    """What the thread needs of the poller."""

    def until_tick(self, interval: float) -> float: ...

    def read(self, refs: Sequence[Ref], interval: float) -> object: ...

    def survey(self, drivers: Sequence[str]) -> Survey: ...

    def place_of(self, ref: Ref) -> Place: ...

    def latest(self) -> dict[Ref, Reading]: ...


class Background:
    """A read that hangs is left to go on, so that it holds up no other."""

    def __init__(self, poller: Reader, clock: Clock) -> None:
        self._poller = poller
        self._clock = clock
        self._lock = new_lock()
        self._watched: set[Follower] = set()
        self._listing_callbacks: dict[Callable[[Survey], None], Sequence[str]] = {}
        self._shown = LatestListings()
        self._listings = Steps[None, Survey](clock)
        self._reads = Steps[tuple[float, Place], object](clock)
        self._wake = new_event()
        self._thread: threading.Thread | None = None

    def watch(self, follower: Follower, on: bool = True) -> None:
        """Start or stop polling a follower's resource."""
        with self._lock:
            (self._watched.add if on else self._watched.discard)(follower)
            self._wake_or_start()

    def watch_all(self, callback: Callable[[Survey], None], drivers: Sequence[str]) -> None:
        """Call back with each new listing of those drivers. Pass no drivers to stop."""
        with self._lock:
            self._listing_callbacks.pop(callback, None)
            if drivers:
                self._listing_callbacks[callback] = drivers
            self._wake_or_start()

    def record(self, survey: Survey, sequence: int) -> None:
        """Take note of a listing of all zones, whoever asked for it."""
        with self._lock:
            if self._listing_callbacks:
                self._shown.record(survey, sequence)

    def close(self) -> None:
        with self._lock:
            self._watched.clear()
            self._listing_callbacks.clear()
            self._wake_or_start()

    def _wake_or_start(self) -> None:
        if not (self._watched or self._listing_callbacks):
            self._wake.set()
        elif self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="tpukit-poller", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        paces, polled = {FAST}, dict[float, float]()
        while True:
            self._clock.wait(self._wake, min(map(self._poller.until_tick, paces)))
            with self._lock:
                self._wake.clear()
                if not self._listing_callbacks:
                    self._shown.clear()
                    if not self._watched:
                        self._thread = None
                        self._listings, self._reads = Steps(self._clock), Steps(self._clock)
                        return
            now = self._clock.monotonic()
            due = [pace for pace in (SLOW, STEADY, FAST) if polled.get(pace) != now // pace]
            polled.update((pace, now // pace) for pace in due)
            try:
                self._poll_once(due)
            except Exception:
                _log.exception("A poll failed; polling continues")
            with self._lock:
                paces = {_pace_of(follower.snapshot) for follower in self._watched}
                paces.add(FAST if self._listing_callbacks else SLOW)

    def _poll_once(self, due: Sequence[float]) -> None:
        """Only the SLOW tick lists. Between two, listings take in what waiters have read."""
        with self._lock:
            watched = [follower.snapshot for follower in self._watched]
            callbacks = dict(self._listing_callbacks)
        drivers = list(dict.fromkeys(name for names in callbacks.values() for name in names))
        listing = {None: functools.partial(self._list, drivers)} if drivers and SLOW in due else {}
        listed: set[Ref] = set()
        for call in self._listings.take(listing, _LISTING_SECONDS, patient=False).values():
            listed = {snapshot.ref for snapshot in snapshots_in(call.result())}
            _tell(callbacks, call.result())
        groups: dict[tuple[float, Place], list[Ref]] = {}
        for each in watched:
            if _pace_of(each) in due and each.ref not in listed:
                key = _pace_of(each), self._poller.place_of(each.ref)
                groups.setdefault(key, []).append(each.ref)
        reads = {k: functools.partial(self._poller.read, refs, k[0]) for k, refs in groups.items()}
        for read in self._reads.take(reads, patient=False).values():
            read.result()
        latest = self._poller.latest() if callbacks else {}
        with self._lock:
            changed = self._shown.take_in(latest)
        if changed:
            _tell(callbacks, changed)

    def _list(self, drivers: Sequence[str]) -> Survey:
        with self._lock:
            self._shown.clear()
        return self._poller.survey(drivers)


def _pace_of(snapshot: Snapshot) -> float:
    return {Phase.DELETING: FAST, Phase.PROVISIONING: STEADY}.get(snapshot.phase, SLOW)


def _tell(callbacks: Iterable[Callable[[Survey], None]], survey: Survey) -> None:
    for callback in callbacks:
        try:
            callback(survey)
        except Exception:
            _log.exception("A watcher failed; polling continues")
