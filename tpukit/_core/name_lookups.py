"""Looks for a name in several zones at once, with as few reads as it safely can.

A look by name costs a read for each API and zone. One listing of all zones costs the same as one
zone, and shows where such a look is needless.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tpukit._core import attaching
from tpukit._core.backend import Backend
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.poller import Poller, Survey
from tpukit._locks import new_lock
from tpukit._model.snapshots import Listing, Snapshot
from tpukit._overlap import (
    AT_ONCE,
    Call,
    deadline,
    no_deadline,
    seconds_left,
    wait_for,
    wait_for_most,
    wait_for_stragglers,
)
from tpukit._render.progress import say
from tpukit.errors import ApiDisabledError, CloudError, TpukitError, ZoneUnavailableError

# After this long without a listing, each zone is asked by name.
_LISTING_SECONDS = 1.5
# How long a zone may keep the create waiting, once another zone has answered. Its look goes on.
_STRAGGLER_SECONDS = 1

Look = Call[Snapshot | None]


@dataclass
class _Shared:
    """A session's look-ups that are under way, and the listings that they share."""

    lookups: int = 0
    listings: dict[tuple[str, ...], Call[Survey]] = field(default_factory=dict)


_shared: weakref.WeakKeyDictionary[Poller, _Shared] = weakref.WeakKeyDictionary()
_lock = new_lock()


def with_name(
    backend: Backend,
    drivers: Sequence[str],
    zones: Sequence[str],
    name: str,
    seen_in: Collection[str],
) -> tuple[list[Snapshot], list[Look]]:
    """The resources of that name in those zones, and the looks that slow zones have yet to answer.

    Waits for the zones of `seen_in`, and for those in which a listing or the ledger has the name.
    A resource that the ledger knows to be leaving cannot be attached to, so it is not waited for.
    """
    context = backend.context
    rows = [row for row in context.ledger.rows() if row.name == name]
    known = {row.zone for row in rows if not context.is_leaving(row)}.union(seen_in)
    with _lock:
        shared = _shared.setdefault(context.poller, _Shared())
        shared.lookups += 1
        is_worth_listing = len(drivers) > 1 and (len(zones) > 1 or shared.lookups > 1)
    try:
        unsure = set(zones)
        if is_worth_listing and (listings := _listings(context, shared, tuple(drivers))):
            named = (s for each in listings for s in each.snapshots if s.ref.name == name)
            listed = {snapshot.ref.zone for snapshot in named}
            unsure = known.union(listed, *(each.unreachable for each in listings))
            unsure.update(row.zone for row in rows)
        else:
            listed = set()
        looks = _look_in(backend, drivers, zones, name, unsure, known | listed)
    finally:
        with _lock:
            shared.lookups -= 1
    found, late = [], []
    for zone, call in looks.items():
        try:
            if not call.done:
                late.append(call)
                raise CloudError(f"{zone} did not answer.", hint="Try again.", transient=True)
            if snapshot := call.result():
                found.append(snapshot)
        except CloudError:
            if zone in known or not seconds_left():
                raise
            if call in late:
                say(f"{zone} is slow to say whether {name} exists there, so tpukit goes on.")
            else:
                say(f"{zone} did not answer, so tpukit cannot tell whether {name} exists there.")
    return found, late


def look(backend: Backend, drivers: Sequence[str], zone: str, name: str) -> Snapshot | None:
    """Also returns None if only that zone refuses. The create then reports each zone's refusal."""
    try:
        return attaching.look(backend, drivers, zone, name, is_likely_free=True)
    except ZoneUnavailableError:
        return None
    except TpukitError as error:
        is_refusal = error.google_message and not isinstance(error, CloudError)
        rows = backend.context.ledger.rows()
        # If the resource does exist, continuing would create a second one.
        if error.ends_search or not is_refusal or (name, zone) in [(r.name, r.zone) for r in rows]:
            raise
        return None


def _listings(context: Context, shared: _Shared, drivers: tuple[str, ...]) -> list[Listing]:
    """Each driver's listing of all zones. Empty if one is slow, or fails in a way that may hide."""

    def survey() -> Survey:
        with deadline(context.clock, _LISTING_SECONDS):
            return context.poller.survey(drivers)

    for driver in drivers:
        context.drivers(driver)  # Loading it is no part of the listing's time.
    with _lock, no_deadline():
        call = shared.listings.get(drivers)
        own = Call(context.clock, survey)
        if call is None or call.done or call.orphaned:
            call = shared.listings[drivers] = own
    if call is own:
        call.begin()
    if not wait_for([call], _LISTING_SECONDS):
        return []
    with _lock:
        if shared.listings.get(drivers) is call:
            del shared.listings[drivers]
    answers = call.result().values()
    if all(isinstance(each, Listing | ApiDisabledError) for each in answers):
        return [each for each in answers if isinstance(each, Listing)]
    return []


def _look_in(
    backend: Backend,
    drivers: Sequence[str],
    zones: Sequence[str],
    name: str,
    unsure: Collection[str],
    likely: Collection[str],
) -> dict[str, Look]:
    """Look in the `unsure` zones. One that is not `likely` to have it may be left unanswered."""
    clock, looks = backend.context.clock, dict[str, Look]()
    try:
        for zone in (each for each in zones if each in unsure):
            running = [call for call in looks.values() if not call.done]
            if len(running) * len(drivers) >= AT_ONCE:
                wait_for(running, _STRAGGLER_SECONDS)
            work = functools.partial(look, backend, drivers, zone, name)
            looks[zone] = Call(clock, work).begin()
        has_no_answer = len(looks) == len(zones)  # Otherwise the listing spoke for some zones.
        wait = wait_for_most if has_no_answer else wait_for_stragglers
        wait(looks.values(), _STRAGGLER_SECONDS)
        wait_for([call for zone, call in looks.items() if zone in likely], seconds_left())
    except BaseException:
        for call in looks.values():
            call.stop()
        raise
    return looks
