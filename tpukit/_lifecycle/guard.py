"""Putting a guard on duty: a detached process, or a thread where none need outlive this one."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from tpukit._lifecycle.context import Context
from tpukit._lifecycle.poller import FAST
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.sweeper import Sweeper
from tpukit._model.orders import Race
from tpukit._model.software import Software
from tpukit.errors import LedgerError

LOG_NAME = "guard.log"
READY = b"ready\n"

# A child dies with a Jupyter kernel, and one in a new session still dies when a process tree is
# killed. So a launcher starts the guard and exits, which leaves it no parent to be found by.
_LAUNCHER = """
import os, sys
command = [sys.argv[1], "-P", "-m", "tpukit._guard"]
if hasattr(os, "fork"):
    os.fork() or os.execv(command[0], command)
else:
    import subprocess as s
    flags = s.DETACHED_PROCESS | s.CREATE_NEW_PROCESS_GROUP
    s.Popen(command, stdin=0, stdout=1, stderr=2, creationflags=flags)
"""
_CAN_DIE_WITH_OWNER = {
    "COLAB_RELEASE_TAG": "Colab",
    "KAGGLE_KERNEL_RUN_TYPE": "Kaggle",
    "SLURM_JOB_ID": "a Slurm job",
    "KUBERNETES_SERVICE_HOST": "a container",
    "APPTAINER_CONTAINER": "a container",
    "container": "a container",
}
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")


@dataclass(frozen=True)
class Duty:
    """What a guard is told, through a pipe: credentials never touch a command line or the disk.

    Attributes:
        cloud: The pickled means to reach the owner's project as the owner.
    """

    token: str
    owner: Process
    home: Path
    race: Race | None
    cloud: bytes = field(repr=False)


def guarded_processes(context: Context) -> set[str]:
    """Those that have a detached guard on duty."""
    guards = context.ledger.guards().values()
    return {owner for owner, guard in guards if not Process.parse(guard).is_dead()}


def fragile_place() -> str | None:
    """The name of this environment, if it ends all its processes together."""
    for variable, place in _CAN_DIE_WITH_OWNER.items():
        if os.environ.get(variable):
            return place
    return "a container" if any(map(os.path.exists, _CONTAINER_FILES)) else None


class ThreadGuard:
    """Finishes handed-over deletes for as long as this process lives."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def arm(self, race: Race | None = None) -> None:
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="tpukit-guard", daemon=True)
                self._thread.start()

    def covers(self, process: str) -> bool:
        return True

    def weakness(self) -> str | None:
        return None

    def close(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        sweeper = Sweeper(self._context, str(Process.current()))
        while not self._context.clock.wait(self._stop, FAST):
            with self._lock:
                if not sweeper.read():
                    self._thread = None
                    return
            sweeper.sweep(owner_is_dead=False)


class DetachedGuard:
    """One guard process serves all of a session's `with` blocks, and exits when they are over."""

    def __init__(
        self, context: Context, handover: Callable[[], tuple[bytes | None, str | None]]
    ) -> None:
        """`handover` gives `Duty.cloud`, if it can, and why that may not serve a guard."""
        self._context = context
        self._handover = handover
        self._lock = threading.Lock()
        self._fallback = ThreadGuard(context)
        self._token = ""
        self._starting: IO[bytes] | None = None
        self._failure: str | None = None

    def arm(self, race: Race | None = None) -> None:
        with self._lock:
            self._await_start()
            if race is None and self._on_duty():
                return
            cloud, self._failure = self._handover()
            try:
                if cloud is not None:
                    self._launch(cloud, race)
                    return
            except OSError as error:
                self._failure = f"its guard did not start ({error}). Set a ttl."
            self._fallback.arm()

    def covers(self, process: str) -> bool:
        self.weakness()
        try:
            return process in guarded_processes(self._context)
        except LedgerError:
            return False

    def weakness(self) -> str | None:
        with self._lock:
            self._await_start()
            return self._failure

    def close(self) -> None:
        self._fallback.close()

    def _on_duty(self) -> bool:
        owner, process = self._context.ledger.guards().get(self._token, ("", ""))
        return owner == str(Process.current()) and not Process.parse(process).has_ended()

    def _launch(self, cloud: bytes, race: Race | None) -> None:
        """Once this returns, the guard outlives this process, though it may not be awake yet."""
        home, self._token = self._context.ledger.path.parent, uuid.uuid4().hex
        duty = Duty(self._token, Process.current(), home, race and _bare(race), cloud)
        search_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
        with (home / LOG_NAME).open("ab") as log:
            launcher = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _LAUNCHER, sys.executable],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"PYTHONPATH": search_path},
                start_new_session=True,
            )
        self._starting = launcher.stdout
        assert launcher.stdin
        try:
            with launcher.stdin as pipe:
                pipe.write(pickle.dumps(duty))
        finally:
            launcher.wait()

    def _await_start(self) -> None:
        if self._starting:
            with self._starting as output:
                self._starting = None
                if READY not in iter(output.readline, b""):
                    log = self._context.ledger.path.with_name(LOG_NAME)
                    self._failure = f"its guard did not start; see {log}. Set a ttl."
                    self._fallback.arm()


def _bare(race: Race) -> Race:
    """Without what goes on the hosts, which holds secrets and is no business of the guard's."""
    waves = [
        [replace(o, description=replace(o.description, software=Software())) for o in wave]
        for wave in race.waves
    ]
    return Race(race.id, waves)
