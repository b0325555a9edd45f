"""Runs one command on several hosts at once."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import os
import shlex
import signal
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tpukit._hosts import loop, probes
from tpukit._hosts.commands import stopping
from tpukit._hosts.commands.capture import Capture
from tpukit._hosts.machines import Machines, exports
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import Link, connect
from tpukit._hosts.ssh.liveness import HostDead
from tpukit._hosts.ssh.scripts import ConnectionDropped, RemoteProcess, Sink, append_to, started
from tpukit._model.results import PerHost, RunResult, worker_ranges
from tpukit._model.screen import plain_text
from tpukit._model.software import checked_variables
from tpukit._render.output import Console
from tpukit.errors import InvalidSpecError, RemoteError, TpukitError, WaitTimeoutError

_QUOTED_LINES = 20
_MOST_QUOTED_IN_FULL = 4


def shell_text(command: object) -> str:
    """Turn a command into bash text. A string is kept as it is, and a list is quoted."""
    if isinstance(command, list | tuple) and command:
        if not all(isinstance(word, str | int | float | os.PathLike) for word in command):
            raise InvalidSpecError(f"The words of a command are text, unlike in {command!r}.")
        words = [os.fspath(w) if isinstance(w, os.PathLike) else str(w) for w in command]
        # Without exec, bash would read a first word such as "if" or "A=b" as its own.
        command = "exec -- " + shlex.join(words)
    if not isinstance(command, str) or not command.strip() or "\0" in command:
        raise InvalidSpecError(f"A command is text or a list of words, not {command!r}.")
    return command


def settings(cwd: str | None, env: object) -> str:
    """Shell code that follows the prelude, for one command's own folder and variables."""
    lines = [""]
    if cwd is not None:
        if cwd == "~" or cwd.startswith("~/"):
            folder = '"$HOME"' + shlex.quote(cwd[1:])
        else:
            folder = ("" if cwd.startswith("/") else "./") + shlex.quote(cwd)
        complaint = shlex.quote(f"cwd={cwd!r} is not a folder that can be entered.")
        lines.append(f"cd {folder} 2>/dev/null || {{ echo {complaint} >&2; exit 1; }}")
    if env is not None:
        if not isinstance(env, Mapping):
            raise InvalidSpecError(f"env is a dict of variables, not a {type(env).__name__}.")
        lines += exports(checked_variables(env))
    return "\n".join(lines)


def shown(command: str) -> str:
    """A command, short enough for a message."""
    text = " ".join(command.removeprefix("exec -- ").split())
    return text if len(text) <= 80 else text[:79] + "…"


async def run(
    machines: Machines,
    links: Sequence[Link],
    command: str,
    console: Console | None,
    check: bool,
    timeout: float | None,
    *,
    stream: bool = True,
    settings: str = "",
) -> PerHost[RunResult]:
    """Run shell text on the hosts.

    Without `stream`, the console shows only which processes survived an interrupt.
    """
    output = console if stream else None
    # Connect to all hosts first, since a program that started alone would wait for the rest.
    await connect(links, output.note if output else loop.do_nothing)
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    logs = machines.home / "logs" / machines.name / stamp
    runs = [_HostRun(machines, link, output, logs, len(links)) for link in links]
    tasks = [asyncio.create_task(each.result(command, settings)) for each in runs]
    what = f"`{shown(machines.mask(command))}`"
    try:
        async with machines.liveness.watching(links, runs[0].note):
            try:
                await _await_ends(tasks, check, timeout, machines.timeouts.command_grace)
            except ConnectionDropped as error:
                # Google may be slow to report a preemption. Reconnecting shows whether the host is
                # still there.
                await next(link for link in links if link.worker == error.worker).connection()
                raise
        failed = check and any(task.done() and task.result().exit_code for task in tasks)
        stopped, left = await _stop(runs)
        if stopped and not failed:
            raise WaitTimeoutError(
                f"{what} was still running on worker {worker_ranges(stopped)} after {timeout:g} s, "
                + (f"and could not be stopped. {left}" if left else "and was stopped."),
                hint=stopping.HINT if left else None,
            )
        # A command that could not be stopped would never return a result.
        await asyncio.wait(tasks, timeout=1.0 if left else None)
        results = PerHost(task.result() for task in tasks if task.done())
    except asyncio.CancelledError:
        _, left = await _stop(runs)
        if left and console:
            console.note(f"{what} could not be stopped. {left} {stopping.HINT}")
        raise
    except HostDead as error:
        stopped, left = await _stop([e for e in runs if e.link.worker != error.worker])
        if left:
            error.message += f" The command could not be stopped on the others. {left}"
        elif stopped:
            error.message += f" The command was stopped on worker {worker_ranges(stopped)}."
        raise
    except ConnectionDropped as error:
        raise RemoteError(
            f"{error.message} {what} may still be running, and was not run again.",
            hint="submit() starts a job that outlives the connection.",
            worker=error.worker,
        ) from None
    finally:
        await loop.cancel(tasks)
        await loop.together(each.detached.release() for each in runs if each.detached)
    if failed:
        failures = [each for each in results if each.exit_code and each.worker not in stopped]
        problem = await failure(machines, what, failures, results)
        if left:
            problem.message += f"\nIt could not be stopped on the others. {left}"
        elif stopped:
            problem.message += f"\nIt was then stopped on worker {worker_ranges(stopped)}."
        raise problem
    return results


