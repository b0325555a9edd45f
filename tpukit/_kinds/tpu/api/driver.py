"""The two drivers of the TPU API: a node created directly, and a queued request."""

from __future__ import annotations

import fnmatch
import shlex
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, ClassVar

from tpukit import errors
from tpukit._cloud import iap, tpu_alpha
from tpukit._cloud.connection import Connection, Json
from tpukit._cloud.operations import await_outcome
from tpukit._cloud.tpu import NODES, REQUESTS, TpuApi
from tpukit._kinds._shared import ssh_keys
from tpukit._kinds._shared.vm_fields import short
from tpukit._kinds.tpu.api import checks
from tpukit._kinds.tpu.api import snapshot as snapshots
from tpukit._kinds.tpu.api.bodies import needs_alpha, node_body, request_body
from tpukit._kinds.tpu.description import TpuDescription
from tpukit._kinds.tpu.diff import changeable_metadata
from tpukit._kinds.tpu.driver import TpuDriver
from tpukit._kinds.tpu.preflight import may_be_booked, require_tpu_fit, with_whole_network
from tpukit._kinds.tpu.snapshot import TpuSnapshot
from tpukit._lifecycle.absence import read_existing
from tpukit._lifecycle.driver import LAST_CALL_SECONDS
from tpukit._lifecycle.recent import LastChange
from tpukit._model import labels
from tpukit._model.changes import changed
from tpukit._model.descriptions import Description
from tpukit._model.durations import parse_moment
from tpukit._model.findings import Finding
from tpukit._model.hosts import Login
from tpukit._model.lives import DELETED, IDLE, Milestone
from tpukit._model.orders import Order, Outcome
from tpukit._model.snapshots import Listing, Ref, Snapshot
from tpukit._model.tiers import FLEX_START
from tpukit._overlap import deadline, overlap, prompt_answers
from tpukit.errors import TpukitError

_OVERLAP_SECONDS = 120
# How long a pattern's zones have to answer: in all, and after the last one that did.
_OFFER_SECONDS = 3
_STRAGGLER_SECONDS = 1
_SWITCHES = {"stop": ("STOPPING", "STOPPED"), "start": ("STARTING", "READY")}


