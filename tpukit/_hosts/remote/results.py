"""The controller's memory of calls, from which a client that lost its connection collects one."""

from __future__ import annotations

from typing import Any

from ipyparallel.controller.dictdb import DictDB

_LEAST_BYTES = 64 << 20


class Results(DictDB):  # type: ignore[misc]
    """Keeps results alone. Arguments hold secrets."""

    def __init__(self, **options: Any) -> None:
        super().__init__(size_limit=_LEAST_BYTES, **options)

    def add_record(self, msg_id: str, rec: dict[str, Any]) -> None:
        super().add_record(msg_id, rec | {"buffers": None})

    def update_record(self, msg_id: str, rec: dict[str, Any]) -> None:
        # The oldest go when the limit is passed, which must never reach the newest.
        size = sum(map(len, rec["result_buffers"] or ()))
        self.size_limit: int = max(self.size_limit, 2 * size)
        super().update_record(msg_id, rec)
