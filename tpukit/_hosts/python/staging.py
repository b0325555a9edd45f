"""Sends a call's large arguments ahead of it, so that they leave this machine once."""

from __future__ import annotations

from collections.abc import Sequence

from tpukit._hosts import loop
from tpukit._hosts.files.spread import Spread
from tpukit._hosts.python.values import Payload
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import Link, Unreachable
from tpukit._render.output import Console
from tpukit.errors import RemoteError

# Staging costs about seven round trips and a process on each host. Meanwhile a home's uplink
# carries about this much.
_WORTH_SAVING = 2 << 20


async def stage(links: Sequence[Link], tag: str, payload: Payload, console: Console) -> set[Link]:
    """Returns the hosts that now have the payload in a file. The others need it with the call."""
    size = payload.size
    if size * (len(links) - 1) < _WORTH_SAVING:
        return set()
    progress = console.progress("Sending arguments")

    async def to(link: Link, stream: Spread) -> bool:
        try:
            async with scripts.calling(link, "staging.receive", {"tag": tag}) as process:
                await stream.deliver(process)
                return bool(await scripts.answer(process))
        except Unreachable:
            raise
        except RemoteError:
            return False
        finally:
            stream.leave(link)

    async def to_all() -> list[bool]:
        progress.total = progress.done = 0
        stream = Spread(links, lambda: payload.pieces, size, progress)
        return await loop.together(to(link, stream) for link in links)

    try:
        arrived = await scripts.retry_on_drop(to_all)
    except scripts.ConnectionDropped:
        return set()
    finally:
        progress.finish()
    return {link for link, has_arrived in zip(links, arrived, strict=True) if has_arrived}
