"""``fleet()`` and ``reap()``: a project's resources as rows, and the caller's leftovers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tpukit._core import defaults, registry, supervisors
from tpukit._core.backend import Backend
from tpukit._lifecycle import reaping
from tpukit._lifecycle.poller import Survey
from tpukit._lifecycle.reaping import Leftover
from tpukit._lifecycle.teardown import tear_down
from tpukit._model import cost, labels, lives, rules
from tpukit._model.durations import moment
from tpukit._model.notices import warn
from tpukit._model.snapshots import Listing, Phase, Snapshot
from tpukit._render import frames
from tpukit.errors import ApiDisabledError, CloudError, PermissionDeniedError, TpukitError

if TYPE_CHECKING:
    import pandas as pd


TEXT_COLUMNS = ("name", "kind", "zone", "type", "tier", "state", "health", "owner")
COLUMNS = {
    **dict.fromkeys(TEXT_COLUMNS, frames.TEXT),
    "hosts": frames.COUNT,
    "create_time": frames.TIME,
    "age": frames.DURATION,
    "expires_at": frames.TIME,
    "time_left": frames.DURATION,
    "cost_per_hour": frames.NUMBER,
    "cost_so_far": frames.NUMBER,
    "cost_is_upper_bound": frames.FLAG,
}
_MINOR_COLUMNS = ("kind", "hosts", "create_time", "age", "expires_at", "cost_is_upper_bound")
_FORMATS: frames.Formats = {
    "cost_per_hour": lambda row: cost.dollars(row["cost_per_hour"]),
    "cost_so_far": lambda row: cost.bounded(
        row["cost_so_far"], row.get("cost_is_upper_bound", False)
    ),
}
_REAP_COLUMNS = {
    **dict.fromkeys(("name", "kind", "zone", "type", "state", "reason"), frames.TEXT),
    "deleted": frames.FLAG,
}
_OTHER_APIS = "Compute Engine or GKE"
_NOT_BILLING = (Phase.WAITING, Phase.STOPPED, Phase.LOST, Phase.FAILED, Phase.ENDED, Phase.GONE)


def gather(survey: Survey) -> tuple[list[Snapshot], list[str]]:
    """The listed resources without their parts, and the zones that did not answer."""
    listings = [each for each in survey.values() if isinstance(each, Listing)]
    silent = {zone for each in listings for zone in each.unreachable}
    for driver, failure in survey.items():
        # Few projects enable every API, and the caller has created nothing in a denied one.
        is_denied = isinstance(failure, ApiDisabledError | PermissionDeniedError)
        is_essential = driver in registry.kind_of(driver).essential
        if isinstance(failure, CloudError) and listings and not is_essential:
            silent.add(_OTHER_APIS)
        elif isinstance(failure, TpukitError) and not (is_denied and listings):
            raise failure
    snapshots = {snapshot.ref: snapshot for each in listings for snapshot in each.snapshots}
    wholes = [snapshot for snapshot in snapshots.values() if snapshot.part_of not in snapshots]
    return sorted(wholes, key=lambda each: (each.ref.name, each.ref.zone)), sorted(silent)


def quick_survey(
    backend: Backend,
    drivers: Sequence[str],
    is_enough: Callable[[Listing], bool] = lambda _: True,
) -> Survey:
    """Wait only briefly for the APIs that are not essential, if another's listing `is_enough`.

    Not for deciding what to create or delete.
    """
    poller, essential = backend.context.poller, registry.kind_of(drivers[0]).essential
    hurried = [driver for driver in drivers if essential and driver not in essential]
    survey = poller.survey(drivers, hurried=hurried)
    failed = {driver for driver, answer in survey.items() if isinstance(answer, CloudError)}
    listings = (each for each in survey.values() if isinstance(each, Listing))
    if failed and failed <= set(hurried) and not any(map(is_enough, listings)):
        return poller.survey(drivers)
    return survey


def list_all(backend: Backend, drivers: Sequence[str], *, quick: bool = False) -> list[Snapshot]:
    """List those drivers' resources, and warn of what is missing from the list."""
    defaults.require_running(backend)
    survey = quick_survey(backend, drivers) if quick else backend.context.poller.survey(drivers)
    snapshots, silent = gather(survey)
    for kind in registry.kinds().values():
        for driver, what in kind.essential.items():
            if isinstance(denied := survey.get(driver), PermissionDeniedError):
                warn(f"{what} are missing from this list. {denied}")
    if silent:
        warn(f"{', '.join(silent)} did not answer, so what is there is missing from this list.")
    return snapshots


