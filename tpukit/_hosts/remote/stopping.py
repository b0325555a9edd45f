"""Finds and ends every process of one piece of work, whatever its session or user.

A process belongs to the work if it carries the work's mark, descends from one that does, or shares
a session with one. The mark is inherited twice over: as a variable, and as the limit on file locks,
which Linux has long ignored and which outlasts ``env -i`` and setproctitle. sudo drops both, so a
marked keeper adopts the work's orphans, and they stay its descendants.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import resource
import signal
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path

VARIABLE = "TPUKIT_COMMAND"
KEEPER = "tpukit-keeper"
# The keeper of a plain command. It leaves with the command, unless it has had SIGUSR1.
REAPER = "tpukit-reaper"
# A process that holds much of the chips' memory is slow to die.
KILL_SECONDS = 15.0
_RLIMIT_LOCKS = 10
_PR_SET_CHILD_SUBREAPER = 36

Process = namedtuple("Process", "pid parent group session started name")


def limit_of(mark: str) -> int:
    """The limit that stands for a mark, which ends in hexadecimal digits."""
    return 1 << 60 | int(mark[-15:], 16)


def keep(mark: str) -> None:
    """Make this process the keeper of all that it starts. `end` never signals it."""
    os.environ[VARIABLE] = mark
    if sys.platform != "linux":
        return
    # People free chips with `pkill python`, often as the first line of the job itself.
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(KEEPER)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(_RLIMIT_LOCKS, (limit_of(mark), resource.getrlimit(_RLIMIT_LOCKS)[1]))
    with contextlib.suppress(ImportError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _all_processes() -> list[Process]:
    if sys.platform != "linux":
        return _listed_by_ps()
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        name, _, rest = _read(int(pid), "stat").partition("(")[2].rpartition(")")
        fields = rest.split()
        # The main thread turns zombie first, and the chips are held until the last one ends.
        if fields and (fields[0] not in "ZX" or int(fields[17]) > 1):
            found.append(Process(int(pid), *map(int, fields[1:4]), fields[19], name))
    return found


def _listed_by_ps() -> list[Process]:
    """For an emulated host on macOS, which has no /proc."""
    words = ["/bin/ps", "-A", "-o", "pid=,ppid=,pgid=,stat=,lstart="]
    found = []
    for line in subprocess.run(words, capture_output=True, text=True).stdout.splitlines():
        pid, parent, group, state, started = line.split(None, 4)
        with contextlib.suppress(OSError):
            if not state.startswith("Z"):
                session = os.getsid(int(pid))
                found.append(Process(int(pid), int(parent), int(group), session, started, ""))
    return found


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


class Work:
    """Remembers whom it has seen, since a process loses its proof when its parent dies."""

    def __init__(self, mark: str, leader: int | None = None) -> None:
        self._variables = {f"{VARIABLE}={mark}", f"TPUKIT_WORK={mark}"}
        self._limit = re.compile(rf"Max file locks +{limit_of(mark)} ")
        self._leader = leader
        self._sessions = set() if leader is None else {leader}
        self._known: set[tuple[int, str]] = set()

    def _is_marked(self, pid: int) -> bool:
        if self._limit.search(_read(pid, "limits")):
            return True
        return not self._variables.isdisjoint(_read(pid, "environ").split("\0"))

    def processes(self) -> list[Process]:
        """Those that are alive now."""
        outside = 0, 1, os.getsid(0)
        others = [each for each in _all_processes() if each.session not in outside]
        found = {
            each
            for each in others
            if (each.pid, each.started) in self._known
            or each.session in self._sessions
            or each.group == self._leader
            or self._is_marked(each.pid)
        }
        self._leader = None
        while True:
            # A process can start a session but never join one, so its members are all related.
            pids, self._sessions = {e.pid for e in found}, {e.session for e in found}
            kin = {e for e in others if e.parent in pids or e.session in self._sessions}
            if kin <= found:
                self._known = {(each.pid, each.started) for each in found}
                return sorted(found)
            found |= kin


def end(mark: str, leader: int | None = None, gently: int = 0, seconds: float = 0.0) -> list[str]:
    """End the work, and describe each process that survives.

    Args:
        leader: Its first process, if that id cannot have been reused since.
        gently: The signal that comes first. JAX swallows all but SIGKILL.
        seconds: How long until SIGKILL.
    """
    work, began = Work(mark, leader), time.monotonic()
    told: set[int] = set()
    refused: set[int] = set()
    _signal([each.pid for each in work.processes() if each.name == REAPER], signal.SIGUSR1)

    def look() -> list[Process]:
        return [each for each in work.processes() if each.name not in (KEEPER, REAPER)]

    # One look can miss both a parent that exits meanwhile and its new child.
    while alive := look() or look():
        waited = time.monotonic() - began
        if waited >= seconds:
            if waited > seconds + KILL_SECONDS or refused >= {each.pid for each in alive}:
                return [_describe(each) for each in alive]
            refused |= _signal([e.pid for e in alive if e.pid not in refused], signal.SIGKILL)
        else:
            # Launchers and sudo pass signals on, and a second one would cut a checkpoint short.
            # So other groups hear from here only if their launcher has gone, or time runs out.
            first = [each for each in alive if each.group == leader]
            turn = first if first and waited < seconds * 0.75 else alive
            groups = {each.group for each in turn} - told
            _signal([e.pid for e in turn if e.group in groups and e.name != "sudo"], gently)
            told |= groups
        time.sleep(0.02)
    return []


def _signal(pids: list[int], number: int) -> set[int]:
    """Send a signal, and give the processes that it may not be sent to."""
    refused = set()
    for pid in pids:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            pass
        except PermissionError:
            refused.add(pid)
    if refused and _is_a_real_host():
        script = f'kill -{int(number)} "$@"; true'
        words = ["/usr/bin/sudo", "-n", "/bin/sh", "-c", script, "tpukit", *map(str, refused)]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run(
                words, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True
            )
            return set()
    return refused


def _is_a_real_host() -> bool:
    """Whether systemd gave this login a session. An emulated host is the user's own machine."""
    return "XDG_SESSION_ID" in os.environ and "EMULATED_TPU_HOST" not in os.environ


def _describe(process: Process) -> str:
    found = re.search(r"Uid:\s+(\d+)", _read(process.pid, "status"))
    user = found[1] if found else "another user"
    with contextlib.suppress(KeyError, ValueError):
        user = pwd.getpwuid(int(user)).pw_name
    # Its name alone, since its arguments may hold another handle's secrets.
    return f"pid {process.pid} of {user} ({process.name or 'unknown'})"