async def _await_ends(
    tasks: Sequence[asyncio.Task[RunResult]], check: bool, timeout: float | None, grace: float
) -> None:
    """Wait until all tasks end, the timeout passes, or `grace` seconds pass after a failure."""
    ended: asyncio.Queue[asyncio.Task[RunResult]] = asyncio.Queue()
    for task in tasks:
        task.add_done_callback(ended.put_nowait)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout) as limit:
            for _ in tasks:
                if (await ended.get()).result().exit_code and check:
                    deadline = asyncio.get_running_loop().time() + grace
                    limit.reschedule(min(deadline, limit.when() or deadline))


async def _stop(runs: Sequence[_HostRun]) -> tuple[list[int], str]:
    """If the command still runs on any host, stop it on all.

    Returns the workers where it was running, and a report of the processes that survived.
    """
    running = [each.link.worker for each in runs if not each.has_ended]
    if not running:
        return [], ""
    survivors = await loop.together(each.stop() for each in runs)
    left = {each.link.worker: found for each, found in zip(runs, survivors, strict=True)}
    return running, stopping.report(left)


async def failure(
    machines: Machines, what: str, failed: Sequence[RunResult], results: Sequence[RunResult]
) -> RemoteError:
    """The error for non-zero exit codes. It quotes the end of each different failure's output."""
    said: dict[int, str] = {}
    alike: dict[tuple[int, str], list[int]] = {}
    for each in failed:
        output = machines.mask(each.stderr.strip() or each.stdout.strip())[-(1 << 16) :]
        text = said[each.worker] = machines.mask(plain_text(output))[-4000:]
        alike.setdefault((each.exit_code, text.rpartition("\n")[2]), []).append(each.worker)
    lines = []
    for number, ((code, _), workers) in enumerate(alike.items()):
        where, count = worker_ranges(workers), _QUOTED_LINES if number < _MOST_QUOTED_IN_FULL else 1
        lines.append(f"{what} exited with code {code} on worker {where} of {machines.name}.")
        lines += [f"[{workers[0]}] {line}" for line in said[workers[0]].splitlines()[-count:]]
    first = failed[0]
    return RemoteError(
        machines.mask("\n".join(lines)),
        hint=await probes.busy_chip_hint(machines, first.worker, said[first.worker]),
        worker=first.worker,
        exit_code=first.exit_code,
        results=results,
    )


