"""Telling whether a process is dead.

Pipes and file locks cannot: a forked child keeps them open. A process id alone cannot either,
since zombies hold theirs and ids are reused. Id, start time and zombie status together can.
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
        return cls(_machine(), os.getpid(), _started(os.getpid()) or "")

    @classmethod
    def parse(cls, text: str) -> Process:
        """Text of any other form gives a process of an unknown machine, which is never dead."""
        parts = text.split("-")
        if len(parts) == 3 and parts[1].isascii() and parts[1].isdigit():
            return cls(parts[0], int(parts[1]), parts[2])
        return cls("", 0, "")

    def is_dead(self) -> bool:
        """Only its own machine can tell, since home folders are shared. Unknown means alive."""
        return self.machine == _machine() and self.has_ended()

    def has_ended(self) -> bool:
        """`is_dead`, for a caller that knows it to be on this machine."""
        try:
            return _started(self.pid) != self.started
        except OSError:
            return False


def _started(pid: int) -> str | None:
    """A mark of when that process began; None if there is none, or only its zombie."""
    if not (_PROC / "self" / "stat").exists():
        return _started_by_psutil(pid)
    # psutil derives its figure from the wall clock here, so setting the time would change it.
    try:
        fields = (_PROC / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in (b"Z", b"X") else f"{_boot()[:8]}{int(fields[19])}"


def _started_by_psutil(pid: int) -> str | None:
    import psutil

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
def _boot() -> str:
    return _read("/proc/sys/kernel/random/boot_id").replace("-", "")


@functools.cache
def _machine() -> str:
    marks = [socket.gethostname(), _read("/etc/machine-id")]
    with contextlib.suppress(OSError):
        # Containers of one image can share both marks, and each numbers its own processes.
        if (namespace := os.readlink("/proc/self/ns/pid")) != _ROOT_PID_NAMESPACE:
            marks += [namespace, _boot()]
    return hashlib.sha256("\n".join(marks).encode()).hexdigest()[:16]
