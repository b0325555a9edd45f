"""The two drivers of a TPU on Compute Engine: a single VM, and a slice of several."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tpukit._catalog.zones import region_of
from tpukit._cloud.compute import GROUPS, INSTANCES, POLICIES, TEMPLATES, Insert
from tpukit._cloud.connection import Json
from tpukit._kinds._shared.driver import VmDriver
from tpukit._kinds._shared.machine_types import TPU_MACHINE_TYPES, is_tpu_machine, tpu_machine_type
from tpukit._kinds._shared.marks import marks_of
from tpukit._kinds._shared.reservations import fit_finding
from tpukit._kinds._shared.vm_fields import metadata_of, short
from tpukit._kinds._shared.vm_snapshots import PREEMPTION, created_by, is_down, is_gke_node
from tpukit._kinds.tpu.description import TpuDescription, google_ends
from tpukit._kinds.tpu.diff import changeable_metadata
from tpukit._kinds.tpu.driver import TpuDriver
from tpukit._kinds.tpu.gce import snapshot as snapshots
from tpukit._kinds.tpu.gce.bodies import part_name, require_time_to_wait, slice_calls, tpu_vm_call
from tpukit._kinds.tpu.gce.snapshot import Parts, owner_of
from tpukit._kinds.tpu.preflight import (
    network_and_ttl_findings,
    require_tpu_fit,
    with_whole_network,
)
from tpukit._kinds.tpu.snapshot import TpuSnapshot
from tpukit._kinds.tpu.ttl_watchdog import request_id_start
from tpukit._lifecycle.absence import HOLD_SECONDS
from tpukit._model import labels
from tpukit._model.descriptions import Description
from tpukit._model.durations import parse_moment
from tpukit._model.findings import Finding
from tpukit._model.lives import IDLE, Milestone
from tpukit._model.orders import Order
from tpukit._model.snapshots import Listing, Phase, Ref, Snapshot
from tpukit._model.tiers import FLEX_START, RESERVED
from tpukit._overlap import overlap
from tpukit.errors import CloudError, ConflictError, InvalidSpecError, TpukitError

# In the order of deletion: each is in use until the one before has gone.
_COLLECTIONS = {"group": GROUPS, "policy": POLICIES, "template": TEMPLATES}
# For this long, parts without a group may belong to another process's unfinished create.
_ASSEMBLY_SECONDS = 300


class ComputeTpuDriver(VmDriver, TpuDriver):
    def machine_type(self, description: Description) -> str:
        return tpu_machine_type(TpuDescription.of(description).accelerator)

    def _milestone(self, operation: Json) -> Milestone | None:
        found = super()._milestone(operation)
        is_idle = operation.get("clientOperationId", "").startswith(request_id_start("idle"))
        return found._replace(what=IDLE) if found and is_idle else found

    def expected(self, order: Order) -> Snapshot:
        tpu, body = TpuDescription.of(order.description), self.calls(order)[0].body
        shape = tpu.topology or tpu.accelerator.topology
        asked = snapshots.asked_snapshot(order.ref, body.get("properties", body), shape)
        return replace(asked, description=tpu.description or "")

    def findings(self, order: Order) -> Iterator[Finding]:
        tpu, connection = TpuDescription.of(order.description), self.api.connection
        has_deadline = tpu.tier == FLEX_START or google_ends(tpu)
        by_google = "Google itself ends this TPU." if has_deadline else None
        yield from super().findings(order)
        *network, ttl = network_and_ttl_findings(connection, tpu, order.ref.zone, by_google)
        yield from network
        if tpu.reserved:
            yield fit_finding(lambda: require_tpu_fit(connection, order))
        yield ttl

    def describe(self, snapshot: Snapshot, description: str) -> None:
        raise ConflictError(
            f"The description of {snapshot.ref} was fixed when Compute Engine created it.",
            hint="Use a label instead.",
        )

    def reconcile(self, description: Description, snapshot: Snapshot) -> None:
        tpu = TpuDescription.of(description)
        metadata = changeable_metadata(tpu)
        if tpu.labels:
            self.relabel(snapshot, dict(tpu.labels))
        if metadata:
            self.set_metadata(snapshot, metadata)
        if tpu.tags:
            self.add_tags(snapshot, tpu.tags)

    def settings(self, snapshot: Snapshot) -> Json:
        vm = self.asked_json(snapshot)
        interface: Json = next(iter(vm.get("networkInterfaces", ())), {})
        account: Json = next(iter(vm.get("serviceAccounts", ())), {})
        has_external_ip = bool(interface.get("accessConfigs"))
        return {
            "metadata": metadata_of(vm),
            "tags": vm.get("tags", {}).get("items", []),
            "networkConfig": interface | {"enableExternalIps": has_external_ip},
            "serviceAccount": {"scope": account.get("scopes", [])},
            "dataDisks": [
                {"sourceDisk": disk["source"], "mode": disk.get("mode", "READ_WRITE")}
                for disk in vm.get("disks", ())
                if "source" in disk and not disk.get("boot")
            ],
            "reservation": next(iter(vm.get("reservationAffinity", {}).get("values", ())), None),
        }

    def _capacity_hint(self, description: Description) -> str:
        if description.tier == RESERVED:
            return "tpukit.reservations() shows whether your reservation has room."
        if description.tier == FLEX_START:
            return "Google queues one host for two hours at most. Try again, or give more zones."
        queue = "queued()" if description.driver == "slice" else "flex_start()"
        return f"Give more zones with zones(...), or wait in line with {queue}."


class TpuVmDriver(ComputeTpuDriver):
    collection = INSTANCES
    gcloud_noun = "instances"

    def calls(self, order: Order) -> Sequence[Insert]:
        return [tpu_vm_call(self.api, order)]

    def submit(self, order: Order, on_unconfirmed: Callable[[], None]) -> str:
        require_tpu_fit(self.api.connection, order)
        order = with_whole_network(self.api.connection, order)
        require_time_to_wait(order, self._clock.now())
        return super().submit(order, on_unconfirmed)

    def observe(self, ref: Ref) -> Snapshot | None:
        vm = self.api.get(INSTANCES, ref.zone, ref.name)
        return self._snapshot(vm) if vm and _is_tpu_vm(vm) else None

    def survey(self, zone: str | None, listing_of: Callable[[str], Listing]) -> Listing:
        vms, unreachable = self.api.list(INSTANCES, zone, machineType=f".*/{TPU_MACHINE_TYPES}")
        tpus = [vm for vm in vms if _is_tpu_vm(vm)]
        down = overlap(self._clock, self._snapshot, filter(is_down, tpus))  # Each takes a request.
        return Listing(
            (*(self._snapshot(vm) for vm in tpus if not is_down(vm)), *down), unreachable
        )

    def asked_json(self, snapshot: Snapshot) -> Json:
        return dict(snapshot.raw)

    def _snapshot(self, vm: Json) -> Snapshot:
        snapshot = snapshots.tpu_vm_snapshot(vm)
        if is_down(vm) and snapshot.part_of is None:
            operations = self.api.operation_types(snapshot.ref.zone, snapshot.google_id)
            return snapshots.tpu_vm_snapshot(vm, operations)
        return snapshot


def _is_tpu_vm(vm: Json) -> bool:
    return is_tpu_machine(vm.get("machineType")) and not is_gke_node(vm)


class SliceDriver(ComputeTpuDriver):
    """A multi-host TPU: a template, a workload policy and a bulk instance group, as one."""

    collection = GROUPS
    is_one_vm = False
    gcloud_noun = "instance-groups managed"

    def calls(self, order: Order) -> Sequence[Insert]:
        return slice_calls(self.api, order)

    def submit(self, order: Order, on_unconfirmed: Callable[[], None]) -> str:
        require_tpu_fit(self.api.connection, order)
        template, policy, group = self.calls(with_whole_network(self.api.connection, order))
        for call in (group, policy):
            if self.api.get(call.collection, call.zone, call.body["name"]):
                raise ConflictError(
                    f"{call.body['name']} is taken among the project's {call.collection}.",
                    hint="Use another name.",
                )
        # The template goes first: if two callers use one name, only one of them can create it.
        operation = self._insert(template, order, on_unconfirmed)
        try:
            self._finish(operation, order)
            self._finish(self._insert(policy, order, on_unconfirmed), order)
            return self._insert(group, order, on_unconfirmed)
        except TpukitError as error:
            on_unconfirmed()  # A part may exist, so the ledger's row must stay until it is deleted.
            if isinstance(error, ConflictError):  # The caller would take that for its own retry.
                refused = InvalidSpecError(error.message)
                vars(refused).update(vars(error))
                raise refused from error
            raise

    def observe(self, ref: Ref) -> Snapshot | None:
        found = self._parts(ref)
        while self._lacks_new_template(ref, found):
            self._clock.sleep(1)
            found = self._parts(ref)

        def vms_of(group: Json) -> Sequence[Json]:
            # Another tool can name its VMs freely.
            names = {"name": f"{group['baseInstanceName']}-.*"} if marks_of(group) else {}
            vms, _ = self.api.list(INSTANCES, ref.zone, **names)
            return [vm for vm in vms if created_by(vm).endswith(f"/{GROUPS}/{ref.name}")]

        return self._snapshot(ref, found, vms_of)

    def _parts(self, ref: Ref) -> Parts:
        # The group is read last, so that an unfinished create is seldom seen as a group alone.
        template, policy = overlap(
            self._clock,
            lambda each: self.api.get(each, ref.zone, part_name(ref)),
            (TEMPLATES, POLICIES),
        )
        return Parts(template, policy, self.api.get(GROUPS, ref.zone, ref.name))

    def _lacks_new_template(self, ref: Ref, found: Parts) -> bool:
        """The template is made first and deleted last: a new slice without it is a stale read."""
        if found.template or owner_of(found.first) != ref:
            return False
        made = parse_moment(found.first.get("creationTimestamp"))
        return made is not None and 0 <= self._clock.now() - made.timestamp() + 1 < HOLD_SECONDS

    def survey(self, zone: str | None, listing_of: Callable[[str], Listing]) -> Listing:
        found: defaultdict[Ref, dict[str, Json]] = defaultdict(dict)
        silent: set[str] = set()
        keys = list(reversed(_COLLECTIONS))
        listings = overlap(self._clock, lambda key: self.api.list(_COLLECTIONS[key], zone), keys)
        for key, (parts, unreachable) in zip(keys, listings, strict=True):
            silent.update(unreachable if key == "group" else ())
            for part in parts:
                named = "zone" in part and Ref("slice", short(part["zone"]), part["name"])
                ref = named if key == "group" else owner_of(part)
                if ref and zone in (None, ref.zone):
                    found[ref][key] = part

        def vms_in(ref: Ref) -> Callable[[Json], Sequence[Json]]:
            return lambda _: [
                dict(vm.raw) for vm in listing_of("vm").snapshots if vm.part_of == ref
            ]

        def snapshot_of(ref: Ref) -> Snapshot | None:
            parts = Parts(**found[ref])
            if len(found[ref]) == len(_COLLECTIONS) or not marks_of(parts.first):
                return self._snapshot(ref, parts, vms_in(ref))
            return self.observe(ref)  # A listing can lag, so only a get proves a part missing.

        listed = overlap(self._clock, snapshot_of, [ref for ref in found if ref.zone not in silent])
        return Listing(tuple(filter(None, listed)), tuple(sorted(silent)))

    def delete(self, snapshot: Snapshot) -> str:
        key = next(key for key in _COLLECTIONS if snapshot.raw[key])
        return self.api.delete(_COLLECTIONS[key], snapshot.ref.zone, snapshot.raw[key]["name"])

    def has_parts(self, snapshot: Snapshot) -> bool:
        return owner_of(Parts(*map(snapshot.raw.get, reversed(_COLLECTIONS))).first) is not None

    def is_partial(self, snapshot: Snapshot) -> bool:
        return not snapshot.raw.get("group")

    def delete_command(self, ref: Ref) -> str:
        region = f"--region={region_of(ref.zone)}"
        policy = self._gcloud("resource-policies", part_name(ref), region)
        template = self._gcloud("instance-templates", part_name(ref))
        return f"{super().delete_command(ref)}; {policy}; {template}"

    def vms(self, snapshot: Snapshot) -> Sequence[Json]:
        vms: Sequence[Json] = snapshot.raw.get("vms", ())
        return vms

    def asked_json(self, snapshot: Snapshot) -> Json:
        return next(iter(self.vms(snapshot)), dict(snapshot.raw.get("properties", {})))

    def _insert(self, call: Insert, order: Order, on_unconfirmed: Callable[[], None]) -> str:
        try:
            return self.api.insert(call, on_unconfirmed)
        except ConflictError:
            # An earlier attempt, whose reply was lost, may have created this part.
            there = self.api.get(call.collection, call.zone, call.body["name"])
            if marks_of(there).get(labels.ID) == order.uid:
                return ""
            raise

    def _finish(self, operation: str, order: Order) -> None:
        try:
            if operation:
                self.api.finish(operation, f"create {order.ref}")
        except TpukitError as error:
            error.operation = operation  # The lifecycle does not know the operations of parts.
            raise

    def _snapshot(
        self, ref: Ref, found: Parts, vms_of: Callable[[Json], Sequence[Json]]
    ) -> Snapshot | None:
        parts = snapshots.own_parts(ref, found)
        template, policy = (parts.template, parts.policy) if parts else (None, None)
        if parts is None:
            group = found.group or {}
            link = group.get("resourcePolicies", {}).get("workloadPolicy")
            if not link or not group.get("instanceTemplate"):
                return None
            template, policy = self.api.read(group["instanceTemplate"]), self.api.read(link)
        properties = (template or {}).get("properties", {})
        topology = (policy or {}).get("workloadPolicy", {}).get("acceleratorTopology")
        is_slice = topology and is_tpu_machine(properties.get("machineType"))
        if parts is None and (not is_slice or is_gke_node(properties)):
            return None
        parts = parts or Parts(group=found.group)
        bare = snapshots.parts_snapshot(ref, parts, properties, topology)
        if parts.group is None:
            return self._without_group(bare)
        vms = snapshots.in_worker_order(vms_of(parts.group))
        down = next(filter(is_down, vms), None) if bare.tier == "spot" else None
        preempted = down is not None and PREEMPTION in self.api.operation_types(
            ref.zone, down["id"]
        )
        failure = functools.partial(self.api.failure, action=f"get {ref}")
        return snapshots.slice_snapshot(bare, vms, failure, preempted=preempted)

    def _without_group(self, bare: TpuSnapshot) -> Snapshot:
        """The snapshot of a slice whose group is not created yet, never was, or is deleted."""
        ref, began = bare.ref, bare.create_time
        bare = self.with_idle_end(replace(bare, enforcer=None))
        if bare.is_ending_idle:
            return snapshots.in_phase(bare, Phase.ENDED)
        insert = self.api.last_insert(GROUPS, ref.zone, ref.name)
        sent = parse_moment((insert or {}).get("insertTime"))
        if began and sent and sent >= began:
            outcome = self.api.outcome_in(insert, f"create {ref}")
            if outcome.error:
                return snapshots.in_phase(bare, Phase.FAILED, outcome.error)
            # The group may have appeared since the last read, or be too new to show.
            is_new = self._clock.now() < sent.timestamp() + HOLD_SECONDS
            if outcome.done and not (is_new or self._has_group(bare)):
                return snapshots.in_phase(bare, Phase.ENDED)
        elif not began or self._clock.now() - began.timestamp() > _ASSEMBLY_SECONDS:
            error = CloudError(f"The create of {ref} stopped halfway.", hint="Create it again.")
            return snapshots.in_phase(bare, Phase.FAILED, error)
        return replace(bare, phase=Phase.WAITING, state="CREATING")

    def _has_group(self, bare: Snapshot) -> bool:
        group = self.api.get(GROUPS, bare.ref.zone, bare.ref.name)
        return marks_of(group).get(labels.ID) == bare.uid
