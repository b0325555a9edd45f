"""GKE's node pools. Reads are plain REST, so that only a change imports Google's client."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from tpukit._cloud.connection import CALL_SECONDS, Connection, Json
from tpukit._cloud.messages import as_message, refuse_if_malformed
from tpukit._cloud.operations import await_outcome
from tpukit._cloud.refusals import refusal
from tpukit._locks import delaying_forks
from tpukit._model.durations import parse_moment
from tpukit._model.orders import Outcome
from tpukit._model.snapshots import Ref
from tpukit._overlap import seconds_left
from tpukit.errors import NotFoundError, TpukitError, WaitTimeoutError

# Upgrading a large pool takes hours, and blocks other operations on the cluster meanwhile.
_OPERATION_SECONDS = 4 * 3600
_POLL_SECONDS = 5
_BUSY = re.compile(
    r"incompatible operation|CLUSTER_ALREADY_HAS_OPERATION|wait and try again once it is done"
    r"|is currently being (created|deleted|updated)",
    re.IGNORECASE,
)
# For each method of the client: its request's class, and the same call in plain REST.
_REQUESTS = {
    "create_node_pool": ("CreateNodePoolRequest", "POST", "{parent}/nodePools"),
    "update_node_pool": ("UpdateNodePoolRequest", "PUT", "{name}"),
    "set_node_pool_size": ("SetNodePoolSizeRequest", "POST", "{name}:setSize"),
    "set_node_pool_autoscaling": ("SetNodePoolAutoscalingRequest", "POST", "{name}:setAutoscaling"),
    "set_node_pool_management": ("SetNodePoolManagementRequest", "POST", "{name}:setManagement"),
}


def blocking_operation(error: TpukitError) -> str | None:
    """The operation that kept the cluster busy: "" if unnamed, None for any other error."""
    message = error.google_message or ""
    if not _BUSY.search(message):
        return None
    named = re.search(r"\boperation-[\w-]*\w", message)
    return named[0] if named else ""


class ContainerApi:
    """Takes and returns Google's JSON. Calls that change something return an operation's name."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def path(self, location: str, *rest: str) -> str:
        return "/".join(("projects", self.connection.project, "locations", location, *rest))

    def cluster_path(self, ref: Ref) -> str:
        return self.path(ref.zone, "clusters", ref.name.partition("/")[0])

    def pool_path(self, ref: Ref) -> str:
        return f"{self.cluster_path(ref)}/nodePools/{ref.name.partition('/')[2]}"

    def pools_url(self, ref: Ref) -> str:
        return f"{self.connection.target.base('container')}/v1/{self.cluster_path(ref)}/nodePools"

    def clusters(self, location: str | None) -> tuple[list[Json], tuple[str, ...]]:
        """The clusters and pools in one location or all, and the zones that did not answer."""
        reply = self._read(self.path(location or "-", "clusters"), "list GKE clusters")
        return reply.get("clusters", []), tuple(reply.get("missingZones", ()))

    def get(self, ref: Ref) -> Json | None:
        try:
            return self._read(self.pool_path(ref), f"read {ref}")
        except NotFoundError:
            return None

    def group(self, url: str) -> Json:
        """One of a pool's instance groups. A group reports a size and an age; a pool does not."""
        path = "/compute/v1/projects/" + url.partition("/projects/")[2]
        path = path.replace("/instanceGroups/", "/instanceGroupManagers/")
        return self.connection.rest("compute", "read the nodes of a node pool", "GET", path)

    def create(self, ref: Ref, pool: Json, on_unconfirmed: Callable[[], None]) -> str:
        request = {"parent": self.cluster_path(ref), "nodePool": pool}
        action = f"create {ref}"
        return self._send("create_node_pool", action, request, on_unconfirmed=on_unconfirmed)

    def change(self, method: str, ref: Ref, fields: Json) -> str:
        return self._send(method, f"update {ref}", {"name": self.pool_path(ref), **fields})

    def delete(self, ref: Ref) -> str:
        """Send one delete, without retries. Plain REST saves the guard from loading the client."""
        path = f"/v1/{self.pool_path(ref)}"
        reply = self.connection.rest("container", f"delete {ref}", "DELETE", path, retry=False)
        return str(reply.get("name", ""))

    def retry_while_busy(
        self, ref: Ref, send: Callable[[], str], until: float | None = None
    ) -> str:
        """Repeat `send` while the cluster is busy: a cluster runs one operation at a time."""
        clock = self.connection.clock
        until = until or clock.now() + _OPERATION_SECONDS
        while True:
            try:
                return send()
            except TpukitError as error:
                if blocking_operation(error) is None:
                    raise
                if clock.now() >= until:
                    raise WaitTimeoutError(
                        f"The cluster of {ref} is still busy with another operation.",
                        hint="Try again later, or allow a longer timeout.",
                        google_message=error.google_message,
                    ) from error
            clock.sleep(min(_POLL_SECONDS, until - clock.now(), seconds_left()))

    def finish(self, location: str, operation: str, action: str) -> None:
        """Wait for an operation, and raise if it fails."""
        clock, read = self.connection.clock, partial(self.outcome, location, operation, action)
        await_outcome(clock, read, action, patience=_OPERATION_SECONDS, pause=_POLL_SECONDS)

    def outcome(self, location: str, operation: str, action: str) -> Outcome:
        try:
            reply = self._read(self.path(location, "operations", operation), "read an operation")
        except NotFoundError:  # Google forgets finished operations after a while.
            return Outcome(done=True)
        return self._outcome(reply, action)

    def last_create(self, ref: Ref) -> Outcome:
        """The outcome of the latest create of that name, for when the operation is not known."""
        latest = self._last_create(ref)
        return self._outcome(latest, f"create {ref}") if latest else Outcome(done=True)

    def ready_time(self, ref: Ref, pool: Json) -> float | None:
        """When the pool first became ready, as exactly as Google's remaining records allow."""
        if create := self._last_create(ref):
            end = parse_moment(create.get("endTime"))
            return end.timestamp() if end else self.connection.clock.now()
        # Google forgets finished operations after a while.
        groups = map(self.group, pool.get("instanceGroupUrls", ()))
        created = filter(None, (parse_moment(each.get("creationTimestamp")) for each in groups))
        return min((each.timestamp() for each in created), default=None)

    def failure(self, status: Json, action: str) -> TpukitError:
        return refusal(status, action, service="container", project=self.connection.project)

    def _last_create(self, ref: Ref) -> Json | None:
        listed = self._read(self.path(ref.zone, "operations"), "list operations")
        # An operation's link has the project's number and /zones/, so compare only the end.
        target = self.pool_path(ref).removeprefix(self.path(ref.zone))
        creates: list[Json] = [
            operation
            for operation in listed.get("operations", ())
            if operation.get("operationType") == "CREATE_NODE_POOL"
            and operation.get("targetLink", "").endswith(target)
        ]
        return max(reversed(creates), key=lambda each: str(each.get("startTime", "")), default=None)

    def _outcome(self, operation: Json, action: str) -> Outcome:
        done, status = operation.get("status") == "DONE", operation.get("error")
        return Outcome(done, self.failure(status, action) if done and status else None)

    def _read(self, path: str, action: str) -> Json:
        return self.connection.rest("container", action, "GET", f"/v1/{path}")

    def _send(self, method: str, action: str, fields: Json, **options: Any) -> str:
        with delaying_forks():
            from google.cloud import container_v1

        class_name, verb, route = _REQUESTS[method]
        message_class = getattr(container_v1, class_name)
        # An update sends back what Google reported. A field that the client dropped would be reset.
        if (request := as_message(message_class, fields)) is None:
            refuse_if_malformed(message_class, fields, action)
            path = "/v1/" + route.format_map(fields)
            body = {key: value for key, value in fields.items() if key not in ("parent", "name")}
            reply = self.connection.rest("container", action, verb, path, body=body, **options)
            return str(reply.get("name", ""))

        def send() -> None:
            client = self.connection.client("container", container_v1.ClusterManagerClient)
            getattr(client, method)(request=request, retry=None, timeout=CALL_SECONDS)

        return str(self.connection.call("container", action, send, **options).get("name", ""))