class _HostRun:
    def __init__(
        self, machines: Machines, link: Link, console: Console | None, logs: Path, hosts: int
    ) -> None:
        self.link = link
        self.has_ended = False
        self._mark = stopping.new_mark()
        self._epoch = link.epoch
        self._machines = machines
        self._console = console
        self._captures = {
            stream: Capture(logs, f"worker-{link.worker}.{stream}", hosts, machines.mask)
            for stream in ("stdout", "stderr")
        }
        self._process: RemoteProcess | None = None
        self._started_or_ended = asyncio.Event()
        self.detached: DetachedCommand | None = None
        if link.pool.state.rejoins:
            self.detached = DetachedCommand(link, self._mark, self._started_or_ended.set)

    def _sink(self, stream: str) -> Sink:
        async def sink(data: bytes) -> None:
            text = self._captures[stream].add(data)
            if self._console:
                self._console.write(self.link.worker, stream, text)
                while self._console.is_behind:
                    await asyncio.sleep(0.005)

        return sink

    def note(self, text: str) -> None:
        if self._console:
            self._console.note(text)

    async def _finish(self, command: str, settings: str) -> int:
        prelude = await self._machines.work_prelude(self.link) + settings
        sinks = {stream: self._sink(stream) for stream in self._captures}
        if self.detached:
            return await self.detached.finish(prelude, command, sinks, self.note)
        prelude += "\nexec </dev/null; unset _tpukit_a _tpukit_b"
        script = f"{prelude}; eval -- {shlex.quote(command)}"
        async with started(self.link, script, partial(stopping.marking, self._mark)) as process:
            self._process = process
            self._epoch = self.link.epoch
            self._started_or_ended.set()
            return await self._process.finish(**sinks)

    async def result(self, command: str, settings: str) -> RunResult:
        try:
            code = await self._finish(command, settings)
        finally:
            self.has_ended = True
            self._started_or_ended.set()
            stdout, stderr = (capture.close() for capture in self._captures.values())
        logs = tuple(capture.log for capture in self._captures.values() if capture.log)
        if logs:
            self.note(f"The whole output of worker {self.link.worker} is in {logs[0]}")
        return RunResult(self.link.worker, code, stdout, stderr, logs, self._machines.mask)

    async def stop(self) -> stopping.Survivors:
        # A script that is still starting has no process id yet.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._started_or_ended.wait(), self.link.timeouts.command_start)
        if self.detached:
            return await self.detached.stop()
        # The process id may have been reused if the command has ended or the host has restarted.
        is_same_boot = self.link.is_connected and self.link.epoch == self._epoch
        is_current = is_same_boot and not self.has_ended
        return await stopping.end(
            self.link,
            "stopping.end",
            mark=self._mark,
            leader=self._process.pid if self._process and is_current else None,
            first_signal=int(signal.SIGINT),
            seconds=self.link.timeouts.command_kill,
        )


class DetachedCommand:
    """A command on one host that outlives its connection, and is rejoined. It starts only once."""

    def __init__(self, link: Link, mark: str, on_start: Callable[[], None]) -> None:
        self._link = link
        self._on_start = on_start
        self._id = mark
        self._command: str | None = None
        self._offsets = {"stdout": 0, "stderr": 0}

    async def finish(
        self, prelude: str, command: str, sinks: dict[str, Sink], note: Callable[[str], None]
    ) -> int:
        """Start the command, send its output to the sinks, and return its exit code."""
        link, self._command = self._link, command
        link.pool.state.runs.add((link.worker, self._id))
        while True:
            try:
                code = await self._follow(prelude, sinks)
                break
            except RemoteError as error:
                if not scripts.was_cut_off(error):
                    raise
                await link.pool.raise_if_lost()
                note(f"Lost touch with {link}. Its command carries on, and will be rejoined.")
                await asyncio.sleep(0.2)
        if code is None:
            await link.pool.raise_if_lost()
            message = f"The command on {link} was lost, as in a restart."
            raise RemoteError(message, worker=link.worker)
        return code

    async def _follow(self, prelude: str, sinks: dict[str, Sink]) -> int | None:
        unread, said = b"", bytearray()
        ending: dict[str, Any] = {}

        async def take(data: bytes) -> None:
            nonlocal unread
            *lines, unread = (unread + data).split(b"\n")
            for news in map(json.loads, lines):
                # Never send it again: a host that came back with a new disk would run it twice.
                self._command = None
                self._on_start()
                if stream := news.get("stream"):
                    output = base64.b64decode(news["data"])
                    self._offsets[stream] += len(output)
                    await sinks[stream](output)
                else:
                    ending.update(news)

        arguments = {"id": self._id, "command": self._command, "offsets": dict(self._offsets)}
        async with scripts.calling(self._link, "jobs.follow", arguments, prelude) as process:
            if code := await process.finish(take, append_to(said)):
                raise scripts.failure(self._link, said.decode(errors="replace"), code)
        return None if ending["exit_code"] is None else int(ending["exit_code"])

    async def stop(self) -> stopping.Survivors:
        """Interrupt the command's processes, then kill them, if the host answers in time."""
        self._command = None
        return await stopping.end(self._link, "jobs.interrupt", id=self._id)

    async def release(self) -> None:
        """Remove the command from the host, if the host answers in time."""
        with contextlib.suppress(TpukitError, TimeoutError):
            async with asyncio.timeout(self._link.timeouts.discard_answer):
                await discard(self._link, self._id)


async def discard(link: Link, identity: str) -> None:
    """End a detached command if it still runs, and remove its output from the host."""
    await scripts.ask(link, "jobs.discard", id=identity)
    link.pool.state.runs.discard((link.worker, identity))
