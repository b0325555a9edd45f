"""The client's side of one host's kernel, which outlives calls and connections."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from jupyter_client.session import Session

from tpukit._hosts import loop
from tpukit._hosts.machines import Machines
from tpukit._hosts.python import zmtp
from tpukit._hosts.remote import versions
from tpukit._hosts.setup.environments import Environments
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import NETWORK_ERRORS, Link
from tpukit._hosts.ssh.dial import asyncssh
from tpukit._hosts.ssh.liveness import HostDead
from tpukit._model.masking import Mask
from tpukit._render.output import Console
from tpukit.errors import RemoteError, TpukitError

_SOURCES = (
    *("supervisor", "stopping", "server", "kernel", "output"),
    *("imports", "pools", "pickling", "portable"),
)
# Goes up whenever a kernel that an earlier tpukit left running would misunderstand this one.
_PROTOCOL = 1
_RICH = ("display_data", "update_display_data", "execute_result", "clear_output")
_ATTEMPTS = 3


def _code() -> dict[str, str]:
    return {name: scripts.source(name) for name in _SOURCES}


class Engine:
    """Starts, calls and stops one host's kernel.

    Call only from the hosts' event loop, while holding the host's `CallLock`.

    Attributes:
        python: The kernel's Python version, known once it has been reached.
        reads_staged: Whether it takes arguments from `staging`. An earlier tpukit's does not.
    """

    def __init__(self, machines: Machines, environments: Environments, link: Link) -> None:
        self.link = link
        self.python = ""
        self.reads_staged = False
        self._machines = machines
        self._environments = environments
        self._ident: str | None = None
        self._channel: Channel | None = None

    @property
    def is_connected(self) -> bool:
        return self._channel is not None and not self._channel.is_broken

    async def renew(self, console: Console) -> list[str]:
        """`stop`, and then `ready` unless something survives."""
        state: dict[str, Any] = {"needs_sources": True}
        if self.python:
            digests = {e: hashlib.sha256(text.encode()).hexdigest() for e, text in _code().items()}
            state = await self._start("renew", sources={}, stored=digests)
        if "needs_sources" in state:
            state = await self._start("renew", stored={})
        self._forget()
        if "survivors" not in state:
            await self.ready(console, state)
        return list(state.get("survivors", ()))

    async def ready(self, console: Console, found: dict[str, Any] | None = None) -> None:
        """Reach the host's kernel, or start one. `found` is what the host has just said of it."""
        busy = f"{self.link} is busy with an earlier call; restart_python() would end that."
        for _ in range(_ATTEMPTS):
            state, found = await self._ensure(console, found), None
            if self._ident not in (None, state["ident"]):
                console.note(f"Python on {self.link} has restarted, and its state was lost.")
            if state["is_outdated"]:
                console.note(
                    f"Calls and cells on {self.link} still use Python {state['python']}, though "
                    "its environment has another now; restart_python() changes to that."
                )
            self._ident, self.python = state["ident"], state["python"]
            self.reads_staged = "reads_staged" in state
            self._channel = Channel(self.link, self._machines.mask, state)
            with contextlib.suppress(ChannelBroken):
                return await self._channel.open(lambda: console.note(busy))
        raise self._no_tunnel()

    async def _ensure(self, console: Console, found: dict[str, Any] | None) -> dict[str, Any]:
        state = found or await self._start()
        if any(each in state.get("ended", "") for each in ("ImportError", "ModuleNotFoundError")):
            await self._environments.install(self.link, None, versions.KERNEL_REQUIREMENTS, console)
            state = await self._start()
        if "ended" in state:
            message = self._machines.mask(f"Python did not start on {self.link}: {state['ended']}")
            raise RemoteError(message, worker=self.link.worker)
        if state.get("protocol") != _PROTOCOL:
            raise RemoteError(
                f"Python on {self.link} was started by another version of tpukit, and this one "
                "cannot talk to it.",
                hint="restart_python() ends it, and its variables are lost. To save them first, "
                "use the version of tpukit that started it.",
                worker=self.link.worker,
            )
        return state

    async def _start(self, how: str = "ensure", **more: Any) -> dict[str, Any]:
        prelude, mask = await self._machines.work_prelude(self.link), self._machines.mask
        arguments = {"sources": _code(), "protocol": _PROTOCOL, **more}
        return dict(await scripts.ask(self.link, f"engines.{how}", prelude, mask, **arguments))

    def _no_tunnel(self) -> RemoteError:
        return RemoteError(
            f"Python runs on {self.link}, but the tunnel to it keeps closing.",
            hint="Check that its SSH server allows TCP and Unix socket forwarding, or call "
            "restart_python().",
            worker=self.link.worker,
        )

    async def perform(
        self, function: str, settings: dict[str, Any], payload: Sequence[bytes], console: Console
    ) -> dict[str, Any]:
        """Run a ``call`` or a ``cell``, once however often the connection drops.

        The outcome has the key ``error`` after any failure. It also has ``died`` if the kernel
        died, and ``gone`` if the whole host is lost.
        """
        try:
            return await self._perform_across_drops(function, settings, payload, console)
        except HostDead as error:
            return {"error": str(error), "died": True, "gone": True}

    async def _perform_across_drops(
        self, function: str, settings: dict[str, Any], payload: Sequence[bytes], console: Console
    ) -> dict[str, Any]:
        def show(kind: str, content: dict[str, Any]) -> None:
            if kind == "stream":
                stream = "stdout" if content["name"] == "stdout" else "stderr"
                console.write(self.link.worker, stream, content["text"])
            elif kind in _RICH:
                console.display(self.link.worker, kind, content)

        assert self._channel
        channel, quick_breaks, clock = self._channel, 0, asyncio.get_running_loop().time
        was_sent, is_open, ident = False, True, channel.ident
        while quick_breaks < 4 * _ATTEMPTS:
            channel.on_output, began = show, clock()
            try:
                if not is_open:
                    await channel.open()
                if was_sent:
                    outcome = await channel.ask("collect", {"tag": settings["tag"]})
                    if "never_ran" not in outcome:
                        return outcome
                # If the first request still arrives, the kernel runs only one of the two.
                was_sent = True
                if settings["is_staged"]:
                    outcome = await channel.ask(function, settings)
                    if "never_ran" not in outcome:
                        return outcome
                    settings = settings | {"is_staged": False}
                return await channel.ask(function, settings, [payload])
            except ChannelBroken:
                quick_breaks = quick_breaks + 1 if clock() - began < 1.0 else 0
            finally:
                channel.on_output = None
            await asyncio.sleep(0.05 * quick_breaks)
            state = await self._find()
            if state.get("ident") != ident:
                await self.link.pool.raise_if_lost()
                self._ident = None
                return {"error": state.get("ended", "It was restarted."), "died": True}
            channel = self._channel = Channel(self.link, self._machines.mask, state)
            is_open = False
            console.note(f"Reconnected to {self.link}; output in between is only in its log.")
        raise self._no_tunnel()

    async def _find(self) -> dict[str, Any]:
        while True:
            try:
                return dict(await scripts.ask(self.link, "engines.find"))
            except RemoteError as error:
                if not (self.link.pool.state.rejoins and scripts.was_cut_off(error)):
                    raise
            await self.link.pool.raise_if_lost()
            await asyncio.sleep(1.0)

    async def await_end(self, tag: str, seconds: float, *, interrupt: bool) -> dict[str, Any]:
        """Wait up to `seconds` for the call to end on the host, and return the call's state."""
        arguments = {"tag": tag, "seconds": seconds, "interrupt": interrupt}
        return dict(await scripts.ask(self.link, "engines.await_end", **arguments))

    async def stop(self) -> list[str]:
        """End the kernel and its children, and return the survivors. The next use starts anew."""
        survivors = list(await scripts.ask(self.link, "engines.stop"))
        self._forget()
        return survivors

    def _forget(self) -> None:
        self._ident = None
        if self._channel:
            self._channel.close()


