"""Jobs that belong to the host, and not to the connection that started them."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

_FOLDER = Path.home() / ".tpukit" / "jobs"
_STOP_SECONDS = 5.0
_MOST_AT_ONCE = 1 << 19


def listing() -> list[dict[str, Any]]:
    return [
        {**json.loads(path.read_text()), **_state(path.parent)}
        for path in _FOLDER.glob("*/job.json")
    ]


def start(job: dict[str, Any], command: str) -> bool:
    """Start it unless it has started before. False if another job of its name is running."""
    _FOLDER.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = _FOLDER / job["id"]
    with open(_FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "job.json").exists():
            return True
        if any(each["name"] == job["name"] and each["state"] == "running" for each in listing()):
            return False
        folder.mkdir(exist_ok=True)
        (folder / "log").touch()
        with open(folder / "alive", "w") as alive:
            # The job inherits this lock, so it counts as running even if its keeper is killed.
            fcntl.flock(alive, fcntl.LOCK_EX)
            _write(folder / "job.json", json.dumps(job))
            if os.fork() == 0:
                try:
                    lock.close()
                    _keep(folder, command, alive.fileno())
                finally:
                    os._exit(0)
    while not (folder / "pid").exists() and _state(folder)["state"] == "running":
        time.sleep(0.005)
    return True


def _keep(folder: Path, command: str, alive: int) -> None:
    os.setsid()
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    words = ["bash", "--norc", "-c", "--", command]
    process = subprocess.Popen(words, pass_fds=[alive], start_new_session=True)
    _write(folder / "pid", str(process.pid))
    code = process.wait()
    _write(folder / "exit", str(code if code >= 0 else 128 - code))


def _write(path: Path, text: str) -> None:
    path.with_suffix(".new").write_text(text)
    os.replace(path.with_suffix(".new"), path)


def _is_held(folder: Path) -> bool:
    try:
        with open(folder / "alive") as alive:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _state(folder: Path) -> dict[str, Any]:
    # In this order, since the exit code is written before the lock is let go.
    held = _is_held(folder)
    code = int((folder / "exit").read_text()) if (folder / "exit").exists() else None
    if code is None and held:
        state = "running"
    elif (folder / "cancelled").exists():
        state = "cancelled"
    else:
        state = {None: "lost", 0: "succeeded"}.get(code, "failed")
    return {"state": state, "exit_code": code}


def watch(id: str, offset: int | None, seconds: float, most: int = _MOST_AT_ONCE) -> dict[str, Any]:
    """Its state and more of its log, once there is news or the seconds have passed.

    Args:
        offset: Where to read on from. With None, the log's end is read and growth is no news.
    """
    folder = _FOLDER / id
    log = folder / "log"
    deadline = time.monotonic() + seconds
    while True:
        state = _state(folder)
        size = log.stat().st_size if log.exists() else 0
        has_grown = offset is not None and size > offset
        if state["state"] != "running" or has_grown or time.monotonic() >= deadline:
            break
        time.sleep(0.05)
    begin = max(size - most, 0) if offset is None else offset
    data = b""
    if size > begin:
        with open(log, "rb") as file:
            file.seek(begin)
            data = file.read(min(most, size - begin))
    end = begin + len(data)
    text = base64.b64encode(data).decode()
    return dict(state, data=text, begin=begin, end=end, more=end < size, path=str(log))


def cancel(id: str) -> None:
    folder = _FOLDER / id
    if _state(folder)["state"] != "running":
        return
    (folder / "cancelled").touch()
    group = int((folder / "pid").read_text())
    # JAX swallows SIGTERM, and a job's children may outlast the job.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
        deadline = time.monotonic() + _STOP_SECONDS
        while _is_held(folder) and time.monotonic() < deadline:
            time.sleep(0.02)
