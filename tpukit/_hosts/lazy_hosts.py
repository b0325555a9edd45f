"""A resource's hosts. asyncssh is slow to import, so it loads when they are first used."""

from __future__ import annotations

import contextlib
import operator
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpukit._catalog.accelerators import Accelerator
from tpukit._hosts.frameworks import Platform
from tpukit._hosts.host_state import HostState
from tpukit._locks import new_lock
from tpukit._model.hosts import HostSource
from tpukit._model.software import Software, Workdir
from tpukit.errors import InvalidSpecError

if TYPE_CHECKING:
    from tpukit._hosts.access import Access
    from tpukit._hosts.commands.jobs import Job, JobRecord, StoredLogs, SubmittedJob
    from tpukit._model.lives import JobNote


class LazyHosts:
    """Connects to the hosts on first use, again after `close`, and anew in a forked child.

    Attributes:
        on_use: Called before every use of the hosts.
        stored_logs: Where jobs find their logs once the hosts are gone.
    """

    def __init__(
        self,
        source: HostSource,
        name: str,
        home: Path,
        software: Software,
        platform: tuple[Accelerator | None, str | None, str | None],
    ) -> None:
        self.source = source
        self.name = name
        self._submitted: list[SubmittedJob] = []
        self.host_state = HostState()
        self.on_use: Callable[[], None] | None = None
        self.stored_logs: StoredLogs | None = None
        self.on_job_seen: Callable[[JobNote], None] = lambda note: None
        self._arguments = source, name, home, software, Platform(*platform)
        self._lock = new_lock()
        self._access: Access | None = None

    @property
    def rejoins(self) -> bool:
        """Whether commands and calls outlast any outage that the cloud does not call a loss."""
        return self.host_state.rejoins

    @rejoins.setter
    def rejoins(self, value: bool) -> None:
        self.host_state.rejoins = value

    def _own(self) -> Access | None:
        if self._access and self._access.machines.pid != os.getpid():
            from tpukit._hosts import loop

            loop.abandon(self._access)
            self._access = None
        return self._access

    def open(self) -> Access:
        if self.on_use:
            self.on_use()
        return self._opened()

    def connect_soon(self) -> None:
        """Begin to log in to every host, in the background."""
        self._opened().machines.connect_soon()

    def _opened(self) -> Access:
        if access := self._own():
            return access
        from tpukit._hosts.access import Access
        from tpukit._hosts.machines import Machines

        with self._lock:
            if self._access is None:
                machines = Machines(*self._arguments, self.host_state)
                self._access = Access(machines)
                self._when_dropped = weakref.finalize(self, machines.close_soon)
                self._when_dropped.atexit = False
            return self._access

    def close(self) -> None:
        """Close the connections. They open again on the next use."""
        access, self._access = self._own(), None
        if access:
            self._when_dropped.detach()
            with contextlib.suppress(Exception):
                access.machines.close()

    def work_in(self, workdir: Workdir) -> None:
        """Give an attached handle a working folder. What the hosts store for `attach` stays."""
        self.close()
        source, name, home, software, platform = self._arguments
        software = replace(software, workdir=workdir, inherits=True)
        self._arguments = source, name, home, software, platform

    @property
    def is_open(self) -> bool:
        return self._own() is not None

    def names(self, worker: int, path: str) -> list[str]:
        """For completion, so this never makes the first login: see `HostNames.under`."""
        access = self._own()
        return access.names.under(worker, path) if access else []

    def job(self, record: JobRecord, *, submitted: bool = False) -> Job:
        from tpukit._hosts.commands.job_notes import JobNotes
        from tpukit._hosts.commands.jobs import Job, SubmittedJob

        notes = JobNotes(record, lambda: self.open().machines.software, self.on_job_seen)
        job = Job(lambda: self.open().machines, record, notes, self.stored_logs)
        if submitted:
            self._submitted.append(SubmittedJob(job))
        return job

    def worker(self, number: Any) -> int:
        count = len(self.source.hosts())
        with contextlib.suppress(TypeError):
            if 0 <= operator.index(number) < count:
                return operator.index(number)
        raise InvalidSpecError(f"{self.name} has workers 0 to {count - 1}, and no {number!r}.")

    def await_jobs(self) -> None:
        """Wait for the jobs that were submitted here, and show the log of each that fails."""
        for each in list(self._submitted):
            each.wait_before_delete()

    def check_jobs(self) -> None:
        """Wait for those jobs, and raise for one that fails unless the caller has seen that."""
        for each in list(self._submitted):
            each.check()

    def end_work(self) -> None:
        """End the jobs, commands and interpreters that were started here, and forget the jobs."""
        for each in list(self._submitted):
            each.job.cancel()
            self._submitted.remove(each)
        if self.host_state.runs or self.host_state.interpreters or self.host_state.marked:
            self.open().end_work()
