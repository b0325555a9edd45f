"""Looks at the host's disk, memory and chips."""

from __future__ import annotations

import contextlib
import glob
import os
import pwd
import shutil
from pathlib import Path
from typing import Any

_CHIPS = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
_LOCK_FILE = "libtpu_lockfile"


def look() -> dict[str, Any]:
    disk = shutil.disk_usage(".")
    memory = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            name, kilobytes = line.split()[:2]
            memory[name] = int(kilobytes) * 1024
    return {
        "disk_free": disk.free,
        "disk_total": disk.total,
        "memory_free": memory.get("MemAvailable:"),
        "memory_total": memory.get("MemTotal:"),
        "chip_holders": _holders(),
    }


def _holders() -> list[dict[str, Any]]:
    folders = {"/tmp", os.environ.get("TMPDIR", "/tmp")}
    locks = [path for folder in folders for path in Path(folder).resolve().glob(_LOCK_FILE)]
    wanted = {*map(str, locks), *(path for pattern in _CHIPS for path in glob.glob(pattern))}
    pids = set()
    for descriptor in glob.glob("/proc/[0-9]*/fd/*") if wanted else ():
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) in wanted:
                pids.add(int(descriptor.split("/")[2]))
    # Another user's open files are hidden, but everybody's locks are listed.
    with contextlib.suppress(OSError):
        stats = [path.stat() for path in locks]
        files = {f"{os.major(s.st_dev):02x}:{os.minor(s.st_dev):02x}:{s.st_ino}" for s in stats}
        for line in Path("/proc/locks").read_text().splitlines():
            if "->" not in line and line.split()[5] in files:
                pids.add(int(line.split()[4]))
    holders = []
    for pid in sorted(pids):
        with contextlib.suppress(OSError):
            holders.append(_describe(pid))
    return holders


def _describe(pid: int) -> dict[str, Any]:
    process = Path("/proc", str(pid))
    command = (process / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
    owner = process.stat().st_uid
    try:
        user = pwd.getpwuid(owner).pw_name
    except KeyError:
        user = str(owner)
    return {
        "pid": pid,
        "user": user,
        "command": command.strip(),
        "is_engine": owner == os.getuid() and ".tpukit/engine/" in command,
    }
