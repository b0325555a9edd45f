"""The base classes of the drivers that use Compute Engine."""

from __future__ import annotations

import contextlib
import fnmatch
import shlex
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import ClassVar

from tpukit import errors
from tpukit._cloud import iap
from tpukit._cloud.compute import (
    INSTANCES,
    MACHINE_TYPES,
    OPERATIONS,
    ComputeApi,
    Insert,
    without_secrets,
)
from tpukit._cloud.connection import Connection, Json
from tpukit._kinds._shared import ssh_keys
from tpukit._kinds._shared.vm_fields import google_deletes, metadata_items, metadata_of, short
from tpukit._kinds._shared.vm_snapshots import PREEMPTION
from tpukit._lifecycle.absence import read_existing
from tpukit._lifecycle.driver import Driver
from tpukit._model import labels, lives
from tpukit._model.changes import changed
from tpukit._model.descriptions import Description
from tpukit._model.durations import moment, parse_moment
from tpukit._model.findings import Finding, finding_from
from tpukit._model.hosts import Login
from tpukit._model.lives import Milestone
from tpukit._model.orders import Order, Outcome
from tpukit._model.snapshots import Ref, Snapshot
from tpukit._overlap import overlap
from tpukit.errors import TpukitError

Edit = Callable[[Json], Json | None]
"""Makes a call's body from a VM's JSON. Returns None if there is nothing to change."""

_PARALLEL_CALLS = 8
_OVERLAP_SECONDS = 60
# By the last word of an operation's type.
_MILESTONES = {
    "insert": "create",
    "delete": lives.DELETED,
    "preempted": lives.PREEMPTED,
    "deferredDelete": lives.TTL,
}


class ComputeDriver(Driver):
    collection: ClassVar[str]
    """The zonal collection that holds the resource under its own name."""
    gcloud_noun: ClassVar[str]
    uses_compute_client = True

    def __init__(self, connection: Connection) -> None:
        self.api = ComputeApi(connection)
        self._clock = connection.clock

    @abstractmethod
    def calls(self, order: Order) -> Sequence[Insert]: ...

    @abstractmethod
    def machine_type(self, description: Description) -> str:
        """The machine type, or "" if the description has none."""

    def requests(self, order: Order) -> list[Json]:
        return [self.api.masked_request(call) for call in self.calls(order)]

    def submit(self, order: Order, on_unconfirmed: Callable[[], None]) -> str:
        return self.api.insert(self.calls(order)[0], on_unconfirmed)

    def outcome(self, ref: Ref, operation: str | None, verb: str) -> Outcome:
        return self.api.outcome_in(self._operation(ref, operation), f"{verb} {ref}")

    def delete(self, snapshot: Snapshot) -> str:
        return self.api.delete(self.collection, snapshot.ref.zone, snapshot.ref.name)

    def delete_command(self, ref: Ref) -> str:
        return self._gcloud(self.gcloud_noun, ref.name, f"--zone={ref.zone}")

    def explain(self, error: TpukitError, order: Order) -> TpukitError:
        without_secrets(error, order.description.fields)
        zone = order.ref.zone
        if isinstance(error, errors.NotFoundError) and error.google_message:
            return errors.InvalidSpecError(
                f"Could not create {order.ref}: something that it names does not exist.",
                hint="spec.check() looks for what is missing.",
                google_message=error.google_message,
                operation=error.operation,
            )
        if isinstance(error, errors.CapacityError):
            error.hint = self._capacity_hint(order.description)
        elif isinstance(error, errors.ZoneUnavailableError):
            others = ", ".join(each for each in order.description.known_zones if each != zone)
            error.hint = f"{error.hint} Zones known to have it: {others}." if others else error.hint
        return error

    def zones_with(self, description: Description, pattern: str) -> Sequence[str]:
        machine = self.machine_type(description)
        offers, _ = self.api.list(MACHINE_TYPES, None, name=machine) if machine else ((), ())
        return fnmatch.filter(sorted(short(each["zone"]) for each in offers), pattern)

    def findings(self, order: Order) -> Iterator[Finding]:
        machine, zone = self.machine_type(order.description), order.ref.zone
        check = f"type in {zone}"
        try:
            if machine and self.api.get(MACHINE_TYPES, zone, machine):
                yield Finding(check, "passed", f"Google offers {machine} there.")
            elif machine:
                fix = f"`gcloud compute machine-types list --filter=name={machine}` shows where."
                yield Finding(check, "failed", f"Google does not offer {machine} there.", fix)
        except (errors.ZoneUnavailableError, errors.ApiDisabledError) as error:
            yield finding_from(check, "failed", error)
        except TpukitError as error:
            yield finding_from(check, "unknown", error)

    def _capacity_hint(self, description: Description) -> str:
        return "Give more zones with zones(...), or try again later."

    def _operation(self, ref: Ref, operation: str | None) -> Json | None:
        if operation:
            return self.api.read(operation)
        return self.api.last_insert(self.collection, ref.zone, ref.name)

    def _gcloud(self, noun: str, *words: str) -> str:
        project = f"--project={self.api.connection.project}"
        return f"gcloud compute {noun} delete {shlex.join([*words, project])}"


