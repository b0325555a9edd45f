"""Sends one stream of bytes to many hosts, so that it leaves this machine once.

The hosts form a chain, on their internal addresses:

1. Each gets a key that is made for this stream, and answers with the port on which it listens.
2. Each gets the address of the host before it, and answers whether it has connected.
3. Each learns whether the next host has connected, and stops listening.
4. A host that has not connected gets the stream from here, and every host passes it on.
5. A host whose neighbour fails says how much it has, and gets the rest from here.
"""

from __future__ import annotations

import asyncio
import datetime
import itertools
import json
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tpukit._hosts import loop
from tpukit._hosts.remote.spread import HEADER, message
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import Link
from tpukit._render.output import TransferProgress

# Gives the same bytes each time it is called. It is read in a thread.
Source = Callable[[], Iterable[bytes | memoryview]]

# A chain costs two round trips, in which a home's uplink carries about this much.
WORTH_SAVING = 1 << 18
# With its header, a packet fills a whole number of SSH's packets.
_PACKET = (1 << 18) - HEADER.size
_SAMPLE = 1 << 12
# Each copy on its way holds SSH's window here, about 3 MB. They share one uplink in any case.
_COPIES_AT_ONCE = 4
_END = HEADER.pack(False, 0)


async def hear(process: scripts.RemoteProcess) -> Any:
    """The next value that the host gives to `spread.say`."""
    try:
        _, size = HEADER.unpack(await process.stdout.readexactly(HEADER.size))
        return json.loads(await process.stdout.readexactly(size))
    except asyncio.IncompleteReadError:
        await scripts.answer(process)
        raise


async def say(process: scripts.RemoteProcess, value: object) -> None:
    """Send a value to the host's `spread.hear`."""
    await _send(process, message(value))


async def _send(process: scripts.RemoteProcess, data: bytes) -> None:
    try:
        await process.send(data)
    except BrokenPipeError:
        await scripts.answer(process)  # A process that has ended says why.
        raise


def _pairs(links: Sequence[Link]) -> list[tuple[Link, Link]]:
    """Each host with the next, but for those that a firewall has lately kept apart."""
    return [
        (one, other)
        for one, other in itertools.pairwise(links)
        if one.pool.state.cut_off_until.get((one.worker, other.worker), 0) < time.monotonic()
    ]


def copies(links: Sequence[Link]) -> int:
    """How often a long stream for those hosts is expected to leave this machine."""
    return len(links) - len(_pairs(links))


class Spread:
    """One stream of about `size` bytes for some hosts. Make it on the hosts' loop.

    Neighbours wait for each other, so call `deliver` or `leave` for all of the links at once.
    If a connection drops, cancel them all and make a new stream. The host may not notice the drop
    for minutes, and the hosts after it would wait for it.
    """

    def __init__(
        self,
        links: Sequence[Link],
        source: Source,
        size: int,
        progress: TransferProgress | None = None,
    ) -> None:
        self._source = source
        self._size = size
        self._progress = progress or TransferProgress("")
        pairs = _pairs(links)
        self._after = dict(pairs) if size * len(pairs) >= WORTH_SAVING else {}
        self._before = {other: one for one, other in self._after.items()}
        self._chain = {*self._before, *self._after}
        self._opened: set[Link] = set()
        self._turns = asyncio.Semaphore(_COPIES_AT_ONCE)
        self._key = _new_key() if self._chain else ""
        future = asyncio.get_running_loop().create_future
        self._ports: dict[Link, asyncio.Future[int | None]] = {e: future() for e in self._chain}
        self._joined: dict[Link, asyncio.Future[bool]] = {e: future() for e in self._chain}

    def leave(self, link: Link) -> None:
        """Let the others go on without that host. This does nothing once it has joined them."""
        if link in self._chain:
            if not self._ports[link].done():
                self._ports[link].set_result(None)
            if not self._joined[link].done():
                self._joined[link].set_result(False)

    def opening(self, link: Link) -> bytes:
        """The `first_input` of a process that starts with this stream, if it is to save a trip."""
        if link in self._chain or self._size > _PACKET:
            return b""
        self._opened.add(link)
        packets = [_packed(block)[0] for block in _blocks(self._source(), 0)]
        return b"".join([message(None), *packets, _END])

    async def deliver(self, process: scripts.RemoteProcess) -> None:
        """Serve a process's `spread.receiving`, until it has the whole stream."""
        link, has_joined = process.link, False
        if link in self._opened:
            await hear(process)
            return
        try:
            if link in self._chain:
                has_joined = await self._join(process)
            else:
                await say(process, None)
        finally:
            self.leave(link)
        received = await hear(process) if has_joined else 0
        if received is not None:
            self._progress.total += max(self._size - received, 0)
            async with self._turns:
                await self._feed(process, received)
            await hear(process)

    async def _join(self, process: scripts.RemoteProcess) -> bool:
        link, timeouts = process.link, process.link.timeouts
        before, after = self._before.get(link), self._after.get(link)
        address = link.host.ip_address if after else None
        await say(process, {"key": self._key, "address": address, "seconds": timeouts.peer_connect})
        self._ports[link].set_result(await hear(process))
        port = await asyncio.shield(self._ports[before]) if before else None
        asked = time.monotonic()
        await say(process, [before.host.ip_address, port] if before and port else None)
        has_joined = bool(await hear(process))
        self._joined[link].set_result(has_joined)
        # A refusal costs no time, so only silence is worth remembering.
        if before and not has_joined and (now := time.monotonic()) - asked >= timeouts.peer_connect:
            link.pool.state.cut_off_until[before.worker, link.worker] = now + timeouts.peer_recheck
        await say(process, await asyncio.shield(self._joined[after]) if after else False)
        return has_joined

    async def _feed(self, process: scripts.RemoteProcess, start: int) -> None:
        packets = map(_packed, _blocks(self._source(), start))
        coming = asyncio.create_task(asyncio.to_thread(next, packets, None))
        try:
            while packet := await coming:
                # The next packet is read while this one is sent.
                coming = asyncio.create_task(asyncio.to_thread(next, packets, None))
                await _send(process, packet[0])
                self._progress.done += packet[1]
        finally:
            await loop.cancel([coming])
        await _send(process, _END)


def _blocks(pieces: Iterable[bytes | memoryview], start: int) -> Iterator[bytes]:
    """The bytes from `start` on, a packet's worth at a time."""
    parts, room = [], _PACKET
    for piece in pieces:
        whole = memoryview(piece).cast("B")
        rest, start = whole[start:], max(start - len(whole), 0)
        while rest:
            parts.append(rest[:room])
            rest, room = rest[room:], room - len(parts[-1])
            if not room:
                yield b"".join(parts)
                parts, room = [], _PACKET
    if parts:
        yield b"".join(parts)


def _packed(block: bytes) -> tuple[bytes, int]:
    """A packet, and its content's size. A sample tells source code from weights, cheaply."""
    sample = memoryview(block)[len(block) // 2 :][:_SAMPLE]
    shrinks = len(zlib.compress(sample, 1)) < 0.7 * len(sample)
    data = zlib.compress(block, 1) if shrinks else block
    return HEADER.pack(shrinks, len(data)) + data, len(block)


def _new_key() -> str:
    """A private key and its own certificate, as PEM. The dates allow for any host's clock."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tpukit")])
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, form, serialization.NoEncryption())
    return (private + builder.sign(key, hashes.SHA256()).public_bytes(pem)).decode()
