"""A pytest plugin, which installing tpukit registers."""

from __future__ import annotations

from collections.abc import Iterator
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
