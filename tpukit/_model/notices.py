"""Warnings that point at the user's line, however deep in tpukit they arise."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

from tpukit.errors import TpukitWarning


def warn(message: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("tpukit.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TpukitWarning, stacklevel=level)
