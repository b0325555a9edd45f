"""Takes the next step for many resources at once, so that one that hangs delays no other."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

from tpukit._clock import Clock
from tpukit._lifecycle.readings import FAST
from tpukit._overlap import AT_ONCE, Call, wait_for

Key = TypeVar("Key", bound=Hashable)
T = TypeVar("T")

_SLOT_SECONDS = 0.01


class Steps(Generic[Key, T]):
    """The steps that are under way. A resource never has two at a time."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._calls: dict[Key, Call[T]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def take(
        self, steps: Mapping[Key, Callable[[], T]], seconds: float = FAST, *, patient: bool = True
    ) -> dict[Key, Call[T]]:
        """Begin the steps whose last is over, and wait that long. Returns all that have ended.

        A caller with other work is not `patient`: it waits only for the steps that begin now.
        """
        begun = []
        for key, step in steps.items():
            if key not in self._calls or self._calls[key].orphaned:
                while sum(not (c.done or c.orphaned) for c in self._calls.values()) >= AT_ONCE:
                    time.sleep(_SLOT_SECONDS)
                self._calls[key] = call = Call(self._clock, step)
                begun.append(call.begin())
        wait_for(self._calls.values() if patient and not begun else begun, seconds)
        return {key: self._calls.pop(key) for key, call in list(self._calls.items()) if call.done}

    def stop(self, unwanted: Callable[[Key], bool] = lambda _: True) -> None:
        """Let those steps send no further request."""
        for key, call in self._calls.items():
            if unwanted(key):
                call.stop()
