"""Shows what the hosts report while they are set up."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import Link
from tpukit._hosts.ssh.scripts import append_to
from tpukit._render.output import Console

# The line prefixes of `remote.steps`, which cannot be imported on every client's system.
_NOTE, _PROGRESS = "\x1e", "\x1f"
_QUIET_SECONDS = 9.0
_KEPT_ERROR_CHARACTERS = 6000


class SetupProgress:
    """Shows identical notices once, and progress lines from one host at a time."""

    def __init__(self, console: Console | None) -> None:
        self._console = console
        self._said: set[str] = set()
        self._latest = 0.0

    def note(self, text: str) -> None:
        if self._console and text not in self._said:
            self._said.add(text)
            self._latest = time.monotonic()
            self._console.note(text)

    async def ask(
        self,
        link: Link,
        target: str,
        prelude: str,
        mask: Callable[[str], str],
        arguments: dict[str, Any],
    ) -> Any:
        """As `scripts.ask`, for a function that reports while it runs."""

        async def once() -> Any:
            output, unread, errors = bytearray(), bytearray(), list[str]()

            async def hear(data: bytes) -> None:
                *lines, unread[:] = (unread + data).split(b"\n")
                for line in (each.decode(errors="replace") for each in lines):
                    if line.startswith(_NOTE):
                        self.note(line[1:])
                    elif not line.startswith(_PROGRESS):
                        errors.append(line)
                    elif time.monotonic() - self._latest > _QUIET_SECONDS:
                        self.note(f"Worker {link.worker}: {line[1:]}")

            async with scripts.calling(link, target, arguments, prelude) as process:
                if code := await process.finish(append_to(output), hear):
                    said = mask("\n".join([*errors, unread.decode(errors="replace")]))
                    raise scripts.failure(link, said[-_KEPT_ERROR_CHARACTERS:], code)
            return json.loads(output)

        return await scripts.retry_on_drop(once)