class TpuApiDriver(TpuDriver):
    collection: ClassVar[str]
    gcloud_delete: ClassVar[str]

    def __init__(self, connection: Connection) -> None:
        self.api = TpuApi(connection)
        self._clock = connection.clock

    @abstractmethod
    def node_json(self, snapshot: Snapshot) -> Sequence[Json]:
        """The JSON of the TPU's existing nodes, in slice order."""

    def expected(self, order: Order) -> Snapshot:
        return snapshots.described_snapshot(order.ref, "CREATING", node_body(self.api, order))

    def outcome(self, ref: Ref, operation: str | None, verb: str) -> Outcome:
        operation = operation or self.api.find_create(self.collection, ref.zone, ref.name)
        if not operation:
            return Outcome(done=True)
        outcome = self.api.outcome(operation, f"{verb} {ref}")
        if outcome.error:
            outcome.error.operation = operation
        return outcome

    def milestones(self, ref: Ref) -> list[Milestone]:
        """No operation of the TPU API is known to record a preemption."""
        own, node, found = f"/{self.collection}/{ref.name}", f"/{NODES}/{ref.name}", []
        operations = self.api.operations(ref.zone)
        for operation in operations:
            about = operation.get("metadata", {})
            began, end = (parse_moment(about.get(key)) for key in ("createTime", "endTime"))
            verb, target = about.get("verb"), about.get("target", "")
            has_failed = "error" in operation
            if began and verb == "create" and target.endswith(own):
                # A queued request's create finishes when it joins the queue.
                is_ready = self.collection == NODES and not has_failed
                finished = end.timestamp() if end and is_ready else None
                found.append(Milestone(began.timestamp(), "create", finished))
            elif began and verb == "delete" and target.endswith((own, node)) and not has_failed:
                is_idle = _was_idle(operations, (node, f"{node}-0"), began)
                found.append(Milestone(began.timestamp(), IDLE if is_idle else DELETED))
        return found

    def leaves_nothing(self, ref: Ref) -> bool:
        return True

    def delete_command(self, ref: Ref) -> str:
        where = [ref.name, f"--zone={ref.zone}", f"--project={self.api.connection.project}"]
        return f"gcloud compute tpus {self.gcloud_delete} {shlex.join(where)}"

    def explain(self, error: TpukitError, order: Order) -> TpukitError:
        tpu = TpuDescription.of(order.description)
        return checks.explain(self.api, error, tpu, order.ref.zone)

    def zones_with(self, description: Description, pattern: str) -> Sequence[str]:
        tpu = TpuDescription.of(description)

        def offers(zone: str) -> bool:
            try:
                return self.api.has_type(zone, tpu.accelerator.name)
            except (errors.ZoneUnavailableError, errors.CloudError):
                return False

        if tpu.tier == FLEX_START:  # Google's listing does not say which zones have flex-start.
            return ()
        zones = [z for z in fnmatch.filter(self.api.zones(), pattern) if z not in tpu.known_zones]
        with deadline(self._clock, _OFFER_SECONDS):
            answers = prompt_answers(self._clock, offers, zones, _STRAGGLER_SECONDS)
        # A slow zone may have the type. It comes last, where it holds up no other.
        return [z for z in zones if answers.get(z)] + [z for z in zones if z not in answers]

    def findings(self, order: Order) -> Iterable[Finding]:
        return checks.findings(self.api, TpuDescription.of(order.description), order.ref.zone)

    def relabel(self, snapshot: Snapshot, changes: Mapping[str, str | None]) -> None:
        self.patch(snapshot, lambda node: {"labels": changed(node.get("labels", {}), changes)})

    def describe(self, snapshot: Snapshot, description: str) -> None:
        self.patch(snapshot, lambda node: {"description": description})

    def reconcile(self, description: Description, snapshot: Snapshot) -> None:
        tpu = TpuDescription.of(description)

        def edit(node: Json) -> Json:
            tags = node.get("tags", [])
            return {
                "description": tpu.description or node.get("description"),
                "labels": {**node.get("labels", {}), **dict(tpu.labels)},
                "metadata": {**node.get("metadata", {}), **changeable_metadata(tpu)},
                "tags": tags + [tag for tag in tpu.tags if tag not in tags],
            }

        if self.node_json(snapshot):
            self.patch(snapshot, edit)

    def settings(self, snapshot: Snapshot) -> Json:
        node = self.asked_json(snapshot)
        network = node.get("networkConfig") or (node.get("networkConfigs") or [{}])[0]
        return node | {"networkConfig": network, "reservation": snapshot.raw.get("reservationName")}

    def logins(self, snapshot: Snapshot, public_key: str) -> Sequence[Login]:
        def add_key(node: Json) -> Json:
            return {"metadata": ssh_keys.with_key(node.get("metadata", {}), public_key)}

        def attributes_of(name: str) -> Sequence[Json]:
            try:
                return self.api.guest_attributes(snapshot.ref.zone, name)
            except (errors.PermissionDeniedError, errors.NotFoundError, errors.ConflictError):
                return ()  # An organisation can switch them off.

        metadata = self.asked_json(snapshot).get("metadata", {})
        reads: list[Callable[[], Any]] = [
            partial(ssh_keys.os_login_user, self.api.connection, metadata, public_key),
            *(partial(attributes_of, name) for name in TpuSnapshot.of(snapshot).nodes),
        ]
        user, *of_nodes = overlap(self._clock, lambda read: read(), reads)
        held = [node.get("metadata", {}) for node in self.node_json(snapshot)]
        let_in = held and all(ssh_keys.with_key(each, public_key) == each for each in held)
        if user is None and not let_in:
            self.patch(snapshot, add_key)
        # The TPU API reports no device names. They go by position, after the boot disk's 0.
        attached = enumerate(self.asked_json(snapshot).get("dataDisks", ()), 1)
        disks = tuple((short(d.get("sourceDisk")), f"persistent-disk-{i}") for i, d in attached)
        logins = []
        for index, attributes in enumerate(of_nodes):
            hosts = [host for host in snapshot.hosts if host.slice_index == index]
            for worker, host in enumerate(hosts):
                entry = attributes[worker] if worker < len(attributes) else {}
                items = entry.get("queryValue", {}).get("items", ())
                vm = next((e.get("value") for e in items if e.get("key") == "hostname"), None)
                target = iap.target(self.api.connection, snapshot.ref.zone, vm)
                login = ssh_keys.login(host, user or ssh_keys.USER, items, target)
                logins.append(replace(login, disks=disks))
        return logins

    def patch(self, snapshot: Snapshot, edit: Callable[[Json], Json]) -> None:
        """Patch each node with the fields that `edit` returns for it, where they differ."""
        names, nodes = TpuSnapshot.of(snapshot).nodes, self.node_json(snapshot)
        if not nodes:
            raise errors.ConflictError(
                f"{snapshot.ref} is {snapshot.state}, and has no node to change.",
                hint="Try again once it is ready.",
            )
        # A read may not show a patch until its operation ends, so patches must not overlap.
        with self.api.connection.changing(snapshot.ref.zone, names[0]):
            patches = [
                self._patch_node(snapshot.ref.zone, name, node.get("id"), edit)
                for name, node in zip(names, nodes, strict=True)
            ]
            for operation, written in patches:
                if operation:
                    self.finish(operation, f"update {snapshot.ref}")
                for last, value in written.items():
                    last.record(value)

    def finish(self, operation: str, action: str) -> None:
        """Wait for an operation other than a create or delete."""
        await_outcome(self._clock, lambda: self.api.outcome(operation, action), action)

    def _last_patch(self, node: Json, field: str) -> LastChange:
        key = field, node["name"], str(node.get("id"))
        return LastChange(self.api.connection.home, self._clock, *key)

    def _patch_node(
        self, zone: str, name: str, node_id: object, edit: Callable[[Json], Json]
    ) -> tuple[str | None, dict[LastChange, object]]:
        """Returns the patch's operation, and the values to record once that has ended."""
        # A patch replaces a whole map and has no etag, so each try starts from a fresh read.
        until = self._clock.monotonic() + _OVERLAP_SECONDS
        while True:
            node = read_existing(
                self._clock,
                lambda: self.api.get(NODES, zone, name),
                lambda found: found.get("id") == node_id,
                f"{name} in {zone}",
            )
            edited = edit(node)
            if any(self._last_patch(node, k).is_missing_from(node.get(k) or None) for k in edited):
                self._clock.sleep(1)
                continue
            fields = {k: v for k, v in edited.items() if (v or None) != (node.get(k) or None)}
            try:
                operation = self.api.patch_node(zone, name, fields) if fields else None
                return operation, {self._last_patch(node, k): v or None for k, v in fields.items()}
            except errors.ConflictError:
                overlap = node.get("state") in ("READY", "STOPPED")
                if not overlap or self._clock.monotonic() > until:
                    raise
            self._clock.sleep(1)


