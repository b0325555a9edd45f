"""Warns a connected client before its TPU deletes itself for idleness, and if the TPU cannot."""

from __future__ import annotations

import contextlib
import contextvars
import math
import threading
import weakref

from tpukit._core.resource import Resource
from tpukit._locks import new_event
from tpukit._model.durations import format_duration
from tpukit._model.notices import warn
from tpukit._model.snapshots import DEAD, Phase
from tpukit.errors import TpukitError

_LONGEST_NOTICE = 300
_LONGEST_PAUSE = 60


class IdleWarnings:
    """Watches one resource, until a check finds that this process no longer holds it."""

    def __init__(self, resource: Resource) -> None:
        self._resource = weakref.ref(resource)
        self._context = resource.context
        self._stop = new_event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Check once, so that a known problem warns at the user's line, and go on watching."""
        if not (self._thread and self._thread.is_alive()):
            self._stop.clear()
            arguments = [self._watch, self._check(refresh=False)]
            run = contextvars.copy_context().run
            self._thread = threading.Thread(None, run, "tpukit-idle", arguments, daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._stop.set()

    def _watch(self, pause: float) -> None:
        while not self._context.clock.wait(self._stop, pause):
            with contextlib.suppress(TpukitError):
                pause = self._check(refresh=True)

    def _check(self, *, refresh: bool) -> float:
        """Returns the seconds until the next check."""
        resource = self._resource()
        if resource and refresh and not resource.tracker.choosing:
            resource.refresh()
        snapshot = resource and resource.snapshot
        if not (resource and snapshot) or snapshot.phase in (*DEAD, Phase.GONE):
            self.stop()
            return 0
        timeout = snapshot.idle_timeout or resource.granted.idle_timeout or math.inf
        ref = snapshot.ref
        notice = min(timeout / 2, _LONGEST_NOTICE)
        pause = min(max(notice / 4, 0.5), _LONGEST_PAUSE)
        found = self._context.watchdogs.idleness(snapshot, pause / 2)
        if found.problem:
            doubt = f"{ref} may not delete itself when it is idle, and nothing else will."
            self._warn_once(f"idle problem {snapshot.uid}", f"{doubt} {found.problem}")
        elif found.since and (idle := self._context.clock.now() - found.since) >= timeout - notice:
            when = f"in {format_duration(timeout - idle)}" if timeout - idle >= 1 else "now"
            self._warn_once(
                f"idle {snapshot.uid}",
                f"{ref} has been idle for {format_duration(idle)}, and deletes itself {when} "
                "(idle_timeout). To keep it, use it, as with run('true').",
            )
        elif found.since or found.use:
            self._context.warned.pop(f"idle {snapshot.uid}", None)
        return pause

    def _warn_once(self, topic: str, notice: str) -> None:
        """Once for all the handles on one TPU."""
        if self._context.warned.setdefault(topic, mark := object()) is mark:
            warn(notice)