class VmDriver(ComputeDriver):
    """The base class of drivers whose resources are VMs: instances and TPUs."""

    is_one_vm: ClassVar[bool] = True
    """False where the resource is a group of VMs."""

    def vms(self, snapshot: Snapshot) -> Sequence[Json]:
        """The JSON of the resource's existing VMs, in worker order."""
        return [dict(snapshot.raw)] if snapshot.raw else []

    def relabel(self, snapshot: Snapshot, changes: Mapping[str, str | None]) -> None:
        def edit(vm: Json) -> Json | None:
            old = vm.get("labels", {})
            new = changed(old, changes)
            fingerprint = vm.get("labelFingerprint")
            return None if new == old else {"labels": new, "labelFingerprint": fingerprint}

        self.edit(snapshot, "setLabels", edit)

    def set_metadata(self, snapshot: Snapshot, changes: Mapping[str, str | None]) -> None:
        """Set entries, or remove those given as None, and keep the rest."""
        self._edit_metadata(snapshot, lambda old: changed(old, changes))

    def add_tags(self, snapshot: Snapshot, tags: Sequence[str]) -> None:
        def edit(vm: Json) -> Json | None:
            old = vm.get("tags", {})
            added = [tag for tag in tags if tag not in old.get("items", ())]
            return {**old, "items": [*old.get("items", ()), *added]} if added else None

        self.edit(snapshot, "setTags", edit)

    def edit(self, snapshot: Snapshot, verb: str, edit: Edit) -> None:
        """Call the API method `verb` on each VM, with the fingerprint from a fresh read."""
        vms = self.vms(snapshot)
        if not vms:
            raise errors.ConflictError(
                f"{snapshot.ref} is {snapshot.state}, and has no VM to change.",
                hint="Try again once it is ready.",
            )
        overlap(self._clock, lambda vm: self._edit_vm(vm, verb, edit), vms, _PARALLEL_CALLS)

    def deadline(self, snapshot: Snapshot) -> float | None:
        vm = next(iter(self.vms(snapshot)), {})
        status = vm.get("resourceStatus", {}).get("scheduling", {})
        limit = vm.get("scheduling", {}).get("maxRunDuration", {}).get("seconds")
        end = parse_moment(status.get("terminationTimestamp"))
        if end and google_deletes(vm) and limit == snapshot.labels.get(labels.TTL):
            return end.timestamp()
        start = parse_moment(vm.get("lastStartTimestamp"))
        # Worker 0 counts from its boot, and a slice is ready only after that.
        return start.timestamp() + snapshot.ttl if start and snapshot.ttl else None

    def outcome(self, ref: Ref, operation: str | None, verb: str) -> Outcome:
        found = self._operation(ref, operation)
        outcome = self.api.outcome_in(found, f"{verb} {ref}")
        if outcome.error and found:
            outcome.error.operation = operation or found.get("name")
        created = verb == "create" and outcome == Outcome(done=True) and self.is_one_vm
        target = found["targetId"] if created and found else None
        if target and PREEMPTION in self.api.operation_types(ref.zone, target):
            return Outcome(True, errors.PreemptedError(f"Google took back {ref} as it started."))
        return outcome

    def leaves_nothing(self, ref: Ref) -> bool:
        return self.is_one_vm

    def preempted_at(self, snapshot: Snapshot) -> datetime | None:
        """Google deletes a preempted spot VM, and only the VM's operations record that."""
        if snapshot.tier not in ("spot", "preemptible") or not self.is_one_vm:
            return None
        operations, _ = self.api.list(OPERATIONS, snapshot.ref.zone, targetId=snapshot.google_id)
        found = filter(None, map(self._milestone, operations))
        times = [each.began for each in found if each.what == lives.PREEMPTED]
        return moment(max(times)) if times else None

    def milestones(self, ref: Ref) -> list[Milestone]:
        link = f".*/{self.collection}/{ref.name}"
        operations, _ = self.api.list(OPERATIONS, ref.zone, targetLink=link)
        return list(filter(None, map(self._milestone, operations)))

    def _milestone(self, operation: Json) -> Milestone | None:
        what = _MILESTONES.get(operation.get("operationType", "").rpartition(".")[2])
        began, end = (parse_moment(operation.get(key)) for key in ("insertTime", "endTime"))
        if not (what and began) or (operation.get("error") and what != "create"):
            return None
        # A group's create finishes before it has any VM.
        is_ready = self.is_one_vm and not operation.get("error")
        finished = end.timestamp() if end and is_ready else None
        return Milestone(began.timestamp(), what, finished, operation.get("user", ""))

    def logins(self, snapshot: Snapshot, public_key: str) -> Sequence[Login]:
        vms = self.vms(snapshot)
        user = ssh_keys.os_login_user(self.api.connection, metadata_of(vms[0]), public_key)
        let_in = all(ssh_keys.with_key(m, public_key) == m for m in map(metadata_of, vms))
        if user is None and not let_in:
            self._edit_metadata(snapshot, lambda old: ssh_keys.with_key(old, public_key))
        attributes = overlap(self._clock, lambda vm: list(self._guest_attributes(vm)), vms)
        targets = [iap.target(self.api.connection, short(vm["zone"]), vm["name"]) for vm in vms]
        each_host = zip(snapshot.hosts, vms, attributes, targets, strict=True)
        return [
            replace(ssh_keys.login(host, user or ssh_keys.USER, items, target), disks=_devices(vm))
            for host, vm, items, target in each_host
        ]

    def _guest_attributes(self, vm: Json) -> Iterator[Json]:
        path = self.api.path(INSTANCES, short(vm["zone"]), vm["name"], "getGuestAttributes")
        for namespace in ("hostkeys/", "tpukit/"):
            # They are off unless asked for, and an organisation can forbid them.
            with contextlib.suppress(
                errors.PermissionDeniedError, errors.ConflictError, errors.InvalidSpecError
            ):
                reply = self.api.read(path, queryPath=namespace) or {}
                yield from reply.get("queryValue", {}).get("items", ())

    def _edit_metadata(
        self, snapshot: Snapshot, change: Callable[[dict[str, str]], dict[str, str]]
    ) -> None:
        def edit(vm: Json) -> Json | None:
            old, fingerprint = metadata_of(vm), vm.get("metadata", {}).get("fingerprint")
            if (new := change(old)) == old:
                return None
            return {"items": metadata_items(new), "fingerprint": fingerprint}

        self.edit(snapshot, "setMetadata", edit)

    def _edit_vm(self, seen: Json, verb: str, edit: Edit) -> None:
        zone, name = short(seen["zone"]), seen["name"]
        until = self._clock.monotonic() + _OVERLAP_SECONDS
        while True:
            vm = read_existing(
                self._clock,
                lambda: self.api.get(INSTANCES, zone, name),
                lambda found: found.get("id") == seen.get("id"),
                f"{name} in {zone}",
            )
            if (body := edit(vm)) is None:
                return
            try:
                operation = self.api.change(INSTANCES, zone, name, verb, body)
                self.api.finish(operation, f"change {name} in {zone}")
                return
            except (
                errors.ConflictError
            ):  # Another writer changed the VM first, or is still changing it.
                if self._clock.monotonic() > until:
                    raise
            self._clock.sleep(1)


def _devices(vm: Json) -> tuple[tuple[str, str], ...]:
    named = (disk for disk in vm.get("disks", ()) if disk.keys() >= {"source", "deviceName"})
    return tuple((short(disk["source"]), disk["deviceName"]) for disk in named)
