"""What only the TPU API's v2alpha1 REST surface has, and Google's Python clients lack."""

from __future__ import annotations

from collections.abc import Callable

from tpukit._cloud.connection import Json
from tpukit._cloud.tpu import NODES, REQUESTS, TpuApi

VERSION = "v2alpha1"


def create_request(
    api: TpuApi, zone: str, name: str, body: Json, request_id: str, on_doubt: Callable[[], None]
) -> str:
    reply = api.connection.rest(
        "tpu",
        f"queue {name} in {zone}",
        "POST",
        f"/{VERSION}/{api.path(zone, REQUESTS)}",
        query={"queuedResourceId": name, "requestId": request_id},
        body=body,
        on_doubt=on_doubt,
    )
    return str(reply.get("name", ""))


def termination_time(api: TpuApi, zone: str, name: str) -> str | None:
    """When Google ends a flex-start node."""
    path = f"/{VERSION}/{api.path(zone, NODES, name)}"
    node = api.connection.rest("tpu", f"read {name} in {zone}", "GET", path)
    time: str | None = node.get("schedulingConfig", {}).get("terminationTimestamp")
    return time
