"""One connection to one host's ipyparallel controller, in ipyparallel's own protocol.

ipyparallel's Client costs a thread and seven sockets for each controller, and keeps all output in
memory. This needs two of those sockets, and uses the library's messages and serialisation.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import zmq
import zmq.asyncio
from ipyparallel.serialize import Reference, deserialize_object, pack_apply_message
from jupyter_client.session import Session

from tpukit._hosts.connections import Link
from tpukit._hosts.machines import Machines
from tpukit._hosts.tunnels import Tunnel
from tpukit.errors import RemoteError

_PERFORM = "__import__('tpukit_kernel').perform"
_OUTPUT_SECONDS = 5.0


class Broken(Exception):
    """The network dropped or the engine ended; only the host can say which."""


class Channel:
    """For use on the loop, by one request at a time."""

    def __init__(self, machines: Machines, link: Link, state: dict[str, Any]) -> None:
        self.is_broken = False
        self.on_output: Callable[[str, dict[str, Any]], None] | None = None
        self._machines = machines
        self._link = link
        self._state = state
        self._session = Session(key=state["key"].encode())
        self._closers: list[Callable[[], object]] = []
        self._changed = asyncio.Event()
        self._sent: set[str] = set()
        self._reply: dict[str, Any] | None = None
        self._is_idle = False

    async def open(self) -> None:
        self._machines.closers.add(self.close)
        self._requests = await self._socket(zmq.DEALER, "mux")
        (await self._socket(zmq.SUB, "iopub")).subscribe(b"")

    async def _socket(self, kind: int, name: str) -> zmq.asyncio.Socket:
        tunnel = Tunnel(self._machines, self._link, self._state[name], on_end=self.close)
        port = await tunnel.listen()
        self._closers.append(tunnel.close)
        socket = zmq.asyncio.Context.instance().socket(kind)
        socket.linger = 0
        # Only who can read the host's files knows this key, which keeps other users out.
        socket.curve_serverkey = self._state["curve_serverkey"].encode()
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.connect(f"tcp://127.0.0.1:{port}")
        self._closers += [asyncio.create_task(self._read(socket)).cancel, socket.close]
        return socket

    def close(self) -> None:
        self.is_broken = True
        self._machines.closers.discard(self.close)
        closers, self._closers = self._closers, []
        for closer in closers:
            closer()
        self._changed.set()

    async def _read(self, socket: zmq.asyncio.Socket) -> None:
        try:
            while True:
                _, frames = self._session.feed_identities(await socket.recv_multipart())
                self._take(self._session.deserialize(frames))
        finally:
            self.close()

    def _take(self, message: dict[str, Any]) -> None:
        kind, content = message["msg_type"], message["content"]
        if message["parent_header"].get("msg_id") in self._sent:
            if kind == "apply_reply":
                self._reply = message
            self._is_idle |= kind == "status" and content["execution_state"] == "idle"
            self._changed.set()
        if self.on_output:
            self.on_output(kind, content)

    def _send(self, header: bytes, payload: bytes) -> None:
        if self.is_broken:
            raise Broken
        message = self._session.msg("apply_request", {})
        self._sent.add(message["msg_id"])
        frames = self._session.serialize(message, ident=self._state["ident"].encode())
        buffers = pack_apply_message(Reference(_PERFORM), (header, payload), {})
        self._requests.send_multipart([*frames, *buffers], copy=False)

    async def _until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        try:
            async with asyncio.timeout(seconds):
                while not condition():
                    if self.is_broken:
                        raise Broken
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            return False
        return True

    async def greet(self, on_delay: Callable[[], None]) -> None:
        """Wait until the engine answers on both sockets, which drop what is sent too early."""
        pause = 0.1
        self._send(b"null", b"")
        while not await self._until(lambda: self._reply and self._is_idle, pause):
            if pause < 5.0 <= pause * 2:
                on_delay()
            pause = min(pause * 2, 5.0)
            self._send(b"null", b"")

    async def request(self, header: bytes, payload: bytes) -> bytes:
        """What the kernel's `perform` returns, once its output has come too."""
        self._sent, self._reply, self._is_idle = set(), None, False
        self._send(header, payload)
        await self._until(lambda: self._reply, None)
        await self._until(lambda: self._is_idle or self.is_broken, _OUTPUT_SECONDS)
        reply: Any = self._reply
        self._reply = None
        if reply["content"]["status"] != "ok":
            what = f"{reply['content'].get('ename')}: {reply['content'].get('evalue')}"
            raise RemoteError(f"Python on {self._link} failed: {what}", worker=self._link.worker)
        return bytes(deserialize_object(reply["buffers"])[0])
