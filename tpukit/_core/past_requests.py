"""Reads the history's file alone, which a create can do without loading `history()`."""

from __future__ import annotations

import contextlib

from tpukit._cloud.target import GOOGLE
from tpukit._core.backend import Backend
from tpukit._lifecycle.history_file import HistoryFile
from tpukit._model.lives import Life
from tpukit.errors import LedgerError


def history_file(backend: Backend) -> HistoryFile:
    """It needs no login if the project is known."""
    project = backend.known_project or backend.project
    return HistoryFile(backend.home, backend.target.endpoint or GOOGLE, project)


def past_requests(backend: Backend, accelerator_type: str, since: float = 0) -> list[Life]:
    """The requests for a type, with no call to Google. Empty if the history cannot be read."""
    with contextlib.suppress(LedgerError):
        return history_file(backend).lives_of(accelerator_type, since)
    return []
