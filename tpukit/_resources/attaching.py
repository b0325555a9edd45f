"""Finding what exists by its name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tpukit._lifecycle.acquisition import Acquisition
from tpukit._lifecycle.tracker import Tracker
from tpukit._model import labels, rules
from tpukit._model.snapshots import DEAD, Phase, Ref, Snapshot, TpuSnapshot
from tpukit._resources import families
from tpukit._resources.backend import Backend
from tpukit._resources.fleet import gather
from tpukit.errors import (
    ApiDisabledError,
    CloudError,
    ConflictError,
    NotFoundError,
    PermissionDeniedError,
)

if TYPE_CHECKING:
    from tpukit._resources.handle import Handle
    from tpukit._resources.session import Session


def attach(session: Session, name: str, zone: str | None, family: str) -> Handle:
    backend = session._backend
    context, found = backend.context, find(session, name, zone, family)
    staying = [each for each in found if not context.is_leaving(context.row_for(each))]
    if not staying:
        raise ConflictError(
            f"{found[0].ref} is about to be deleted: its `with` block or process has ended.",
            hint="Create it again. If it lingers, run `tpukit reap`.",
        )
    live = [each for each in staying if each.phase not in (*DEAD, Phase.DELETING)] or staying[:1]
    if len(live) == 1:
        handle = handle_on(session, live[0])
        handle._note_arrival()
        return handle
    require_one_race(backend, live)
    race = Acquisition(context, [], scoped=False, found=[(None, each) for each in live])
    handle = families.family(family).handle_class(session, race.tracker, acquisition=race)
    with session._progress() as report:
        race.step(report)
    race.drive_in_background()
    return handle


def handle_on(session: Session, snapshot: Snapshot) -> Handle:
    context = session._backend.context
    handle_class = families.family(context.kinds(snapshot.ref.kind).family).handle_class
    return handle_class(session, Tracker(context.poller, context.clock, snapshot))


def find(session: Session, name: str, zone: str | None, family: str) -> list[Snapshot]:
    """Everything of that name, of which there is at least one."""
    kinds, name = families.family(family).kinds, rules.existing_name(name)
    zone = None if zone is None else rules.zone(zone)
    backend, silent = session._backend, list[str]()
    if zone:
        found = list(filter(None, [look(backend, kinds, zone, name)]))
    else:
        everything, silent = gather(backend.context.poller.survey(kinds))
        found = [each for each in everything if each.ref.name == name]
        # A request made with gcloud can name its node otherwise.
        found = found or [
            s for s in everything if isinstance(s, TpuSnapshot) and s.nodes == (name,)
        ]
    if found:
        return found
    if silent:
        raise CloudError(
            f"{name} was not found, but {', '.join(silent)} did not answer.",
            hint="Give its zone, or try again.",
            transient=True,
        )
    where = f"{zone} of " if zone else ""
    raise NotFoundError(
        f"There is no {family} named {name!r} in {where}project {session.project}.",
        hint="`tpukit ls` shows what exists.",
    )


def look(backend: Backend, kinds: Sequence[str], zone: str, name: str) -> Snapshot | None:
    """Whatever holds that name in that zone."""
    poller, closed = backend.context.poller, []
    for kind in kinds:
        try:
            found = poller.refresh(Ref(kind, zone, name))
        except (ApiDisabledError, PermissionDeniedError) as error:
            closed.append(error)
            continue
        if found:
            return (found.part_of and poller.refresh(found.part_of)) or found
    if len(closed) == len(kinds):
        raise closed[-1]
    return None


def require_one_race(backend: Backend, snapshots: Sequence[Snapshot]) -> None:
    """Namesakes are one resource only if they are the caller's own entries in one race."""
    races = {each.labels.get(labels.RACE) for each in snapshots}
    if len(snapshots) > 1 and (
        len(races) > 1 or None in races or not all(map(backend.owns, snapshots))
    ):
        zones = " and ".join(each.ref.zone for each in snapshots)
        raise ConflictError(f"{snapshots[0].ref.name} exists in {zones}.", hint="Give one zone.")
