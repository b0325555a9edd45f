"""Starts, finds, interrupts and stops the host's one kernel."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import stopping

_FOLDER = Path.home() / ".tpukit" / "engine"
_START_SECONDS = 180
_STOP_SECONDS = 60


def find() -> dict[str, Any]:
    """How to connect to the kernel, or else how the last one ended."""
    with _exclusive():
        return _state() or {"ended": _exit_reason()}


def ensure(sources: dict[str, str], protocol: int) -> dict[str, Any]:
    """Start the kernel if none runs. Returns how to connect to it, or why it ended."""
    with _exclusive():
        state = _state() or _start(sources, protocol)
        if not state:
            return {"ended": _exit_reason()}
        return {**state, "is_outdated": state.get("program") != os.path.realpath(_python())}


def renew(sources: dict[str, str], protocol: int, stored: dict[str, str]) -> dict[str, Any]:
    """`stop` and `ensure` in one. A spare Python then gets ready, so the next renewal is quick.

    `stored` has the digests of sources that the client has left out, since it has sent them before.
    """
    try:
        kept = {name: (_FOLDER / f"tpukit_{name}.py").read_text("utf-8") for name in stored}
    except (OSError, ValueError):
        return {"needs_sources": True}
    if stored != {name: hashlib.sha256(text.encode()).hexdigest() for name, text in kept.items()}:
        return {"needs_sources": True}
    sources = {**kept, **sources}
    if survivors := stop():
        return {"survivors": survivors}
    state = ensure(sources, protocol)
    if "ended" not in state:
        with _exclusive(), contextlib.suppress(OSError):
            _start_spare(protocol)
    return state


def _python() -> str:
    return os.environ.get("TPUKIT_HOST_PYTHON") or str(_FOLDER.parent / "env" / "bin" / "python")


def await_end(tag: str, seconds: float, interrupt: bool) -> dict[str, Any]:
    """Wait up to `seconds` for a call to end. Its state is "running", "interrupted" or "idle".

    An interrupt reaches that call alone, and keeps it from starting if it has not yet.
    """
    if interrupt:
        # The kernel writes its activity before it checks for this file, and this code works in the
        # opposite order. So at least one side sees the other.
        with contextlib.suppress(OSError):
            (_FOLDER / f"withdrawn-{tag}").touch()
        state = _state()
        if state and _activity(tag)["state"] != "idle":
            _interrupt(state)
    deadline = time.monotonic() + seconds
    while _activity(tag)["state"] != "idle" and time.monotonic() < deadline:
        time.sleep(0.02)
    return _activity(tag)


def _interrupt(state: dict[str, Any]) -> None:
    """Send SIGINT to the kernel and this call's processes, but not to those of earlier calls."""
    kernel = state["pid"]
    targets = [-kernel]
    if sys.platform == "linux":
        ticks, pid = (_FOLDER / "activity").read_text().split()[3:]
        started = stopping.descendants(_parents(state), (int(ticks), int(pid)))
        targets = [kernel, *(each.pid for each in started if each.group == kernel)]
    for target in targets:
        with contextlib.suppress(OSError):
            os.kill(target, signal.SIGINT)


def _activity(tag: str) -> dict[str, Any]:
    if not _is_alive():
        return {"state": "idle"}
    current, state, cluster, *_ = (_FOLDER / "activity").read_text().split()
    return {
        "state": state if current == tag else "idle",
        "at_another": current != tag and state != "idle",
        "in_cluster": cluster == "True",
    }


def end_descendants(tag: str) -> list[str]:
    """End the processes that an interrupted call has left, and describe those that survive."""
    if not (state := _state()):
        return []
    current, _, _, ticks, pid = (_FOLDER / "activity").read_text().split()
    if current != tag:
        return []
    return stopping.end_descendants(_parents(state), (int(ticks), int(pid)))


def _parents(state: dict[str, Any]) -> list[int]:
    return [state["pid"], *([state["supervisor"]] if _is_supervised(state) else [])]


def _is_supervised(state: dict[str, Any]) -> bool:
    return "supervisor" in state and stopping.parent_of(state["pid"]) == state["supervisor"]


