"""Starts a guard: a detached process, or a thread if the guard need not outlive this process."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import subprocess
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tpukit._lifecycle import handover, ttls
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.handover import CloudAccess, GuardConfig
from tpukit._lifecycle.poller import FAST, SLOW
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.sweeper import Sweeper
from tpukit._locks import new_event, new_lock
from tpukit._model.notices import warn
from tpukit._model.orders import Race
from tpukit._model.snapshots import Ref
from tpukit.errors import LedgerError

LOG_NAME = "guard.log"
# The lines that a guard writes to its owner. Any other line is JSON: a ref and a warning.
READY = b"ready\n"
DONE = b"done\n"

_START_TRIES = 3
_SHORT_LIFE_SECONDS = 10

# A child dies with a Jupyter kernel, and a child in a new session still dies when a process tree is
# killed. So a launcher starts the guard and exits, which takes the guard out of the tree.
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

_guards: weakref.WeakSet[DetachedGuard] = weakref.WeakSet()


def guarded_processes(context: Context) -> set[str]:
    """The processes that have a running detached guard, and those guards themselves."""
    guards = context.ledger.guards().values()
    return {each for pair in guards if not Process.parse(pair[1]).is_dead() for each in pair}


class ThreadGuard:
    """Finishes handed-over deletes and enforces ttls, but only while this process lives."""

    outlives_owner = False

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = new_lock()
        self._stop = new_event()
        self._thread: threading.Thread | None = None

    def arm(self, race: Race | None = None) -> None:
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="tpukit-guard", daemon=True)
                self._thread.start()

    def covers(self, process: str) -> bool:
        return True

    def unreliable_reason(self) -> str | None:
        return None

    def close(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        context, this_process = self._context, str(Process.current())
        sweeper = Sweeper(context, this_process)
        keeper = ttls.TtlKeeper(context, this_process, functools.partial(ttls.warn_once, context))
        while not self._context.clock.wait(self._stop, FAST):
            with self._lock:
                if not any([sweeper.read(), keeper.read()]):
                    self._thread = None
                    return
            sweeper.sweep(owner_is_dead=False)
            keeper.enforce(owner_is_dead=False)


@dataclass
class _GuardState:
    """The state of one guard process, and of the processes that replace it.

    Attributes:
        start_finished: Not set while a guard is starting.
        unreliable_reason: Why the guard may not outlive this process.
        running: False once the guard has ended and will not be replaced.
    """

    race: Race | None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    start_finished: threading.Event = field(default_factory=threading.Event)
    unreliable_reason: str | None = None
    running: bool = True


class DetachedGuard:
    """One guard process serves all of a session's `with` blocks, and exits when they are over."""

    outlives_owner = True

    def __init__(
        self, context: Context, access: Callable[[], tuple[CloudAccess | None, str | None]]
    ) -> None:
        """`access` returns the guard's access to Google, if any, and why that access may fail."""
        self.home = context.ledger.path.parent
        self._context = context
        self._access = access
        self._fallback = ThreadGuard(context)
        self._closed = False
        self._lock = new_lock()
        # The latest guard by process id, because a forked child has its own guard.
        self._states: dict[int, _GuardState] = {}
        _guards.add(self)

    def arm(self, race: Race | None = None) -> None:
        with self._lock:
            if race is None and self._is_running():
                return
            state = _GuardState(race)
            if pipe := self._launch(state):
                threading.Thread(
                    target=self._keep_running, args=[state, pipe], name="tpukit-guard", daemon=True
                ).start()
            else:
                self._fall_back_to_thread(state)
            self._states[os.getpid()] = state

    def covers(self, process: str) -> bool:
        self.unreliable_reason()
        try:
            return process in guarded_processes(self._context)
        except LedgerError:
            return False

    def unreliable_reason(self) -> str | None:
        if (state := self._states.get(os.getpid())) is None:
            return None
        state.start_finished.wait()
        return state.unreliable_reason

    def close(self) -> None:
        self._closed = True
        self._fallback.close()

    def _is_running(self) -> bool:
        if (state := self._states.get(os.getpid())) is None:
            return False
        state.start_finished.wait()
        with contextlib.suppress(LedgerError):
            # If the ledger fails, the guard cannot unregister either, so it keeps running.
            return state.running and state.token in self._context.ledger.guards()
        return state.running

    def _launch(self, state: _GuardState) -> io.RawIOBase | None:
        """Start a guard and return its pipe. The guard outlives this process even if not ready."""
        access, state.unreliable_reason = self._access()
        if access is None:
            return None
        config = GuardConfig(state.token, Process.current(), str(self.home), state.race, access)
        try:
            return _start(config)
        except OSError as error:
            state.unreliable_reason = f"its guard did not start ({error})."
            return None

    def _keep_running(self, state: _GuardState, pipe: io.RawIOBase | None) -> None:
        """Start a new guard whenever the pipe closes before the guard has finished its work."""
        failed_starts = short_lives = 0
        was_ready = False
        while pipe:
            began = time.monotonic()
            if _read_messages(self._context, pipe, state.start_finished) or self._closed:
                state.running = False
                state.start_finished.set()
                return
            was_ready |= state.start_finished.is_set()
            failed_starts = 0 if state.start_finished.is_set() else failed_starts + 1
            short_lives = short_lives + 1 if time.monotonic() - began < _SHORT_LIFE_SECONDS else 0
            state.start_finished.clear()
            if failed_starts == _START_TRIES:
                state.unreliable_reason = f"its guard did not start; see {self.home / LOG_NAME}."
                break
            if short_lives > 2 * _START_TRIES:
                time.sleep(SLOW)
            pipe = self._launch(state)
        self._fall_back_to_thread(state)
        if was_ready:
            reason = state.unreliable_reason
            warn(f"tpukit's guard has ended, and this process could not replace it: {reason}")

    def _fall_back_to_thread(self, state: _GuardState) -> None:
        state.running = False
        state.start_finished.set()
        self._fallback.arm()


def stop_replacing(home: Path) -> None:
    """Stop restarting this process's guards in that folder, so that they can be killed."""
    for guard in list(_guards):
        if guard.home == home:
            guard.close()


def _start(config: GuardConfig) -> io.RawIOBase:
    search_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    with Path(config.home, LOG_NAME).open("ab") as log:
        launcher = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _LAUNCHER, sys.executable],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | {"PYTHONPATH": search_path},
            start_new_session=True,
        )
    assert launcher.stdin
    assert isinstance(launcher.stdout, io.BufferedReader)
    try:
        with launcher.stdin as pipe:
            pipe.write(handover.encode(config))
    finally:
        launcher.wait()
    # Drop the buffer: a blocked reader would hold its lock across a fork or the exit.
    return launcher.stdout.detach()


def _read_messages(context: Context, pipe: io.RawIOBase, ready: threading.Event) -> bool:
    """Read the guard's messages until it ends. Returns whether it finished its work."""
    with pipe:
        for line in pipe:
            if line == DONE:
                return True
            if line == READY:
                ready.set()
            else:
                # Keep reading after a truncated line, or a warning that the user's filters raise.
                with contextlib.suppress(Warning, ValueError):
                    ref, notice = json.loads(line)
                    ttls.warn_once(context, Ref(*ref), notice)
    return False
