"""Runs a function or a cell on several hosts, and stops it on all if one fails."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpukit._hosts import loop, probes
from tpukit._hosts.commands import stopping
from tpukit._hosts.machines import Machines
from tpukit._hosts.preemption import NoticeWatch
from tpukit._hosts.python import messages, staging, values
from tpukit._hosts.python.call_lock import CallLock, call_lock_for
from tpukit._hosts.python.engines import Engine
from tpukit._hosts.setup.environments import Environments
from tpukit._hosts.setup.installs import PYTHON_VERSION
from tpukit._hosts.ssh.connections import Link, Unreachable
from tpukit._hosts.timeouts import Timeouts
from tpukit._model.results import byte_size, worker_ranges
from tpukit._render.output import Console
from tpukit.errors import RemoteError, TpukitError

Outcome = dict[str, Any]
Running = dict[Engine, asyncio.Task[Outcome]]

_OWN_DEATHS = ("It exited", *(f"It was killed by SIG{e}" for e in ("SEGV", "ABRT", "BUS", "ILL")))


@dataclass
class FailureDetails:
    """What a failed call leaves for a caller that asks.

    Attributes:
        raised: The exception of the first host that failed, if it can be pickled.
        may_be_shutdown: Whether Python ended on a host as it does when the host shuts down.
    """

    raised: values.PickledResults = ()
    may_be_shutdown: bool = True

    def record(self, outcomes: dict[Engine, Outcome]) -> None:
        failed = {engine: each for engine, each in outcomes.items() if "error" in each}
        deaths = [each["error"] for each in failed.values() if each.get("died")]
        self.may_be_shutdown = not all(each.startswith(_OWN_DEATHS) for each in deaths)
        engine, first = next(iter(failed.items()))
        if first.get("buffers") and not deaths:
            self.raised = [_pickled(engine, first)]


class Calls:
    """Runs one handle's calls and cells, through an `Engine` for each host."""

    def __init__(
        self, machines: Machines, environments: Environments, notices: NoticeWatch
    ) -> None:
        self._notices = notices
        self._machines = machines
        self._environments = environments
        self._engines: dict[int, Engine] = {}
        self._call_lock: CallLock | None = None
        self._pending_notice: str | None = None

    def _of(self, links: Sequence[Link]) -> list[Engine]:
        for link in links:
            if link.worker not in self._engines:
                self._engines[link.worker] = Engine(self._machines, self._environments, link)
        return [self._engines[link.worker] for link in links]

    def perform(self, workers: Sequence[int] | None, action: str, *arguments: Any) -> list[Any]:
        """Run a ``call`` or a ``cell`` on the hosts, and return each host's value. This blocks."""
        shipped = [Path(each).stem for each in self._machines.software.modules]
        payload = values.pack(arguments, shipped, self._environments.workdir_files)
        return self.send(workers, action, payload)

    def send(
        self,
        workers: Sequence[int] | None,
        action: str,
        payload: values.Payload,
        details: FailureDetails | None = None,
    ) -> list[Any]:
        """`perform` with arguments that are already pickled. A failure fills in `details`."""
        machines = self._machines

        async def work(console: Console) -> values.PickledResults:
            links = await machines.program_links(workers)
            await self._environments.prepare(links, console, python=True)
            engines = self._of(links)
            machines.pool.state.interpreters.update(link.worker for link in links)
            async with contextlib.AsyncExitStack() as held:
                await self._acquire_lock(held, links, console)
                if self._pending_notice:
                    console.note(f"After the last call was interrupted: {self._pending_notice}")
                    self._pending_notice = None
                if cold := [engine for engine in engines if not engine.is_connected]:
                    await loop.together(engine.ready(console) for engine in cold)
                if payload.has_code:
                    self._check_versions(engines)
                if action == "cell":
                    console.merge(len(engines))
                await held.enter_async_context(self._notices.over_work(links, console.note))
                await held.enter_async_context(machines.liveness.watching(links, console.note))
                await held.enter_async_context(probes.watching_jax(machines, links, console.note))
                outcomes = await self._perform(engines, action, payload, console, details)
            if details:
                details.may_be_shutdown = False
            return [_pickled(e, each) for e, each in zip(engines, outcomes, strict=True)]

        return values.unpack(machines.block(work), machines.home)

    def _check_versions(self, engines: Sequence[Engine]) -> None:
        for engine in engines:
            if engine.python != PYTHON_VERSION:
                verbs = f'python("{PYTHON_VERSION}")'
                if self._machines.platform.has_tensorflow:
                    verbs += " and, since that Python lacks the image's TensorFlow, pip(...) for it"
                raise RemoteError(
                    f"{engine.link} runs Python {engine.python}, which cannot run a function or "
                    f"class that was defined in this Python {PYTHON_VERSION}.",
                    hint="Import it from a file that workdir() or modules() ships, or write it in "
                    f"a %%tpu cell: both work on any version. Or give the spec {verbs}, and then "
                    "call restart_python().",
                    worker=engine.link.worker,
                )

    async def _acquire_lock(
        self, held: contextlib.AsyncExitStack, links: Sequence[Link], console: Console
    ) -> None:
        machines = self._machines
        if self._call_lock is None:
            self._call_lock = call_lock_for(machines.home, (await machines.links())[0].route.alias)
        lock = self._call_lock

        def explain() -> None:
            other = lock.other_process()
            console.note(
                f"{machines.name} is busy with an earlier call; restart_python() would end that"
                + (f", unless its caller, process {other}, is suspended." if other else ".")
            )

        notice = asyncio.get_running_loop().call_later(machines.timeouts.busy_notice, explain)
        try:
            await held.enter_async_context(lock.hold(link.worker for link in links))
        finally:
            notice.cancel()

    async def _perform(
        self,
        engines: Sequence[Engine],
        action: str,
        payload: values.Payload,
        console: Console,
        details: FailureDetails | None,
    ) -> list[Outcome]:
        tag = uuid.uuid4().hex
        settings = {
            "tag": tag,
            "roots": payload.roots,
            "modules": self._environments.module_versions(),
            "variables": self._machines.variables,
            "secrets": self._machines.mask.lines,
            "returns_error": details is not None,
        }
        folders = [await self._machines.folder(engine.link) for engine in engines]
        able = [engine.link for engine in engines if engine.reads_staged]
        staged = await staging.stage(able, tag, payload, console)
        own = [
            settings | {"folder": folder, "is_staged": engine.link in staged}
            for engine, folder in zip(engines, folders, strict=True)
        ]
        running = {
            engine: asyncio.create_task(engine.perform(action, each, payload.pieces, console))
            for engine, each in zip(engines, own, strict=True)
        }
        timeouts = self._machines.timeouts
        explaining = [
            asyncio.create_task(_explain_delay(running, tag, console, timeouts)),
            asyncio.create_task(_name_unfinished(running, action, tag, console, timeouts)),
        ]
        try:
            try:
                failed = await _await_ends(running, timeouts.call_grace)
            except (asyncio.CancelledError, RemoteError) as error:
                # Also after a connection error, since other hosts may wait for the lost one.
                explaining[1].cancel()
                interrupted = None if isinstance(error, RemoteError) else console
                with contextlib.suppress(TpukitError):
                    remark = await _stop_call(running, tag, timeouts, interrupted)
                    if console.is_closed:
                        self._pending_notice = remark
                    elif remark:
                        console.note(remark)
                raise
            explaining[1].cancel()
            outcomes = _outcomes(running)
            for engine, outcome in outcomes.items():
                if size := outcome.get("withheld"):
                    where = f"{outcome['log']} on {engine.link}"
                    console.note(f"{byte_size(size)} more of output is in {where}.")
            if failed:
                remark = await _stop_call(running, tag, timeouts)
                # A host may be found dead only after the others have raised because it was missing.
                outcomes |= {e: each for e, each in _outcomes(running).items() if each.get("gone")}
                if details:
                    details.record(outcomes)
                raise await self._failure(action, outcomes, remark)
            return list(outcomes.values())
        finally:
            await loop.cancel([*explaining, *running.values()])

    async def _failure(
        self, action: str, outcomes: dict[Engine, Outcome], remark: str | None
    ) -> RemoteError:
        machines = self._machines
        # Report a death first, since it is the cause of the errors on the other hosts.
        ordered = sorted(outcomes.items(), key=lambda each: not each[1].get("died"))
        failed = {engine.link.worker: each for engine, each in ordered if "error" in each}
        worker, errors = next(iter(failed)), [each["error"] for each in failed.values()]
        busy_chips = await probes.busy_chip_hint(machines, worker, errors[0])
        hints = [remark, busy_chips, *messages.hints(action, errors)]
        return RemoteError(
            machines.mask(messages.failures(machines.name, failed)),
            hint="\n".join(filter(None, hints)) or None,
            worker=worker,
        )

    def restart(self, workers: Sequence[int] | None) -> None:
        """End the hosts' kernels, even during a call."""

        async def work(console: Console) -> None:
            engines = self._of(await self._machines.links(workers))
            _check_survivors(engines, await loop.together(engine.stop() for engine in engines))

        self._machines.block(work)

    def renew(self) -> None:
        """Have a new kernel ready for the next call. Each time but the first, this is quick."""

        async def work(console: Console) -> None:
            links = await self._machines.program_links(None)
            await self._environments.prepare(links, console, python=True)
            engines = self._of(links)
            self._machines.pool.state.interpreters.update(link.worker for link in links)
            async with contextlib.AsyncExitStack() as held:
                await self._acquire_lock(held, links, console)
                _check_survivors(engines, await loop.together(e.renew(console) for e in engines))

        self._machines.block(work)


