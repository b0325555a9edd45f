"""One end of a ZeroMQ connection, on a stream that is already open (ZMTP 3.0, ZeroMQ's RFC 23).

libzmq can only make its own connections. To reach an SSH channel it would need several descriptors
and a local listener, which other users could connect to. It would also hide a lost connection.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tpukit._hosts.ssh.connections import ALL_THAT_HAS_COME

# The signature, version 3.0 and no encryption, which SSH supplies.
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_MORE, _LONG, _COMMAND = 1, 2, 4
_CHUNK = 1 << 17


class Socket:
    """For one reader and one writer at a time. A lost connection raises one of `NETWORK_ERRORS`."""

    def __init__(self, reader: Any, writer: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._unread = bytearray()

    async def handshake(self, kind: bytes) -> None:
        """Start as a ``DEALER`` socket, or as a ``SUB`` socket that subscribes to everything."""
        ready = b"\x05READY\x0bSocket-Type" + len(kind).to_bytes(4) + kind
        self._writer.write(_GREETING + _header(_COMMAND, len(ready)) + ready)
        await self._take(len(_GREETING))
        await self._frame()
        if kind == b"SUB":
            await self.send([[b"\x01"]])

    async def send(self, frames: Sequence[Sequence[bytes]]) -> None:
        """Send a message, of which each frame is given in pieces.

        If this is cancelled, half a message may have gone, and the socket must be closed.
        """
        unsent = bytearray()
        for number, frame in enumerate(frames, 1):
            unsent += _header(_MORE if number < len(frames) else 0, sum(map(len, frame)))
            for chunk in _chunks(frame):
                if len(unsent) >= _CHUNK:
                    self._writer.write(unsent)
                    unsent = bytearray()
                    await self._writer.drain()
                unsent += chunk
        self._writer.write(unsent)

    async def receive(self) -> list[bytes]:
        """The frames of the next message."""
        frames, flags = [], _MORE
        while flags & _MORE:
            flags, frame = await self._frame()
            frames.append(frame)
        return frames

    async def _frame(self) -> tuple[int, bytes]:
        (flags,) = await self._take(1)
        size = int.from_bytes(await self._take(8 if flags & _LONG else 1))
        return flags, await self._take(size)

    async def _take(self, size: int) -> bytes:
        while len(self._unread) < size:
            if not (data := await self._reader.read(ALL_THAT_HAS_COME)):
                raise ConnectionResetError
            self._unread += data
        taken = bytes(memoryview(self._unread)[:size])
        del self._unread[:size]
        return taken

    def close(self) -> None:
        """Close the socket, and discard data that has not been sent."""
        self._writer.channel.abort()


def _chunks(pieces: Sequence[bytes]) -> Iterator[bytes]:
    """The same bytes in small parts, so that a large argument is not copied whole for each host."""
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK):
            yield piece[start : start + _CHUNK]


def _header(flags: int, size: int) -> bytes:
    return bytes([flags, size]) if size < 256 else bytes([flags | _LONG]) + size.to_bytes(8)
