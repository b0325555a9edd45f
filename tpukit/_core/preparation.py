"""A resource's set-up goes on after a deadline, so that short waits add up to one long wait."""

from __future__ import annotations

import math
from collections.abc import Callable

from tpukit._clock import Clock
from tpukit._locks import new_lock
from tpukit._overlap import Call, StillWorkingError, no_deadline, seconds_left, wait_for
from tpukit.errors import ConflictError


class Preparation:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = new_lock()
        self._call: Call[None] | None = None

    def run(self, prepare: Callable[[], None]) -> None:
        """Do the set-up or join the one under way, until this thread's deadline."""
        own = None
        with self._lock:
            if self._call and self._call.orphaned:
                self._call = None
            if self._call is None and seconds_left() < math.inf:
                with no_deadline():
                    own = self._call = Call(self._clock, prepare)
            call = self._call
        if call is None:
            return prepare()
        try:
            is_done = wait_for([own.begin() if own else call], math.inf)
        except BaseException:
            self.stop()
            raise
        if not is_done:
            raise StillWorkingError("Google had granted it, but the set-up counts too.")
        with self._lock:
            if self._call is call:
                self._call = None
        try:
            call.result()
        except StillWorkingError:  # It has no deadline but `stop`.
            raise ConflictError("The set-up was ended by a delete or an interrupt.") from None

    def stop(self) -> None:
        with self._lock:
            call, self._call = self._call, None
        if call:
            call.stop()