def _check_survivors(engines: Sequence[Engine], left: Sequence[list[str]]) -> None:
    survivors = {e.link.worker: each for e, each in zip(engines, left, strict=True)}
    if report := stopping.report(survivors):
        message = f"Python has ended, but not all that it started. {report}"
        raise RemoteError(message, hint=stopping.HINT)


def _pickled(engine: Engine, outcome: Outcome) -> tuple[bytes, bytes, str | None]:
    value, parts = outcome["buffers"]
    return value, parts, engine.python if outcome["has_code"] else None


async def _explain_delay(running: Running, tag: str, console: Console, timeouts: Timeouts) -> None:
    """Tell the user if a host is busy with a call that holds no lock on this machine.

    That call's caller has died, or is on another machine.
    """
    await asyncio.sleep(timeouts.busy_notice)
    with contextlib.suppress(TpukitError):
        unfinished = [engine for engine, task in running.items() if not task.done()]
        reports = await _ask(unfinished, tag, interrupt=False, seconds=0)
        if late := [engine for engine, report in reports.items() if report.get("at_another")]:
            console.note(
                f"Worker {_workers(late)} is busy with an earlier call; restart_python() would "
                "end that, and this one too."
            )


async def _name_unfinished(
    running: Running, action: str, tag: str, console: Console, timeouts: Timeouts
) -> None:
    """Tell the user if some hosts go on long after another has finished. They may wait for it."""
    await asyncio.wait(running.values(), return_when=asyncio.FIRST_COMPLETED)
    await asyncio.sleep(timeouts.unfinished_notice)
    with contextlib.suppress(TpukitError):
        # Ask each host whether it is still running, since a late reply may only be a large one.
        awaited = [engine for engine, task in running.items() if not task.done()]
        reports = await _ask(awaited, tag, interrupt=False, seconds=0)
        idle = [
            engine
            for engine, report in reports.items()
            if report["state"] == "idle" and not report.get("at_another")
        ]
        if late := {e.link.worker for e in awaited if e not in idle and not running[e].done()}:
            ended = {engine.link.worker for engine in running} - late
            uses_jax = any(each.get("in_cluster") for each in reports.values())
            console.note(messages.unfinished(action, ended, late, uses_jax))