class NodeDriver(TpuApiDriver):
    collection = NODES
    gcloud_delete = "tpu-vm delete"

    def requests(self, order: Order) -> list[Json]:
        url = f"{self.api.url(order.ref.zone, NODES)}?nodeId={order.ref.name}"
        return [{"method": "POST", "url": url, "body": node_body(self.api, order)}]

    def submit(self, order: Order, on_unconfirmed: Callable[[], None]) -> str:
        body = node_body(self.api, with_whole_network(self.api.connection, order))
        return self.api.create_node(order.ref.zone, order.ref.name, body, on_unconfirmed)

    def observe(self, ref: Ref) -> Snapshot | None:
        node = self.api.get(NODES, ref.zone, ref.name)
        return None if node is None else snapshots.node_snapshot(node)

    def survey(self, zone: str | None, listing_of: Callable[[str], Listing]) -> Listing:
        nodes, unreachable = self.api.list(NODES, zone)
        return Listing(tuple(map(snapshots.node_snapshot, nodes)), unreachable)

    def delete(self, snapshot: Snapshot) -> str:
        return self.api.delete(NODES, snapshot.ref.zone, snapshot.ref.name)

    def switch(self, snapshot: Snapshot, verb: str) -> None:
        ref = snapshot.ref
        moving, arrived = _SWITCHES[verb]
        try:
            self.finish(self.api.switch_node(verb, ref.zone, ref.name), f"{verb} {ref}")
        except errors.ConflictError:
            # If a reply was lost, Google refuses the retry, because the first call took effect.
            while (now := self.observe(ref)) and now.state == moving:
                self._clock.sleep(1)
            if not now or now.state != arrived:
                raise

    def node_json(self, snapshot: Snapshot) -> Sequence[Json]:
        return [dict(snapshot.raw)] if snapshot.raw else []

    def asked_json(self, snapshot: Snapshot) -> Json:
        return dict(snapshot.raw)


