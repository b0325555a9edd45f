"""Sends a call's large arguments ahead of it, so that they leave this machine once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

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
    stream = Spread(links, lambda: payload.pieces, size, progress)

    async def once(link: Link) -> bool:
        async with scripts.calling(link, "staging.receive", {"tag": tag}) as process:
            await stream.deliver(process)
            return bool(await scripts.answer(process))

    async def send(link: Link) -> bool:
        try:
            return await scripts.retry_on_drop(partial(once, link))
        except RemoteError as error:
            if isinstance(error, Unreachable) and not isinstance(error, scripts.ConnectionDropped):
                raise
            return False
        finally:
            stream.leave(link)

    try:
        arrived = await loop.together(map(send, links))
    finally:
        progress.finish()
    return {link for link, has_arrived in zip(links, arrived, strict=True) if has_arrived}
