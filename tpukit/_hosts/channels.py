"""ipyparallel's client of one host's controller, through tunnels and for use on the loop.

The library's client neither notices a lost connection nor mends it. So a channel ends with the
first of its tunnels, and the next one asks the controller what became of a call in flight.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import ipyparallel
from ipyparallel.serialize import Reference, deserialize_object

from tpukit._hosts.clients import TUNNELLED, Client
from tpukit._hosts.connections import Link
from tpukit._hosts.machines import Machines
from tpukit._hosts.tunnels import Tunnel
from tpukit.errors import RemoteError

T = TypeVar("T")

_OUTPUT_SECONDS = 5.0
_BUSY_SECONDS = 5.0


class Broken(Exception):
    """The network dropped or the engine ended; only the host can say which."""


class NeverRan(Exception):
    """The engine did not get that call, and will refuse it should it yet arrive."""


class Channel:
    """For one caller at a time.

    Attributes:
        on_output: Hears the type and content of whatever the engine shows, from any thread.
    """

    def __init__(self, machines: Machines, link: Link, state: dict[str, Any]) -> None:
        self.ident: str = state["ident"]
        self.is_broken = False
        self.on_output: Callable[[str, dict[str, Any]], None] | None = None
        self._machines = machines
        self._link = link
        self._state = state
        self._closers: list[Callable[[], object]] = []
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._greeting = ""

    async def open(self, on_delay: Callable[[], None] = lambda: None) -> None:
        """Connect, and wait until the engine has done all that it was given before."""
        self._machines.closers.add(self.close)
        try:
            await self._connect()
            await self._greet(on_delay)
        except BaseException:
            self.close()
            raise

    async def _connect(self) -> None:
        ports = {}
        for name in TUNNELLED:
            tunnel = Tunnel(self._machines, self._link, self._state[name], on_end=self.close)
            ports[name] = await tunnel.listen()
            self._closers.append(tunnel.close)
        made = _in_thread(lambda: Client(self._state, ports, self._machines.home, self._show))
        self._closers.append(lambda: made.add_done_callback(_close_client))
        try:
            self._client = await self._result(made)
        except TimeoutError:
            raise Broken from None

    def close(self) -> None:
        self.is_broken = True
        self._machines.closers.discard(self.close)
        closers, self._closers = self._closers, []
        for closer in closers:
            closer()
        self._changed.set()

    def _show(self, kind: str, content: dict[str, Any]) -> None:
        if listener := self.on_output:
            listener(kind, content)

    async def _greet(self, on_delay: Callable[[], None]) -> None:
        """Both sockets drop what is sent before they have joined, so this repeats."""
        notice, pause = self._loop.call_later(_BUSY_SECONDS, on_delay), 0.1
        try:
            sent = self.send("greet")
            while not (await self._wait(sent, pause) and await self._wait(sent.shown, 0.5)):
                sent, pause = self.send("greet"), pause * 2
        finally:
            notice.cancel()
        self._machines.mask.include(self._value(sent))
        (self._greeting,) = sent.msg_ids

    def send(self, function: str, *arguments: Any) -> Any:
        """Have the engine apply a function of the kernel module, and give the AsyncResult."""
        if self.is_broken:
            raise Broken
        reference = Reference(f"__import__('tpukit_kernel').{function}")
        return self._client.apply(reference, *arguments)

    async def outcome(self, sent: Any) -> Any:
        """What it returned, once its output has come too."""
        await self._wait(sent)
        with contextlib.suppress(Broken):
            await self._wait(sent.shown, _OUTPUT_SECONDS)
        return self._value(sent)

    async def rejoin(self, sent: Any) -> Any:
        """In place of `open`: connect, and give the outcome of what an earlier channel sent."""
        (identity,) = sent.msg_ids
        self._machines.closers.add(self.close)
        try:
            await self._connect()
            await self._result(self._client.abort(identity, block=False))
            await self._greet(lambda: None)
            # The controller records in order, so once it knows of the greeting its word is final.
            while await self._recorded(self._greeting) != "completed":
                await asyncio.sleep(0.02)
            if not await self._recorded(identity):
                raise NeverRan
            found = await self._ask(
                self._client.db_query, {"msg_id": identity}, ["result_content", "result_buffers"]
            )
        except NeverRan:
            raise
        except BaseException:
            self.close()
            raise
        if not found:
            raise self._failure("the call ended, but later ones have replaced its result")
        reply = found[0]["result_content"]
        if reply["status"] == "aborted":
            raise NeverRan
        if reply["status"] != "ok":
            raise self._failure(f"{reply.get('ename')}: {reply.get('evalue')}")
        return deserialize_object(found[0]["result_buffers"])[0]

    async def _recorded(self, identity: str) -> str | None:
        try:
            status = await self._ask(self._client.result_status, [identity])
        except ipyparallel.RemoteError as error:
            if error.ename == "KeyError":
                return None
            raise self._failure(f"{error.ename}: {error.evalue}") from None
        return "completed" if status["completed"] else "pending"

    def _value(self, sent: Any) -> Any:
        if error := sent.exception():
            raise self._failure(str(error))
        return sent.result()

    def _failure(self, what: str) -> RemoteError:
        return RemoteError(
            self._machines.mask(f"Python on {self._link} failed: {what}"),
            hint="restart_python() gives a fresh one.",
            worker=self._link.worker,
        )

    async def _ask(self, query: Callable[..., T], *arguments: Any) -> T:
        return await self._result(_in_thread(lambda: query(*arguments)))

    async def _result(self, future: Future[T]) -> T:
        await self._wait(future)
        if future.exception() and self.is_broken:
            raise Broken
        return future.result()

    async def _wait(self, future: Future[Any], seconds: float | None = None) -> bool:
        """Whether it ends in time. Unlike asyncio's wrapper, this never cancels it."""
        if not future.done():
            future.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._changed.set))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not future.done():
                    if self.is_broken:
                        raise Broken
                    self._changed.clear()
                    await self._changed.wait()
        return future.done()


def _in_thread(work: Callable[[], T]) -> Future[T]:
    """Not in a pool: each host needs one at once, and none may hold up the interpreter's exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tpukit-engine", daemon=True).start()
    return future


def _close_client(made: Future[Client]) -> None:
    if not made.exception():
        made.result().close()
