"""Receives a call's large arguments into a file, which the kernel reads and removes."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from . import spread


def receive(tag: str) -> bool:
    """False if the file cannot be written. The next host still gets the arguments."""
    folder = Path.home() / ".tpukit" / "engine"
    draft = folder / f"arguments-{tag}-{os.getpid()}"
    with spread.receiving() as stream:
        try:
            # An interrupted call may have left one. A caller that misses its file sends it again.
            for earlier in folder.glob("arguments-*"):
                earlier.unlink(missing_ok=True)
            with open(draft, "wb") as file:
                shutil.copyfileobj(stream, file, 1 << 20)
            draft.replace(folder / f"arguments-{tag}")
        except OSError:
            return False
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    return True
