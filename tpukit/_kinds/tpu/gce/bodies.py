"""The create calls of a TPU on Compute Engine."""

from __future__ import annotations

import hashlib
import math
import uuid

from tpukit._cloud import compute
from tpukit._cloud.compute import ComputeApi, Insert
from tpukit._kinds._shared import vm_fields as write
from tpukit._kinds._shared.machine_types import tpu_machine_type
from tpukit._kinds._shared.marks import marked
from tpukit._kinds._shared.vm_bodies import ZONAL, vm_call, with_access, with_deadline, with_paths
from tpukit._kinds.tpu import extra_fields, startup
from tpukit._kinds.tpu.description import LONGEST_FLEX_START, TpuDescription, google_ends
from tpukit._model import labels
from tpukit._model.durations import moment
from tpukit._model.fields import Fields
from tpukit._model.orders import Order
from tpukit._model.rules import LONGEST_NAME
from tpukit._model.snapshots import Ref
from tpukit._model.tiers import FLEX_START
from tpukit.errors import WaitTimeoutError

# Marks on a slice's parts only: which slice they belong to, and whether it waits out a stockout.
SLICE_MARK = "tpukit-slice"
ZONE_MARK = "tpukit-zone"
QUEUED_MARK = "tpukit-queued"
TOPOLOGY_MARK = "tpukit-topology"
_IMAGES = "projects/ubuntu-os-accelerator-images/global/images/family"
_BOOT_DISK_GB = "200"
_BOOT_DISKS = {"v5p": "pd-balanced"}
_MODELS = {"spot": "SPOT", "flex-start": "FLEX_START", "reserved": "RESERVATION_BOUND"}
_FEATURES = {"ct6e-standard-8t": {"threadsPerCore": 1}}
_LONGEST_BASE_NAME = 58
_FLEX_START_WAIT = (90, 7200)
# Google counts that wait from the call's arrival, and a call is retried for up to this long.
_SENDING_SECONDS = 180


def tpu_vm_call(api: ComputeApi, order: Order) -> Insert:
    fields = _tpu_fields(api, order)
    if order.description.tier == FLEX_START:
        now = api.connection.clock.now()
        left = min((order.valid_until or math.inf) - now, _time_to_wait(order, now))
        wait = math.ceil(min(max(left, _FLEX_START_WAIT[0]), _FLEX_START_WAIT[1]))
        fields = fields.merged({"params": {"requestValidForDuration": {"seconds": str(wait)}}})
    return vm_call(api, order, fields)


def require_time_to_wait(order: Order, now: float) -> None:
    """Raise if the shortest wait for a flex-start host could pass a launched run's deadline."""
    if order.description.tier == FLEX_START and _time_to_wait(order, now) < _FLEX_START_WAIT[0]:
        raise WaitTimeoutError(
            f"The ttl is nearly over, so {order.ref} was not requested: Google could grant a "
            "flex-start host after the deadline.",
            hint="The ttl covers all attempts together: allow a longer one.",
        )


def _time_to_wait(order: Order, now: float) -> float:
    if not order.deadline or labels.PROCESS in order.marks:  # That process's guard withdraws it.
        return math.inf
    return order.deadline - now - _SENDING_SECONDS


def slice_calls(api: ComputeApi, order: Order) -> list[Insert]:
    """The template, the workload policy and the group, in the order of their creation."""
    tpu, (_, zone, name) = TpuDescription.of(order.description), order.ref
    part, queued = part_name(order.ref), {QUEUED_MARK: "true"} if tpu.races else {}
    topology = tpu.topology or tpu.accelerator.topology
    marks = {SLICE_MARK: name, ZONE_MARK: zone, TOPOLOGY_MARK: topology or ""} | queued
    description = marked(tpu.description, order.labels | marks)
    properties = with_paths(_tpu_fields(api, order).json(), api, zone, bare=ZONAL)
    bodies = {
        compute.TEMPLATES: {"name": part, "properties": properties | {"labels": order.labels}},
        compute.POLICIES: {
            "name": part,
            "workloadPolicy": {"type": "HIGH_THROUGHPUT", "acceleratorTopology": topology},
        },
        compute.GROUPS: {
            "name": name,
            "baseInstanceName": name[:_LONGEST_BASE_NAME].rstrip("-"),
            "instanceTemplate": api.path(compute.TEMPLATES, zone, part),
            "targetSize": tpu.accelerator.hosts,
            "targetSizePolicy": {"mode": "BULK"},
            "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
            "resourcePolicies": {"workloadPolicy": api.path(compute.POLICIES, zone, part)},
        },
    }
    calls = []
    for collection, body in bodies.items():
        query = {"requestId": str(uuid.uuid5(uuid.UUID(order.uid), collection))}
        calls.append(Insert(collection, zone, {**body, "description": description}, query))
    return calls


