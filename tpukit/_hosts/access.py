"""The blocking methods through which a handle works on its hosts."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tpukit._hosts import loop, probes, ray
from tpukit._hosts.commands import runner, stopping, submission
from tpukit._hosts.commands.job_notes import JobNotes
from tpukit._hosts.commands.jobs import JobRecord
from tpukit._hosts.files import transfers
from tpukit._hosts.machines import Machines
from tpukit._hosts.metrics.idle import idle_since
from tpukit._hosts.metrics.reading import MetricsReader, Readings
from tpukit._hosts.preemption import NoticeWatch
from tpukit._hosts.python.names import HostNames
from tpukit._hosts.setup.environments import Environments, names_program
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import connect
from tpukit._hosts.ssh.tunnels import Forward, Tunnel
from tpukit._locks import new_lock
from tpukit._model.lives import JobNote
from tpukit._model.results import PerHost, Probe, RunResult, Transfer
from tpukit._render.output import Console
from tpukit.errors import InvalidSpecError, RemoteError

if TYPE_CHECKING:
    from tpukit._hosts.python.calls import Calls

Workers = Sequence[int] | None


class Access:
    """One handle's access to its hosts, in one process. `workers=None` means the default set."""

    def __init__(self, machines: Machines) -> None:
        self.machines = machines
        self.environments = Environments(machines)
        self.names = HostNames(machines)
        self._metrics = MetricsReader(machines)
        self._notices = NoticeWatch(machines)
        self._calls: Calls | None = None
        self._lock = new_lock()

    @property
    def calls(self) -> Calls:
        # jupyter_client is slow to import, and shell commands do not need it.
        from tpukit._hosts.python.calls import Calls

        with self._lock:
            self._calls = self._calls or Calls(self.machines, self.environments, self._notices)
            return self._calls

    def prepare(self) -> None:
        async def work(console: Console) -> None:
            await self.environments.prepare(await self.machines.links(), console, python=False)

        self.machines.block(work)

    def watch_for_notice(self) -> None:
        async def work(console: Console) -> None:
            await connect(await self.machines.links(), console.note)
            await self._notices.start()

        self.machines.block(work)

    def run(
        self,
        workers: Workers,
        command: object,
        check: bool,
        stream: bool,
        timeout: float | None,
        cwd: object,
        env: object,
        keep: Callable[[JobNote], None],
    ) -> PerHost[RunResult]:
        """`keep` is told of a command that raises for its exit code."""
        text, machines = runner.shell_text(command), self.machines
        settings = _settings(cwd, env)

        async def work(console: Console) -> PerHost[RunResult]:
            choose = machines.program_links if names_program(text, "python") else machines.links
            links = await choose(workers)
            await self.environments.for_command(links, text, console)
            async with (
                self._notices.over_work(links, console.note if stream else loop.do_nothing),
                probes.watching_jax(machines, links, console.note),
                self.environments.keeping_metrics(links, text),
            ):
                return await runner.run(
                    machines, links, text, console, check, timeout, stream=stream, settings=settings
                )

        try:
            return machines.block(work)
        except RemoteError as error:
            if error.results:
                record = submission.new_record(machines, text, "run", _values(env))
                JobNotes(record, lambda: machines.software, keep).report_command(error)
            raise

    def end_work(self) -> None:
        """End the handle's detached commands, its kernels, and the processes that they started."""
        state = self.machines.pool.state

        async def discard_commands(console: Console) -> None:
            links = {link.worker: link for link in await self.machines.links()}
            await loop.together(runner.discard(links[w], each) for w, each in set(state.runs))

        async def end_marked_processes(console: Console) -> None:
            links = await self.machines.links(sorted(state.marked))
            asked = (scripts.ask(link, "stopping.end", mark=state.mark) for link in links)
            left = await loop.together(asked)
            if report := stopping.report(dict(zip(sorted(state.marked), left, strict=True))):
                message = f"Earlier work could not be stopped. {report}"
                raise RemoteError(message, hint=stopping.HINT)

        if state.runs:
            self.machines.block(discard_commands)
        if state.interpreters:
            self.calls.restart(sorted(state.interpreters))
            state.interpreters.clear()
        if state.marked:
            self.machines.block(end_marked_processes)
            state.marked.clear()

    def upload(
        self, workers: Workers, local: object, remote: object, ignore: bool, delete: bool
    ) -> Transfer:
        source = _local_path(local)
        target = "./" if remote is None else _path_text(remote)

        async def work(console: Console) -> Transfer:
            entries = await asyncio.to_thread(
                transfers.local_entries, source, console, ignore=ignore
            )
            links = await self.machines.links(workers)
            done = await transfers.upload(
                links, source, entries, target, console, enter=self.machines.prelude, delete=delete
            )
            console.note(transfers.summary("Uploaded", source.name, done))
            return done

        return self._copy(work)

    def download(self, workers: Workers, remote: object, local: object) -> Transfer:
        source, target = _path_text(remote), _local_path(local)

        async def work(console: Console) -> Transfer:
            machines, software = self.machines, self.machines.software
            links = await machines.links(workers)
            record = await machines.downloads() if software.workdir or software.inherits else None
            done = await transfers.download(
                links, source, target, console, enter=machines.prelude, record=record
            )
            console.note(transfers.summary("Downloaded", source, done))
            return done

        return self._copy(work)

    def _copy(self, work: Callable[[Console], Awaitable[Transfer]]) -> Transfer:
        return self.machines.block(lambda shown: transfers.retry_on_change(partial(work, shown)))

    def submit(
        self, workers: Workers, command: object, name: str | None, cwd: object, env: object
    ) -> JobRecord:
        text, settings = runner.shell_text(command), _settings(cwd, env)
        submission.check_name(name)
        hidden = _values(env)

        async def work(console: Console) -> JobRecord:
            links = await self.machines.program_links(workers)
            await self.environments.for_command(links, text, console)
            record = await submission.submit(self.machines, links, text, name, settings, hidden)
            await self._notices.start()
            await self.environments.keep_metrics(links)
            await probes.watch_jax_in_background(self.machines, links)
            return record

        return self.machines.block(work)

    def jobs(self, workers: Workers) -> list[JobRecord]:
        async def work(console: Console) -> list[JobRecord]:
            return await submission.list_jobs(await self.machines.links(workers))

        return self.machines.block(work)

    def forward(self, workers: Workers, port: int, local_port: int, owner: object) -> Forward:
        """The tunnel keeps `owner` alive, so that it serves even if nothing holds the handle."""
        _check_port(port, lowest=1)
        _check_port(local_port, lowest=0)

        async def work(console: Console) -> Forward:
            link = (await self.machines.links(workers))[0]
            await link.connection()
            tunnel = Tunnel(link, port)
            tunnel.owner = owner
            return Forward(tunnel, await tunnel.listen(local_port))

        return self.machines.block(work)

    def ray(self) -> str:
        return self.machines.block(partial(ray.start, self.machines, self.environments))

    def probe(self, workers: Workers, timeout: float) -> PerHost[Probe]:
        async def work(console: Console) -> PerHost[Probe]:
            links = await self.machines.links(workers)
            asked = (probes.probe(self.machines, link, timeout) for link in links)
            return PerHost(await loop.together(asked))

        return self.machines.block(work)

    def metrics(self, seconds: float | None, now: Callable[[], float]) -> Readings:
        async def work(console: Console) -> Readings:
            readings = await self._metrics.read(seconds, now)
            answered = [host.worker for host in readings.hosts if host.has_answered]
            await self.environments.keep_metrics(await self.machines.links(answered))
            return readings

        return self.machines.block(work)

    def idle_since(self, now: Callable[[], float]) -> float | None:
        async def work(console: Console) -> float | None:
            return await idle_since(await self.machines.links(), now)

        return self.machines.block(work)

    def ssh_config(self, workers: Workers) -> str:
        async def work(console: Console) -> str:
            links = await self.machines.links(workers)
            # Connecting waits for the key to arrive and pins the host keys that OpenSSH will check.
            await connect(links)
            return "\n".join(link.route.config(self.machines.name) for link in links)

        return self.machines.block(work)


def _settings(cwd: object, env: object) -> str:
    return runner.settings(None if cwd is None else _path_text(cwd), env)


def _values(env: object) -> list[str]:
    return [str(value) for value in env.values()] if isinstance(env, Mapping) else []


def _check_port(port: object, lowest: int) -> None:
    if not isinstance(port, int) or not lowest <= port <= 65535:
        raise InvalidSpecError(f"A port is a number from 1 to 65535, not {port!r}.")


def _path_text(path: object) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidSpecError(f"{path!r} is not a path.")
    return text


def _local_path(path: object) -> Path:
    return Path(os.path.abspath(os.path.expanduser(_path_text(path))))
