"""The ``tpukit`` command: thin layers over the public functions."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated

import typer

import tpukit
from tpukit._cli import (
    completion,
    demo,
    history,
    hosts,
    inventory,
    jobs,
    launch,
    manifests,
    runs,
    ssh,
    status,
    top,
    zones,
)
from tpukit._cli.conventions import Command, fill_closed_streams, say_notes
from tpukit._render.progress import say
from tpukit.errors import TpukitError, TpukitWarning

app = typer.Typer(
    help="Get, use and release Google Cloud TPUs.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for _command in (
    demo.demo,
    launch.run,
    launch.up,
    inventory.ls,
    status.status,
    top.top,
    hosts.execute,
    hosts.cp,
    ssh.ssh,
    runs.runs,
    jobs.jobs,
    jobs.logs,
    jobs.cancel,
    status.extend,
    inventory.down,
    inventory.reap,
    history.history,
    inventory.doctor,
    zones.zones,
    manifests.plan,
    manifests.apply,
    demo.emulator,
):
    app.command("exec" if _command is hosts.execute else None, cls=Command)(_command)
app.command(hidden=True)(ssh.iap_tunnel)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"tpukit {tpukit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """The flags that come before a command."""


def main() -> None:
    """Run the command. tpukit's own errors and warnings are shown without a traceback."""
    fill_closed_streams()
    if completion.is_asked():
        completion.answer(app)
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: object) -> None:
        if issubclass(category, TpukitWarning):
            say(f"warning: {message}")
        else:
            show_other(message, category, *rest)  # type: ignore[arg-type]

    warnings.showwarning = show  # type: ignore[assignment]
    try:
        app()
    except TpukitError as error:
        say(f"{type(error).__name__}: {error}")
        say_notes(error)
        sys.exit(1)
