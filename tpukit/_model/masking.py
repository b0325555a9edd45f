"""Keeps secrets out of whatever is shown or logged."""

from __future__ import annotations

from collections.abc import Iterable

_MASK = "***"
# Masking a value such as "1" would garble all output and hide nothing.
_SHORTEST = 4


class Mask:
    """Replaces some values, and each line of those that have several."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        lines = {line for value in values for line in value.splitlines() if len(line) >= _SHORTEST}
        self.lines = sorted(lines, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for line in self.lines:
            text = text.replace(line, _MASK)
        return text

    def split(self, text: str) -> tuple[str, str]:
        """Mask part of a stream: what is safe to pass on, and an end that may begin a secret."""
        text = self(text)
        for size in range(min(len(text), len(self.lines[0]) if self.lines else 0), 0, -1):
            if any(line.startswith(text[-size:]) for line in self.lines):
                return text[:-size], text[-size:]
        return text, ""
