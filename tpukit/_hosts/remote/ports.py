"""Finds free ports on the host."""

from __future__ import annotations

import contextlib
import socket


def free(address: str, count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((address, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
