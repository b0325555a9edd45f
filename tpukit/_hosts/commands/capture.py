"""Output kept in bounded memory, and on disk once it outgrows that."""

from __future__ import annotations

import codecs
import os
from pathlib import Path
from typing import TextIO

from tpukit._model.masking import Mask

_MOST_PER_STREAM = 4 << 20
_MOST_IN_ALL = 32 << 20


class Capture:
    """Collects stdout or stderr of one host. The memory limit is shared among `hosts`."""

    def __init__(self, folder: Path, name: str, hosts: int, mask: Mask) -> None:
        self.log: Path | None = None
        self._folder = folder
        self._name = name
        self._limit = min(_MOST_PER_STREAM, _MOST_IN_ALL // (2 * hosts))
        self._mask = mask
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._kept: list[str] = []
        self._size = 0
        self._file: TextIO | None = None
        self._unwritten = ""

    def add(self, data: bytes, final: bool = False) -> str:
        """Add output, and return it decoded."""
        text = self._decoder.decode(data, final)
        self._kept.append(text)
        self._size += len(text)
        if self._file:
            self._write(self._file, text)
        elif self._size > self._limit:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path = self._folder / self._name
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            self._file = os.fdopen(descriptor, "w", encoding="utf-8", newline="")
            self.log = path
            self._write(self._file, "".join(self._kept))
        if self._size > 2 * self._limit:
            self._kept = ["".join(self._kept)[-self._limit :]]
            self._size = self._limit
        return text

    def _write(self, file: TextIO, text: str) -> None:
        safe, self._unwritten = self._mask.split(self._unwritten + text)
        file.write(safe)

    def close(self) -> str:
        """Return the output. If it was too long, return the log's path and the output's end."""
        self.add(b"", final=True)
        if self._file is None:
            return "".join(self._kept)
        with self._file:
            self._file.write(self._unwritten)
        return f"[the whole output is in {self.log}]\n" + "".join(self._kept)[-self._limit :]
