"""Receives a stream that several hosts need, and passes it on to the next of them.

The client talks to each host on standard input and output, in packets. `_hosts/files/spread.py`
describes the conversation. Hosts talk by TLS, and both prove that they have the stream's key.
"""

from __future__ import annotations

import contextlib
import io
import json
import socket
import struct
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from typing import IO, Any

# Whether the packet is compressed, and its length. An empty packet ends a stream.
HEADER = struct.Struct("!?I")
_CUT_SHORT = "The upload was cut short."
_LISTENING_SECONDS = 60
_HANDSHAKE_SECONDS = 10
_STALL_SECONDS = 30
_KEEPALIVE = {"TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}


def message(value: object) -> bytes:
    data = json.dumps(value).encode()
    return HEADER.pack(False, len(data)) + data


def say(value: object) -> None:
    """Send the client a message."""
    try:
        sys.stdout.buffer.write(message(value))
        sys.stdout.buffer.flush()
    except OSError:
        sys.exit(_CUT_SHORT)


def hear() -> Any:
    """The client's next message."""
    return json.loads(_from_client()[1])


def _packet(source: IO[bytes]) -> tuple[bool, bytes]:
    if len(header := source.read(HEADER.size)) == HEADER.size:
        is_compressed, size = HEADER.unpack(header)
        if len(data := source.read(size)) == size:
            return is_compressed, data
    raise ConnectionResetError


def _from_client() -> tuple[bool, bytes]:
    try:
        return _packet(sys.stdin.buffer)
    except OSError:
        sys.exit(_CUT_SHORT)


class _Neighbours:
    """The connections from the host before this one, and to the host after it."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.before: IO[bytes] | None = None
        self.after: socket.socket | None = None
        self._stack = stack
        self._contexts: list[Any] = []

    def meet(self, key: str, address: str | None, seconds: float) -> None:
        with contextlib.ExitStack() as listening:
            port = None
            # A full disk, or a Python without ssl, leaves the way through the client.
            with contextlib.suppress(OSError, ImportError):
                self._load(key)
                port = self._listen(address, listening) if address else None
            say(port)
            if (source := hear()) and self._contexts:
                with contextlib.suppress(OSError):
                    self._connect(tuple(source), seconds)
            say(self.before is not None)
            has_follower = hear()
        if not has_follower:
            self.drop_follower()

    def _load(self, key: str) -> None:
        import ssl  # Slow to import, and most streams are too short to spread.

        contexts = [
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        ]
        with tempfile.NamedTemporaryFile("w") as file:  # ssl reads keys only from files.
            file.write(key)
            file.flush()
            for context in contexts:
                context.minimum_version = ssl.TLSVersion.TLSv1_2
                context.check_hostname = False
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_cert_chain(file.name)
                context.load_verify_locations(file.name)
        self._contexts = contexts

    def _listen(self, address: str, listening: contextlib.ExitStack) -> int:
        listener = socket.create_server((address, 0))

        def close() -> None:
            with listener, contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    # A thread for each, so that a silent stranger keeps nobody waiting.
                    caller = listener.accept()[0]
                    threading.Thread(target=self._admit, args=(caller,), daemon=True).start()

        # A laptop that goes to sleep now never says that it has gone.
        limit = threading.Timer(_LISTENING_SECONDS, close)
        listening.callback(close)
        listening.callback(limit.cancel)
        limit.start()
        threading.Thread(target=accept, daemon=True).start()
        return int(listener.getsockname()[1])

    def _admit(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError):
            caller.settimeout(_HANDSHAKE_SECONDS)
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.after = follower = self._contexts[0].wrap_socket(caller, server_side=True)
            follower.settimeout(_STALL_SECONDS)
            follower.sendall(b"+")

    def _connect(self, source: Any, seconds: float) -> None:
        with socket.create_connection(source, seconds) as plain:
            plain.settimeout(_HANDSHAKE_SECONDS)
            # Silence may be a slow laptop, so only the kernel can tell that the other host is gone.
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    plain.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            secured = self._stack.enter_context(self._contexts[1].wrap_socket(plain))
        if secured.recv(1):
            secured.settimeout(None)
            self.before = self._stack.enter_context(secured.makefile("rb"))

    def pass_on(self, is_compressed: bool, data: bytes) -> None:
        try:
            if self.after:
                self.after.sendall(HEADER.pack(is_compressed, len(data)) + data)
        except OSError:
            self.drop_follower()  # It asks the client for the rest.

    def drop_follower(self) -> None:
        if self.after:
            self.after.close()
        self.after = None


def _pieces(neighbours: _Neighbours) -> Iterator[bytes]:
    received = 0
    while True:
        try:
            is_compressed, data = (
                _packet(neighbours.before) if neighbours.before else _from_client()
            )
        except OSError:
            neighbours.before = None
            say(received)
            continue
        neighbours.pass_on(is_compressed, data)
        if not data:
            say(None)
            return
        data = zlib.decompress(data) if is_compressed else data
        received += len(data)
        yield data


class _Reader(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


@contextlib.contextmanager
def receiving() -> Iterator[io.BufferedReader]:
    """The stream that the client's `Spread.deliver` sends. Print nothing inside the block.

    If the stream is cut short, a read ends the process with `SystemExit`.
    """
    with contextlib.ExitStack() as stack:
        neighbours = _Neighbours(stack)
        stack.callback(neighbours.drop_follower)
        if invitation := hear():
            neighbours.meet(**invitation)
        pieces = _pieces(neighbours)
        yield io.BufferedReader(_Reader(pieces), 1 << 16)
        for _ in pieces:  # The next host needs all of it.
            pass
