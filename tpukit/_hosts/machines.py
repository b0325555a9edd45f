"""All hosts of one resource: their connections, and the shell environment of all work."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shlex
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tpukit._hosts import frameworks, loop
from tpukit._hosts.files.downloads import Downloads
from tpukit._hosts.host_state import HostState, decode_settings, encode_settings
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import Link, LinkPool, connect
from tpukit._hosts.ssh.liveness import LivenessMonitor
from tpukit._hosts.timeouts import Timeouts
from tpukit._model.buckets import JAX_CACHE
from tpukit._model.hosts import Host, HostSource, Login
from tpukit._model.masking import Mask
from tpukit._model.software import VARIABLE_NAME, Software
from tpukit._overlap import StillWorkingError, seconds_left
from tpukit._render.output import Console, console_maker
from tpukit.errors import TpukitError

T = TypeVar("T")

MODULES_FOLDER = ".tpukit/modules"
_SETTINGS_FILE = "~/.tpukit/work.json"
_REFERENCE = re.compile(rf"\$\{{({VARIABLE_NAME})\}}|\$({VARIABLE_NAME})")
# Images have no `python`, or one that is Python 2. Once the user installs something, the `python`
# of tpukit's environment comes first on the PATH.
_PATHS = f"""\
if [ -n "$TPUKIT_HOST_PYTHON" ]; then PATH="$HOME/.tpukit/bin:${{TPUKIT_HOST_PYTHON%/*}}:$PATH"
else
  [ -x ~/.tpukit/image/python ] || (
    PATH=/usr/bin:/bin; mkdir -p -m 700 ~/.tpukit ~/.tpukit/image && cd ~/.tpukit/image &&
    printf '#!/bin/sh\\nexec python3 "$@"\\n' >$$ && chmod +x $$ && mv $$ python
  ) 2>/dev/null
  PATH="$HOME/.tpukit/image:$PATH"
  [ -e ~/.tpukit/env-for-calls ] || PATH="$HOME/.tpukit/env/bin:$PATH"
  [ ! -d ~/.tpukit/env/libpython ] ||
    export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}$HOME/.tpukit/env/libpython"
fi
[ ! -e /tmp/tpu_logs ] || [ -w /tmp/tpu_logs ] ||
  export TPU_LOG_DIR="${{TPU_LOG_DIR:-$HOME/.tpukit/tpu_logs}}"
[ -z "$TPUKIT_BUCKET" ] || [ ! -e ~/.tpukit/jax-reads-buckets ] ||
  export JAX_COMPILATION_CACHE_DIR="${{JAX_COMPILATION_CACHE_DIR-$TPUKIT_BUCKET/{JAX_CACHE}}}"
