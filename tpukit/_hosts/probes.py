"""What the hosts say of themselves, which the cloud's health field does not know."""

from __future__ import annotations

import asyncio
import re

from tpukit._hosts import scripts
from tpukit._hosts.connections import Link
from tpukit._hosts.machines import Machines
from tpukit._model.results import ChipHolder, Probe
from tpukit.errors import TpukitError

_BUSY_CHIP = re.compile(
    r"TPU is already in use|libtpu\.so (is )?already in use|libtpu_lockfile"
    r"|/dev/(accel|vfio)\S* .*(busy|in use)|Unable to initialize backend 'tpu'"
)


async def probe(machines: Machines, link: Link, timeout: float) -> Probe:
    """Ask one host. A host that cannot be asked is an answer too."""
    try:
        async with asyncio.timeout(timeout):
            seen = await scripts.ask(link, "probe.look")
    except TpukitError as error:
        return Probe(link.worker, reachable=False, error=error.message)
    except TimeoutError:
        return Probe(link.worker, reachable=False, error=f"No answer within {timeout:g} s.")
    holders = tuple(
        ChipHolder(**each | {"command": machines.mask(each["command"])[:200]})
        for each in seen.pop("chip_holders")
    )
    return Probe(link.worker, reachable=True, chip_holders=holders, **seen)


async def busy_chip_hint(machines: Machines, worker: int, output: str) -> str | None:
    """If the output complains of busy chips, who holds them and how to free them."""
    if not _BUSY_CHIP.search(output):
        return None
    (link,) = await machines.links([worker])
    hints = []
    for holder in (await probe(machines, link, timeout=10.0)).chip_holders:
        kill = f"workers({worker}).run('kill -9 {holder.pid}')"
        remedy = "restart_python()" if holder.is_engine else kill
        hints.append(f"The chips of worker {worker} are held by {holder}; {remedy} frees them.")
    return "\n".join(hints) or None
