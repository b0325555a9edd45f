"""Runs a function or a cell on several engines, and frees them all if one fails."""

from __future__ import annotations

import asyncio
import contextlib
import linecache
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tpukit._hosts import loop, probes, values
from tpukit._hosts.connections import Link, Unreachable
from tpukit._hosts.engines import Engine
from tpukit._hosts.environments import PYTHON_VERSION, Environments
from tpukit._hosts.machines import Machines
from tpukit._model.results import byte_size, worker_ranges
from tpukit._render.output import Console
from tpukit.errors import RemoteError, TpukitError

# After one host fails, the others get this long to end by themselves, and again once interrupted.
GRACE_SECONDS = 3.0
_SIGNAL_SECONDS = 10.0
_BARE_FRAME = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)

Outcome = dict[str, Any]
Running = dict[Engine, asyncio.Task[Outcome]]


class Calls:
    """The engines of one handle."""

    def __init__(self, machines: Machines, environments: Environments) -> None:
        self._machines = machines
        self._environments = environments
        self._engines: dict[int, Engine] = {}

    def _of(self, links: Sequence[Link]) -> list[Engine]:
        for link in links:
            if link.worker not in self._engines:
                self._engines[link.worker] = Engine(self._machines, self._environments, link)
        return [self._engines[link.worker] for link in links]

    def perform(self, workers: Sequence[int] | None, action: str, *arguments: Any) -> list[Any]:
        """Block for a ``call`` or a ``cell`` of the kernel, and give each host's value."""
        machines = self._machines
        payload = values.pack(arguments, [Path(each).stem for each in machines.software.modules])

        async def work(console: Console) -> list[Outcome]:
            links = await machines.program_links(workers)
            await self._environments.prepare(links, console, python=True)
            engines = self._of(links)
            machines.pool.trail.interpreters.update(link.worker for link in links)
            async with contextlib.AsyncExitStack() as held:
                # Two calls that reached hosts in different orders would deadlock in a collective.
                for engine in engines:
                    await held.enter_async_context(engine.lock)
                if cold := [engine for engine in engines if not engine.is_connected]:
                    await loop.together(engine.ready(console) for engine in cold)
                if action == "call":
                    _check_versions(engines)
                else:
                    console.merge(len(engines))
                await held.enter_async_context(machines.vigil.over(links, console.note))
                return await self._perform(engines, action, payload, console)

        return values.unpack(machines.block(work))

    async def _perform(
        self, engines: Sequence[Engine], action: str, payload: bytes, console: Console
    ) -> list[Outcome]:
        settings = {
            "modules": self._environments.module_versions(),
            "variables": self._machines.variables,
            "secrets": self._machines.mask.lines,
        }
        running = {
            engine: asyncio.create_task(engine.perform(action, settings, payload, console))
            for engine in engines
        }
        try:
            try:
                failed = await _await_ends(running)
            except (asyncio.CancelledError, RemoteError):
                # Hosts that wait for one that has gone silent need freeing as much as any.
                with contextlib.suppress(TpukitError):
                    if remark := await self._free(running):
                        console.note(remark)
                raise
            outcomes = _outcomes(running)
            for engine, outcome in outcomes.items():
                if size := outcome.get("withheld"):
                    where = f"{outcome['log']} on {engine.link}"
                    console.note(f"{byte_size(size)} more of output is in {where}.")
            if failed:
                remark = await self._free(running)
                # A host can turn out dead only after the others have raised for want of it.
                outcomes |= {e: each for e, each in _outcomes(running).items() if each.get("gone")}
                raise await self._failure(outcomes, remark)
            return list(outcomes.values())
        finally:
            await loop.cancel(running.values())

    async def _free(self, running: Running) -> str | None:
        """Interrupt what still runs, restart if that is not enough, and say if state was lost."""
        heard: set[Engine] = set()

        async def interrupt(engine: Engine) -> None:
            with contextlib.suppress(TimeoutError, Unreachable):
                await asyncio.wait_for(engine.interrupt(), _SIGNAL_SECONDS)
                heard.add(engine)

        await loop.together(interrupt(e) for e, task in running.items() if not task.done())
        if heard:
            await asyncio.wait([running[engine] for engine in heard], timeout=GRACE_SECONDS)
        outcomes = _outcomes(running)
        stuck = [engine for engine in heard if engine not in outcomes]
        died = [engine for engine, outcome in outcomes.items() if outcome.get("died")]
        gone = {engine for engine in died if outcomes[engine].get("gone")}
        remarks = []
        if silent := [each for each in running if each not in outcomes and each not in heard]:
            remarks.append(
                f"Worker {_numbers(silent)} could not be reached, and may still be at work; "
                "restart_python() ends that."
            )
        if stuck:
            remarks.append(f"Worker {_numbers(stuck)} did not answer an interrupt.")
        if stuck or died:
            await loop.cancel(running.values())
            # JAX's cluster cannot take back one member, and soon ends the others itself.
            cluster = [engine for engine, each in outcomes.items() if each.get("in_cluster")]
            if lost := {*stuck, *died, *cluster} - gone:
                await loop.together(engine.stop() for engine in lost)
                remarks.append(
                    f"Python was restarted on worker {_numbers(lost)}, and its state was lost."
                )
        return " ".join(remarks) or None

    async def _failure(self, outcomes: dict[Engine, Outcome], remark: str | None) -> RemoteError:
        failures = {engine: each for engine, each in outcomes.items() if "error" in each}
        # A death is the cause of what the survivors raise, and not the other way round.
        engine = min(failures, key=lambda each: not failures[each].get("died"))
        text, worker = failures[engine]["error"], engine.link.worker
        last_line = text.rpartition("\n")[2]
        alike = [e for e, each in failures.items() if each["error"].endswith(last_line)]
        verb = "died" if failures[engine].get("died") else "raised"
        message = (
            f"Python {verb} on worker {_numbers(alike)} of {self._machines.name}:\n"
            + _BARE_FRAME.sub(_with_source, text)
        )
        if others := [each for each in failures if each not in alike]:
            message += f"\nWorker {_numbers(others)} failed in another way."
        hints = [remark, await probes.busy_chip_hint(self._machines, worker, text)]
        if last_line.startswith("ModuleNotFoundError"):
            hints.append("Install it with pip(...), or ship your own code with modules(...).")
        return RemoteError(
            self._machines.mask(message), hint="\n".join(filter(None, hints)) or None, worker=worker
        )

    def restart(self, workers: Sequence[int] | None) -> None:
        """End the engines, even in mid-call."""

        async def work(console: Console) -> None:
            engines = self._of(await self._machines.links(workers))
            await loop.together(engine.stop() for engine in engines)

        self._machines.block(work)


