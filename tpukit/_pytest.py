"""A pytest plugin, which installing tpukit registers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tpukit.emulator import Emulator


@pytest.fixture
def tpu_emulator(monkeypatch: pytest.MonkeyPatch) -> Iterator[Emulator]:
    """The emulator, as the cloud of this test and of the processes that it starts."""
    from tpukit.emulator import Emulator

    with Emulator() as cloud:
        for name, value in cloud.environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TPUKIT_HOME", str(cloud.folder / "home"))
        yield cloud
        # They would try for ever to reach an emulator that has stopped.
        end_guards(cloud.folder / "home")


def end_guards(home: Path) -> None:
    """Kill every guard with that TPUKIT_HOME, also one that is not in its ledger yet."""
    import psutil

    from tpukit._lifecycle.guard import stop_replacing

    stop_replacing(home)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_guard = "tpukit._guard" in " ".join(process.cmdline())
            if is_guard and process.environ().get("TPUKIT_HOME") == str(home):
                process.kill()
