"""A Ray cluster over the hosts, kept as a job so that it can be found again and cancelled."""

from __future__ import annotations

import asyncio
import re
import secrets
import shlex
from collections.abc import Sequence
from importlib import metadata

from tpukit._hosts import loop
from tpukit._hosts.commands import jobs, runner, submission
from tpukit._hosts.machines import Machines
from tpukit._hosts.setup.environments import Environments
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import Link
from tpukit._render.output import Console
from tpukit.errors import RemoteError

JOB_NAME = "ray"
_RAY = "python -m ray.scripts.scripts start --block --disable-usage-stats"
# Every port is left to the system, since hosts may share an address.
_PORTS = "--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0"
_COUNT_NODES = """
import sys, time, ray
ray.init(address=sys.argv[1], logging_level="ERROR", log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(0.2)
"""


async def start(machines: Machines, environments: Environments, console: Console) -> str:
    """Start Ray unless it is running. Returns the head's address once every host has joined."""
    links = await machines.links()
    await environments.prepare(links, console, python=True, installs=True)
    running = await submission.running_job(links, JOB_NAME)
    if running and (found := re.search(r"--address=(\S+)", running["command"])):
        await _await_nodes(machines, links, running["id"], found[1])
        return found[1]
    console.note(f"Starting Ray on {machines.name}.")
    needed = [_requirement()]
    await loop.together(environments.install(link, "ray", needed, console) for link in links)
    head = links[0].host.ip_address
    token = await scripts.ask(links[0], "ray_setup.keep_token", token=secrets.token_hex(32))
    await loop.together(scripts.ask(e, "ray_setup.keep_token", token=token) for e in links[1:])
    port = await scripts.ask(links[0], "ray_setup.free_port", address=head)
    address = f"{head}:{port}"
    addresses = shlex.join(link.host.ip_address for link in links)
    command = (
        f'addresses=({addresses}); role="--address={address} "\n'
        f'[ "$TPUKIT_WORKER" = 0 ] && role="--head --port={port} --include-dashboard=false"\n'
        f"{_wait_for_earlier_nodes(links, address)}"
        f'exec {_RAY} {_PORTS} $role --node-ip-address="${{addresses[TPUKIT_WORKER]}}"'
    )
    job = await submission.submit(machines, links, command, JOB_NAME)
    await _await_nodes(machines, links, job["id"], address)
    return address


def _wait_for_earlier_nodes(links: Sequence[Link], address: str) -> str:
    """Shell code that starts nodes one by one, if hosts share a machine.

    Nodes that start together on one machine pick the same names for their sockets.
    """
    if len({link.host.ip_address for link in links}) == len(links):
        return ""
    wait = shlex.join(["python", "-c", _COUNT_NODES, address])
    return f'[ "$TPUKIT_WORKER" = 0 ] || {wait} "$TPUKIT_WORKER"\n'


async def _await_nodes(machines: Machines, links: Sequence[Link], job: str, address: str) -> None:
    async def fail_if_it_ends(link: Link) -> None:
        while True:
            seen = await scripts.ask(link, "jobs.watch", id=job, offset=None, seconds=5, most=2000)
            if seen["state"] != "running":
                log = machines.mask(jobs.tail(seen))
                raise RemoteError(f"Ray ended on {link}:\n{log}", worker=link.worker)

    count = shlex.join(["python", "-c", _COUNT_NODES, address, str(len(links))])
    limit = machines.timeouts.ray_start
    counting = runner.run(machines, links[:1], count, None, check=True, timeout=limit)
    tasks: list[asyncio.Task[object]] = [asyncio.create_task(counting)]
    tasks += [asyncio.create_task(fail_if_it_ends(link)) for link in links]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    except RemoteError:
        # A partly started cluster would keep the job's name, and block the next attempt.
        await loop.together(scripts.ask(link, "jobs.cancel", id=job) for link in links)
        raise
    finally:
        await loop.cancel(tasks)


def _requirement() -> str:
    """Ray's requirement, pinned to the local version if any: a driver must match its cluster."""
    try:
        return f"ray=={metadata.version('ray')}"
    except metadata.PackageNotFoundError:
        return "ray"
