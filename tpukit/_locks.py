"""Locks that a forked child never waits on, and one that all processes of a machine share.

A fork copies a held lock, but not the thread that would release it. docs/architecture.md gives
the order in which locks are taken.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_FILE_NAME = "changes.lock"
_RETRY_SECONDS = 0.02
# A process that is suspended with a lock must not stop the others for ever.
_OTHER_PROCESS_SECONDS = 300
_FORK_SECONDS = 30

# Not WeakSets: they drop an entry in Python code, and a Ctrl-C that falls in that code is lost.
_locks: set[weakref.ref[Any]] = set()
_events: set[weakref.ref[Any]] = set()
_unforkable: list[int] = []


def new_lock() -> threading.RLock:
    """A re-entrant lock that is free in a forked child, unless the forking thread holds it."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def new_event() -> threading.Event:
    """An event that a forked child can use."""
    event = threading.Event()
    _events.add(weakref.ref(event, _events.discard))
    return event


_gate = new_lock()


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Make another thread's fork wait, for brief work under locks that a child cannot reset.

    SQLite's transactions and Python's imports are such work.
    """
    thread = threading.get_ident()
    with contextlib.nullcontext() if thread in _unforkable else _gate:
        _unforkable.append(thread)
    try:
        yield
    finally:
        _unforkable.remove(thread)


class LockFile:
    """A file with a lockable byte per key. A fork inherits flock's locks, but not these."""

    def __init__(self, path: Path) -> None:
        self.locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.held: set[int] = set()
        self.descriptor: int | None = None
        # Without the file, the lock still works among the threads of this process.
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def set(self, byte: int, *, locked: bool) -> bool:
        """Lock or unlock one byte. False if another process holds it."""
        if self.descriptor is None:
            return True
        try:
            if sys.platform == "win32":
                how = msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK
                with _files_lock:
                    os.lseek(self.descriptor, byte, os.SEEK_SET)
                    msvcrt.locking(self.descriptor, how, 1)
            else:
                how = fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN
                fcntl.lockf(self.descriptor, how, 1, byte)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True


# A process opens each file once, for all who use it: closing any descriptor drops all its locks.
_files: dict[Path, LockFile] = {}
_users: list[Path] = []
_files_lock = new_lock()


@contextlib.contextmanager
def machine_lock(home: Path, *key: str) -> Iterator[None]:
    """Exclude the other threads and processes that use this home and key. It is re-entrant."""
    with delaying_forks():
        import hashlib  # It loads OpenSSL, which building a spec does not need.

    path = home.resolve() / _FILE_NAME
    byte = int.from_bytes(hashlib.sha256("\n".join(key).encode()).digest()[:4]) >> 1
    with _opened(path) as file:
        with _files_lock:
            lock = file.locks.setdefault(byte, new_lock())
        with lock:
            if byte in file.held:
                yield
                return
            try:
                file.held.add(byte)
                until = time.monotonic() + _OTHER_PROCESS_SECONDS
                while not file.set(byte, locked=True) and time.monotonic() < until:
                    time.sleep(_RETRY_SECONDS)
                yield
            finally:
                file.held.discard(byte)
                file.set(byte, locked=False)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[LockFile]:
    with _files_lock:
        file = _files[path] = _files.get(path) or LockFile(path)
        _users.append(path)
    try:
        yield file
    finally:
        with _files_lock:
            _users.remove(path)
            if path not in _users:
                del _files[path]
                if file.descriptor is not None:
                    os.close(file.descriptor)


def _before_fork() -> None:
    _gate.acquire()
    until, thread = time.monotonic() + _FORK_SECONDS, threading.get_ident()
    while set(_unforkable) - {thread} and time.monotonic() < until:
        time.sleep(0.001)


def _alive(references: set[weakref.ref[Any]]) -> list[Any]:
    return [each for reference in references.copy() if (each := reference()) is not None]


def _in_child() -> None:
    _gate.release()
    _unforkable[:] = [thread for thread in _unforkable if thread == threading.get_ident()]
    # `_at_fork_reinit` is how the standard library resets its own locks.
    for lock in _alive(_locks):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # noqa: SLF001
    for event in _alive(_events):
        was_set = event.is_set()
        threading.Event.__init__(event)  # Gives the event a new, free lock.
        if was_set:
            event.set()
    for file in _files.values():
        file.held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_gate.release, after_in_child=_in_child
    )
