"""Builds the host's Python environment and runs its set-up, each step once."""

from __future__ import annotations

import collections
import fcntl
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_STATE = Path.home() / ".tpukit"
_UV_INSTALLER = "curl -LsSf https://astral.sh/uv/install.sh | sh"
_secrets: list[str] = []


def prepare(
    version: str | None,
    base: list[str],
    pip: list[str],
    stamps: list[str],
    setup: list[str],
    secrets: list[str],
) -> None:
    """Do what has not been done here before.

    Args:
        version: The Python to build with, ``system`` for the image's own, or None for no Python.
        base: What tpukit itself needs in the environment.
        stamps: What else tells one install from another, such as a local wheel's digest.
        secrets: Text to keep out of the log.
    """
    _secrets.extend(secrets)
    (_STATE / "done").mkdir(parents=True, exist_ok=True)
    _STATE.chmod(0o700)
    with open(_STATE / "prepare.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if version:
            python = _interpreter(version, base)
            # Only the latest list counts, so that going back to an earlier one installs again.
            record, wanted = _STATE / "done" / "pip", json.dumps([python, pip, stamps])
            if pip and not (record.exists() and record.read_text() == wanted):
                if stamps:
                    wheels = [each for each in pip if each.startswith(".tpukit/wheels/")]
                    _install(python, ["--force-reinstall", "--no-deps", *wheels])
                _install(python, pip)
                record.write_text(wanted)
        for index, command in enumerate(setup):
            key = json.dumps([command, setup[:index].count(command)])
            marker = _STATE / "done" / hashlib.sha256(key.encode()).hexdigest()
            if not marker.exists():
                _run(f"setup({command!r})", ["bash", "--norc", "-c", "--", command])
                marker.touch()


def install(module: str, requirements: list[str]) -> None:
    """Install something that the environment cannot import yet."""
    python = os.environ.get("TPUKIT_HOST_PYTHON") or str(_STATE / "env" / "bin" / "python")
    if not _has(python, module):
        _install(python, requirements)


def _interpreter(version: str, base: list[str]) -> str:
    ready = os.environ.get("TPUKIT_HOST_PYTHON")
    if ready:
        shim = _STATE / "bin" / "python"
        text = f'#!/bin/sh\nexec {shlex.quote(ready)} "$@"\n'
        if not shim.exists() or shim.read_text() != text:
            shim.parent.mkdir(exist_ok=True)
            shim.write_text(text)
            shim.chmod(0o755)
        return ready
    env = _STATE / "env"
    python, marker = str(env / "bin" / "python"), env / "tpukit-built"
    if not marker.exists():
        # After a build that failed halfway, this process runs on the environment that goes now.
        if env in Path(sys.executable).parents:
            sys.executable = os.path.realpath(sys.executable)
        shutil.rmtree(env, ignore_errors=True)
        (_STATE / "done" / "pip").unlink(missing_ok=True)
        choice = ["--python", version]
        if version == "system":
            choice = ["--python", sys.executable, "--system-site-packages"]
        _run(f"Building a Python {version} environment", [_uv(), "venv", *choice, str(env)])
        _install(python, ["pip", *base])
        marker.touch()
    return python


def _has(python: str, module: str) -> bool:
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return subprocess.call([python, "-c", code], cwd="/", stdin=subprocess.DEVNULL) == 0


def _install(python: str, words: list[str]) -> None:
    # uv overlooks packages that an environment borrows, and would install them a second time.
    config = Path(python).parent.parent / "pyvenv.cfg"
    borrows = "TPUKIT_HOST_PYTHON" in os.environ or "site-packages = true" in config.read_text()
    if borrows and _has(python, "pip"):
        command = [python, "-m", "pip", "install"]
    else:
        command = [_uv(), "pip", "install", "--python", python]
    _run(f"pip install {' '.join(words)}", command + words)


def _uv() -> str:
    own = _STATE / "uv" / "bin" / "uv"
    found = shutil.which("uv")
    if found or own.exists():
        return found or str(own)
    if _has(sys.executable, "pip"):
        target = ["--upgrade", "--target", str(_STATE / "uv")]
        _run("Installing uv", [sys.executable, "-m", "pip", "install", *target, "uv"])
    else:
        place = f"UV_UNMANAGED_INSTALL={own.parent}"
        _run("Installing uv", ["env", place, "bash", "-o", "pipefail", "-c", _UV_INSTALLER])
    return str(own)


def _run(what: str, command: list[str]) -> None:
    # A file and not a pipe, so that the step outlives a dropped connection and may leave daemons.
    path, last = _STATE / "setup.log", collections.deque([""], maxlen=20)
    with tempfile.TemporaryFile("a+", errors="replace") as said, open(path, "a") as log:
        code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=said, stderr=said)
        said.seek(0)
        for line in said:
            for secret in _secrets:
                line = line.replace(secret, "***")
            log.write(line)
            last.append(line)
    if code:
        end = "".join(last)[-3000:]
        print(f"{what} failed with code {code}.\n{end}The whole log is {path}.", file=sys.stderr)
        sys.exit(code if code > 0 else 128 - code)
