"""SSH connections that open on first use and again after a drop."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from tpukit._hosts import loop
from tpukit._hosts.host_state import HostState
from tpukit._hosts.ssh import dial, fallback, keys
from tpukit._hosts.ssh.dial import asyncssh
from tpukit._hosts.ssh.iap_errors import NoListener, TunnelDown
from tpukit._hosts.ssh.routes import SshRoute, with_environment
from tpukit._hosts.timeouts import Timeouts
from tpukit._model.hosts import Host, HostSource, Login
from tpukit._model.results import worker_ranges
from tpukit._model.software import SshOptions
from tpukit.errors import PermissionDeniedError, RemoteError, TpukitError

T = TypeVar("T")

NETWORK_ERRORS = (OSError, asyncssh.Error, asyncio.IncompleteReadError)
# The size for every read. asyncssh reopens a channel's window at each read, even if more data is
# buffered. So a reader must take all buffered data, or a fast sender fills memory.
ALL_THAT_HAS_COME = 1 << 30
# What OpenSSH and AsyncSSH say when a connection has as many sessions as they allow.
_FULL = ("open failed", "Too many open sessions")
_CLOSING_SECONDS = 0.25
_ASLEEP_SECONDS = 5.0


class Unreachable(RemoteError):
    """The network failed, and the cloud does not say that the host is gone."""


class _SharedCall(Generic[T]):
    """Runs a blocking function in a thread. Callers that overlap share one call and its result."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._task: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(loop.in_daemon_thread(self._function))
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._task)


class LinkPool:
    """The links to all of a resource's hosts. `closers` are called when the pool closes."""

    def __init__(
        self, source: HostSource, name: str, home: Path, options: SshOptions, state: HostState
    ) -> None:
        self.state = state
        self.name = name
        self.home = home
        self.options = with_environment(options)
        self.closed = False
        self.closers: set[Callable[[], None]] = set()
        self._authorize = _SharedCall(lambda: source.authorize(keys.public_key(home)))
        self._loss = _SharedCall(source.loss)
        self._links: list[Link] = []
        self._authorized_at = 0.0

    async def links(self) -> Sequence[Link]:
        """A link per host, in worker order, not necessarily connected."""
        if not self._links:
            self._adopt(await self._authorize())
        return self._links

    def _adopt(self, logins: Sequence[Login]) -> None:
        self._authorized_at = time.monotonic()
        dial.make_room(self, len(logins))
        self._links = self._links or [Link(self, login) for login in logins]
        for link, login in zip(self._links, logins, strict=False):
            link.login = login

    async def reauthorize(self, since: float) -> None:
        """Fetch addresses and keys again, unless that was done after the time `since`."""
        if self._authorized_at < since:
            # The hosts may well be reachable while the cloud's API is not.
            with contextlib.suppress(TpukitError):
                self._adopt(await self._authorize())

    async def raise_if_lost(self) -> None:
        """Raise if the cloud confirms that the hosts are lost, or if the pool is closed."""
        if error := await self._loss():
            raise error
        if self.closed:
            raise RemoteError(f"{self.name} is being stopped or deleted.")

    def close(self) -> None:
        """Close every connection and tunnel, permanently."""
        self.closed = True
        dial.free_room(self)
        for link in self._links:
            link.drop()
        for closer in list(self.closers):
            closer()


