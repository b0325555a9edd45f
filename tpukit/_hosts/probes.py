"""Asks hosts what the cloud's health field lacks: their disk, memory, chips and use of JAX."""

from __future__ import annotations

import asyncio
import contextlib
import re
import shlex
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from tpukit._hosts import loop
from tpukit._hosts.machines import Machines
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import Link
from tpukit._model.results import ChipHolder, Probe, worker_ranges
from tpukit._render.progress import say
from tpukit.errors import TpukitError

_BUSY_CHIP = re.compile(
    r"TPU is already in use|libtpu\.so (is )?already in use|libtpu_lockfile|/tmp/tpu_logs"
    r"|/dev/(accel|vfio)\S* .*(busy|in use)|Unable to initialize backend 'tpu'"
)


async def probe(machines: Machines, link: Link, timeout: float) -> Probe:
    """Probe one host. If the host cannot be reached, the result says so."""
    seen = await _ask_host(link, timeout)
    if "error" in seen:
        return Probe(link.worker, reachable=False, error=seen["error"])
    return Probe(link.worker, True, chip_holders=_holders(machines, seen), **seen["sizes"])


async def _ask_host(link: Link, timeout: float) -> dict[str, Any]:
    try:
        async with asyncio.timeout(timeout):
            return dict(await scripts.ask(link, "probe.look"))
    except TpukitError as error:
        return {"error": error.message}
    except TimeoutError:
        return {"error": f"No answer within {timeout:g} s."}


def _holders(machines: Machines, seen: dict[str, Any]) -> tuple[ChipHolder, ...]:
    return tuple(
        ChipHolder(**each | {"command": machines.mask(each["command"])[:200]})
        for each in seen.get("chip_holders", ())
    )


async def busy_chip_hint(machines: Machines, worker: int, output: str) -> str | None:
    """If the output reports busy chips, a hint that says who holds them and how to free them."""
    if not _BUSY_CHIP.search(output):
        return None
    (link,) = await machines.links([worker])
    seen, hints = await _ask_host(link, link.timeouts.chip_probe), []
    for holder in _holders(machines, seen):
        sudo = "" if holder.user == seen.get("user") else "sudo "
        kill = f"workers({worker}).run('{sudo}kill -9 {holder.pid}')"
        remedy = "restart_python()" if holder.is_engine else kill
        hints.append(f"The chips of worker {worker} are held by {holder}; {remedy} frees them.")
    for path, user in seen.get("others_files", ()):
        hints.append(
            f"{path} belongs to {user}, so libtpu cannot use it. Once no process holds the chips, "
            f"run({f'sudo rm -rf {shlex.quote(path)}'!r}) removes it."
        )
    return "\n".join(hints) or None


@contextlib.asynccontextmanager
async def watching_jax(
    machines: Machines, links: Sequence[Link], note: Callable[[str], object]
) -> AsyncIterator[None]:
    """During the block, warn if JAX runs on part of a slice: it silently waits for the rest."""
    watch = await _start_jax_watch(machines, links, note)
    try:
        yield
    finally:
        await loop.cancel([watch] if watch else [])


async def watch_jax_in_background(machines: Machines, links: Sequence[Link]) -> None:
    """Like `watching_jax`, for a job: nobody may be waiting for it."""
    if watch := await _start_jax_watch(machines, links, say):

        def close() -> None:
            watch.cancel()

        machines.pool.closers.add(close)
        watch.add_done_callback(lambda _: machines.pool.closers.discard(close))


async def _start_jax_watch(
    machines: Machines, links: Sequence[Link], note: Callable[[str], object]
) -> asyncio.Task[None] | None:
    slices = {link.host.slice_index for link in links}
    rest = [e for e in await machines.links() if e.host.slice_index in slices and e not in links]
    if machines.platform.accelerator is None or not rest:
        return None
    return asyncio.create_task(_watch_jax(machines.name, links, rest, note))


async def _watch_jax(
    name: str, links: Sequence[Link], rest: Sequence[Link], note: Callable[[str], object]
) -> None:
    # A job's watch can outlast the program, and Python refuses new threads as it exits.
    with contextlib.suppress(TpukitError, RuntimeError):
        for pause in links[0].timeouts.jax_check_pauses:
            await asyncio.sleep(pause)
            if not await _running_jax(links):
                continue
            await asyncio.sleep(links[0].timeouts.jax_stragglers)
            running = await _running_jax([*links, *rest])
            if running and (idle := {e.worker for e in (*links, *rest)} - running):
                note(
                    f"JAX runs on only worker {worker_ranges(running)} of {name}. Before it uses "
                    f"the chips it waits for the rest of the slice, worker {worker_ranges(idle)}. "
                    "Run it on all hosts, or keep it off the chips with JAX_PLATFORMS=cpu."
                )
            return


async def _running_jax(links: Sequence[Link]) -> set[int]:
    answers = await loop.together(scripts.ask(link, "probe.runs_jax") for link in links)
    return {link.worker for link, runs in zip(links, answers, strict=True) if runs}