class RequestDriver(TpuApiDriver):
    collection = REQUESTS
    gcloud_delete = "queued-resources delete --force"

    def requests(self, order: Order) -> list[Json]:
        version = tpu_alpha.VERSION if needs_alpha(TpuDescription.of(order.description)) else "v2"
        url = self.api.url(order.ref.zone, REQUESTS, version=version)
        query = f"queuedResourceId={order.ref.name}&requestId={order.request_id}"
        return [{"method": "POST", "url": f"{url}?{query}", "body": request_body(self.api, order)}]

    def expected(self, order: Order) -> Snapshot:
        tpu = TpuDescription.of(order.description)
        return replace(TpuSnapshot.of(super().expected(order)), tier=tpu.tier, slices=tpu.slices)

    def submit(self, order: Order, on_unconfirmed: Callable[[], None]) -> str:
        connection = self.api.connection
        found = require_tpu_fit(connection, order)
        order = with_whole_network(connection, order)
        tpu = TpuDescription.of(order.description)
        if tpu.reserved and not tpu.booked:
            booked = may_be_booked(connection, tpu.reserved, order.ref.zone, found)
            tpu = replace(tpu, booked=booked)
            order = replace(order, description=tpu)
        (_, zone, name), body = order.ref, request_body(self.api, order)
        call = zone, name, body, order.request_id, on_unconfirmed
        if needs_alpha(tpu):
            return tpu_alpha.create_request(self.api, *call)
        return self.api.create_request(*call)

    def observe(self, ref: Ref) -> Snapshot | None:
        request = self.api.get(REQUESTS, ref.zone, ref.name)
        if request is None:
            return None
        nodes: Sequence[Json | None] = ()
        if _is_active(request):
            if len(names := snapshots.node_names(request)) == 1:
                nodes = [self.api.get(NODES, ref.zone, names[0])]
            else:
                nodes = self.api.list(NODES, ref.zone)[0]
        found = [snapshots.node_snapshot(node) for node in nodes if node]
        return self._snapshot(request, {node.ref: node for node in found})

    def survey(self, zone: str | None, listing_of: Callable[[str], Listing]) -> Listing:
        requests, unreachable = self.api.list(REQUESTS, zone)
        nodes = listing_of("node") if any(map(_is_active, requests)) else Listing()
        by_ref = {node.ref: node for node in nodes.snapshots}
        return Listing(tuple(self._snapshot(request, by_ref) for request in requests), unreachable)

    def delete(self, snapshot: Snapshot) -> str:
        # Always force, since the request can turn ACTIVE between the read and the delete.
        return self.api.delete(REQUESTS, snapshot.ref.zone, snapshot.ref.name, force=True)

    def why_delete_must_wait(self, snapshot: Snapshot) -> str | None:
        if snapshot.state in ("CREATING", "PROVISIONING", "SUSPENDING"):
            return f"Google refuses while a request is {snapshot.state}"
        return None

    def deadline(self, snapshot: Snapshot) -> float | None:
        if snapshot.tier != FLEX_START:
            return None
        node = TpuSnapshot.of(snapshot).nodes[0]
        end = parse_moment(tpu_alpha.termination_time(self.api, snapshot.ref.zone, node))
        return end.timestamp() if end else None

    def node_json(self, snapshot: Snapshot) -> Sequence[Json]:
        nodes: Sequence[Json] = snapshot.raw.get("nodes", ())
        return nodes

    def asked_json(self, snapshot: Snapshot) -> Json:
        return next(iter(self.node_json(snapshot)), snapshots.first_node_spec(snapshot.raw))

    def _snapshot(self, request: Json, nodes: Mapping[Ref, Snapshot]) -> Snapshot:
        ref = snapshots.ref_of("queued", request["name"])
        names = snapshots.node_names(request) if _is_active(request) else []
        named = (nodes.get(Ref("node", ref.zone, name)) for name in names)
        own = [node for node in named if isinstance(node, TpuSnapshot) and node.part_of == ref]
        snapshot = snapshots.request_snapshot(request, own, self._failure(request, ref))
        if isinstance(snapshot.error, errors.WaitTimeoutError):
            return replace(snapshot, changed_time=_valid_until(request))
        return snapshot

    def _failure(self, request: Json, ref: Ref) -> TpukitError | None:
        status = request.get("state", {}).get("failedData", {}).get("error")
        if not status:
            return None
        until = _valid_until(request)
        if until and until.timestamp() <= self._clock.now():
            return errors.WaitTimeoutError(
                f"{ref} was not granted before its timeout.",
                hint="Allow a longer timeout, or give more zones.",
                google_message=status.get("message"),
            )
        return self.api.failure(status, f"get {ref}")


def _valid_until(request: Json) -> datetime | None:
    return parse_moment(request.get("queueingPolicy", {}).get("validUntilTime"))


def _is_active(request: Json) -> bool:
    return bool(request.get("state", {}).get("state") == "ACTIVE")


def _was_idle(operations: Sequence[Json], nodes: tuple[str, ...], deleted: datetime) -> bool:
    """Whether worker 0 announced that delete. An update's result keeps the label that it set."""
    updates = []
    for operation in operations:
        about, marks = operation.get("metadata", {}), operation.get("response", {}).get("labels")
        began = parse_moment(about.get("createTime"))
        if marks and began and began <= deleted and about.get("target", "").endswith(nodes):
            updates.append((began, marks.get(labels.ENDING, "")))
    began, call = max(updates, default=(deleted, ""))
    return call.startswith("idle-") and (deleted - began).total_seconds() < LAST_CALL_SECONDS
