"""What a handle can do on its hosts, as blocking calls."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from tpukit._hosts import commands, loop, probes, transfers
from tpukit._hosts.environments import Environments, names_program
from tpukit._hosts.machines import Machines
from tpukit._model.results import PerHost, Probe, RunResult, Transfer
from tpukit._render.output import Console
from tpukit.errors import InvalidSpecError

Workers = Sequence[int] | None


class Access:
    """The open hosts of one handle in one process. Workers of None means the default set."""

    def __init__(self, machines: Machines) -> None:
        self.machines = machines
        self.environments = Environments(machines)

    def prepare(self) -> None:
        async def work(console: Console) -> None:
            await self.environments.prepare(await self.machines.links(), console, python=False)

        self.machines.block(work)

    def run(
        self, workers: Workers, command: object, check: bool, stream: bool, timeout: float | None
    ) -> PerHost[RunResult]:
        text, machines = commands.shell_text(command), self.machines
        check_timeout(timeout)

        async def work(console: Console) -> PerHost[RunResult]:
            choose = machines.program_links if names_program(text, "python") else machines.links
            links = await choose(workers)
            await self.environments.for_command(links, text, console)
            shown = console if stream else None
            return await commands.run(machines, links, text, shown, check=check, timeout=timeout)

        return machines.block(work)

    def upload(self, workers: Workers, local: object, remote: object) -> Transfer:
        source = _local_path(local)
        target = "./" if remote is None else _path_text(remote)

        async def work(console: Console) -> Transfer:
            entries = await asyncio.to_thread(transfers.local_entries, source, console)
            links = await self.machines.links(workers)
            done = await transfers.upload(links, source, entries, target, console)
            console.note(transfers.summary("Uploaded", source.name, done))
            return done

        return self.machines.block(work)

    def download(self, workers: Workers, remote: object, local: object) -> Transfer:
        source, target = _path_text(remote), _local_path(local)

        async def work(console: Console) -> Transfer:
            links = await self.machines.links(workers)
            done = await transfers.download(links, source, target, console)
            console.note(transfers.summary("Downloaded", source, done))
            return done

        return self.machines.block(work)

    def probe(self, workers: Workers, timeout: float) -> PerHost[Probe]:
        check_timeout(timeout)

        async def work(console: Console) -> PerHost[Probe]:
            links = await self.machines.links(workers)
            asked = (probes.probe(self.machines, link, timeout) for link in links)
            return PerHost(await loop.together(asked))

        return self.machines.block(work)

    def ssh_config(self, workers: Workers) -> str:
        async def work(console: Console) -> str:
            links = await self.machines.links(workers)
            # Connecting waits for the key to arrive and pins the host keys that OpenSSH will check.
            await loop.together(link.connection() for link in links)
            return "\n".join(link.route.config(self.machines.name) for link in links)

        return self.machines.block(work)


def check_timeout(timeout: object) -> None:
    """Refuse what is not a number of seconds."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidSpecError(f"A timeout is a number of seconds, not {timeout!r}.")


def _path_text(path: object) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidSpecError(f"{path!r} is not a path.")
    return text


def _local_path(path: object) -> Path:
    return Path(os.path.abspath(os.path.expanduser(_path_text(path))))
