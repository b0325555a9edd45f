"""``tpukit plan``, ``apply`` and ``down -f``."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tpukit._cli.options import Project, backend_for, session_for
from tpukit._model.durations import parse_timeout
from tpukit._render.progress import say

Files = Annotated[
    list[Path],
    typer.Option("--filename", "-f", help="A manifest, a folder of them, or - for standard input."),
]
Replace = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="May be deleted and created again, if it cannot change."),
]


def plan(files: Files, replace: Replace = None, project: Project = None) -> None:
    """Show what applying manifests would do. Exits with 1 if that would be refused."""
    planned = session_for(project).manifests.plan(_sources(files), replace=replace or ())
    typer.echo(repr(planned))
    raise typer.Exit(int(any(step.action == "refused" for step in planned)))


def apply(
    files: Files,
    replace: Replace = None,
    timeout: Annotated[str | None, typer.Option(help="For each step, such as 30m.")] = None,
    project: Project = None,
) -> None:
    """Create, acquire and update what manifests describe."""
    from tpukit._manifests import applying
    from tpukit._manifests.planner import plan_apply

    seconds = parse_timeout(timeout)
    work = plan_apply(_sources(files), backend_for(project), replace or (), seconds)
    work.require_allowed()
    say(repr(work.plan))
    typer.echo(repr(applying.apply(work, seconds)))


def down_files(files: Sequence[Path], project: str | None, yes: bool, force: bool) -> None:
    """Delete what manifests describe. At a terminal it asks first, unless `yes`."""
    from tpukit._manifests import applying
    from tpukit._manifests.planner import plan_delete

    work = plan_delete(_sources(files), backend_for(project), force)
    work.require_allowed()
    typer.echo(repr(work.plan))
    if not (yes or work.plan.empty) and sys.stdin.isatty():
        typer.confirm("Delete these?", abort=True)
    applying.delete(work, force)


def _sources(files: Sequence[Path]) -> list[Path | bytes]:
    from tpukit._formats.reader import LARGEST_FILE

    return [sys.stdin.buffer.read(LARGEST_FILE + 1) if str(f) == "-" else f for f in files]
