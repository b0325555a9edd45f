"""What a replica that is behind has not heard of yet."""

from __future__ import annotations

from typing import Any

from tpukit._emulator.compute.errors import missing
from tpukit._emulator.rest import Request
from tpukit._emulator.status import Json, not_found
from tpukit._emulator.times import read_timestamp

_LISTS = ("nodes", "queuedResources", "items")


def as_of(time: float, request: Request, reply: Json) -> tuple[int, Json]:
    """The status and body of a successful read, less the resources made after `time`."""
    if _is_newer(reply, time):
        name = request.path[request.path.index("projects/") :]
        error = missing(name) if request.path.startswith("/compute/") else not_found(name)
        return error.http_status, error.as_body()
    older = dict(reply)
    for key in reply.keys() & _LISTS:
        if kept := _older(older.pop(key), time):
            older[key] = kept
    return 200, older


def _older(items: Any, time: float) -> Any:
    """A list, or the lists inside the scopes of an aggregated one."""
    if isinstance(items, list):
        return [each for each in items if not _is_newer(each, time)]
    if isinstance(items, dict):
        return {key: kept for key, each in items.items() if (kept := _older(each, time))}
    return items


def _is_newer(resource: Json, time: float) -> bool:
    created = resource.get("createTime") or resource.get("creationTimestamp")
    return bool(created) and read_timestamp(str(created)) > time