def fleet_rows(backend: Backend, snapshots: Sequence[Snapshot]) -> list[dict[str, Any]]:
    prices, now = backend.profile.prices, backend.clock.now()
    rows = []
    for each in snapshots:
        spent = cost.cost_so_far(each, now, prices, backend.context.pauses.until(each, now))
        age = each.create_time and timedelta(seconds=round(now - each.create_time.timestamp()))
        left = None if each.expires is None else max(round(each.expires - now), 0)
        rows.append(
            {
                "name": each.ref.name,
                "kind": each.ref.driver,
                "zone": each.ref.zone,
                "type": each.type,
                "tier": each.tier,
                "state": each.state,
                "health": each.health,
                "owner": backend.owner_of(each),
                "hosts": len(each.hosts),
                "create_time": each.create_time,
                "age": age,
                "expires_at": None if each.expires is None else moment(each.expires),
                "time_left": None if left is None else timedelta(seconds=left),
                "cost_per_hour": 0.0 if each.phase in _NOT_BILLING else spent.per_hour,
                "cost_so_far": spent.total,
                "cost_is_upper_bound": spent.is_upper_bound,
            }
        )
    return rows


def listed_rows(backend: Backend, kind: str) -> list[dict[str, Any]]:
    snapshots = list_all(backend, registry.drivers(kind), quick=True)
    waiting = supervisors.waiting(backend, kind, snapshots)
    return fleet_rows(backend, snapshots) + [supervisors.fleet_row(backend, e) for e in waiting]


def fleet_frame(backend: Backend, kind: str) -> pd.DataFrame:
    return frames.frame(listed_rows(backend, kind), COLUMNS, _MINOR_COLUMNS, _FORMATS)


def leftovers(backend: Backend) -> list[Leftover]:
    drivers = registry.all_drivers()
    context, snapshots = backend.context, list_all(backend, drivers)
    snapshots += reaping.close_stale_rows(context, snapshots, drivers)
    found = reaping.find_leftovers(context, snapshots, backend.owner_label)
    if former := backend.connection.former_account:
        older = reaping.find_leftovers(context, snapshots, labels.owner_label(former))
        found += [each for each in older if each not in found]
    return found


def remove(backend: Backend, found: Sequence[Leftover]) -> bool:
    """Delete the leftovers. Returns whether all are confirmed to be gone."""
    for row in (each.row for each in found if each.reason == reaping.LOST_ITS_RACE):
        backend.context.history.decide(row.ref, row.uid, lives.LOST_RACE, lives.RACE_WAS_LOST)
    with backend.progress() as report:
        notices = tear_down(backend.context, [each.row for each in found], report)
    for notice in notices:
        warn(notice)
    return not notices


def reap_frame(backend: Backend, dry_run: bool) -> pd.DataFrame:
    delete = not rules.flag(dry_run, "dry_run")
    found = leftovers(backend)
    if delete:
        remove(backend, found)
    pending = {row.uid for row in backend.context.ledger.rows()} if delete else set()
    rows = [
        {
            **each.snapshot.ref._asdict(),
            "kind": each.snapshot.ref.driver,
            "type": each.snapshot.type,
            "state": each.snapshot.state,
            "reason": each.reason,
            "deleted": delete and each.row.uid not in pending,
        }
        for each in found
    ]
    return frames.frame(rows, _REAP_COLUMNS)
