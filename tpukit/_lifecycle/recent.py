"""Remembers this machine's latest changes, so that its processes do not act on a lagging read."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from pathlib import Path

from tpukit._clock import Clock
from tpukit._lifecycle.absence import HOLD_SECONDS

_KEPT_SECONDS = 3600


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class LastChange:
    """The latest value written under one key, remembered by default for as long as a read may lag.

    Only a digest is stored. If the home folder cannot be written, nothing is remembered.
    """

    def __init__(
        self, home: Path | None, clock: Clock, *key: str, seconds: float = HOLD_SECONDS
    ) -> None:
        self._seconds = seconds
        self._path = home and home / "recent" / _digest(key)
        self._clock = clock

    def record(self, value: object) -> None:
        if self._path is None:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            self._path.write_text(f"{self._clock.now()} {_digest(value)}")
            for path in self._path.parent.iterdir():
                if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    path.unlink()

    def was(self, value: object) -> bool:
        return self._latest() == _digest(value)

    def is_missing_from(self, value: object) -> bool:
        """Whether a read that returned `value` may be older than the last change."""
        return self._latest() not in (None, _digest(value))

    def _latest(self) -> str | None:
        if self._path is None:
            return None
        with contextlib.suppress(OSError, ValueError):
            when, digest = self._path.read_text().split()
            if abs(self._clock.now() - float(when)) < self._seconds:
                return digest
        return None
