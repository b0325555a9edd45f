"""`Run`: the handle on a launched run. It needs only the bucket, so it works from any machine."""

from __future__ import annotations

import contextlib
import math
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tpukit._core import defaults
from tpukit._core.backend import Backend
from tpukit._lifecycle.timeout import GRACE_SECONDS
from tpukit._model import cost, rules
from tpukit._model.buckets import StoragePath
from tpukit._model.durations import Duration, format_moment, moment, parse_timeout
from tpukit._model.masking import Mask
from tpukit._model.results import Lines, html_table
from tpukit._model.screen import plain_text
from tpukit._model.spelling import SuggestsMembers
from tpukit._overlap import deadline, in_time
from tpukit._render import frames
from tpukit._render.output import Console
from tpukit._render.progress import say
from tpukit._runs.launched import finding, resources, stored
from tpukit._runs.launched.records import (
    CANCELLED,
    FAILED,
    RUNNING,
    SUCCEEDED,
    Attempt,
    Record,
    RecordFile,
)
from tpukit._runs.launched.status import (
    DRIVER_DIED,
    detail_of,
    in_dollars,
    judged,
    row_of,
    status_of,
)
from tpukit.errors import (
    CloudError,
    ConflictError,
    InvalidSpecError,
    NotFoundError,
    RemoteError,
    TpukitError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    import pandas as pd

_POLL_SECONDS = 2
# How long `cancel` leaves the deleting to the driver VM, whose ledger knows of creates in flight.
_ANSWER_SECONDS = 30
_CLEANING_SECONDS = 900
_LOG_BYTES = 32 << 20
_ATTEMPT_COLUMNS = {
    "attempt": frames.COUNT,
    **dict.fromkeys(("zone", "type"), frames.TEXT),
    **dict.fromkeys(("started", "ended"), frames.TIME),
    "outcome": frames.TEXT,
    "exit_code": frames.COUNT,
    "cost": frames.NUMBER,
}


class Run(SuggestsMembers):
    """A command that a driver VM keeps running on a TPU. Each member reads the bucket anew.

    Attributes:
        name: Also the name of its TPU. Its driver VM is the instance ``NAME-driver``.
        command: What it runs, with secrets masked.
        bucket: The folder that has its state.

    Example::

        run = tpukit.attach("pretrain", kind="run")
        print(run.logs())
        run.wait().download("results")
    """

    def __init__(self, backend: Backend, folder: StoragePath, record: Record) -> None:
        self.name = record.name
        self.command = record.command
        self.bucket = str(folder)
        self._backend = backend
        self._id = record.id
        self._file = RecordFile(backend.connection, folder, record.name, record.id)

    @property
    def status(self) -> str:
        """One of waiting, running, succeeded, failed or cancelled."""
        return status_of(self._read())

    @property
    def detail(self) -> str:
        """What it waits for, or why it has failed. Empty if there is nothing to say."""
        return detail_of(self._read(), self._backend.clock.now())

    @property
    def attempts(self) -> pd.DataFrame:
        """A row for each start of the command: where and when, its outcome, and the TPU's cost."""
        record, now = self._read(), self._backend.clock.now()
        rows = [
            {
                "attempt": each.number,
                "zone": each.zone,
                "type": each.type,
                "started": moment(each.started),
                "ended": each.ended and moment(each.ended),
                "outcome": each.outcome or RUNNING,
                "exit_code": each.exit_code,
                "cost": each.cost(now),
            }
            for each in record.attempts
        ]
        return frames.frame(rows, _ATTEMPT_COLUMNS, formats=in_dollars("cost"))

    def logs(self, follow: bool = False, *, lines: int = 200) -> str | None:
        """The last lines of each attempt on each host. They are some 10 seconds behind.

        Args:
            follow: Show the logs from their start until the run ends, and return nothing.
                An interrupt leaves the run going.
            lines: How many lines to return from each attempt and host.

        Raises:
            InvalidSpecError: `lines` is not a positive number.
            TpukitError: The bucket could not be read.
        """
        if rules.flag(follow, "follow"):
            self._follow()
            return None
        most = min(max(rules.count(lines, "lines", 1, 10**9) * 400, 1 << 16), _LOG_BYTES)
        record, shown = self._read(), []
        for attempt in record.attempts:
            texts = defaultdict[int, str](str)
            for worker, text in stored.AttemptLog(self._file.connection, attempt).read(most):
                texts[worker] += text
            shown.append(f"tpukit: {_heading(attempt)}")
            for worker, text in texts.items():
                shown += [f"[{worker}] {e}" for e in plain_text(text).splitlines()[-lines:]]
        shown.append(f"tpukit: {self._summary(record)}")
        return Lines("".join(f"{each}\n" for each in shown))

    def wait(self, timeout: Duration | None = None, *, check: bool = True) -> Self:
        """Wait until the run has ended and its TPU is deleted, through any network outage.

        Args:
            timeout: How long until `WaitTimeoutError` is raised. The run goes on.
            check: Raise `RemoteError` if the run has failed or was cancelled.

        Raises:
            WaitTimeoutError: The timeout passed.
            RemoteError: With `check`, the run did not succeed. It has the command's `exit_code`.
        """
        clock, seconds = self._backend.clock, parse_timeout(timeout)
        until = clock.monotonic() + (math.inf if seconds is None else seconds)
        while not ((record := self._try_to_read(until)) and record.ended):
            if clock.monotonic() >= until:
                raise WaitTimeoutError(
                    f"Run {self.name!r} has not ended after {seconds:g} s, and goes on."
                )
            clock.sleep(max(min(_POLL_SECONDS, until - clock.monotonic()), 0))
        if check and record.outcome != SUCCEEDED:
            raise RemoteError(self._summary(record), exit_code=record.exit_code)
        return self

    def cancel(self, *, force: bool = False) -> None:
        """End the run, and confirm that its TPU and its driver VM are deleted.

        This also cleans up after a driver VM that has died. A run that has ended keeps its status.

        Args:
            force: Also cancel another person's run.

        Raises:
            ConflictError: The run is another person's.
            TpukitError: A delete could not be confirmed. Call it again.
        """
        backend, clock, before = self._backend, self._backend.clock, self._read()
        if before.owner != backend.connection.account and not force:
            raise ConflictError(
                f"Run {self.name!r} belongs to {before.owner}.",
                hint="To cancel it all the same, pass force=True (--force on the command line).",
            )
        ending = (FAILED, DRIVER_DIED) if before.ended else (CANCELLED, "")
        record = self._file.update(lambda old: old.decided(before.ended or clock.now(), *ending))
        began, seen = clock.monotonic(), record.seen
        while not (before.ended or (record := self._read()).ended):
            patience = _ANSWER_SECONDS if record.seen == seen else _CLEANING_SECONDS
            if clock.monotonic() - began > patience:
                break
            clock.sleep(1)
        # The driver VM goes first, so that it cannot ask for another TPU.
        resources.delete_driver_vm(backend, record.driver, record.id)
        resources.delete_tpus(backend, record.id, record.zones)
        self._file.update(lambda old: replace(old, ended=old.ended or clock.now()))

    def download(self, local: str | os.PathLike[str]) -> Path:
        """Copy what the run has stored so far into a folder, and return that folder.

        It gets ``attempt-N/worker-N/`` with the outputs, ``attempt-N/worker-N.log``,
        ``code.tar.gz`` and ``driver.log``. Files of those names are replaced.

        Args:
            local: The folder on this machine.

        Raises:
            ConflictError: The folder has another run's download.
            TpukitError: The bucket could not be read, or the folder could not be written.
        """
        if not isinstance(local, str | os.PathLike) or not os.fspath(local):
            raise InvalidSpecError(f"{local!r} is not a path.")
        folder = Path(os.path.abspath(os.path.expanduser(local)))
        stored.download(self._file, self._read(), folder)
        return folder

    def _read(self) -> Record:
        defaults.require_running(self._backend)
        return judged(self._backend, self._file, self._file.read())

    def _try_to_read(self, until: float) -> Record | None:
        clock = self._backend.clock
        seconds = until - clock.monotonic() + GRACE_SECONDS
        with contextlib.suppress(CloudError), deadline(clock, seconds):
            return in_time(clock, self._read)
        return None

    def _follow(self) -> None:
        logs: dict[int, stored.AttemptLog] = {}
        console, said, done = Console(Mask(())), "", 0
        with contextlib.closing(console):
            while True:
                with contextlib.suppress(CloudError):
                    record = self._read()
                    for attempt in record.attempts[done:]:
                        if attempt.number not in logs:
                            say(_heading(attempt))
                            logs[attempt.number] = stored.AttemptLog(self._file.connection, attempt)
                        for worker, text in logs[attempt.number].read():
                            console.write(worker, "stdout", text)
                            console.drain()
                        done = attempt.number - 1
                    if said != (said := self._summary(record)):
                        say(said)
                    if record.ended:
                        return
                self._backend.clock.sleep(_POLL_SECONDS)

    def _summary(self, record: Record) -> str:
        words = {SUCCEEDED: "has succeeded", FAILED: "has failed", CANCELLED: "was cancelled"}
        status, detail = status_of(record), detail_of(record, self._backend.clock.now())
        return f"Run {self.name!r} {words.get(status, f'is {status}')}. {detail}".strip()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other._id == self._id

    def __hash__(self) -> int:
        return hash(self._id)

    def _shown(self) -> dict[str, str]:
        try:
            row = row_of(self._file.folder, self._read(), self._backend.clock.now())
        except TpukitError:
            row = {"status": "unknown", "tpu_cost": None, "driver_cost": None}
        return {
            "run": self.name,
            "status": row["status"],
            "TPU": cost.dollars(row["tpu_cost"]),
            "driver": cost.dollars(row["driver_cost"]),
            "command": self.command,
        }

    def __repr__(self) -> str:
        form = "<Run {run!r} {status}, TPU {TPU}, driver {driver}: {command}>"
        return form.format_map(self._shown())

    def _repr_html_(self) -> str:
        return html_table([self._shown()])


def _heading(attempt: Attempt) -> str:
    started = format_moment(moment(attempt.started))
    return f"Attempt {attempt.number} began at {started}, on a {attempt.type} in {attempt.zone}."


def attach_run(backend: Backend, name: str) -> Run:
    """The run of that name. Of several, one that still goes on, the caller's own, or the latest."""
    defaults.require_running(backend)
    if not (found := finding.find(backend, name=rules.existing_name(name))):
        raise NotFoundError(
            f"There is no run named {name!r} in project {backend.project}.",
            hint="`tpukit runs` shows them. If its bucket is in another project, call "
            "tpukit.runs(bucket=URL) once on this machine.",
        )
    account = backend.connection.account
    return Run(
        backend, *max(reversed(found), key=lambda e: (not e[1].ended, e[1].owner == account))
    )
