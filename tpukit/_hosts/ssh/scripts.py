"""Runs scripts on a host: bash text, or a function of a module in `remote`, sent as source."""

from __future__ import annotations

import asyncio
import binascii
import contextlib
import errno
import functools
import json
import re
import shlex
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib import resources
from typing import Any, TypeVar

from tpukit._hosts import loop
from tpukit._hosts.remote.activity import POLLING, USED_FILE
from tpukit._hosts.ssh.connections import ALL_THAT_HAS_COME, NETWORK_ERRORS, Link, Unreachable
from tpukit._hosts.ssh.dial import asyncssh
from tpukit.errors import RemoteError

Sink = Callable[[bytes], Awaitable[None]]
# Takes a quoted script. Returns bash code that runs before it, or runs it in another way.
Wrapper = Callable[[str], str]

# Whatever a login script prints comes before this.
_STARTED = b"tpukit-started:"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)
T = TypeVar("T")

_ATTEMPTS = 5
# The modules and functions that tpukit calls by itself, or to read a status. They are not use.
_ONLOOKERS = frozenset(
    {"bucket_copier", "outputs", "probe", "services"}
    | {"engines.await_end", "engines.find", "jobs.listing", "jobs.log_end", "jobs.watch"}
)
_MARK_USE = f'true 2>/dev/null >"${{TMPDIR:-/tmp}}/{USED_FILE}$UID"; '
_CALL = """
import json, os, sys, types
sources, function, arguments = json.loads(request)
for name in list(os.environ):
    if name.startswith("_TPUKIT_LD_"):
        os.environ[name[len("_TPUKIT_"):]] = os.environ.pop(name)
package = sys.modules["tpukit_script"] = types.ModuleType("tpukit_script")
for name, source in sources.items():
    module = sys.modules["tpukit_script." + name] = types.ModuleType("tpukit_script." + name)
    module.__package__ = "tpukit_script"
    exec(compile(source, "<tpukit>", "exec"), module.__dict__)
    setattr(package, name, module)
print(json.dumps(getattr(module, function)(**arguments)))
"""
_BOOT = f"""import binascii, sys, zlib
line = sys.stdin.buffer.readline
request = b"[%s, %s" % (zlib.decompress(binascii.a2b_base64(line())), line()[1:]){_CALL}"""
# Runs before the prelude, since the prelude may set PATH to anything.
_BEFORE_PRELUDE = """\
_tpukit_python=${TPUKIT_HOST_PYTHON:-$(type -P python3 || echo python3)}
_tpukit_home=$HOME _tpukit_preload=$LD_PRELOAD _tpukit_libraries=$LD_LIBRARY_PATH"""
# The user's LD_* variables are hidden from this Python, and restored for its children. Python runs
# isolated, so that a user's json.py cannot replace the standard module.
_AFTER_PRELUDE = f"""\
[ "$LD_PRELOAD" = "$_tpukit_preload" ] ||
  export _TPUKIT_LD_PRELOAD="$LD_PRELOAD" LD_PRELOAD="$_tpukit_preload"
[ "$LD_LIBRARY_PATH" = "$_tpukit_libraries" ] ||
  export _TPUKIT_LD_LIBRARY_PATH="$LD_LIBRARY_PATH" LD_LIBRARY_PATH="$_tpukit_libraries"
exec "$_tpukit_python" -I -S -X utf8 -c {shlex.quote(_BOOT)} "$_tpukit_home"
"""
_KEPT_ERROR_BYTES = 4000


def append_to(buffer: bytearray) -> Sink:
    """A sink that collects all output in `buffer`."""

    async def sink(data: bytes) -> None:
        buffer.extend(data)

    return sink