class Link:
    """The connection to one host.

    Attributes:
        epoch: Increases at each reconnection, since the host may have changed in between.
        last_heard: When the host last sent any data, on the monotonic clock.
        fatal_error: While this is set, every attempt to connect raises it.
        iap_failure: Why IAP gave no tunnel at the last attempt, with the remedy.
    """

    def __init__(self, pool: LinkPool, login: Login) -> None:
        self.pool = pool
        self.login = login
        self.epoch = 0
        self.last_heard = 0.0
        self.fatal_error: TpukitError | None = None
        self.iap_failure: str | None = None
        self._waits: set[asyncio.Timeout] = set()
        self._connections: list[asyncssh.SSHClientConnection] = []
        self._connecting: asyncio.Task[asyncssh.SSHClientConnection] | None = None
        self._dialled = False
        self._fell_back = False
        self._channels_opened = 0
        self._refusals = 0
        self._next_login = 0.0

    @property
    def timeouts(self) -> Timeouts:
        return self.pool.state.timeouts

    @property
    def host(self) -> Host:
        return self.login.host

    @property
    def worker(self) -> int:
        return self.login.host.worker

    @property
    def route(self) -> SshRoute:
        """The route of the last connection, or else the one that is tried first."""
        route = self._first_route
        return (route.fallback if self._fell_back else None) or route

    @property
    def _first_route(self) -> SshRoute:
        return SshRoute(self.login, self.pool.options, self.pool.home)

    def __str__(self) -> str:
        return f"worker {self.worker} of {self.pool.name}"

    @property
    def is_connected(self) -> bool:
        return any(not each.is_closed() for each in self._connections)

    @property
    def silence(self) -> float:
        return time.monotonic() - self.last_heard

    def _on_data(self) -> None:
        self.last_heard = time.monotonic()

    def fail(self, error: TpukitError) -> None:
        """Drop the connections, and make every wait for this host raise the error."""
        self.fatal_error = error
        self.drop()
        while self._waits:
            self._waits.pop().reschedule(0)

    def drop(self) -> None:
        """Close the connections; the next use opens another."""
        for connection in self._connections:
            connection.abort()
        self._connections.clear()

    async def open(self, channel: Callable[[asyncssh.SSHClientConnection], Awaitable[T]]) -> T:
        """Open a channel, on a new connection if the present one turns out dead or full.

        Opening must have no effect on the host, since it may be tried again.
        """
        failure: Exception | None = None
        # sshd allows ten sessions on a connection; those that are open carry on.
        full: list[asyncssh.SSHClientConnection] = []
        failures, opened = 0, self._channels_opened
        while failures < 3:
            connection = await self.connection(besides=full)
            try:
                made = await channel(connection)
                self._channels_opened += 1
                return made
            except NETWORK_ERRORS as error:
                failure = error
                # A connection that is going down refuses channels before it counts as closed.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(connection.wait_closed(), _CLOSING_SECONDS)
                refusal = error.reason if isinstance(error, asyncssh.ChannelOpenError) else None
                if refusal not in (None, *_FULL) and not connection.is_closed():
                    raise RemoteError(f"SSH on {self} refused: {refusal}") from error
                full.append(connection)
                # Count no failure if another caller took the free session, or if another connection
                # is still untried.
                has_untried = any(each not in full for each in self._connections)
                if opened == self._channels_opened and not has_untried:
                    failures += 1
                opened = self._channels_opened
        raise Unreachable(f"SSH to {self} keeps failing: {failure}", worker=self.worker)

    async def connection(
        self, besides: Sequence[asyncssh.SSHClientConnection] = ()
    ) -> asyncssh.SSHClientConnection:
        """Return an open connection that is not in `besides`, or else make a new one."""
        self._connections = [each for each in self._connections if not each.is_closed()]
        usable = [each for each in self._connections if each not in besides]
        return usable[-1] if usable else await self._connect()

    async def _connect(self) -> asyncssh.SSHClientConnection:
        while not self.fatal_error:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as wait:
                    self._waits.add(wait)
                    try:
                        return await self._keep_trying()
                    finally:
                        self._waits.discard(wait)
        raise self.fatal_error

    async def _keep_trying(self) -> asyncssh.SSHClientConnection:
        started, pause, slept = time.monotonic(), 0.25, _time_asleep()
        while True:
            tried = time.monotonic()
            try:
                with dial.explaining_file_limit():
                    return await self._shared_attempt()
            except asyncssh.HostKeyNotVerifiable as error:
                # A host that has just booted may publish its new key after it starts to answer.
                known = self.route.trusted_keys()
                await self.pool.reauthorize(tried)
                if self.route.trusted_keys() == known:
                    raise self._changed_key() from error
            except PermissionDeniedError:
                await self.pool.raise_if_lost()  # IAP may also say this of a VM that is gone.
                raise
            except NETWORK_ERRORS as error:
                state, refused = self.pool.state, isinstance(error, asyncssh.PermissionDenied)
                # A closed laptop wakes briefly with no network, which says nothing of the host.
                has_slept = _time_asleep() > slept + _ASLEEP_SECONDS
                if has_slept or (state.rejoins and state.reached and not refused):
                    started, slept = time.monotonic(), _time_asleep()
                elif time.monotonic() - started >= self.pool.options.timeout:
                    await self.pool.raise_if_lost()
                    raise self._unreachable(error) from error
                await asyncio.sleep(pause)
                pause = min(pause * 2, self.timeouts.longest_connect_pause)

    async def _shared_attempt(self) -> asyncssh.SSHClientConnection:
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._attempt())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._connecting)

    async def _attempt(self) -> asyncssh.SSHClientConnection:
        await asyncio.sleep(self._next_login - time.monotonic())
        if self._dialled or self.pool.closed:
            now = time.monotonic()
            await self.pool.raise_if_lost()
            await self.pool.reauthorize(now)
        self._dialled = True
        route = self.route if self.is_connected else self._first_route
        trusted = route.trusted_keys()
        try:
            connection, route = await fallback.dial(route, trusted, self.timeouts, self._on_data)
        except asyncssh.PermissionDenied:
            pauses = self.timeouts.pauses_after_refusal
            pause = pauses[min(self._refusals, len(pauses) - 1)]
            self._next_login = time.monotonic() + min(pause, self.pool.options.timeout / 2)
            self._refusals += 1
            raise
        except TunnelDown as error:
            self.iap_failure = f"So far, {error}. {error.hint}"
            raise
        self.iap_failure = None
        self._refusals, self._fell_back = 0, route.iap is not None
        if self.pool.closed:
            connection.abort()
            await self.pool.raise_if_lost()
        if seen := connection.get_server_host_key():
            try:
                route.pin(trusted or (" ".join(seen.export_public_key().decode().split()[:2]),))
            except TpukitError:
                connection.abort()
                raise
        if not self.is_connected:
            self.epoch += 1
        self._connections.append(connection)
        self.pool.state.reached = True
        return connection

    def _changed_key(self) -> RemoteError:
        if self.login.host_keys:
            hint = "It is not the key that Google reports, so something else answers there."
        else:
            hint = f"If you know that the host was rebuilt, remove {self.route.pin_path}."
        return RemoteError(
            f"The SSH host key of {self} has changed, so tpukit refused to connect.",
            hint=hint,
            worker=self.worker,
        )

    def _unreachable(self, error: Exception) -> Unreachable:
        route, seconds = self._first_route, self.pool.options.timeout
        if isinstance(error, asyncssh.PermissionDenied):
            what = f"{self} still refuses tpukit's key for user {self.login.user!r}"
            hint = "With OS Login, your account needs the role roles/compute.osAdminLogin."
        elif isinstance(error, TunnelDown) and not (self.epoch and isinstance(error, NoListener)):
            what, hint = f"{self} does not answer {route}", error.hint
        else:
            what = f"{self} does not answer {route}"
            hint = (
                "It answered earlier, so the host or the network has gone down."
                if self.epoch
                else "Check that a firewall rule lets SSH in. On a private network, use "
                "ssh(iap=True), ssh(jump=...) or ssh(proxy_command=...)."
            )
        return Unreachable(
            f"After {seconds:g} s, {what} ({str(error) or 'timed out'}).",
            hint=hint,
            worker=self.worker,
        )


async def connect(links: Sequence[Link], note: Callable[[str], object] = loop.do_nothing) -> None:
    """Wait until every one of those hosts answers, and say so if that takes a while."""

    def tell() -> None:
        late = [link for link in missing if not link.is_connected]
        workers = worker_ranges({link.worker for link in late})
        cause = next((f" {link.iap_failure}" for link in late if link.iap_failure), "")
        note(f"Waiting for SSH on worker {workers} of {links[0].pool.name}.{cause}")

    if missing := [link for link in links if not link.is_connected]:
        notice = asyncio.get_running_loop().call_later(links[0].timeouts.waiting_notice, tell)
        try:
            await loop.together(link.connection() for link in missing)
        finally:
            notice.cancel()


def _time_asleep() -> float:
    """A value that grows by the time this machine sleeps, when the monotonic clock stops."""
    return time.time() - time.monotonic()