export PATH PYTHONPATH="$HOME/{MODULES_FOLDER}${{PYTHONPATH:+:$PYTHONPATH}}"
"""


class Machines:
    """The hosts of one resource.

    Call all methods but `block`, `connect_soon`, `close` and `close_soon` only from the hosts'
    event loop.
    """

    def __init__(
        self,
        source: HostSource,
        name: str,
        home: Path,
        software: Software,
        platform: frameworks.Platform,
        state: HostState,
    ) -> None:
        self.name = name
        self.home = home
        self.software = software
        self.platform = platform
        self.pool = LinkPool(source, name, home, software.ssh, state)
        self.mask = Mask(value for _, value in software.secrets)
        self.liveness = LivenessMonitor(self.pool)
        self.pid = os.getpid()
        self._preludes: dict[Link, tuple[Login, str]] = {}
        self._folder = software.workdir.name if software.workdir else ""
        self._has_inherited = False
        self._requirements: Sequence[str] = software.pip

    @property
    def timeouts(self) -> Timeouts:
        return self.pool.state.timeouts

    @property
    def variables(self) -> dict[str, str]:
        """The user's variables and secrets, except values that a shell must expand."""
        plain = {name: value for name, value in self.software.env if not _expands(name, value)}
        return plain | dict(self.software.secrets)

    async def folder(self, link: Link) -> str:
        """The folder where work starts, relative to home. Empty for the home folder itself."""
        if self.software.inherits and not self._has_inherited:
            if found := decode_settings(await scripts.shell_output(link, f"cat {_SETTINGS_FILE}")):
                self.software = replace(self.software, env=found[0])
                self._folder = self._folder or found[1]
            self._has_inherited = True
        return self._folder

    async def save_settings(self, link: Link) -> None:
        """Store the variables and working folder on a host, for `attach` from another machine.

        A failure is ignored, so that a host with a full disk can still run commands.
        """
        text, path = shlex.quote(encode_settings(self.software)), _SETTINGS_FILE
        write = f"printf %s {text} >{path}.$$ && mv {path}.$$ {path}"
        await scripts.shell_output(link, f"umask 077; mkdir -p ~/.tpukit && {write}")

    def set_requirements(self, requirements: Sequence[str]) -> None:
        """Record the packages that the hosts install. The frameworks' variables depend on them."""
        if requirements != self._requirements:
            self._requirements = requirements
            self._preludes.clear()

    def block(self, work: Callable[[Console], Coroutine[Any, Any, T]]) -> T:
        """Run `work` on the loop, and show its output from this thread, until its deadline."""
        console = console_maker.get()(self.mask, hold_seconds=self.timeouts.output_hold)

        def tick() -> bool | None:
            if not seconds_left():
                raise StillWorkingError(f"The hosts of {self.name} had not finished.")
            return console.drain()

        try:
            return loop.block(work(console), tick)
        finally:
            console.close()

    def connect_soon(self) -> None:
        """Begin to connect, without waiting. The next work shares the attempt, or makes its own."""

        async def connect_all() -> None:
            with contextlib.suppress(TpukitError):
                await connect(await self.links())

        def start() -> None:
            task = asyncio.create_task(connect_all())

            def stop() -> None:
                task.cancel()

            self.pool.closers.add(stop)

        loop.call(start)

    def close(self) -> None:
        """Close connections, tunnels and sockets. Processes on the hosts keep running."""
        loop.call(self.pool.close)

    def close_soon(self) -> None:
        """Close without waiting, for a handle that is being garbage collected."""
        if self.pid == os.getpid():
            loop.soon(self.pool.close)

    async def links(self, workers: Sequence[int] | None = None) -> list[Link]:
        """The links of some workers, or of all."""
        links = await self.pool.links()
        return [link for link in links if workers is None or link.worker in workers]

    async def downloads(self) -> Downloads:
        return Downloads(self.home, (await self.pool.links())[0].route.alias)

    async def program_links(self, workers: Sequence[int] | None) -> list[Link]:
        """The links on which a user's program runs. On a TensorFlow pod the default is worker 0."""
        if workers is None and self.platform.is_tensorflow_pod:
            workers = [0]
        return await self.links(workers)

    async def prelude(self, link: Link) -> str:
        """Shell code that enters the working directory and sets the environment."""
        links = await self.pool.links()
        login, text = self._preludes.get(link, (None, ""))
        # Each login object is replaced when the addresses are fetched again.
        if login is not link.login:
            text = self._prelude([each.host for each in links], link, await self.folder(link))
            self._preludes[link] = link.login, text
        return text

    async def work_prelude(self, link: Link) -> str:
        """`prelude` for the user's commands, jobs and calls, as opposed to the host's set-up."""
        state, text = self.pool.state, await self.prelude(link)
        if not state.rejoins:
            return text
        state.marked.add(link.worker)
        return f"{text}\nexport TPUKIT_WORK={state.mark}"

    def _prelude(self, hosts: Sequence[Host], link: Link, folder: str) -> str:
        lines = ["cd"]
        if folder:
            # Work that was meant for this folder must never run in the home folder.
            path = shlex.quote(f"./{folder}")
            lines.append(f"[ -d {path} ] || mkdir {path}; cd {path} || exit")
        lines += [f"export {name}={shlex.quote(value)}" for name, value in self.software.secrets]
        lines += [*exports(dict(self.software.env)), _PATHS]
        defaults = self.platform.defaults(hosts, link.host, self._requirements)
        lines += _unless_set({"PYTHONUNBUFFERED": "1"} | defaults)
        if multislice := _unless_set(frameworks.multislice(hosts, link.host)):
            if self.platform.supplies_multislice:
                # A variable would override the metadata, so set it only if metadata is skipped.
                multislice = ['if [ -n "$TPU_SKIP_MDS_QUERY" ]; then', *multislice, "fi"]
            lines += multislice
        return "\n".join(lines)


def exports(variables: Mapping[str, str]) -> list[str]:
    """Shell lines that export validated variables. Only a value that `_expands` is not literal."""
    return [
        f"export {name}={_expanded(name, value) if _expands(name, value) else shlex.quote(value)}"
        for name, value in variables.items()
    ]


def _expands(name: str, value: str) -> bool:
    """Whether the value is built on the host's own, as in ``PATH="~/bin:$PATH"``."""
    named = {braced or bare for braced, bare in _REFERENCE.findall(value)}
    return name in named or (name == "PATH" and bool(named or "~" in value))


def _expanded(name: str, value: str) -> str:
    """Quote a value for the shell, so that only its variables are expanded."""
    if not name.endswith("PATH"):
        return _with_references(value)
    parts = [re.sub(r"^~(?=/|$)", "${HOME}", part) for part in value.split(":")]
    own = (f"${name}", f"${{{name}}}")
    # An empty entry in a search path means the current folder, so an unset one takes no colon.
    if len(parts) > 1 and parts[-1] in own:
        return _with_references(":".join(parts[:-1])) + f'"${{{name}:+:${name}}}"'
    if len(parts) > 1 and parts[0] in own:
        return f'"${{{name}:+${name}:}}"' + _with_references(":".join(parts[1:]))
    return _with_references(":".join(parts))


def _with_references(text: str) -> str:
    words, end = [], 0
    for found in _REFERENCE.finditer(text):
        words += [shlex.quote(text[end : found.start()]), f'"${{{found[1] or found[2]}}}"']
        end = found.end()
    return "".join([*words, shlex.quote(text[end:])])


def _unless_set(variables: dict[str, str]) -> list[str]:
    """One command for them all, which bash reads faster than one for each."""
    words = [f"{name}=${{{name}-{shlex.quote(value)}}}" for name, value in variables.items()]
    return [f"export {' '.join(words)}"] if words else []
