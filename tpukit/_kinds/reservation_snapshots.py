"""Reservations and bookings, from both APIs, as snapshots."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tpukit._catalog.generations import generations
from tpukit._cloud.connection import Json
from tpukit._model import labels
from tpukit._model.durations import parse_moment
from tpukit._model.instance_fields import short
from tpukit._model.marks import unmarked
from tpukit._model.reservation import VM_FAMILIES
from tpukit._model.snapshots import Phase, Ref, ReservationSnapshot

_PHASES = {
    "CREATING": Phase.PROVISIONING,
    "READY": Phase.READY,
    "DELETING": Phase.DELETING,
    "INVALID": Phase.FAILED,
}
# Of a booking and of the TPU API's reservations. In any other state the capacity is yet to come.
_BOOKED_PHASES = {
    "ACTIVE": Phase.READY,
    "FULFILLED": Phase.READY,
    "PROVISIONING": Phase.PROVISIONING,
    "DECLINED": Phase.FAILED,
    "FAILED": Phase.FAILED,
    "FAILED_PARTIALLY_FULFILLED": Phase.FAILED,
    "CANCELLED": Phase.ENDED,
    "DEPROVISIONING": Phase.ENDED,
    "EXPIRED": Phase.ENDED,
}


def reservation_snapshot(reservation: Json) -> ReservationSnapshot:
    state = str(reservation.get("status", "UNKNOWN"))
    specific, chips = (reservation.get(f"{k}Reservation", {}) for k in ("specific", "aggregate"))
    text, marks = unmarked(reservation.get("description"))
    created = parse_moment(reservation.get("creationTimestamp"))
    end, ttl = parse_moment(reservation.get("deleteAtTime")), labels.seconds(marks, labels.TTL)
    if end:
        marks[labels.EXPIRES] = str(math.ceil(end.timestamp()))
    elif created and ttl:
        marks[labels.EXPIRES] = str(math.ceil(created.timestamp() + ttl))
    commitments = [reservation.get("commitment"), *reservation.get("linkedCommitments", ())]
    return ReservationSnapshot(
        ref=Ref("reservation", short(reservation["zone"]), reservation["name"]),
        state=state,
        phase=_PHASES.get(state, Phase.BUSY),
        google_id=str(reservation.get("id", "")),
        type=_generation(chips) or short(specific.get("instanceProperties", {}).get("machineType")),
        tier="reserved",
        labels=marks,
        description=text,
        create_time=created,
        health=reservation.get("resourceStatus", {}).get("healthInfo", {}).get("healthStatus"),
        enforcer="google" if end or "deleteAfterDuration" in reservation else None,
        count=_chips(chips.get("reservedResources", ())) or int(specific.get("count", 0)),
        in_use=_chips(chips.get("inUseResources", ())) or int(specific.get("inUseCount", 0)),
        unit="chips" if chips else "VMs",
        specific_only=reservation.get("specificReservationRequired", False),
        commitment=next(filter(None, commitments), None),
        start_time=created,
        end_time=end,
        raw=reservation,
    )


def booking_snapshot(booking: Json) -> ReservationSnapshot:
    state = str(booking.get("status", {}).get("procurementStatus", "UNKNOWN"))
    specific, chips = (
        booking.get("specificSkuProperties", {}),
        booking.get("aggregateReservation", {}),
    )
    text, marks = unmarked(booking.get("description"))
    zone, window = short(booking["zone"]), booking.get("timeWindow", {})
    delivered = booking.get("reservationName")
    return ReservationSnapshot(
        ref=Ref("booking", zone, booking["name"]),
        state=state,
        phase=_BOOKED_PHASES.get(state, Phase.WAITING),
        google_id=str(booking.get("id", "")),
        type=_generation(chips) or short(specific.get("instanceProperties", {}).get("machineType")),
        tier="reserved",
        labels=marks,
        description=text,
        create_time=parse_moment(booking.get("creationTimestamp")),
        enforcer="google" if booking.get("autoDeleteAutoCreatedReservations") else None,
        part_of=Ref("reservation", zone, delivered) if delivered else None,
        count=_chips(chips.get("reservedResources", ())) or int(specific.get("totalCount", 0)),
        unit="chips" if chips else "VMs",
        specific_only=booking.get("specificReservationRequired", False),
        start_time=parse_moment(window.get("startTime")),
        end_time=parse_moment(window.get("endTime")),
        raw=booking,
    )


def tpu_api_snapshot(reservation: Json) -> ReservationSnapshot:
    state, standard = str(reservation.get("state", "UNKNOWN")), reservation.get("standard", {})
    *_, zone, _, name = reservation["name"].split("/")
    kind, interval = standard.get("resourceType", ""), standard.get("interval", {})
    spellings = {s: g.name for g in generations().values() for s in (g.name, g.prefix, *g.aliases)}
    return ReservationSnapshot(
        ref=Ref("tpu-reservation", zone, name),
        state=state,
        phase=_BOOKED_PHASES.get(state, Phase.WAITING),
        google_id=reservation["name"],
        type=spellings.get(kind.lower().replace("_", ""), kind),
        tier="reserved",
        # Where Compute Engine lists it too, that is the same capacity.
        part_of=Ref("reservation", zone, name),
        count=int(standard.get("size", 0)),
        in_use=int(standard.get("usage", {}).get("total", 0)),
        unit="cores" if standard.get("capacityUnits") == "CORES" else "chips",
        start_time=parse_moment(interval.get("startTime")),
        end_time=parse_moment(interval.get("endTime")),
        raw=reservation,
    )


def _generation(aggregate: Json) -> str:
    family = aggregate.get("vmFamily", "")
    return next((name for name, each in VM_FAMILIES.items() if each == family), str(family))


def _chips(resources: Iterable[Json]) -> int:
    return sum(each.get("accelerator", {}).get("acceleratorCount", 0) for each in resources)
