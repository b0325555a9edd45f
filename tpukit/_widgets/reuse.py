"""Keeps a cell that is run again and again from piling up widgets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

from tpukit._locks import new_lock
from tpukit._render.ipython import running_shell


class _Closable(Protocol):
    def close(self) -> None: ...


P = TypeVar("P", bound=_Closable)

_lock = new_lock()
# Each open panel, with the cells that asked for it and the run in which each last did.
_open: dict[_Closable, dict[str | None, str | None]] = {}


def reused(kind: type[P], fits: Callable[[P], bool], make: Callable[[], P]) -> P:
    """The open panel that fits, or a new one. Closes those that only this cell's last run had."""
    cell, run = _running_cell()
    with _lock:
        found = (each for each in _open if isinstance(each, kind) and fits(each))
        panel = next(found, None) or make()
        _open.setdefault(panel, {})[cell] = run
        for other, cells in list(_open.items()):
            if cell and isinstance(other, kind) and cells.get(cell, run) != run:
                del cells[cell]
                if not cells:
                    other.close()
    return panel


def forget(panel: _Closable) -> None:
    with _lock:
        _open.pop(panel, None)


def _running_cell() -> tuple[str | None, str | None]:
    request = getattr(running_shell(), "parent_header", None) or {}
    metadata = request.get("metadata") or {}
    cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return cell, request.get("msg_id")
