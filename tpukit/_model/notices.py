"""Warnings that point at the user's line, however deep in tpukit they arise."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from threading import Thread, current_thread

from tpukit.errors import TpukitWarning

listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)
"""While set, this function receives every warning and notice, so that a widget can show them."""

postponed: ContextVar[tuple[Thread, list[str]] | None] = ContextVar("postponed", default=None)
"""That thread's warnings are kept in the list, for the thread in which the user's line runs."""


def warn(message: str) -> None:
    if listen := listener.get():
        listen(message)
        return
    if (kept := postponed.get()) and kept[0] is current_thread():
        kept[1].append(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("tpukit.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TpukitWarning, stacklevel=level)