def _loader(script: bytes, wrapper: Wrapper | None, polling: bool) -> str:
    """A command that reads the script from standard input.

    That keeps secrets off every command line, and makes opening the session safe to repeat, since
    nothing runs before the script's closing NUL.
    """
    # Looking for the NUL costs bash a system call a byte, so plain text is read by count.
    bulk = len(script) if re.fullmatch(rb"[\n -~]*", script) else 0
    start = f"IFS= read -r -N {bulk} _tpukit_a 2>/dev/null; " if bulk else ""
    read = start + 'IFS= read -r -d "" _tpukit_b && eval "$_tpukit_a$_tpukit_b"'
    if wrapper:
        read = wrapper(shlex.quote(read)) + read
    if not polling:
        read = _MARK_USE + read
    # The login shell is nearly always bash, and starting another would double a command's cost.
    command = (
        f'set -- {shlex.quote(read)}; [ -n "$BASH_VERSION" ] || exec bash --norc -c "$1"; '
        'eval "shift; $1"'
    )
    return f"export {POLLING}; {command}" if polling else command


class ConnectionDropped(Unreachable):
    """The connection dropped while a process was running."""


class RemoteProcess:
    """A bash script that runs on one host, at most once."""

    def __init__(self, link: Link, channel: asyncssh.SSHClientProcess[bytes]) -> None:
        self.link = link
        self.stdout = channel.stdout
        self._channel = channel
        self.pid: int | None = None
        self._reads = 0
        self._delivering = 0

    async def send(self, data: bytes) -> None:
        """Write to its standard input, no faster than it reads."""
        self._channel.stdin.write(data)
        await self._channel.stdin.drain()

    async def send_script(self, script: bytes, first_input: bytes) -> None:
        # No wait for room: nothing reads the input while a login script's output is unread.
        self._channel.stdin.write(script + b"\0" + first_input)
        try:
            await self.stdout.readuntil(_STARTED)
        except asyncio.IncompleteReadError as error:
            said = (error.partial + await self._channel.stderr.read()).decode(errors="replace")
            await self._channel.wait_closed()
            if self._channel.returncode is None:
                raise
            raise RemoteError(
                f"bash did not start on {self.link}: {said.strip()}", worker=self.link.worker
            ) from None
        self.pid = int(await self.stdout.readuntil(b"\n"))

    async def finish(self, stdout: Sink, stderr: Sink) -> int:
        """Send the script's output to the sinks until it ends, and return its exit code."""
        readers = [
            asyncio.create_task(self._pump(self.stdout, stdout)),
            asyncio.create_task(self._pump(self._channel.stderr, stderr)),
        ]
        try:
            while True:
                before, ended = self._reads, self._channel.returncode is not None
                done, pending = await asyncio.wait(
                    readers, timeout=1.0, return_when=asyncio.FIRST_EXCEPTION
                )
                for reader in done:
                    reader.result()
                if not pending:
                    await self._channel.wait_closed()
                    break
                # A child left in the background holds the pipes open for as long as it lives.
                if ended and self._reads == before and not self._delivering:
                    break
        finally:
            await loop.cancel(readers)
        code = self._channel.returncode
        if code is None:
            raise ConnectionResetError
        return code if code >= 0 else 128 - code

    async def _pump(self, reader: asyncssh.SSHReader[bytes], sink: Sink) -> None:
        while data := await reader.read(ALL_THAT_HAS_COME):
            self._reads += 1
            self._delivering += 1
            await sink(data)
            self._delivering -= 1


@contextlib.asynccontextmanager
async def started(
    link: Link,
    script: str,
    wrapper: Wrapper | None = None,
    *,
    polling: bool = False,
    first_input: bytes = b"",
) -> AsyncIterator[RemoteProcess]:
    """Start a bash script. Leaving the block closes the channel, but does not stop the script.

    It counts as use of the host, and so restarts an idle timeout, unless it is `polling`.
    `first_input` goes to its standard input with the script, which saves a round trip.

    Raises:
        ConnectionDropped: The connection dropped, and the cloud does not report the host as lost.
    """
    text = b"echo " + _STARTED + b"$$\n" + script.encode(errors="surrogateescape")
    # Pad the script: its length shows on a command line, and must not reveal a secret's length.
    text = b"\n" * (-len(text) % 64) + text
    channel: asyncssh.SSHClientProcess[bytes] = await link.open(
        lambda connection: connection.create_process(_loader(text, wrapper, polling), encoding=None)
    )
    try:
        process = RemoteProcess(link, channel)
        await process.send_script(text, first_input)
        yield process
    except NETWORK_ERRORS as error:
        # Errors about local files carry their name, and say nothing of the connection.
        if isinstance(error, OSError) and (error.filename or error.errno in _DISK_ERRORS):
            raise
        await link.pool.raise_if_lost()
        raise ConnectionDropped(f"The connection to {link} dropped.", worker=link.worker) from error
    finally:
        channel.close()


