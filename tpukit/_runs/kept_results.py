"""The finished results of a named sweep: a file for each, on this machine."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from tpukit._locks import LockFile, new_lock
from tpukit.errors import ConflictError, TpukitError

_lock = new_lock()
_in_use: set[Path] = set()


class KeptResults:
    """Each file is a pickled dict, with `result`, `attempts`, `seconds` and `function`."""

    def __init__(self, home: Path, project: str, name: str) -> None:
        self.name = name
        self.folder = home / "sweeps" / project.replace(":", "_") / name

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other threads and kernels from running this sweep, which would pay for it twice."""
        busy = ConflictError(
            f"The sweep {self.name} is already running on this machine.",
            hint="Wait for it, interrupt it, or give this one another name.",
        )
        with contextlib.ExitStack() as stack:
            with _lock:
                if self.folder in _in_use:
                    raise busy
                _in_use.add(self.folder)
            stack.callback(_in_use.discard, self.folder)
            file = LockFile(self.folder / "lock")
            if file.descriptor is None:
                raise TpukitError(
                    f"The results of {self.name} cannot be kept in {self.folder}.",
                    hint="Set TPUKIT_HOME to a folder that you can write.",
                )
            stack.callback(os.close, file.descriptor)
            if not file.set(0, locked=True):
                raise busy
            yield

    def load(self, key: str) -> dict[str, Any] | None:
        with contextlib.suppress(FileNotFoundError), open(self._path(key), "rb") as file:
            record = pickle.load(file)
            return {each: record[each] for each in ("result", "attempts", "seconds", "function")}
        return None

    def save(self, key: str, record: Mapping[str, Any]) -> None:
        """A crash or a full disk leaves no half of a result."""
        descriptor, part = tempfile.mkstemp(".part", dir=self.folder)
        try:
            with open(descriptor, "wb") as file:
                cloudpickle.dump(dict(record), file)
            os.replace(part, self._path(key))
        finally:
            Path(part).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.pickle"
