"""The Cloud TPU API, through google-cloud-tpu's v2 client."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

# Registers the type of operations' metadata. The REST transport needs it to parse them.
import google.cloud.common  # noqa: F401

# Without a version, google.cloud.tpu is the retired v1 API.
from google.cloud import tpu_v2

from tpukit._cloud.connection import CALL_SECONDS, Connection, Json
from tpukit._cloud.messages import as_message
from tpukit._cloud.refusals import refusal
from tpukit._model.orders import Outcome
from tpukit._overlap import overlap
from tpukit.errors import (
    CloudError,
    InvalidSpecError,
    NotFoundError,
    TpukitError,
    ZoneUnavailableError,
)

NODES = "nodes"
REQUESTS = "queuedResources"

_PAGE_SIZE = 1000
_NOUNS = {NODES: "node", REQUESTS: "queued_resource"}


class TpuApi:
    """Takes and returns Google's JSON. Calls that change something return an operation's name."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def path(self, zone: str, *rest: str) -> str:
        return "/".join(("projects", self.connection.project, "locations", zone, *rest))

    def url(self, zone: str, *rest: str, version: str = "v2") -> str:
        return f"{self.connection.target.base('tpu')}/{version}/{self.path(zone, *rest)}"

    def get(self, collection: str, zone: str, name: str) -> Json | None:
        request = {"name": self.path(zone, collection, name)}
        try:
            return self._call(f"get_{_NOUNS[collection]}", f"read {name} in {zone}", request)
        except NotFoundError:
            return None

    def list(self, collection: str, zone: str | None) -> tuple[tuple[Json, ...], tuple[str, ...]]:
        """Returns the resources in one zone or all zones, and the zones that did not answer."""
        method, parent = f"list_{_NOUNS[collection]}s", self.path(zone or "-")
        try:
            pages = self._pages(method, f"list TPUs in {zone or 'all zones'}", parent=parent)
        except InvalidSpecError:
            if zone:
                raise
            # The location "-" is in wide use, but Google's reference does not promise it.
            in_zone = functools.partial(self._pages_in_zone, method)
            zones = overlap(self.connection.clock, in_zone, self.zones())
            pages = tuple(page for each in zones for page in each)
        unreachable = {w.rpartition("/")[2] for page in pages for w in page.get("unreachable", ())}
        items = tuple(item for page in pages for item in page.get(collection, ()))
        return items, tuple(sorted(unreachable))

    def create_node(
        self, zone: str, name: str, body: Json, on_unconfirmed: Callable[[], None]
    ) -> str:
        action, options = f"create {name} in {zone}", {"on_unconfirmed": on_unconfirmed}
        if (node := as_message(tpu_v2.Node, body)) is None:
            path, query = self.path(zone, NODES), {"nodeId": name}
            return self._rest(action, "POST", path, query=query, body=body, **options)
        request = {"parent": self.path(zone), "node_id": name, "node": node}
        return self._start_operation("create_node", action, request, **options)

    def create_request(
        self, zone: str, name: str, body: Json, request_id: str, on_unconfirmed: Callable[[], None]
    ) -> str:
        action, options = f"queue {name} in {zone}", {"on_unconfirmed": on_unconfirmed}
        if (queued := as_message(tpu_v2.QueuedResource, body)) is None:
            path = self.path(zone, REQUESTS)
            query = {"queuedResourceId": name, "requestId": request_id}
            return self._rest(action, "POST", path, query=query, body=body, **options)
        ids = {"queued_resource_id": name, "request_id": request_id}
        request = {"parent": self.path(zone), "queued_resource": queued, **ids}
        return self._start_operation("create_queued_resource", action, request, **options)

    def delete(self, collection: str, zone: str, name: str, **options: bool) -> str:
        method, action = f"delete_{_NOUNS[collection]}", f"delete {name} in {zone}"
        request = {"name": self.path(zone, collection, name), **options}
        return self._start_operation(method, action, request, retry=False)

    def patch_node(self, zone: str, name: str, fields: Json) -> str:
        action, path = f"update {name} in {zone}", self.path(zone, NODES, name)
        if (node := as_message(tpu_v2.Node, {**fields, "name": path})) is None:
            query = {"updateMask": ",".join(sorted(fields))}
            return self._rest(action, "PATCH", path, query=query, body=fields)
        request = {"node": node, "update_mask": {"paths": sorted(fields)}}
        return self._start_operation("update_node", action, request)

    def switch_node(self, verb: str, zone: str, name: str) -> str:
        """Stop or start a node. `verb` is "stop" or "start"."""
        request = {"name": self.path(zone, NODES, name)}
        return self._start_operation(f"{verb}_node", f"{verb} {name} in {zone}", request)

    def guest_attributes(self, zone: str, name: str) -> tuple[Json, ...]:
        request = {"name": self.path(zone, NODES, name)}
        reply = self._call("get_guest_attributes", f"read the host keys of {name}", request)
        return tuple(reply.get("guestAttributes", ()))

    def zones(self) -> tuple[str, ...]:
        name = f"projects/{self.connection.project}"
        pages = self._pages("list_locations", "list TPU zones", name=name)
        return tuple(place["locationId"] for page in pages for place in page.get("locations", ()))

    def has_type(self, zone: str, accelerator_type: str) -> bool:
        request = {"name": self.path(zone, "acceleratorTypes", accelerator_type)}
        try:
            self._call("get_accelerator_type", f"look up {accelerator_type} in {zone}", request)
        except NotFoundError:
            return False
        return True

    def outcome(self, operation: str, action: str) -> Outcome:
        try:
            reply = self._call("get_operation", "read an operation", {"name": operation})
        except NotFoundError:  # Google forgets finished operations after a while.
            return Outcome(done=True)
        error = reply.get("error")
        return Outcome(bool(reply.get("done")), self.failure(error, action) if error else None)

    def operations(self, zone: str) -> tuple[Json, ...]:
        pages = self._pages("list_operations", "list operations", name=self.path(zone))
        return tuple(each for page in pages for each in page.get("operations", ()))

    def find_create(self, collection: str, zone: str, name: str) -> str | None:
        """The latest operation that created that name, for when the create's reply was lost."""
        creates = [
            (metadata.get("createTime", ""), index, operation["name"])
            for index, operation in enumerate(self.operations(zone))
            if (metadata := operation.get("metadata", {})).get("verb") == "create"
            and metadata.get("target", "").endswith(f"/{collection}/{name}")
        ]
        return max(creates)[2] if creates else None

    def failure(self, status: Mapping[str, Any], action: str) -> TpukitError:
        return refusal(status, action, service="tpu", project=self.connection.project)

    def _pages_in_zone(self, method: str, zone: str) -> tuple[Json, ...]:
        try:
            return self._pages(method, f"list TPUs in {zone}", parent=self.path(zone))
        except ZoneUnavailableError:
            return ()
        except CloudError:
            return ({"unreachable": [zone]},)

    def _pages(self, method: str, action: str, **request: str) -> tuple[Json, ...]:
        def fetch(token: str) -> Json:
            paging = {"page_size": _PAGE_SIZE, "page_token": token}
            return self._call(method, action, {**request, **paging})

        return tuple(self.connection.pages(fetch))

    def _start_operation(self, method: str, action: str, request: Json, **options: Any) -> str:
        return str(self._call(method, action, request, **options).get("name", ""))

    def _rest(self, action: str, method: str, path: str, **options: Any) -> str:
        reply = self.connection.rest("tpu", action, method, f"/v2/{path}", **options)
        return str(reply.get("name", ""))

    def _call(self, method: str, action: str, request: Json, **options: Any) -> Json:
        def send() -> None:
            client = self.connection.client("tpu", tpu_v2.TpuClient)
            getattr(client, method)(request=request, retry=None, timeout=CALL_SECONDS)

        return self.connection.call("tpu", action, send, **options)
