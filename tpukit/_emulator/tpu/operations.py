"""Long-running operations."""

from __future__ import annotations

import copy
import secrets

from tpukit._emulator.status import ApiError, Json
from tpukit._emulator.timeline import Timeline
from tpukit._emulator.tpu.records import Name, Operation

_MOST_KEPT = 50_000


class Operations:
    """Every recent operation, by name and by the request id that began it."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.by_name: dict[Name, Operation] = {}
        self.by_request_id: dict[tuple[str, str, str], Operation] = {}

    def begin(self, target: Name, verb: str, version: str) -> Operation:
        now = self._timeline.now
        label = f"operation-{int(now * 1000)}-{secrets.token_hex(7)}-{secrets.token_hex(4)}"
        name = target._replace(collection="operations", id=label)
        self.by_name[name] = Operation(name, target, verb, version, now)
        if len(self.by_name) > _MOST_KEPT:
            del self.by_name[next(iter(self.by_name))]
        return self.by_name[name]

    def succeed(self, operation: Operation, result: tuple[str, Json] | None = None) -> None:
        operation.ended, operation.result = self._timeline.now, copy.deepcopy(result)

    def fail(self, operation: Operation, error: ApiError) -> None:
        operation.ended, operation.error = self._timeline.now, error
