"""Tells whether a process is dead.

Pipes and file locks cannot tell, because a forked child keeps them open. A process id alone cannot
tell either, because zombies keep their ids and ids are reused. So this module uses the id, the
start time and the zombie status together.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path

_PROC = Path("/proc")
_ROOT_PID_NAMESPACE = "pid:[4026531836]"
_EPHEMERAL_ENVIRONMENTS = {
    "COLAB_RELEASE_TAG": "Colab",
    "KAGGLE_KERNEL_RUN_TYPE": "Kaggle",
    "SLURM_JOB_ID": "a Slurm job",
    "KUBERNETES_SERVICE_HOST": "a container",
    "APPTAINER_CONTAINER": "a container",
    "container": "a container",
}
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")


def ephemeral_environment() -> str | None:
    """The name of this environment, if it ends all its processes together, guards included."""
    for variable, place in _EPHEMERAL_ENVIRONMENTS.items():
        if os.environ.get(variable):
            return place
    return "a container" if any(map(os.path.exists, _CONTAINER_FILES)) else None


@dataclass(frozen=True)
class Process:
    """One run of one process on one machine. Its text form fits in a label."""

    machine: str
    pid: int
    started: str

    def __str__(self) -> str:
        return f"{self.machine}-{self.pid}-{self.started}"

    @classmethod
    def current(cls) -> Process:
        return cls(_machine_id(), os.getpid(), _started(os.getpid()) or "")

    @classmethod
    def parse(cls, text: str) -> Process:
        """Invalid text gives a process on an unknown machine, which never counts as dead."""
        parts = text.split("-")
        if len(parts) == 3 and parts[1].isascii() and parts[1].isdigit():
            return cls(parts[0], int(parts[1]), parts[2])
        return cls("", 0, "")

    def is_dead(self) -> bool:
        """False for a process on another machine: machines can share a home folder and a ledger."""
        return self.machine == _machine_id() and self.has_ended()

    def has_ended(self) -> bool:
        """Like `is_dead`, for a caller that knows the process is on this machine."""
        try:
            return _started(self.pid) != self.started
        except OSError:
            return False


def _started(pid: int) -> str | None:
    """Text that identifies when the process started. None if it does not exist or is a zombie."""
    if not (_PROC / "self" / "stat").exists():
        return _started_by_psutil(pid)
    # On Linux psutil's start time depends on the wall clock, so setting the clock would change it.
    try:
        fields = (_PROC / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in (b"Z", b"X") else f"{_boot_id()[:8]}{int(fields[19])}"


def _started_by_psutil(pid: int) -> str | None:
    import psutil  # Imported here because Linux never needs it.

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else f"{process.create_time():.0f}"
    except psutil.NoSuchProcess:
        return None
    except psutil.AccessDenied as error:
        raise PermissionError(pid) from error


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="ascii").strip()
    except (OSError, ValueError):
        return ""


@functools.cache
def _boot_id() -> str:
    return _read("/proc/sys/kernel/random/boot_id").replace("-", "")


@functools.cache
def _machine_id() -> str:
    identifiers = [socket.gethostname(), _read("/etc/machine-id")]
    with contextlib.suppress(OSError):
        # Containers from one image can share both values, yet each has its own process ids.
        if (namespace := os.readlink("/proc/self/ns/pid")) != _ROOT_PID_NAMESPACE:
            identifiers += [namespace, _boot_id()]
    return hashlib.sha256("\n".join(identifiers).encode()).hexdigest()[:16]
