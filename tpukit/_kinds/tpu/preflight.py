"""What is read before a TPU's create: its network, its reservation, who enforces its ttl."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from tpukit import errors
from tpukit._catalog.zones import region_of
from tpukit._cloud import tpu_alpha
from tpukit._cloud.compute import BOOKINGS, RESERVATIONS, ComputeApi, relative
from tpukit._cloud.connection import Connection, Json
from tpukit._cloud.refusals import ACCESS_ERRORS
from tpukit._kinds._shared.machine_types import tpu_machine_type
from tpukit._kinds._shared.reserved import Reserved, is_calendar
from tpukit._kinds._shared.vm_fields import Network, short
from tpukit._kinds.tpu.description import TpuDescription
from tpukit._kinds.tpu.ttl_checks import ttl_finding
from tpukit._locks import delaying_forks
from tpukit._model.findings import Finding
from tpukit._model.orders import Order
from tpukit.errors import TpukitError

# Most creates need neither reservations nor findings, so those modules load on first use.
if TYPE_CHECKING:
    from tpukit._kinds._shared.reservations import ReservationSnapshot


def network_and_ttl_findings(
    connection: Connection, tpu: TpuDescription, zone: str, by_google: str | None
) -> Iterator[Finding]:
    """The ttl's finding comes last. `by_google` is its text if Google itself ends the TPU."""
    with delaying_forks():
        from tpukit._kinds._shared.network_checks import network_findings, no_ttl_finding

    deletes_itself, account = bool(tpu.ttl) and not by_google, tpu.service_account
    calls_api = deletes_itself or bool(tpu.idle_timeout)
    yield from network_findings(
        connection, tpu.network, tpu.software, zone, calls_api, tpu.tags, account
    )
    service = "compute" if tpu.route == "compute" else "tpu"
    if tpu.idle_timeout:
        yield ttl_finding(connection, account, tpu.scopes, service, limit="idle timeout")
    if deletes_itself:
        yield ttl_finding(connection, account, tpu.scopes, service)
    else:
        yield Finding("ttl", "passed", by_google) if by_google else no_ttl_finding("TPU")


def with_whole_network(connection: Connection, order: Order) -> Order:
    """Add the missing network or subnetwork. If the caller may not read it, Google decides."""
    tpu, region = TpuDescription.of(order.description), region_of(order.ref.zone)
    network = _for_region(connection, tpu.network, region)
    if network.subnetwork and not network.name and tpu.route == "tpu-api":
        # Compute Engine infers the network, where the TPU API would take "default".
        subnet = _read(connection, f"regions/{region}/subnetworks", network.subnetwork)
        if link := subnet.get("network"):
            network = replace(network, name=relative(link))
    elif network.name not in (None, "default") and not network.subnetwork:
        # Google picks a subnetwork only in an automatic network.
        found = _read(connection, "global/networks", str(network.name))
        here = [link for link in found.get("subnetworks", ()) if f"/regions/{region}/" in link]
        if len(here) == 1 and not found.get("autoCreateSubnetworks"):
            network = replace(network, subnetwork=relative(here[0]))
    return replace(order, description=replace(tpu, network=network))


def _for_region(connection: Connection, network: Network, region: str) -> Network:
    """Outside its region, replace an inherited subnetwork with the network that it is in."""
    subnetwork, home = str(network.subnetwork), network.meant_for
    if not home or home == (region,):
        return network
    if region in home and _read(connection, f"regions/{region}/subnetworks", subnetwork):
        return network
    if network.name:
        return replace(network, subnetwork=None)
    for each in home:
        if link := _read(connection, f"regions/{each}/subnetworks", subnetwork).get("network"):
            return replace(network, name=relative(link), subnetwork=None)
    raise errors.InvalidSpecError(
        f"Subnetwork {subnetwork} is not in {region}, and its network cannot be read.",
        hint="Name the network too, as in network(name, subnetwork).",
    )


def _read(connection: Connection, collection: str, name: str) -> Json:
    own = f"projects/{connection.project}/{collection}/{short(name)}"
    try:
        return ComputeApi(connection).read(name if "projects/" in name else own) or {}
    except errors.CloudError:
        raise
    except TpukitError:
        return {}


def require_tpu_fit(connection: Connection, order: Order) -> ReservationSnapshot | None:
    """Raise if the TPU does not fit its reservation, by either route."""
    tpu, zone = TpuDescription.of(order.description), order.ref.zone
    reserved, accelerator = tpu.reserved, tpu.accelerator
    if reserved is None or accelerator.generation is None:
        return None
    with delaying_forks():
        from tpukit._kinds._shared import reservations

    if tpu.route == "compute":
        machine, hosts = tpu_machine_type(accelerator), accelerator.hosts or 1
        several = len(tpu.zones) > 1
        return reservations.require_fit(
            connection, reserved, zone, machine_type=machine, count=hosts, failover=several
        )
    try:  # The TPU API's listing is in alpha, so absence from it proves nothing.
        found = _read_for_tpu_api(connection, reserved, zone)
    except (*ACCESS_ERRORS, errors.NotFoundError, errors.InvalidSpecError):
        return None
    if found:
        chips = (accelerator.chips or 0) * tpu.slices
        mismatches = reservations.chip_mismatches(found, accelerator.generation.name, chips)
        reservations.refuse_mismatches(found, mismatches)
    return found


def may_be_booked(
    connection: Connection, reserved: Reserved, zone: str, found: ReservationSnapshot | None
) -> bool:
    """Whether the reservation may be a calendar booking. `found` is from `require_tpu_fit`."""
    place = f"projects/{reserved.project or connection.project}/zones/{zone}"
    try:
        if is_calendar(ComputeApi(connection).read(f"{place}/{BOOKINGS}/{reserved.name}") or {}):
            return True
        # A booking's reservation may have another name, and only beta shows a reservation's mode.
        path = f"/compute/beta/{place}/{RESERVATIONS}/{reserved.name}"
        return is_calendar(connection.rest("compute", f"read {reserved.name}", "GET", path))
    except (errors.ApiDisabledError, errors.InvalidSpecError, errors.NotFoundError):
        return False
    except errors.PermissionDeniedError:
        # Assume a booking: it is paid for, and usable only by a request that declares it one.
        return found is None


def _read_for_tpu_api(
    connection: Connection, reserved: Reserved, zone: str
) -> ReservationSnapshot | None:
    with delaying_forks():
        from tpukit._kinds._shared import reservations

    if reserved.project in (None, connection.project):
        for each in map(reservations.tpu_api_snapshot, tpu_alpha.reservations(connection, zone)):
            if each.ref.name == reserved.name:
                return each
    return reservations.read_reservation(ComputeApi(connection), reserved, zone)
