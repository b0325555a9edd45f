"""Finding a resource by its name, to attach to it or to delete it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import cast

from tpukit._core import defaults, registry, supervisors
from tpukit._core.backend import Backend
from tpukit._core.fleet import gather, quick_survey
from tpukit._core.handle import Handle, handle_on
from tpukit._core.resource import resource_on
from tpukit._core.rivals import rival_rows
from tpukit._lifecycle.acquisition import Acquisition
from tpukit._lifecycle.ledger import Row
from tpukit._lifecycle.supervisor_leases import active_leases, cancel_supervisors
from tpukit._lifecycle.teardown import tear_down
from tpukit._model import labels, rules
from tpukit._model.snapshots import DEAD, Listing, Phase, Ref, Snapshot
from tpukit._overlap import Call, or_error, overlap
from tpukit._render.progress import say
from tpukit.errors import (
    ApiDisabledError,
    CloudError,
    ConflictError,
    NotFoundError,
    PermissionDeniedError,
    TeardownError,
    TpukitError,
)

_Lister = Callable[[], tuple[list[Snapshot], list[str]]]
_OVER = (*DEAD, Phase.DELETING)


def attach(backend: Backend, name: str, zone: str | None, kind: str) -> Handle:
    """The resource's handle. While its supervisor waits for a replacement, a stand-in for one."""
    try:
        return _attach(backend, name, zone, kind)
    except (NotFoundError, ConflictError):
        if zone or name not in [each.name for each in supervisors.waiting(backend, kind)]:
            raise
    stop = functools.partial(delete_named, backend, [name], None, kind, force=False)
    return cast(Handle, supervisors.WaitingSupervisor(name, stop))


def _attach(backend: Backend, name: str, zone: str | None, kind: str) -> Handle:
    defaults.require_running(backend)

    def has_it(listing: Listing) -> bool:
        return any(each.ref.name == name and each.phase not in _OVER for each in listing.snapshots)

    def lister() -> tuple[list[Snapshot], list[str]]:
        return gather(quick_survey(backend, registry.drivers(kind), has_it))

    context, found = backend.context, _find(backend, name, zone, kind, lister)
    staying = [each for each in found if not context.is_leaving(context.row_for(each))]
    if not staying:
        raise ConflictError(
            f"{found[0].ref} is about to be deleted: its `with` block or process has ended.",
            hint="Create it again. If it lingers, run `tpukit reap`.",
        )
    live = [each for each in staying if each.phase not in _OVER] or staying[:1]
    if len(live) == 1:
        resource = resource_on(backend, live[0])
        resource.on_attach()
        return handle_on(resource)
    require_one_race(backend, live)
    race = Acquisition(context, [], scoped=False, found=[(None, each) for each in live])
    resource = registry.kind(kind).resource.value(backend, race.tracker, acquisition=race)
    with backend.progress() as report:
        race.step(report)
    race.drive_in_background()
    return handle_on(resource)


def delete_named(
    backend: Backend,
    names: Sequence[str],
    zone: str | None,
    kind: str,
    *,
    force: bool,
    confirm: Callable[[Sequence[Snapshot]], None] | None = None,
) -> None:
    """Delete the named resources together. If one name is wrong, nothing is deleted.

    `confirm` sees them before anything changes, and raises to keep them.
    """
    leases = active_leases(backend.context) if registry.kind(kind).supervised else []
    distinct = list(dict.fromkeys(names))
    try:
        named, unanswered = _deletable(backend, distinct, zone, kind, leases, force=force)
    except TpukitError as error:
        if len(distinct) > 1:  # As with `rm`, the user may think that the others are gone.
            error.add_note("Nothing was deleted.")
        raise
    rows = [backend.context.row_for(each) for each in named]
    if confirm:
        confirm(named)
    # With a zone, the user may mean only the loser of a race, so the supervisor keeps running.
    supervised = [] if zone else [name for name in names if name in {o.name for o in leases}]
    cancel_supervisors(backend.context, rows, supervised)
    for name in supervised:
        say(f"The supervisor of {name} is told to stop, and to delete whatever it has asked for.")
    with rival_rows(backend, named if zone else []) as rivals, backend.progress() as report:
        notices = tear_down(backend.context, [*rows, *rivals], report)
    if notices:  # A script that calls this must not go on as if they were gone.
        raise TeardownError(" ".join(notices))
    if unanswered:
        raise unanswered[0]


