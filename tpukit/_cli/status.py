"""``tpukit status`` and ``extend``: one resource, and its deadline."""

from __future__ import annotations

from typing import Annotated

import typer

from tpukit._cli import completion
from tpukit._cli.options import Json, Kind, Project, Zone, session_for
from tpukit._cli.printing import print_json
from tpukit._cli.runs import AnyKind, TpuOrRun, print_status, run_named
from tpukit._model import labels
from tpukit._model.durations import format_moment
from tpukit.errors import ConflictError, NotFoundError

Name = Annotated[str, typer.Argument(help="The resource.", autocompletion=completion.names)]


def status(
    name: TpuOrRun,
    as_json: Json = False,
    zone: Zone = None,
    kind: AnyKind = None,
    project: Project = None,
) -> None:
    """Show one resource or run: its state, deadline and cost."""
    from tpukit._core.fleet import fleet_rows
    from tpukit._core.handle import card_data, resource_of
    from tpukit._render.resource_card import card_text

    try:
        if run := run_named(name, kind, project):
            print_status(run, project, as_json)
            return
        handle = session_for(project).attach(name, zone, kind or "tpu")
    except NotFoundError as error:
        if kind is None:
            error.hint = f"For a VM, add `--kind instance`. {error.hint or ''}".strip()
        raise
    protection, resource = handle.protection, resource_of(handle)
    if not as_json:
        typer.echo(card_text(card_data(resource)))
        return
    (row,) = fleet_rows(resource.backend, [resource.snapshot])
    endpoints = [
        {"worker": each.worker, "ip_address": each.ip_address, "external_ip": each.external_ip}
        for each in resource.snapshot.hosts
    ]
    marks = dict(resource.snapshot.labels)
    print_json(row | {"protection": protection, "endpoints": endpoints, "labels": marks})


def extend(
    name: Name,
    duration: Annotated[str, typer.Argument(help="How much longer, as in 2h.")],
    zone: Zone = None,
    kind: Kind = "tpu",
    project: Project = None,
) -> None:
    """Postpone a resource's deletion, and print its new deadline."""
    from tpukit._core.handle import resource_of

    handle = session_for(project).attach(name, zone, kind)
    if labels.RUN in resource_of(handle).snapshot.labels:
        raise ConflictError(
            f"{name} belongs to a launched run, whose deadline cannot be moved.",
            hint="When it has ended, launch it again from its checkpoint.",
        )
    handle.extend(duration)
    if handle.expires_at:
        typer.echo(format_moment(handle.expires_at))