def stop() -> list[str]:
    """End the kernel and all that it started, which frees the chips. Describes what survives."""
    with _exclusive():
        for unread in _FOLDER.glob("arguments-*"):
            unread.unlink(missing_ok=True)
        state = _state()
        if not state:
            return []
        is_supervised = _is_supervised(state)
        # JAX swallows SIGTERM.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(state["pid"], signal.SIGKILL)
        deadline = time.monotonic() + _STOP_SECONDS
        while _is_alive():
            if time.monotonic() > deadline:
                sys.exit(f"Process {state['pid']} does not end, even when killed.")
            time.sleep(0.01)
        # The supervisor ends the rest, and then itself.
        while is_supervised and stopping.parent_of(state["supervisor"]) is not None:
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
        _await_exit_record()
        with contextlib.suppress(OSError, ValueError):
            return list(json.loads((_FOLDER / "survivors").read_text()))
        return []


@contextlib.contextmanager
def _exclusive() -> Iterator[None]:
    _FOLDER.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(_FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _is_alive() -> bool:
    # Check a lock, since a stored process id would be stale after a reboot.
    try:
        with open(_FOLDER / "alive") as alive:
            fcntl.lockf(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False


def _state() -> dict[str, Any] | None:
    return json.loads((_FOLDER / "state").read_text()) if _is_alive() else None


def _start(sources: dict[str, str], protocol: int) -> dict[str, Any] | None:
    _FOLDER.chmod(0o700)  # This is what keeps other users from the sockets.
    for name, text in sources.items():
        (_FOLDER / "part").write_text(text, "utf-8")
        (_FOLDER / "part").replace(_FOLDER / f"tpukit_{name}.py")  # A spare may be reading it.
    for name in ("exit", "survivors", "crash.log", "connection.json"):
        (_FOLDER / name).unlink(missing_ok=True)
    for mark in _FOLDER.glob("withdrawn-*"):
        mark.unlink()
    with open(_FOLDER / "crash.log", "ab") as log:
        supervisor = _wake_spare() or _supervisor(protocol, subprocess.DEVNULL, log.fileno())
    deadline = time.monotonic() + _START_SECONDS
    while not _is_alive() and _exists(supervisor):
        if time.monotonic() > deadline:
            os.killpg(supervisor, signal.SIGKILL)
            sys.exit(f"Python did not start within {_START_SECONDS} s: {_exit_reason()}")
        time.sleep(0.02)
    return _state()


def _exists(pid: int) -> bool:
    with contextlib.suppress(ChildProcessError):  # A spare is not this process's child.
        return os.waitpid(pid, os.WNOHANG)[0] == 0
    return stopping.parent_of(pid) is not None


def _supervisor(protocol: int, stdin: int, output: int) -> int:
    words = [_python(), str(_FOLDER / "tpukit_supervisor.py"), str(protocol)]
    return subprocess.Popen(
        words, stdin=stdin, stdout=output, stderr=output, start_new_session=True
    ).pid


def _start_spare(protocol: int) -> None:
    """A supervisor whose input is a pipe waits for a word from it, before it starts the kernel."""
    path = _FOLDER / f"spare-{os.urandom(8).hex()}-"
    os.mkfifo(path)
    pid = _supervisor(protocol, os.open(path, os.O_RDWR), subprocess.DEVNULL)
    path.rename(_FOLDER / f"spare-{_surroundings()}-{pid}")


def _wake_spare() -> int | None:
    """The id of a spare that is as a new supervisor would be. Any other is told to end."""
    woken = None
    for path in list(_FOLDER.glob("spare-*")):
        _, surroundings, pid = path.name.split("-")
        fits = not woken and surroundings == _surroundings()
        with contextlib.suppress(OSError):  # Nothing reads the pipe if the spare has ended.
            os.write(os.open(path, os.O_WRONLY | os.O_NONBLOCK), b"y" if fits else b"n")
            woken = int(pid) if fits else woken
        path.unlink()
    return woken


def _surroundings() -> str:
    inherited = sorted(os.environ.items()), os.stat(".").st_ino, os.path.realpath(_python())
    return hashlib.sha256(ascii(inherited).encode()).hexdigest()[:16]


def _await_exit_record() -> None:
    for _ in range(200):
        if (_FOLDER / "exit").exists():
            return
        time.sleep(0.01)


def _exit_reason() -> str:
    _await_exit_record()
    parts = []
    for name in ("exit", "crash.log"):
        with contextlib.suppress(OSError):
            text = (_FOLDER / name).read_text(errors="replace")
            parts.append(text.partition("Extension modules:")[0][-3000:].strip())
    return "\n".join(filter(None, parts)) or "The host may have restarted."
