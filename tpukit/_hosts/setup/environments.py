"""Brings hosts to the state that the spec asks for, before any work starts on them."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import importlib.util
import re
import sysconfig
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tpukit._hosts import loop
from tpukit._hosts.files import transfers
from tpukit._hosts.machines import MODULES_FOLDER, Machines
from tpukit._hosts.metrics import sampling
from tpukit._hosts.setup import buckets, pins, projects
from tpukit._hosts.setup.installs import IMAGE_PYTHON, InstallPlan, PipRequest, Shipment
from tpukit._hosts.setup.progress import SetupProgress
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import Link, connect
from tpukit._locks import new_lock
from tpukit._model.software import unix_text
from tpukit._render.output import Console
from tpukit._render.text import counted
from tpukit.errors import PermissionDeniedError, RemoteError

_PIP_FOLDER = ".tpukit/pip"
_INSTALLS = re.compile(r"((?<![\w./-])pip[\d.]*|\bsetup\.py)\s[^;&|\n]*\b(install|develop)\b")
_DETACHING = ("nohup", "setsid", "disown", "tmux", "screen", "docker", "systemd-run")
_SHORT_COMMAND_SECONDS = 5
# Such a variable may name a file of the working folder.
_STEERS_DOWNLOADS = re.compile(r"^(PIP_|UV_|SSL_CERT_|NETRC$)|_CA_BUNDLE$")
_FAILED = "The set-up has failed. It is tried again before Python is next used."


def names_program(command: str, *programs: str) -> bool:
    """Whether shell text seems to start one of those programs, under any version suffix."""
    return bool(re.search(rf"(?<![\w./-])({'|'.join(programs)})[\d.]*(?![\w/-])", command))


def _installs(command: str) -> bool:
    """Whether shell text seems to install Python packages."""
    return bool(_INSTALLS.search(command))


class Environments:
    """Sets up hosts, and remembers what each has, so that repeated work needs no round trip."""

    def __init__(self, machines: Machines) -> None:
        self._machines = machines
        self._lock = asyncio.Lock()
        # By worker and connection epoch: the steps that are done, and the version of each.
        self._done: dict[tuple[int, int], dict[object, str]] = {}
        self._digests: dict[str, str] = {}
        self._pip: PipRequest | None = None
        self._reading_pip = new_lock()
        self._planned: tuple[str, InstallPlan] | None = None
        self._has_announced = False
        self._has_listed = False
        self._can_write = False
        self._pip_commands = 0
        self._failed_plan: str | None = None

    async def for_command(self, links: Sequence[Link], command: str, console: Console) -> None:
        """Set up the hosts for a shell command.

        Python is set up only if the command or the spec needs it, so a host with no internet can
        still run ``ls``.
        """
        text = self._with_scripts(command)
        uses_python = names_program(text, "python", "pip", "torchrun")
        installs = _installs(text)
        await self.prepare(links, console, python=uses_python, installs=installs, is_command=True)
        self._pip_commands += names_program(text, "pip", "uv")

    def _with_scripts(self, command: str) -> str:
        """The command, and the text of the working folder's shell scripts that it names."""
        if (workdir := self._machines.software.source_workdir) is None:
            return command
        words = re.findall(r"[\w./-]+", command)
        paths = {Path(workdir.path, e) for e in words if e.endswith(projects.SHELL_SCRIPTS)}
        texts = [projects.script_text(each).decode(errors="replace") for each in paths]
        return "\n".join([command, *texts])

    async def prepare(
        self,
        links: Sequence[Link],
        console: Console,
        *,
        python: bool,
        installs: bool = False,
        is_command: bool = False,
    ) -> None:
        """Ship files, and apply whatever of the spec a host has not had.

        Args:
            python: Whether the work uses Python. For calls and cells, this builds an environment.
            installs: Also put that environment on the commands' PATH.
            is_command: Whether the work is a shell command, and not a call or a cell.
        """
        for_calls, is_optional = python and not is_command, is_command and not python
        software = self._machines.software
        begins = python or software.needs_hosts or software.has_startup_script
        remembers = bool(software.env or software.workdir) and not software.inherits
        if not (begins or remembers or software.modules):
            return
        await connect(links, console.note)
        async with self._lock:
            if software.needs_hosts and not self._has_announced:
                self._has_announced = True
                console.note(f"Setting up {counted(len(links), 'host')}.")
            progress = SetupProgress(console)
            # The hosts do these while files are on their way.
            chores = [self._remember(links)] if remembers else []
            chores += [self.keep_metrics(links)] if begins else []
            if software.needs_hosts and self._planned is None:
                chores.append(self._begin_early(links, progress, for_calls, installs))
            meanwhile = [asyncio.create_task(each) for each in chores]
            try:
                plan = await transfers.retry_on_change(partial(self._ship_all, links, console))
                if is_optional and self._failed_plan == plan.version:
                    # The user has seen the error, and needs commands to investigate it.
                    console.note(_FAILED)
                    await asyncio.gather(*meanwhile)
                    return
                with self._noting_failure(plan) if begins else contextlib.nullcontext():
                    await asyncio.gather(*meanwhile)
                    if begins:
                        await self._apply(links, progress, plan, for_calls, installs)
            finally:
                await loop.cancel(meanwhile)
            self._mark(links, "plan", plan.version)

    @contextlib.contextmanager
    def _noting_failure(self, plan: InstallPlan) -> Iterator[None]:
        self._failed_plan = None
        try:
            yield
        except RemoteError as error:
            self._failed_plan = None if scripts.was_cut_off(error) else plan.version
            raise
        except PermissionDeniedError:
            self._failed_plan = plan.version
            raise

    async def _remember(self, links: Sequence[Link]) -> None:
        if todo := self._links_without(links, "remembered"):
            await loop.together(self._machines.save_settings(link) for link in todo)
            self._mark(todo, "remembered")

    async def _begin_early(
        self, links: Sequence[Link], progress: SetupProgress, for_calls: bool, installs: bool
    ) -> None:
        """Get Python and uv during the first upload, unless they may come from its files."""
        plan = await asyncio.to_thread(self._plan)
        software = self._machines.software
        has_wheels = any(each.kind == "wheels" for each in plan.shipments)
        is_steered = any(_STEERS_DOWNLOADS.search(e) for e, _ in software.env + software.secrets)
        if not (has_wheels or is_steered):
            await self._have_python(links, progress, plan, for_calls, installs)

    async def keep_metrics(self, links: Sequence[Link]) -> None:
        """Have these connected hosts record their chips' use, if the TPU is the user's own."""
        state = self._machines.pool.state
        if state.keeps_metrics and (todo := self._links_without(links, "sampler")):
            await sampling.start(self._machines, todo)
            self._mark(todo, "sampler")

    @contextlib.asynccontextmanager
    async def keeping_metrics(self, links: Sequence[Link], command: str) -> AsyncIterator[None]:
        """Have the hosts record if a command lasts, or leaves work behind. Others cost no more."""

        async def keep_later() -> None:
            await asyncio.sleep(_SHORT_COMMAND_SECONDS)
            await connect(links)
            await self.keep_metrics(links)

        later = asyncio.create_task(keep_later())
        try:
            yield
        finally:
            await loop.cancel([later])
        if names_program(command, *_DETACHING) or command.rstrip().endswith("&"):
            await self.keep_metrics(links)

    def _links_without(self, links: Sequence[Link], what: object, version: str = "") -> list[Link]:
        # By connection, since maintenance can bring a host back with an empty disk.
        done = self._done
        return [e for e in links if done.get((e.worker, e.epoch), {}).get(what) != version]

    def _mark(self, links: Sequence[Link], what: object, version: str = "") -> None:
        for link in links:
            self._done.setdefault((link.worker, link.epoch), {})[what] = version

    def module_versions(self) -> dict[str, str]:
        """By name, a digest that changes whenever a shipped module does."""
        paths = self._machines.software.modules
        return {Path(path).stem: self._digests[path] for path in paths}

    def workdir_files(self) -> tuple[Path, Collection[str]] | None:
        """The local working folder, and the names in it that the hosts get. This blocks."""
        software = self._machines.software
        if (workdir := software.workdir) is None:
            return None
        return Path(workdir.path), {e[0] for e in projects.entries(software.source(workdir.path))}

    async def install(
        self,
        link: Link,
        module: str | None,
        requirements: list[str],
        console: Console | None = None,
    ) -> None:
        """Add packages to a prepared host, unless it can import that module."""
        arguments = {"module": module, "requirements": requirements}
        keeps_image = self._machines.platform.has_tensorflow
        await self._ask([link], SetupProgress(console), "add", keeps_image=keeps_image, **arguments)

    async def _ship_all(self, links: Sequence[Link], console: Console) -> InstallPlan:
        """Bring the hosts' copies of local files up to date, and plan the install from them."""
        software, state = self._machines.software, ""
        for path in software.modules:
            entries = await asyncio.to_thread(transfers.local_entries, software.source(path))
            version = self._digests[path] = _digest(entries)
            if todo := self._links_without(links, ("module", path), version):
                local, target = software.source(path), f"{MODULES_FOLDER}/"
                await transfers.upload(todo, local, entries, target, console, mirror=True)
                self._mark(todo, ("module", path), version)
        if workdir := software.source_workdir:
            folder = Shipment(Path(workdir.path), workdir.name, "editable")
            state = await self._ship(links, folder, console, reports_left_out=not self._has_listed)
            self._has_listed = True
        for shipment in self._planned[1].shipments if self._planned else ():
            if shipment.kind == "editable" and shipment.local.exists():
                state += await self._ship(links, shipment, console)
        if self._planned is None or self._planned[0] != state:
            self._planned = state, await asyncio.to_thread(self._plan)
        plan = self._planned[1]
        self._machines.set_requirements(plan.requirements)
        if todo := self._links_without(links, "plan", plan.version):
            for shipment in plan.shipments:
                # What pip() named is needed only once, and may have been removed since.
                if shipment.local.exists() or not self._was_shipped(todo, shipment):
                    await self._ship(todo, shipment, console)
        return plan

    def _was_shipped(self, links: Sequence[Link], shipment: Shipment) -> bool:
        had = {worker for (worker, _), done in self._done.items() if shipment in done}
        return all(link.worker in had for link in links)

    def _plan(self) -> InstallPlan:
        software, platform = self._machines.software, self._machines.platform
        with self._reading_pip:
            self._pip = self._pip or PipRequest(software)
        return InstallPlan(software, self._pip, has_tensorflow=platform.has_tensorflow)

    async def _ship(
        self,
        links: Sequence[Link],
        shipment: Shipment,
        console: Console,
        reports_left_out: bool = False,
    ) -> str:
        """Upload a shipment to the hosts that lack it, and return a digest of its files."""
        entries = await asyncio.to_thread(shipment.entries, console if reports_left_out else None)
        if shipment.kind == "editable":
            downloads = await self._machines.downloads()
            entries = await asyncio.to_thread(downloads.without, shipment.local, entries)
        version = _digest(entries)
        if todo := self._links_without(links, shipment, version):
            workdir = self._machines.software.workdir
            # In the working folder, only that folder's own upload deletes files.
            is_shared = workdir and shipment.kind != "editable" and shipment.remote == workdir.name
            deletes = shipment.kind != "file" and not is_shared
            local, remote, keep_newer = shipment.local, shipment.remote, shipment.kind == "editable"
            await transfers.upload(
                todo, local, entries, remote, console, delete=deletes, keep_newer=keep_newer
            )
            self._mark(todo, shipment, version)
        return version

    def _setup_commands(self) -> list[tuple[str, bool]]:
        """Each command of ``setup()``, and whether it installs packages."""
        commands = self._machines.software.setup
        return [(unix_text(each), _installs(self._with_scripts(each))) for each in commands]

    async def _have_python(
        self,
        links: Sequence[Link],
        progress: SetupProgress,
        plan: InstallPlan,
        for_calls: bool,
        installs: bool,
    ) -> bool:
        """Give the hosts the Python that the work needs. Returns whether anything installs."""
        installs = installs or bool(plan.steps or self._machines.software.python)
        installs = installs or any(each[1] for each in self._setup_commands())
        need = "calls" if for_calls else "commands"
        if installs:
            need = "installs"
        if todo := self._links_without(links, need, plan.version):
            python = {"version": plan.python, "required": plan.requires_python}
            python["for_calls"] = not installs
            await self._begin(todo, progress, plan, None if need == "commands" else python)
            for each in {need, "commands", *(["calls"] if installs else [])}:
                self._mark(todo, each, plan.version)
        return installs

    async def _apply(
        self,
        links: Sequence[Link],
        progress: SetupProgress,
        plan: InstallPlan,
        for_calls: bool,
        installs: bool,
    ) -> None:
        software = self._machines.software
        installs = await self._have_python(links, progress, plan, for_calls, installs)
        await self._prepare_bucket(links, progress)
        if software.disk_mounts and (todo := self._links_without(links, "disks")):
            await loop.together(self._mount_disks(link, progress) for link in todo)
            self._mark(todo, "disks")
        if installs and (todo := self._links_without(links, "packages", plan.version)):
            await self._ask_pinned(todo, progress, "install", plan=plan.steps)
            self._mark(todo, "packages", plan.version)
        if software.setup and (todo := self._links_without(links, "setup")):
            await self._ask_pinned(todo, progress, "setup", commands=self._setup_commands())
            self._mark(todo, "setup")
        packages = f"{plan.version} {self._pip_commands}"
        if software.bucket and (todo := self._links_without(links, "JAX's cache", packages)):
            await buckets.choose_jax_cache(self._machines, todo, progress.note)
            self._mark(todo, "JAX's cache", packages)

    async def _ask_pinned(
        self, links: Sequence[Link], progress: SetupProgress, function: str, **arguments: Any
    ) -> None:
        """Run steps that install packages. A frozen run gets the same versions each time."""
        software, keeps_image = self._machines.software, self._machines.platform.has_tensorflow
        arguments |= {"versions": pins.read(software), "keeps_image": keeps_image}
        answers = await self._ask(links, progress, function, **arguments)
        pins.record(software, (each["versions"] for each in answers))

    async def _prepare_bucket(self, links: Sequence[Link], progress: SetupProgress) -> None:
        """Before the installs, which take long, and the setup commands, which may use it."""
        if (bucket := self._machines.software.bucket) is None:
            return
        if not self._can_write:
            await buckets.require_writable(self._machines, links[0], bucket, progress.note)
            self._can_write = True
        if bucket.mount and (todo := self._links_without(links, bucket)):
            arguments = {"bucket": bucket.url.bucket, "folder": bucket.url.path, "at": bucket.mount}
            await self._ask(todo, progress, "buckets.mount", **arguments)
            self._mark(todo, bucket)

    async def _mount_disks(self, link: Link, progress: SetupProgress) -> None:
        machines, devices, disks = self._machines, dict(link.login.disks), []
        for each in machines.software.disk_mounts:
            if each.name not in devices:
                message = f"Disk {each.name} is not attached to {link}, so it cannot be mounted."
                raise RemoteError(message, worker=link.worker)
            disks.append(asdict(each) | {"device": devices[each.name]})
        arguments = {"secrets": machines.mask.lines, "disks": disks}
        await progress.ask(link, "disks.mount", "cd", machines.mask, arguments)

    async def _begin(
        self,
        links: Sequence[Link],
        progress: SetupProgress,
        plan: InstallPlan,
        python: dict[str, Any] | None,
    ) -> None:
        software, has_tensorflow = self._machines.software, self._machines.platform.has_tensorflow
        arguments = {
            "awaits_startup": software.needs_hosts or software.has_startup_script,
            "hugepages": self._machines.platform.wants_hugepages,
            "sources": plan.sources if software.pip or software.workdir else None,
            "python": python,
            "inherits": software.inherits,
            "fetches_uv": bool(plan.steps) and not (plan.sources["no_index"] or has_tensorflow),
        }
        answers = await self._ask(links, progress, "begin", **arguments)
        if python is None:
            return
        if len({each["version"].rpartition(".")[0] for each in answers}) > 1:
            # Some hosts could not download Python. Use the image's on all of them, since hosts with
            # different Pythons get different packages.
            arguments["python"] = python | {"version": IMAGE_PYTHON, "required": True}
            new = [link for link, each in zip(links, answers, strict=True) if each["is_new"]]
            await self._ask(new, progress, "begin", **arguments)
        version, chosen = answers[0]["version"], software.python
        if chosen and answers[0]["is_fixed"] and not f"{version}.".startswith(f"{chosen}."):
            progress.note(
                f"python({chosen!r}) has no effect here: TPUKIT_HOST_PYTHON fixes these hosts to "
                f"Python {version}, as on the emulator."
            )

    async def _ask(
        self, links: Sequence[Link], progress: SetupProgress, function: str, **arguments: Any
    ) -> list[dict[str, Any]]:
        machines, target = (
            self._machines,
            function if "." in function else f"environment.{function}",
        )
        arguments["secrets"] = machines.mask.lines
        answers: dict[Link, dict[str, Any]] = {}

        async def ask(link: Link) -> None:
            prelude = await machines.prelude(link)
            answers[link] = (
                await progress.ask(link, target, prelude, machines.mask, arguments) or {}
            )

        await loop.together(map(ask, links))
        if lacking := [link for link in links if answers[link].get("needs_pip")]:
            local, remote = _own_pip(lacking[0])
            entries = await asyncio.to_thread(transfers.local_entries, local, ignore=False)
            await transfers.upload(lacking, local, entries, remote, Console(machines.mask))
            await loop.together(map(ask, lacking))
        return [answers[link] for link in links]


def _own_pip(link: Link) -> tuple[Path, str]:
    """This machine's pip, and where to put it on a host. It is pure Python, so it runs there."""
    for wheel in Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled").glob("pip-*.whl"):
        return wheel, f"{_PIP_FOLDER}/pip.whl"
    if (found := importlib.util.find_spec("pip")) and found.origin:
        return Path(found.origin).parent, f"{_PIP_FOLDER}/package/pip"
    raise RemoteError(
        f"Neither {link} nor this Python has pip, so nothing can download uv.",
        hint="Install pip here, or put a wheel of uv in a folder of pip('-f FOLDER').",
        worker=link.worker,
    )


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
