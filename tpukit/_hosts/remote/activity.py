"""Judges whether anyone uses this host. A wrong "idle" can lose work, so every doubt is use."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from . import chips

# In the environment or on the command line of what only looks on. Its children only look on too.
POLLING = "TPUKIT_POLLING=1"
# Each command empties this file, so that even one that ends between two looks is noticed.
USED_FILE = ".tpukit-used-"

# Low enough for one busy core or a slow download, and above what a host's own daemons use.
_BUSY_CORES = 0.2
_BUSY_BYTES = 64 << 10
_BUSY_NETWORK_BYTES = 256 << 10
# Linux moves a terminal's time of last input only this often.
_TERMINAL_SECONDS = 8
CHIP = re.compile(r"/dev/(accel|vfio/)[0-9]+")
ENGINE = re.compile(rb"[^\0]*/\.tpukit/engine/")
_SERVICES = b"/.tpukit/services/"  # The programs that tpukit keeps running, which only look on.
# The system's upkeep comes in bursts, and some of it more often than a usual timeout.
_UPKEEP = re.compile(
    rb"(?m)/system\.slice/(apt-daily(-upgrade)?|unattended-upgrades|packagekit|snapd|man-db|fstrim"
    rb"|logrotate|rsyslog|systemd-journald|google-(osconfig|cloud-ops)-agent[\w-]*)\.service$"
)
_NETWORK_COUNTS = Path("/proc/net/dev")
_KERNEL_THREAD = 0x200000
# Emulated hosts share one machine's processes, and this variable tells whose each one is.
_HOST_VARIABLE = "EMULATED_TPU_HOST"


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        head, _, rest = self.read("stat").decode(errors="replace").rpartition(")")
        fields = rest.split()
        self.name, self.state = head.partition("(")[2], fields[0]
        self.parent, _, self.session, self.terminal, _, flags = map(int, fields[1:7])
        self.key = pid, fields[19]
        self.ticks = sum(map(int, fields[11:15]))  # With those of the children that have ended.
        self.command = b"" if flags & _KERNEL_THREAD else self.read("cmdline")
        self.variables: list[bytes] = []
        with contextlib.suppress(PermissionError):
            self.variables = self.read("environ").split(b"\0") if self.command else []

    def read(self, name: str) -> bytes:
        with open(f"/proc/{self.pid}/{name}", "rb") as file:
            return file.read()

    def moved_bytes(self) -> int:
        """What it has written anywhere, and read from disks."""
        with contextlib.suppress(OSError):
            counts = re.findall(rb"(?m)^(?:wchar|read_bytes): (\d+)", self.read("io"))
            return sum(map(int, counts))
        return 0

    def is_upkeep(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(_UPKEEP.search(self.read("cgroup")))
        return False

    def files(self, numbers: str = "") -> Iterator[str]:
        """What its descriptors lead to: all of them, or those whose digits are given."""
        with contextlib.suppress(OSError):
            for number in numbers or os.listdir(f"/proc/{self.pid}/fd"):
                with contextlib.suppress(OSError):
                    yield os.readlink(f"/proc/{self.pid}/fd/{number}")


class Activity:
    """Each `look` covers the time since the last one.

    Attributes:
        use: What the last look found in use, in words. None if the host was idle.
        idle_from: When the first of the idle looks ended, by the monotonic clock.
    """

    def __init__(self) -> None:
        self.use: str | None = "it has only just started"
        self._host = os.environ.get(_HOST_VARIABLE)
        self._looked_at: float | None = None
        self.idle_from: float | None = None
        self._counts: dict[tuple[int, str], tuple[int, int]] = {}
        self._working: set[tuple[int, str]] = set()
        self._traffic: tuple[int, int] | None = None
        self._own_transfers: set[object] = set()
        self._stamps: dict[str, int] = {}

    def idle_seconds(self) -> float | None:
        """For how long it has been idle, until the last look. None if it is in use."""
        return None if self.idle_from is None else (self._looked_at or 0) - self.idle_from

    @contextlib.contextmanager
    def own_transfer(self) -> Iterator[None]:
        """A look that overlaps this block ignores the network, whose counts name no process."""
        self._own_transfers.add(mark := object())
        try:
            yield
        finally:
            self._traffic = None
            self._own_transfers.discard(mark)

    def look(self) -> None:
        now = time.monotonic()
        try:
            # Bursts are measured over a second at least, so that two quick looks exaggerate none.
            seconds = max(now - (self._looked_at or now), 1)
            processes, commands = self.processes()
            uses = [
                *self._chips(processes),
                *(f"a command runs ({each.name})" for each in commands),
                *self._input(processes),
                *self._load(processes, seconds),
                *self._network(seconds),
            ]
        except Exception as error:
            uses = [f"its use cannot be read ({type(error).__name__})"]
        if self._looked_at is None:
            uses.append("it has only just started")
        self.use, self._looked_at = next(iter(uses), None), time.monotonic()
        self.idle_from = None if self.use else self.idle_from or self._looked_at

    def processes(self) -> tuple[list[Process], list[Process]]:
        """This host's processes without the onlookers, and those that an SSH client waits for."""
        everyone = {}
        mark = os.fsencode(f"{_HOST_VARIABLE}={self._host}")
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, IndexError):
                everyone[int(pid)] = Process(int(pid))

        def line(process: Process | None) -> Iterator[Process]:
            for _ in everyone:  # Bounded, since a reused id could close a circle.
                if process is None:
                    return
                yield process
                process = everyone.get(process.parent)

        def is_here(process: Process) -> bool:
            return self._host is None or any(mark in each.variables for each in line(process))

        def looks_on(process: Process) -> bool:
            polling = POLLING.encode()
            beginnings = (word[:200] for word in process.command.split(b"\0"))
            is_marked = polling in process.variables or any(polling in e for e in beginnings)
            return is_marked or _SERVICES in process.command or process.pid == os.getpid()

        def is_command(process: Process) -> bool:
            parent = everyone.get(process.parent)
            if process.session != process.pid or process.terminal:
                return False
            if self._host is None:
                return parent is not None and parent.name.startswith("sshd")
            has_pipe = any(each.startswith("pipe:") for each in process.files("012"))
            return has_pipe and not (parent and is_here(parent))

        # sshd and init add up the work of children that have ended, onlookers among them.
        own = [
            each
            for each in everyone.values()
            if each.command and each.pid != 1 and not each.name.startswith("sshd")
            if is_here(each) and not any(map(looks_on, line(each))) and not each.is_upkeep()
        ]
        # A process shows no variables while it ends or is replaced, and so would lose its mark.
        return own, [each for each in own if each.variables != [b""] and is_command(each)]

    def _chips(self, processes: list[Process]) -> Iterator[str]:
        files = {path for each in processes for path in each.files()}
        held = set(filter(CHIP.fullmatch, files))
        is_held = held or any(path.endswith("/libtpu_lockfile") for path in files)
        state, devices = chips.read_chips()
        duty = [each["duty_cycle"] for each in devices if each["duty_cycle"] is not None]
        if any(duty):
            yield "a chip works"
        elif state == chips.UNREADABLE or (is_held and len(duty) < max(len(held), 1)):
            yield "its chips are held, and their metrics cannot be read"

    def _input(self, processes: list[Process]) -> Iterator[str]:
        """Commands, calls and typing, by the times of the files that they leave their trace in."""
        folder = glob.escape(os.environ.get("TMPDIR", "/tmp"))
        traces = dict.fromkeys(glob.glob(f"{folder}/{USED_FILE}*"), "a command was run")
        for each in processes:
            if engine := ENGINE.search(each.command):
                path = os.fsdecode(engine[0]) + "activity"
                traces[path] = "a call or cell was run"
                with contextlib.suppress(OSError):
                    if Path(path).read_bytes().split()[1:2] in ([b"running"], [b"interrupted"]):
                        yield "a call or cell runs"
            for path in each.files("0") if each.terminal else ():
                traces[path] = "someone typed in a terminal" if path.startswith("/dev/pts/") else ""
        before, self._stamps = self._stamps, {}
        for path, use in traces.items():
            with contextlib.suppress(OSError):
                status, is_terminal = os.stat(path), path.startswith("/dev/pts/")
                self._stamps[path] = status.st_atime_ns if is_terminal else status.st_mtime_ns
                is_recent = is_terminal and 0 <= time.time() - status.st_atime < _TERMINAL_SECONDS
                if use and (is_recent or self._stamps[path] != before.get(path)):
                    yield use

    def _load(self, processes: list[Process], seconds: float) -> Iterator[str]:
        before, was_working = self._counts, self._working
        self._counts = {each.key: (each.ticks, each.moved_bytes()) for each in processes}
        self._working = {each.key for each in processes if each.state in "RD"}
        limits = _BUSY_CORES * os.sysconf("SC_CLK_TCK"), _BUSY_BYTES
        for index, use in enumerate(("the CPUs work", "data is moved")):
            spent = [
                (self._counts[each.key][index] - before.get(each.key, (0, 0))[index], each.name)
                for each in processes
            ]
            if sum(max(amount, 0) for amount, _ in spent) >= limits[index] * seconds:
                yield f"{use} ({max(spent)[1]})"
        # A process that waits for a core or for a disk uses neither, and is still at work.
        stalled = self._working & was_working
        yield from (f"the CPUs work ({each.name})" for each in processes if each.key in stalled)

    def _network(self, seconds: float) -> Iterator[str]:
        """A transfer to or from memory shows nowhere else. An emulated host has no own network."""
        if self._host is None:
            lines = re.findall(r"(?m)^ *(?!lo:)[^\s:]+:(.*)", _NETWORK_COUNTS.read_text())
            counts = [each.split() for each in lines]
            now = sum(int(each[0]) for each in counts), sum(int(each[8]) for each in counts)
            before, self._traffic = self._traffic, now
            for index, use in enumerate(("data is downloaded", "data is uploaded")):
                moved = now[index] - before[index] if before and not self._own_transfers else 0
                if moved >= _BUSY_NETWORK_BYTES * seconds:
                    yield use
