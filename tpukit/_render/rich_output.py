"""The hosts' plots and other rich output, shown in this kernel's notebook."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tpukit._model.masking import Mask
from tpukit._render.ipython import running_shell

_ENCODED = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
# Its model stays on the host, so a browser would show only an error.
_WIDGET = "application/vnd.jupyter.widget-view+json"
_BURST = 32 << 20
_RATE = 1 << 18


@dataclass(frozen=True)
class Display:
    """A Jupyter message that shows, updates or clears."""

    kind: str
    content: dict[str, Any]

    @property
    def data(self) -> dict[str, Any]:
        return {k: v for k, v in self.content.get("data", {}).items() if k != _WIDGET}

    @property
    def essence(self) -> str:
        """What is equal where hosts have shown the same."""
        # Only the host whose output was shown can update it, so no other's update stands for its.
        target = self.content.get("transient") if self.kind == "update_display_data" else None
        # Beside a picture, the plain text tends to hold an address that differs from host to host.
        kinds: Iterable[str] = sorted(self.data.keys() - {"text/plain"}) or self.data
        return repr([target, *(self.data[kind] for kind in kinds)])


class RichOutput:
    """Masks secrets, and skips what a notebook could not take.

    Attributes:
        skipped: About how many bytes were not shown.
    """

    def __init__(self, mask: Mask) -> None:
        self.skipped = 0
        self._mask = mask
        self._allowance, self._refilled = float(_BURST), time.monotonic()

    def show(self, label: str, display: Display, *, limited: bool) -> None:
        shell, content = running_shell(), display.content
        data = {
            k: each if k in _ENCODED else self._masked(each) for k, each in display.data.items()
        }
        transient = content.get("transient") or None
        if display.kind == "clear_output":
            if shell and limited:
                shell.display_pub.clear_output(wait=content.get("wait", False))
        elif limited and not self._affords(len(str(data))):
            return
        elif shell is None or (data.keys() <= {"text/plain"} and not (transient and limited)):
            print(label + data.get("text/plain", "").replace("\n", "\n" + label), flush=True)
        else:
            update = display.kind == "update_display_data"
            if not update:
                print(label.strip(), flush=True)
            metadata = self._masked(content.get("metadata", {}))
            shell.display_pub.publish(data, metadata, transient=transient, update=update)

    def _affords(self, size: int) -> bool:
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._refilled) * _RATE, _BURST)
        self._refilled = now
        if size > self._allowance:
            self.skipped += size
            return False
        self._allowance -= size
        return True

    def _masked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._masked(key): self._masked(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._masked(each) for each in value]
        return self._mask(value) if isinstance(value, str) else value
