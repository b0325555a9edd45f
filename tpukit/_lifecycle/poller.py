"""Reads resources from Google. A session's waiters, handles and dashboards share one poller."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from tpukit._clock import Clock
from tpukit._lifecycle import absence
from tpukit._lifecycle.absence import DOUBT_SECONDS, HOLD_SECONDS, create_error, is_newer_resource
from tpukit._lifecycle.callbacks import Callbacks
from tpukit._lifecycle.driver import Driver
from tpukit._lifecycle.readings import Answer, LatestListings, Reading, Survey, snapshots_in
from tpukit._locks import new_event, new_lock
from tpukit._model.snapshots import DELETED, Listing, Phase, Ref, Snapshot
from tpukit._overlap import OutOfTimeError, overlap, request_seconds, seconds_left
from tpukit.errors import CloudError, TpukitError

# Seconds between reads. FAST: during a delete and at the start of a create. STEADY: while Google
# provisions, which takes minutes. SLOW: in a long queue, or for a resource that is only watched.
FAST = 1.0
STEADY = 1.5
SLOW = 5.0
_HURRIED_SECONDS = 10

__all__ = ["FAST", "SLOW", "STEADY", "Answer", "Poller", "Reading", "Survey", "deleted_snapshot"]

T = TypeVar("T")

_NEVER = Reading(None, -1, 0)

_log = logging.getLogger("tpukit")


def deleted_snapshot(snapshot: Snapshot) -> Snapshot:
    """The snapshot of the same resource after its deletion."""
    cleared: dict[str, Any] = {"health": None, "hosts": (), "enforcer": None, "maintenance": None}
    return replace(snapshot, state=DELETED, phase=Phase.GONE, changed_time=None, **cleared)


class Follower(Protocol):
    """Receives every reading of its resource, whoever asked for the read."""

    @property
    def snapshot(self) -> Snapshot: ...

    @property
    def missing(self) -> bool: ...

    def receive(self, reading: Reading) -> None: ...


class Poller:
    """Waiters wake on the same tick and share one read: a get for one resource, else a listing.

    Waiters poll from their own threads. The background thread runs only while something is watched.
    """

    def __init__(
        self,
        drivers: Callable[[str], Driver],
        clock: Clock,
        on_seen: Callable[[Sequence[Snapshot]], None],
    ) -> None:
        self._on_seen = on_seen
        self._drivers = drivers
        self._clock = clock
        self.absences = absence.Absences(clock)
        self.callbacks = Callbacks()
        self._sequence = itertools.count()
        self._lock = new_lock()
        self._turns: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self._unlisted: dict[Ref, Reading] = {}
        self._readings: dict[Ref, Reading] = {}
        self._wanted_until: dict[Ref, float] = {}
        self._changed_at: dict[Ref, int] = {}
        self._followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._watched: set[Follower] = set()
        self._listing_callbacks: dict[Callable[[Survey], None], Sequence[str]] = {}
        self._shown = LatestListings()
        self._wake = new_event()
        self._thread: threading.Thread | None = None

    def until_tick(self, interval: float) -> float:
        return interval - self._clock.monotonic() % interval + 1e-4

    def read(self, refs: Sequence[Ref], interval: float = FAST) -> dict[Ref, Answer]:
        """Return answers from the current tick of `interval`. Asks Google only if it has none."""
        now = self._clock.monotonic()
        with self._lock:
            self._wanted_until.update(dict.fromkeys(refs, now + 2 * SLOW))
            for ref in [ref for ref, until in self._wanted_until.items() if until < now]:
                for table in (self._wanted_until, self._readings, self._unlisted, self._changed_at):
                    table.pop(ref, None)
        since, answers = now - now % interval, dict[Ref, Answer]()

        def of_driver(driver: str) -> tuple[dict[Ref, Reading], dict[Ref, Reading]]:
            asked = [ref for ref in dict.fromkeys(refs) if ref.driver == driver]
            return self._fetch(driver, asked, since)

        drivers = list(dict.fromkeys(ref.driver for ref in refs))
        for known, fresh in self._for_each(of_driver, drivers):
            self._deliver(fresh)
            answers.update((ref, reading.answer) for ref, reading in (known | fresh).items())
        return {ref: answers[ref] for ref in refs}

    def refresh(self, ref: Ref) -> Snapshot | None:
        """Read a resource now. If a handle's resource is missing, repeat until that is certain."""
        until = self._clock.monotonic() + HOLD_SECONDS + FAST
        while True:
            answer = self.look(ref)
            unsure = any(f.missing and f.snapshot.ref == ref for f in self._all_followers())
            if not unsure or self._clock.monotonic() >= until:
                return answer
            self._clock.sleep(FAST)

    def look(self, ref: Ref) -> Snapshot | None:
        """Read a resource once. The answer may lag."""
        reading = self._get(ref)
        self._deliver(self._store({ref: reading}))
        if isinstance(reading.answer, TpukitError):
            raise reading.answer
        return reading.answer

    def changed(self, ref: Ref) -> None:
        """Record that the resource has changed, so that earlier readings are not reused."""
        with self._lock:
            self._wanted_until[ref] = self._clock.monotonic() + 2 * SLOW
            self._changed_at[ref] = next(self._sequence)

    def survey(
        self, drivers: Sequence[str], zone: str | None = None, hurried: Collection[str] = ()
    ) -> Survey:
        """List the resources of those drivers now. A `hurried` one fails soon if it hangs."""
        sequence = next(self._sequence)
        survey, readings = self._list(drivers, zone, hurried)
        with self._lock:
            if self._listing_callbacks and zone is None:
                self._shown.record(survey, sequence)
        self._deliver(self._store(readings))
        return survey

    def final_snapshot(
        self, snapshot: Snapshot, holder: Snapshot | None, *, creating: bool
    ) -> Answer:
        """The last snapshot of a resource that a read did not find; None if it may still exist.

        `holder` is the resource that has the name now. `creating` means that the create may still
        be running.
        """
        last = self._explain_absence(snapshot, holder, creating)
        if isinstance(last, Snapshot):
            last = self._drivers(last.ref.driver).with_idle_end(last)
            self._on_seen([last])
        return last

    def _explain_absence(
        self, snapshot: Snapshot, holder: Snapshot | None, creating: bool
    ) -> Answer:
        ref, uid, google_id = snapshot.ref, snapshot.uid, snapshot.google_id
        driver, last = self._drivers(ref.driver), deleted_snapshot(snapshot)
        hold_seconds = HOLD_SECONDS
        try:
            if time := driver.preempted_at(snapshot):  # A preempted VM leaves nothing behind.
                return replace(last, state="PREEMPTED", phase=Phase.LOST, changed_time=time)
            if snapshot.create_time and is_newer_resource(holder, snapshot.create_time.timestamp()):
                return last
            if creating:  # A create that fails late also leaves nothing behind.
                outcome = driver.outcome(ref, None, "create")
                if cause := create_error(outcome):
                    return replace(last, error=cause)
                if not outcome.done:
                    hold_seconds = DOUBT_SECONDS
        except CloudError as error:
            return error
        except TpukitError:
            pass  # The caller may not read operations, so decide by the time missing.
        expected = hold_seconds == HOLD_SECONDS and self.absences.is_expected(ref, uid)
        is_gone = expected or self.absences.missing_for(ref, uid, google_id, hold_seconds)
        return last if is_gone else None

    def follow(self, follower: Follower) -> None:
        with self._lock:
            self._followers.add(follower)

    def watch(self, follower: Follower, on: bool = True) -> None:
        """Start or stop polling a follower's resource in the background."""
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

    def close(self) -> None:
        with self._lock:
            self._watched.clear()
            self._listing_callbacks.clear()
            self._wake_or_start()

    def _for_each(self, work: Callable[[str], T], drivers: Sequence[str]) -> list[T]:
        for driver in drivers:
            self._drivers(driver)  # Threads that import Google's packages at once can fail.
        return overlap(self._clock, work, drivers)

    def _reusable(
        self, readings: Mapping[Ref, Reading], refs: Iterable[Ref], since: float
    ) -> dict[Ref, Reading]:
        with self._lock:
            return {
                ref: reading
                for ref in refs
                if (reading := readings.get(ref))
                and since <= reading.time <= self._clock.monotonic()
                and reading.sequence > self._changed_at.get(ref, -1)
                # Never reuse a refusal: the user may have fixed its cause since.
                and isinstance(reading.answer, Snapshot | CloudError | None)
                and not isinstance(reading.answer, OutOfTimeError)
            }

    @contextlib.contextmanager
    def _turn(self, request: object) -> Iterator[None]:
        """Wait while another thread makes the same request, but not past the deadline."""
        with self._lock:
            lock = self._turns.setdefault(request, new_lock())
        is_held = lock.acquire(timeout=min(seconds_left(), threading.TIMEOUT_MAX))
        try:
            yield
        finally:
            if is_held:
                lock.release()

    def _fetch(
        self, driver: str, asked: Sequence[Ref], since: float
    ) -> tuple[dict[Ref, Reading], dict[Ref, Reading]]:
        """Returns the readings that were there already, and the new ones."""
        known, fresh = self._reusable(self._readings, asked, since), dict[Ref, Reading]()
        with self._lock:
            wanted = {ref for ref in self._wanted_until if ref.driver == driver} | set(asked)
        if len(wanted) > 1 and len(known) < len(asked):
            zones = {ref.zone for ref in wanted}
            zone = zones.pop() if len(zones) == 1 else None
            with self._turn((driver, zone)):
                known = self._reusable(self._readings, asked, since)
                if len(known | self._reusable(self._unlisted, asked, since)) < len(asked):
                    known, fresh = {}, self._list_wanted(driver, zone, wanted)

        def get(ref: Ref) -> None:
            with self._turn(ref):
                shared = self._reusable(self._readings, [ref], since)
                # An older reading cannot answer for a resource that the new listing lacks.
                if shared and shared[ref].sequence > self._unlisted.get(ref, _NEVER).sequence:
                    known.update(shared)
                else:
                    fresh.update(self._store({ref: self._get(ref)}))

        # A listing can lag, so a resource that it lacks is read by name.
        overlap(self._clock, get, [ref for ref in asked if ref not in known and ref not in fresh])
        return known, fresh

    def _list_wanted(self, driver: str, zone: str | None, wanted: set[Ref]) -> dict[Ref, Reading]:
        sequence, time = next(self._sequence), self._clock.monotonic()
        survey, readings = self._list([driver], zone)
        listing = survey[driver]
        for ref in wanted - readings.keys():
            if isinstance(listing, CloudError):
                readings[ref] = Reading(listing, sequence, time)
            elif isinstance(listing, Listing) and ref.zone in listing.unreachable:
                error = CloudError(f"{ref.zone} did not answer.", transient=True)
                readings[ref] = Reading(error, sequence, time)
        with self._lock:
            unlisted = (wanted - readings.keys()) & self._wanted_until.keys()
            self._unlisted.update(dict.fromkeys(unlisted, Reading(None, sequence, time)))
        return self._store(readings)

    def _get(self, ref: Ref) -> Reading:
        sequence, time = next(self._sequence), self._clock.monotonic()
        try:
            return Reading(self._drivers(ref.driver).observe(ref), sequence, time)
        except TpukitError as error:
            return Reading(error, sequence, time)

    def _list(
        self, drivers: Sequence[str], zone: str | None, hurried: Collection[str] = ()
    ) -> tuple[Survey, dict[Ref, Reading]]:
        sequence, time = next(self._sequence), self._clock.monotonic()
        survey: dict[str, Listing | TpukitError] = {}

        listings_here = object()

        def listed(driver: str) -> Listing | TpukitError:
            with self._turn((driver, listings_here)):  # Two drivers can need the same listing.
                if driver not in survey:
                    before = request_seconds.set(
                        _HURRIED_SECONDS if driver in hurried else math.inf
                    )
                    try:
                        survey[driver] = self._drivers(driver).survey(zone, listing_of)
                    except TpukitError as error:
                        survey[driver] = error
                    finally:
                        request_seconds.reset(before)
                return survey[driver]

        def listing_of(driver: str) -> Listing:
            if isinstance(listing := listed(driver), TpukitError):
                raise listing
            return listing

        asked = dict(zip(drivers, self._for_each(listed, drivers), strict=True))
        readings = {each.ref: Reading(each, sequence, time) for each in snapshots_in(asked)}
        return asked | survey, readings

    def _store(self, readings: dict[Ref, Reading]) -> dict[Ref, Reading]:
        found = [each.answer for each in readings.values() if isinstance(each.answer, Snapshot)]
        for snapshot in found:
            self.absences.record_present(snapshot)
        self._on_seen(found)
        with self._lock:
            for ref in readings.keys() & self._wanted_until.keys():
                known = self._readings.get(ref)
                if known is None or known.sequence < readings[ref].sequence:
                    self._readings[ref] = readings[ref]
        return readings

    def _all_followers(self) -> list[Follower]:
        with self._lock:
            return list(self._followers)

    def _deliver(self, readings: Mapping[Ref, Reading]) -> None:
        for follower in self._all_followers() if readings else ():
            if reading := readings.get(follower.snapshot.ref):
                follower.receive(reading)

    def _wake_or_start(self) -> None:
        if not (self._watched or self._listing_callbacks):
            self._wake.set()
        elif self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="tpukit-poller", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        paces, polled = {FAST}, dict[float, float]()
        while True:
            self._clock.wait(self._wake, min(map(self.until_tick, paces)))
            with self._lock:
                self._wake.clear()
                if not self._listing_callbacks:
                    self._shown.clear()
                    if not self._watched:
                        self._thread = None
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
        listed: set[Ref] = set()
        if drivers and SLOW in due:
            with self._lock:
                self._shown.clear()
            survey = self.survey(drivers)
            listed = {snapshot.ref for snapshot in snapshots_in(survey)}
            _tell(callbacks, survey)
        for pace in due:
            refs = {each.ref for each in watched if _pace_of(each) == pace}
            self.read(list(refs - listed), pace)
        with self._lock:
            changed = self._shown.take_in(self._readings)
        if changed:
            _tell(callbacks, changed)


def _pace_of(snapshot: Snapshot) -> float:
    return {Phase.DELETING: FAST, Phase.PROVISIONING: STEADY}.get(snapshot.phase, SLOW)


def _tell(callbacks: Iterable[Callable[[Survey], None]], survey: Survey) -> None:
    for callback in callbacks:
        try:
            callback(survey)
        except Exception:
            _log.exception("A watcher failed; polling continues")