def part_name(ref: Ref) -> str:
    """The name of a slice's template and policy. Neither is zonal, so the name has the zone."""
    name = f"{ref.name}-{ref.zone}"
    if len(name) <= LONGEST_NAME:
        return name
    return f"{name[: LONGEST_NAME - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _tpu_fields(api: ComputeApi, order: Order) -> Fields:
    tpu, (_, zone, name) = TpuDescription.of(order.description), order.ref
    fields, script = _vm_fields(tpu), tpu.users_startup_script
    if tpu.reserved:
        affinity = tpu.reserved.affinity(api.connection.project)
        fields = fields.merged({"reservationAffinity": affinity})
    expires = labels.seconds(order.marks, labels.EXPIRES)
    flex, by_google = tpu.tier == FLEX_START, google_ends(tpu)
    if expires and by_google and not flex:
        # A replacement keeps the deadline of the TPU that it replaces, however long it waits.
        time = moment(expires).isoformat()
        ending = {"terminationTime": time, "instanceTerminationAction": "DELETE"}
        fields = fields.merged({"scheduling": ending})
    elif flex or by_google:
        fields = with_deadline(fields, tpu.ttl or LONGEST_FLEX_START)
    # Google counts flex-start from the grant, which would overrun a replaced TPU's deadline.
    keeps_ttl = bool(expires) if flex else not by_google
    options = startup.every_host_options(tpu, keeps_ttl)
    if options or (keeps_ttl and (flex or tpu.ttl)):
        whole = compute.GROUPS if tpu.driver == "slice" else compute.INSTANCES
        urls = api.url(api.path(compute.INSTANCES, zone)), api.url(api.path(whole, zone, name))
        script = startup.with_watchdog(script, [order.uid, *urls], options)
    if script:
        fields = write.with_metadata(fields, (("startup-script", script),))
    return with_access(fields, order)


def _vm_fields(tpu: TpuDescription) -> Fields:
    """The JSON of each of the TPU's VMs, without the deadline and the startup script."""
    generation, machine = tpu.accelerator.generation, tpu_machine_type(tpu.accelerator)
    assert generation
    # A group cannot have its spot VMs deleted, only stopped.
    action = "STOP" if (tpu.driver, tpu.tier) == ("slice", "spot") else "DELETE"
    fields = Fields(
        {
            "machineType": machine,
            "advancedMachineFeatures": _FEATURES.get(machine),
            "networkInterfaces": [{"nicType": "GVNIC"}],
            "reservationAffinity": tpu.reserved and tpu.reserved.affinity(),
            "scheduling": {
                "onHostMaintenance": "TERMINATE",
                "provisioningModel": _MODELS.get(tpu.tier, "STANDARD"),
                "instanceTerminationAction": action if tpu.tier in _MODELS else None,
            },
        }
    )
    if tpu.tier == "flex-start":
        affinity = {"consumeReservationType": "NO_RESERVATION"}
        fields = fields.merged({"reservationAffinity": affinity})
    fields = write.with_boot_disk(
        fields,
        sourceImage=f"{_IMAGES}/{generation.image_family}",
        diskSizeGb=_BOOT_DISK_GB,
        diskType=_BOOT_DISKS.get(generation.name, "hyperdisk-balanced"),
    )
    for disk in tpu.disks:
        fields = write.with_disk(fields, disk.source, disk.read_only)
    network = tpu.network
    fields = write.with_network(fields, network.name, network.subnetwork, network.external_ips)
    fields = write.with_service_account(fields, tpu.service_account or "default", tpu.scopes)
    fields = write.with_tags(write.with_metadata(fields, tpu.metadata), tpu.tags)
    return extra_fields.added_to(fields, tpu.fields)