async def _await_ends(running: Running, grace: float) -> bool:
    """Wait until all hosts end, or `grace` seconds pass after a failure. True if any failed."""
    pending, failures = set(running.values()), list[Outcome]()
    while pending and not failures:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        failures = [task.result() for task in done if "error" in task.result()]
    # No grace after a host is lost: detecting the loss has already taken longer.
    if pending and not any(each.get("gone") for each in failures):
        for task in (await asyncio.wait(pending, timeout=grace))[0]:
            task.result()
    return bool(failures)


async def _stop_call(
    running: Running, tag: str, timeouts: Timeouts, console: Console | None = None
) -> str | None:
    """Stop a call by an interrupt, or else by a restart. Returns a notice for the user, if any.

    Pass `console` only if the user has interrupted the call. Code that catches the interrupt then
    gets time to finish.
    """
    unfinished = [engine for engine, task in running.items() if not task.done()]
    # Ask each host whether it is still running, since a late reply may only be a large one.
    reports = await _ask(unfinished, tag, interrupt=True, seconds=timeouts.call_grace)
    busy = [engine for engine, report in reports.items() if report["state"] != "idle"]
    # Restart no host meanwhile, since JAX would then end the whole cluster.
    if console and (saving := _cleaning_up(reports)):
        console.note(
            f"Worker {_workers(saving)} has caught the interrupt, and gets "
            f"{timeouts.call_cleanup:g} s to end. Interrupt again to restart Python there."
        )
        deadline = time.monotonic() + timeouts.call_cleanup
        while _cleaning_up(reports) and not console.is_closed and time.monotonic() < deadline:
            later = await _ask(busy, tag, interrupt=False, seconds=1.0)
            reports = {e: each for e, each in reports.items() if e not in busy} | later
            busy = [engine for engine, report in later.items() if report["state"] != "idle"]
    if idle := [running[engine] for engine in reports if engine not in busy]:
        await asyncio.wait(idle, timeout=timeouts.late_reply)
    ended = _outcomes(running)
    stuck = [engine for engine in busy if engine not in ended]
    died = [engine for engine, outcome in ended.items() if outcome.get("died")]
    remarks = []
    if console and (place := messages.interrupted_at({e.link.worker: ended[e] for e in ended})):
        remarks.append(place)
    silent = [each for each in running if each not in ended and each not in reports]
    if console:  # After an interrupt, no error names the lost hosts.
        silent += [each for each in died if ended[each].get("gone")]
    if silent:
        remarks.append(
            f"Worker {_workers(silent)} could not be reached, and may yet start the call or "
            "still be running it; restart_python() ends that."
        )
    if stuck:
        remarks.append(f"Worker {_workers(stuck)} did not end after an interrupt.")
    lost: set[Engine] = set()
    cluster = [engine for engine, each in (reports | ended).items() if each.get("in_cluster")]
    if stuck or died:
        await loop.cancel(running.values())
        # JAX's cluster cannot take back one member, and soon ends the others itself.
        lost = {*stuck, *cluster, *(each for each in died if not ended[each].get("gone"))}
    if lost:
        where = _workers(lost)
        remarks.append(f"Python was restarted on worker {where}, and its state was lost.")
        if cluster:
            remarks.append(messages.CLUSTER_LOST)
    elif len(cluster) > 1 and any(_was_cut_short(ended.get(each)) for each in unfinished):
        remarks.append(messages.OUT_OF_STEP)

    async def clear(engine: Engine) -> tuple[int, stopping.Survivors]:
        if engine in lost:
            return engine.link.worker, await engine.stop()
        survivors = await stopping.end(engine.link, "engines.end_descendants", tag=tag)
        return engine.link.worker, survivors

    # A call that merely raised keeps what it has started, as a cell here would.
    stopped = {*(running if console else reports)} - {*silent, *died} | lost
    if left := stopping.report(dict(await loop.together(map(clear, stopped)))):
        remarks.append(f"Not all that the call started could be stopped. {left}")
        remarks.append("restart_python() ends all that it can.")
    return " ".join(remarks) or None


def _was_cut_short(outcome: Outcome | None) -> bool:
    """False if the code ran to its end, as it does if it handles SIGINT to choose where to stop."""
    return outcome is None or "error" in outcome or bool(outcome.get("was_interrupted"))


def _cleaning_up(reports: dict[Engine, dict[str, Any]]) -> list[Engine]:
    return [engine for engine, report in reports.items() if report["state"] == "interrupted"]


async def _ask(
    engines: Iterable[Engine], tag: str, *, interrupt: bool, seconds: float
) -> dict[Engine, dict[str, Any]]:
    reports = {}

    async def ask(engine: Engine) -> None:
        with contextlib.suppress(TimeoutError, Unreachable):
            async with asyncio.timeout(engine.link.timeouts.interrupt_answer + seconds):
                reports[engine] = await engine.await_end(tag, seconds, interrupt=interrupt)

    await loop.together(map(ask, engines))
    return reports


def _outcomes(running: Running) -> dict[Engine, Outcome]:
    return {
        engine: task.result()
        for engine, task in running.items()
        if task.done() and not (task.cancelled() or task.exception())
    }


def _workers(engines: Iterable[Engine]) -> str:
    return worker_ranges({engine.link.worker for engine in engines})