async def _await_ends(running: Running) -> bool:
    """Wait for all, or until a failure's grace is over. Tells whether any failed."""
    pending, failures = set(running.values()), list[Outcome]()
    while pending and not failures:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        failures = [task.result() for task in done if "error" in task.result()]
    # Finding that a host has gone took longer than the grace.
    if pending and not any(each.get("gone") for each in failures):
        for task in (await asyncio.wait(pending, timeout=GRACE_SECONDS))[0]:
            task.result()
    return bool(failures)


def _outcomes(running: Running) -> dict[Engine, Outcome]:
    return {
        engine: task.result()
        for engine, task in running.items()
        if task.done() and not (task.cancelled() or task.exception())
    }


def _numbers(engines: Iterable[Engine]) -> str:
    return worker_ranges({engine.link.worker for engine in engines})


def _with_source(frame: re.Match[str]) -> str:
    # The host has no text for a function that was defined here.
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return frame[0] + (f"    {line}\n" if line else "")


def _check_versions(engines: Sequence[Engine]) -> None:
    for engine in engines:
        if engine.python != PYTHON_VERSION:
            raise RemoteError(
                f"{engine.link} runs Python {engine.python}, which cannot run functions from "
                f"this Python {PYTHON_VERSION}.",
                hint=f"Use %%tpu or run(), which send source, or use Python {engine.python} here.",
                worker=engine.link.worker,
            )
