"""Reads resources from Google. A session's waiters, handles and dashboards share one poller."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tpukit._clock import Clock
from tpukit._lifecycle import absence
from tpukit._lifecycle.absence import DOUBT_SECONDS, HOLD_SECONDS, create_error, is_newer_resource
from tpukit._lifecycle.background import Background
from tpukit._lifecycle.callbacks import Callbacks
from tpukit._lifecycle.driver import Driver
from tpukit._lifecycle.readings import (
    FAST,
    SLOW,
    STEADY,
    Answer,
    Follower,
    Place,
    Reading,
    Survey,
    snapshots_in,
)
from tpukit._locks import new_lock
from tpukit._model.snapshots import DELETED, Listing, Phase, Ref, Snapshot
from tpukit._overlap import (
    OutOfTimeError,
    held_in_time,
    in_time,
    overlap,
    request_seconds,
    seconds_left,
)
from tpukit.errors import CloudError, TpukitError

_HURRIED_SECONDS = 10
# One zone can hold up a listing of all zones. Each zone is then read on its own for a while.
_SILENT_LISTING_SECONDS = 3
_APART_SECONDS = 300

__all__ = ["FAST", "SLOW", "STEADY", "Answer", "Poller", "Reading", "Survey", "deleted_snapshot"]

_Readings = dict[Ref, Reading]
_NEVER = Reading(None, -1, 0)


def deleted_snapshot(snapshot: Snapshot) -> Snapshot:
    """The snapshot of the same resource after its deletion."""
    cleared: dict[str, Any] = {"health": None, "hosts": (), "enforcer": None, "maintenance": None}
    return replace(snapshot, state=DELETED, phase=Phase.GONE, changed_time=None, **cleared)


class Poller:
    """Waiters wake on the same tick and share one read: a get for one resource, else a listing.

    Waiters poll from their own threads. `background` polls what is only watched.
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
        self._unlisted: _Readings = {}
        self._readings: _Readings = {}
        self._wanted_until: dict[Ref, float] = {}
        self._changed_at: dict[Ref, int] = {}
        self._followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._apart_until: dict[str, float] = {}
        self.background = Background(self, clock)

    @property
    def reads_several(self) -> bool:
        """Whether several resources are being waited for or watched."""
        return len(self._wanted_until) > 1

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
        known, fresh = self._fetch(refs, now - now % interval)
        self._deliver(fresh)
        readings = known | fresh
        return {ref: readings[ref].answer for ref in refs}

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
        if zone is None:
            self.background.record(survey, sequence)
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

    def place_of(self, ref: Ref) -> Place:
        """The resources of one place are read together."""
        return ref.driver, ref.zone if self._is_apart(ref.driver) else None

    def latest(self) -> _Readings:
        """The last reading of each resource that is being read."""
        with self._lock:
            return dict(self._readings)

    def _load(self, drivers: Iterable[str]) -> None:
        for driver in drivers:
            self._drivers(driver)  # Threads that import Google's packages at once can fail.

    def _reusable(
        self, readings: Mapping[Ref, Reading], refs: Iterable[Ref], since: float
    ) -> _Readings:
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

    def _turn(self, request: object) -> contextlib.AbstractContextManager[None]:
        """Wait while another thread makes the same request, but not past the deadline."""
        with self._lock:
            return held_in_time(self._turns.setdefault(request, new_lock()))

    def _fetch(self, refs: Sequence[Ref], since: float) -> tuple[_Readings, _Readings]:
        """Returns the readings that were there already, and the new ones."""
        places: dict[Place, list[Ref]] = {}
        for ref in dict.fromkeys(refs):
            places.setdefault(self.place_of(ref), []).append(ref)
        self._load(driver for driver, _ in places)
        known, fresh = _Readings(), _Readings()
        for old, new in overlap(self._clock, lambda e: self._fetch_in(*e, since), places.items()):
            known |= old
            fresh |= new
        return known, fresh

    def _fetch_in(
        self, place: Place, asked: Sequence[Ref], since: float
    ) -> tuple[_Readings, _Readings]:
        known, fresh = self._reusable(self._readings, asked, since), _Readings()
        driver, zone = place
        with self._lock:
            wanted = {
                r for r in self._wanted_until if r.driver == driver and zone in (None, r.zone)
            }
        wanted.update(asked)
        if len(wanted) > 1 and len(known) < len(asked):
            zones = {ref.zone for ref in wanted}
            zone = zones.pop() if len(zones) == 1 else None
            with self._turn((driver, zone)):
                known = self._reusable(self._readings, asked, since)
                if len(known | self._reusable(self._unlisted, asked, since)) < len(asked):
                    known, fresh = {}, self._list_wanted(driver, zone, wanted)
            if zone is None and not fresh and self._is_apart(driver):
                return self._fetch(asked, since)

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

    def _list_wanted(self, driver: str, zone: str | None, wanted: set[Ref]) -> _Readings:
        sequence, time = next(self._sequence), self._clock.monotonic()
        survey, readings = self._list([driver], zone) if zone else self._list_unless_silent(driver)
        if (listing := survey.get(driver)) is None:
            return {}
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

    def _list_unless_silent(self, driver: str) -> tuple[Survey, _Readings]:
        """List all zones. If that hangs, it gives nothing, and the zones are read apart."""
        clock, work = self._clock, functools.partial(self._list, [driver], None)
        if not self._is_apart(driver):
            with contextlib.suppress(OutOfTimeError):
                return in_time(clock, work, silence=_SILENT_LISTING_SECONDS)
            if seconds_left():
                self._apart_until[driver] = clock.monotonic() + _APART_SECONDS
        return {}, {}

    def _is_apart(self, driver: str) -> bool:
        return self._clock.monotonic() < self._apart_until.get(driver, -math.inf)

    def _get(self, ref: Ref) -> Reading:
        sequence, time = next(self._sequence), self._clock.monotonic()
        try:
            return Reading(self._drivers(ref.driver).observe(ref), sequence, time)
        except TpukitError as error:
            return Reading(error, sequence, time)

    def _list(
        self, drivers: Sequence[str], zone: str | None, hurried: Collection[str] = ()
    ) -> tuple[Survey, _Readings]:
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

        self._load(drivers)
        asked = dict(zip(drivers, overlap(self._clock, listed, drivers), strict=True))
        readings = {each.ref: Reading(each, sequence, time) for each in snapshots_in(asked)}
        return asked | survey, readings

    def _store(self, readings: _Readings) -> _Readings:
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