def _unmasked(text: str) -> str:
    return text


@functools.cache
def source(module: str) -> str:
    """The text of a module in `remote`."""
    return (resources.files("tpukit._hosts.remote") / f"{module}.py").read_text("utf-8")


@functools.cache
def _sources(module: str) -> dict[str, str]:
    """A module's text, after that of the siblings in its lines ``from . import a, b``."""
    sources: dict[str, str] = {}
    for names in re.findall(r"(?m)^from \. import ([\w, ]+)", source(module)):
        for name in names.split(","):
            sources |= _sources(name.strip())
    return sources | {module: source(module)}


@functools.cache
def _packed_sources(module: str) -> bytes:
    """`_sources` as a compressed line. Every host gets it for every call, over one uplink."""
    return binascii.b2a_base64(zlib.compress(json.dumps(_sources(module)).encode()))


def program(target: str, **arguments: Any) -> str:
    """A Python program that calls ``module.function``, for ``services.ensure`` to keep running."""
    module, function = target.split(".")
    return f"request = {json.dumps([_sources(module), function, arguments])!r}{_CALL}"


@contextlib.asynccontextmanager
async def calling(
    link: Link,
    target: str,
    arguments: dict[str, Any],
    prelude: str = "cd",
    first_input: bytes = b"",
) -> AsyncIterator[RemoteProcess]:
    """Start ``module.function``, for a caller that streams data to or from it."""
    module, function = target.split(".")
    script = f"{_BEFORE_PRELUDE}\n{prelude}\n{_AFTER_PRELUDE}"
    polling = bool({target, module} & _ONLOOKERS)
    request = _packed_sources(module) + json.dumps([function, arguments]).encode() + b"\n"
    async with started(link, script, polling=polling, first_input=request + first_input) as process:
        yield process


async def answer(process: RemoteProcess, mask: Callable[[str], str] = _unmasked) -> Any:
    """Wait for a function that `calling` started, and return its result."""
    output, errors = bytearray(), bytearray()

    async def keep_errors(data: bytes) -> None:
        errors.extend(data)
        del errors[:-_KEPT_ERROR_BYTES]

    if code := await process.finish(append_to(output), keep_errors):
        raise failure(process.link, mask(errors.decode(errors="replace")), code)
    return json.loads(output)


def failure(link: Link, said: str, code: int) -> RemoteError:
    """The error for a remote function that exited without a result."""
    said = said.strip() or f"tpukit's helper was ended, with code {code}."
    return RemoteError(f"On {link}: {said}", worker=link.worker, exit_code=code)


def was_cut_off(error: RemoteError) -> bool:
    """Whether the network failed or a signal ended the script. The host may then come back."""
    return isinstance(error, Unreachable) or (error.exit_code or 0) >= 128


async def ask(
    link: Link,
    target: str,
    prelude: str = "cd",
    mask: Callable[[str], str] = _unmasked,
    /,
    **arguments: Any,
) -> Any:
    """Call a function that is safe to repeat, and repeat it if the connection drops."""

    async def once() -> Any:
        async with calling(link, target, arguments, prelude) as process:
            return await answer(process, mask)

    return await retry_on_drop(once)


async def shell_output(link: Link, script: str) -> bytes:
    """The standard output of a bash script that only looks on, whatever its exit code."""

    async def once() -> bytes:
        output = bytearray()
        async with started(link, script, polling=True) as process:
            await process.finish(append_to(output), append_to(bytearray()))
        return bytes(output)

    return await retry_on_drop(once)


async def retry_on_drop(work: Callable[[], Awaitable[T]]) -> T:
    """Run `work`, and retry a few times if the connection drops. It must be safe to repeat."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(ConnectionDropped):
            return await work()
        await asyncio.sleep(0.2)
    return await work()