def _deletable(
    backend: Backend,
    names: Sequence[str],
    zone: str | None,
    kind: str,
    leases: Sequence[Row],
    *,
    force: bool,
) -> tuple[list[Snapshot], list[CloudError]]:
    """The resources of those names, and the failed look-ups of names that a supervisor keeps.

    Raises if a name is wrong, or its resource may not be deleted.
    """
    named, unanswered = list[Snapshot](), list[CloudError]()
    lister = functools.cache(lambda: gather(backend.context.poller.survey(registry.drivers(kind))))

    @or_error
    def find(name: str) -> list[Snapshot]:
        return _find(backend, name, zone, kind, lister)

    # Only a zone is read by name. Other names share one listing, which the first of them makes.
    is_by_name = zone and not backend.context.drivers(registry.drivers(kind)[0]).nested
    answers = overlap(backend.clock, find, names) if is_by_name else map(find, names)
    for name, found in zip(names, answers, strict=True):
        processes = {lease.process for lease in leases if lease.name == name}
        try:
            if isinstance(found, TpukitError):
                raise found
        except NotFoundError as error:
            if processes and zone:
                error.hint = "A supervisor keeps a TPU of that name. Leave out the zone to stop it."
            if zone or not processes:
                raise
            continue
        except CloudError as error:
            # Stopping a supervisor needs only the ledger, but its TPU may be in the failed zone.
            if zone or not processes:
                raise
            error.hint = "Its supervisor gets no other TPU. Try again, to delete any that it has."
            unanswered.append(error)
            continue
        # A supervisor's requests in several zones count as one TPU.
        if not {backend.context.row_for(each).process for each in found} <= processes:
            require_one_race(backend, found)
        for snapshot in found:
            backend.require_own(snapshot, force)
            if refusal := backend.context.drivers(snapshot.ref.driver).why_undeletable(snapshot):
                raise refusal
        named += found
    return named, unanswered


def _find(
    backend: Backend, name: str, zone: str | None, kind: str, lister: _Lister
) -> list[Snapshot]:
    """Every resource of that name. Raises if there is none."""
    drivers, silent = registry.drivers(kind), list[str]()
    if backend.context.drivers(drivers[0]).nested:
        everything, silent = lister()
        found = [
            each
            for each in everything
            if name in (each.ref.name, each.ref.name.rpartition("/")[2])
            and zone in (None, each.ref.zone, *each.zones)
        ]
    elif zone is not None:
        one = look(backend, drivers, rules.zone(zone), rules.existing_name(name))
        found = [one] if one else []
    else:
        rules.existing_name(name)
        everything, silent = lister()
        found = [each for each in everything if each.ref.name == name]
        found = found or [each for each in everything if each.is_also_called(name)]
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
        f"There is no {kind} named {name!r} in {where}project {backend.project}.",
        hint="`tpukit ls` shows what exists.",
    )


def look(
    backend: Backend, drivers: Sequence[str], zone: str, name: str, *, is_likely_free: bool = False
) -> Snapshot | None:
    """The resource of that name in that zone. For a part, the whole that it belongs to.

    With `is_likely_free`, every driver will probably have to be asked, so all are asked at once.
    """
    poller, refusals = backend.context.poller, []
    reads: list[Callable[[], Snapshot | None]] = [
        functools.partial(poller.refresh, Ref(driver, zone, name)) for driver in drivers
    ]
    if is_likely_free:
        reads[1:] = [Call(backend.context.clock, read).begin().result for read in reads[1:]]
    for read in reads:
        try:
            found = read()
        except (ApiDisabledError, PermissionDeniedError) as error:
            refusals.append(error)
            continue
        if found is None or backend.context.was_deleted(found):
            continue
        whole = poller.refresh(found.part_of) if found.part_of else None
        if whole and whole.is_more_than(found):
            raise ConflictError(
                f"{name} is only part of {whole.ref}, which is used and deleted as one.",
                hint=f"Use the name {whole.ref.name!r}.",
            )
        return whole or found
    if len(refusals) == len(drivers):
        raise refusals[-1]
    return None


def require_one_race(backend: Backend, snapshots: Sequence[Snapshot]) -> None:
    """Raise if several resources have one name, unless they are the caller's own race."""
    races = {each.labels.get(labels.RACE) for each in snapshots}
    is_one_race = len(races) == 1 and None not in races
    if len(snapshots) > 1 and not (is_one_race and all(map(backend.owns, snapshots))):
        several = " and ".join(str(each.ref) for each in snapshots)
        same_name = len({each.ref.name for each in snapshots}) == 1
        hint = "Give one zone." if same_name else "Give one of these names in full."
        raise ConflictError(f"That name stands for {several}.", hint=hint)
