"""What the engine prints: all of it logged, and no more passed on than a client can take."""

from __future__ import annotations

import contextlib
import importlib
import os
import time
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_BURST = 4 << 20
_RATE = 1 << 18


class TextBars:
    """An importer that has `tqdm.auto` draw in text, since no widget is relayed."""

    def find_spec(self: Any, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "tqdm.autonotebook" else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        text = importlib.import_module("tqdm.std")
        vars(module).update(tqdm=text.tqdm, trange=text.trange)


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.secrets: list[str] = []
        self.withheld = 0
        self._log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.refill()

    def refill(self) -> None:
        self._allowance, self._refilled, self.withheld = float(_BURST), time.monotonic(), 0

    def masked(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text

    def _record(self, text: str) -> str:
        """Log text, and give back an end that has to wait because it may begin a secret."""
        text = self.masked(text)
        starts = (each[:size] for each in self.secrets for size in range(1, len(each)))
        held = max(filter(text.endswith, starts), key=len, default="")
        # A full disk must not make print() raise.
        with contextlib.suppress(OSError):
            os.write(self._log, text[: len(text) - len(held)].encode(errors="replace"))
        return held

    def tap(self, stream: Any, descriptor: int) -> None:
        send, owner, held = stream.write, os.getpid(), ""

        def write(text: str) -> int:
            nonlocal held
            if not isinstance(text, str):
                raise TypeError(f"write() argument must be str, not {type(text).__name__}")
            if os.getpid() != owner:
                # A forked child, such as a data loader's, has no sockets; the parent reads this.
                os.write(descriptor, text.encode(errors="replace"))
                return len(text)
            held = self._record(held + text)
            now = time.monotonic()
            self._allowance = min(self._allowance + (now - self._refilled) * _RATE, _BURST)
            self._refilled = now
            if len(text) <= self._allowance:
                send(self.masked(text))
                self._allowance -= len(text)
            else:
                self.withheld += len(text)
            return len(text)

        stream.write = write