class ChannelBroken(Exception):
    """The network dropped or the kernel ended; only the host can say which."""


class Channel:
    """Jupyter's protocol with a kernel, inside SSH. Call from the hosts' loop, one at a time.

    A channel ends with its connection. The next one asks the kernel about any unfinished call.

    Attributes:
        on_output: Called with the type and content of each output message.
    """

    def __init__(self, link: Link, mask: Mask, state: dict[str, Any]) -> None:
        self.ident: str = state["ident"]
        self.is_broken = False
        self.on_output: Callable[[str, dict[str, Any]], None] | None = None
        self._mask = mask
        self._link = link
        self._state = state
        # No digest history: it takes megabytes a host, and SSH already prevents replays.
        self._session = Session(key=state["key"].encode(), digest_history_size=0)
        self._closers: list[Callable[[], object]] = []
        self._changed = asyncio.Event()
        self._request = ""
        self._reply: dict[str, Any] | None = None
        self._has_all_output = False

    async def open(self, on_delay: Callable[[], None] = loop.do_nothing) -> None:
        """Connect, and wait until the kernel has finished all earlier requests."""
        self._link.pool.closers.add(self.close)
        notice = asyncio.get_running_loop().call_later(self._link.timeouts.busy_notice, on_delay)
        try:
            sockets = [self._connect("iopub", b"SUB"), self._connect("shell", b"DEALER")]
            _, self._shell = await loop.together(sockets)
            # Output is dropped until the kernel has taken in the subscription.
            while not self._has_all_output:
                greeting = await self.ask("greet", {}, output_seconds=0.5)
            self._mask.include(greeting["secrets"])
        except BaseException:
            self.close()
            raise
        finally:
            notice.cancel()

    async def _connect(self, name: str, kind: bytes) -> zmtp.Socket:
        async def reach(connection: asyncssh.SSHClientConnection) -> tuple[Any, Any]:
            try:
                return await connection.open_unix_connection(self._state[name])
            except asyncssh.ChannelOpenError:
                raise ChannelBroken from None  # Another connection would be refused too.

        try:
            socket = zmtp.Socket(*await self._link.open(reach))
            self._closers.append(socket.close)
            await socket.handshake(kind)
        except (TpukitError, *NETWORK_ERRORS):
            raise ChannelBroken from None
        listening = asyncio.create_task(self._listen(socket))
        listening.add_done_callback(lambda _: self.close())
        self._closers.append(listening.cancel)
        return socket

    def close(self) -> None:
        self.is_broken = True
        self._link.pool.closers.discard(self.close)
        closers, self._closers = self._closers, []
        for closer in closers:
            closer()
        self._changed.set()

    async def _listen(self, socket: zmtp.Socket) -> None:
        with contextlib.suppress(*NETWORK_ERRORS):
            while True:
                self._on_message(await socket.receive())

    def _on_message(self, frames: list[bytes]) -> None:
        message = self._session.deserialize(self._session.feed_identities(frames)[1])
        kind, content = message["msg_type"], message["content"]
        if kind not in ("status", "tpukit_reply"):
            if self.on_output:
                self.on_output(kind, content)
        elif message["parent_header"].get("msg_id") == self._request:
            if kind == "tpukit_reply":
                self._reply = content | {"buffers": [each.obj for each in message["buffers"]]}
            elif content["execution_state"] == "idle":
                self._has_all_output = True
            self._changed.set()

    async def ask(
        self,
        action: str,
        settings: dict[str, Any],
        buffers: Sequence[Sequence[bytes]] = (),
        output_seconds: float | None = None,
    ) -> dict[str, Any]:
        """Send a request. Returns the reply and its ``buffers`` once the output has arrived too."""
        if self.is_broken:
            raise ChannelBroken
        request = self._session.msg("tpukit_request", settings | {"action": action})
        self._request, self._reply, self._has_all_output = request["msg_id"], None, False
        try:
            await self._shell.send([*([e] for e in self._session.serialize(request)), *buffers])
        except BaseException as error:
            self.close()
            if isinstance(error, NETWORK_ERRORS):
                raise ChannelBroken from None
            raise
        await self._until(lambda: self._reply is not None)
        with contextlib.suppress(ChannelBroken, TimeoutError):
            async with asyncio.timeout(output_seconds or self._link.timeouts.late_output):
                await self._until(lambda: self._has_all_output)
        reply: dict[str, Any] = dict(self._reply or {})
        self._reply = None
        if "fault" in reply:
            raise RemoteError(
                self._mask(f"Python on {self._link} failed: {reply['fault']}"),
                hint="restart_python() gives a fresh one.",
                worker=self._link.worker,
            )
        return reply

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.is_broken:
                raise ChannelBroken
            self._changed.clear()
            await self._changed.wait()
