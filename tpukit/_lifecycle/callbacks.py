"""Running users' callbacks in a thread of their own, under no lock and in nobody's way."""

from __future__ import annotations

import atexit
import contextvars
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable

from tpukit._locks import new_lock

_GRACE_SECONDS = 0.1
_EXIT_SECONDS = 10

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Callbacks:
    """Calls them one at a time, in order. The thread runs only while there is something to call."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._due: deque[tuple[contextvars.Context, Callable[[], None]]] = deque()
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    def call(self, callback: Callable[[], None]) -> None:
        """Waits a moment for it, so that a quick callback has run when `refresh` returns."""
        with self._lock:
            if self._pid != os.getpid():  # What was due at a fork is the parent's to call.
                self._pid, self._thread, self._due = os.getpid(), None, deque()
            self._due.append((contextvars.copy_context(), callback))
            if self._thread and self._thread.is_alive():
                return
            thread = threading.Thread(target=self._run, name="tpukit-callbacks", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python is exiting, which must not stop a teardown.
                return
            self._thread = thread
            _threads.add(thread)
        thread.join(_GRACE_SECONDS)

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._due:
                    self._thread = None
                    return
                context, callback = self._due.popleft()
            context.run(callback)


@atexit.register
def _finish() -> None:
    """A script's last event, such as its TPU's deletion, is still told."""
    for thread in list(_threads):
        thread.join(_EXIT_SECONDS)
