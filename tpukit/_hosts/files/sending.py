"""The client's end of an upload: one conversation with each host's `uploads.receive`."""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tpukit._hosts.files import spread
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import Link
from tpukit._render.output import TransferProgress


class Sender:
    """Offers a tree to hosts, and sends once what any of them lacks.

    A set of entries is a text with a "1" or "0" for each.
    """

    def __init__(
        self,
        links: Sequence[Link],
        local: Path,
        entries: list[Any],
        content: Callable[[list[Any]], Iterable[bytes]],
        progress: TransferProgress,
    ) -> None:
        self._links = links
        self._local = local
        self._entries = entries
        self._content = content
        self._progress = progress
        listing = zlib.compress(json.dumps(entries, separators=(",", ":")).encode(), 1)
        self._listing = spread.Spread(links, lambda: [listing], len(listing))
        self._wanted: dict[Link, str] = {}
        self._all_have_answered = asyncio.Event()
        self._shared: spread.Spread | None = None

    def opening(self, link: Link) -> bytes:
        """What to send with the request that starts a host's process."""
        return self._listing.opening(link)

    async def serve(self, process: scripts.RemoteProcess) -> list[Any]:
        """Send a host what it lacks, and return those entries. Call it once for all links."""
        link = process.link
        await self._listing.deliver(process)
        wanted, stale = await spread.hear(process)
        self._wanted[link] = wanted
        if len(self._wanted) == len(self._links):
            self._share()
            self._all_have_answered.set()
        await self._all_have_answered.wait()
        if "1" in wanted or stale:
            await spread.say(process, self._spared(stale))
        if "1" in wanted:
            await (self._shared or self._stream([link], wanted)).deliver(process)
        return self._chosen(wanted)

    def _spared(self, stale: list[str]) -> list[str]:
        """The names that are still here, but left out of this upload."""
        # A name that is still among the entries has changed from file to folder, or back.
        names = {entry[0] for entry in self._entries} if stale else ()
        return [name for name in stale if name not in names and os.path.lexists(self._local / name)]

    def _share(self) -> None:
        """Make one stream for the hosts that lack something, if that saves enough."""
        links = [link for link in self._links if "1" in self._wanted[link]]
        sizes = {each: self._size(each) for each in {self._wanted[link] for link in links}}
        union = "".join(map(max, zip(*sizes, strict=True)))
        separately = sum(sizes[self._wanted[link]] for link in links)
        if separately - self._size(union) * spread.copies(links) >= spread.WORTH_SAVING:
            self._shared = self._stream(links, union)

    def _chosen(self, marks: str) -> list[Any]:
        return list(itertools.compress(self._entries, map("1".__eq__, marks)))

    def _size(self, marks: str) -> int:
        return sum(max(entry[1], 0) for entry in self._chosen(marks))

    def _stream(self, links: Sequence[Link], marks: str) -> spread.Spread:
        def source() -> Iterator[bytes]:
            yield marks.encode()
            for entry in self._chosen(marks):
                yield from self._content(entry)

        return spread.Spread(links, source, len(marks) + self._size(marks), self._progress)
