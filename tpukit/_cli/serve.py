"""``tpukit emulator``."""

from __future__ import annotations

import contextlib
import shlex
import signal
import time
from typing import Annotated

import typer

import tpukit
from tpukit._render.progress import say


def emulator(
    port: Annotated[int, typer.Option(help="The loopback port; by default a free one.")] = 0,
    project: Annotated[str, typer.Option(help="The project to point at.")] = "emulated-project",
) -> None:
    """Print the lines that point tpukit and gcloud at an emulator, and serve until stopped."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tpukit.emulator.Emulator(project=project, port=port) as cloud,
    ):
        variables = cloud.environment().items()
        typer.echo("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables))
        say("Paste these lines into another shell. Ctrl-C stops the emulator.")
        while True:
            time.sleep(3600)
