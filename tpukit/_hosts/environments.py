"""Brings hosts to the state that the spec asks for, before any work starts on them."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from tpukit._hosts import loop, scripts, transfers
from tpukit._hosts.connections import Link, connect
from tpukit._hosts.machines import MODULES_FOLDER, Machines
from tpukit._render.output import Console

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_WHEELS_FOLDER = ".tpukit/wheels"


def names_program(command: str, *programs: str) -> bool:
    """Whether shell text seems to start one of those programs, under any version suffix."""
    return bool(re.search(rf"(?<![\w./-])({'|'.join(programs)})[\d.]*(?![\w/-])", command))


def engine_requirements() -> list[str]:
    """This end's versions, since the two ends exchange pickles."""
    return [f"{name}=={metadata.version(name)}" for name in ("ipyparallel", "cloudpickle")]


class Environments:
    """Remembers what each host has, so that warm work costs no round trip."""

    def __init__(self, machines: Machines) -> None:
        self._machines = machines
        self._lock = asyncio.Lock()
        self._prepared: set[tuple[int, bool]] = set()
        self._shipped: dict[tuple[int, str], str] = {}
        self._digests: dict[str, str] = {}
        self._epochs: dict[int, int] = {}
        self._has_announced = False

    async def for_command(self, links: Sequence[Link], command: str, console: Console) -> None:
        """Prepare for shell text. A host with no way to the internet can still run ``ls``."""
        await self.prepare(links, console, python=names_program(command, "python", "pip"))

    async def prepare(self, links: Sequence[Link], console: Console, *, python: bool) -> None:
        """Ship modules, build the environment if it is wanted, and apply pip and setup."""
        software = self._machines.software
        python = python or bool(software.pip)
        python = python or any(names_program(each, "python", "pip") for each in software.setup)
        if not (python or software.setup or software.modules):
            return
        await connect(links, console.note)
        async with self._lock:
            self._forget_reconnected(links)
            for path in software.modules:
                await self._ship(links, Path(path), console)
            todo = [link for link in links if (link.worker, python) not in self._prepared]
            if todo and (python or software.setup):
                await self._apply(todo, console, python)
                self._prepared |= {(link.worker, each) for link in todo for each in (python, False)}

    def _forget_reconnected(self, links: Sequence[Link]) -> None:
        """Maintenance can bring a host back with an empty disk."""
        for link in links:
            if self._epochs.get(link.worker) != link.epoch:
                self._epochs[link.worker] = link.epoch
                self._prepared -= {(link.worker, True), (link.worker, False)}
                for path in self._machines.software.modules:
                    self._shipped.pop((link.worker, path), None)

    def module_versions(self) -> dict[str, str]:
        """By name, a digest that changes whenever a shipped module does."""
        paths = self._machines.software.modules
        return {Path(path).stem: self._digests[path] for path in paths}

    async def install(self, link: Link, module: str, requirements: list[str]) -> None:
        """Add packages to a prepared host, unless it can import that module."""
        await self._ask(link, "environment.install", module=module, requirements=requirements)

    async def _ship(self, links: Sequence[Link], path: Path, console: Console) -> None:
        entries = await asyncio.to_thread(transfers.local_entries, path)
        digest = hashlib.sha256(repr(entries).encode()).hexdigest()
        if todo := [
            each for each in links if self._shipped.get((each.worker, str(path))) != digest
        ]:
            await transfers.upload(todo, path, entries, f"{MODULES_FOLDER}/", console, mirror=True)
            self._shipped |= {(link.worker, str(path)): digest for link in todo}
        self._digests[str(path)] = digest

    async def _apply(self, links: Sequence[Link], console: Console, python: bool) -> None:
        software = self._machines.software
        if software.needs_hosts and not self._has_announced:
            self._has_announced = True
            console.note(f"Setting up {len(links)} host{'s' * (len(links) > 1)}.")
        pip, stamps = list(software.pip), []
        for index, word in enumerate(pip):
            if word.endswith(".whl") and os.path.isabs(word):
                wheel = Path(word)
                entries = transfers.local_entries(wheel)
                await transfers.upload(links, wheel, entries, f"{_WHEELS_FOLDER}/", console)
                pip[index] = f"{_WHEELS_FOLDER}/{wheel.name}"
                stamps.append(await asyncio.to_thread(_digest, wheel))
        version = "system" if self._machines.platform.has_tensorflow else PYTHON_VERSION
        arguments = {
            "version": version if python else None,
            "base": engine_requirements(),
            "pip": pip,
            "stamps": stamps,
            "setup": software.setup,
            "secrets": self._machines.mask.lines,
        }
        await loop.together(self._ask(link, "environment.prepare", **arguments) for link in links)

    async def _ask(self, link: Link, target: str, **arguments: Any) -> None:
        prelude = await self._machines.prelude(link)
        await scripts.ask(link, target, prelude, self._machines.mask, **arguments)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
