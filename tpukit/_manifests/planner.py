"""Working out what applying or deleting manifests would do. It only reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tpukit._core import buckets, planning, registry
from tpukit._core.backend import Backend
from tpukit._core.exporting import rules_for
from tpukit._core.fleet import gather
from tpukit._core.resource import Resource
from tpukit._lifecycle.timeout import Timeout
from tpukit._locks import new_lock
from tpukit._manifests.results import Plan, Step
from tpukit._manifests.targets import ManifestTarget, Sources, in_order, specs_in
from tpukit._model import labels
from tpukit._model.changes import Change
from tpukit._model.descriptions import Description
from tpukit._model.durations import format_duration
from tpukit._model.snapshots import DEAD, Phase, Snapshot
from tpukit._overlap import OutOfTimeError, overlap, seconds_left
from tpukit.errors import ConflictError, ManifestError

T = TypeVar("T")
_Unclaimed = Callable[[Backend, str], Sequence[Snapshot]]


@dataclass(frozen=True)
class Task:
    """A step of a plan, with what is needed to carry it out."""

    step: Step
    target: ManifestTarget
    resource: Resource | None


@dataclass(frozen=True)
class Work:
    tasks: Sequence[Task]
    notices: Sequence[str]

    @property
    def plan(self) -> Plan:
        """The part that users see."""
        return Plan((each.step for each in self.tasks), self.notices)

    def require_allowed(self) -> None:
        if refused := [str(step) for step in self.plan if step.action == "refused"]:
            raise ConflictError("\n".join(["Nothing was changed, because of:", *refused]))


def plan_apply(
    source: Sources,
    backend: Backend | None,
    replace: bool | str | Collection[str],
    timeout: float | None = None,
) -> Work:
    specs, notices = specs_in(source, backend)
    targets = in_order(specs)
    named = _names_to_replace(replace, targets)

    listing = new_lock()

    def unclaimed(backend: Backend, kind: str) -> Sequence[Snapshot]:
        with listing:
            return list_unclaimed(backend, kind)

    @functools.cache
    def list_unclaimed(backend: Backend, kind: str) -> Sequence[Snapshot]:
        """The caller's own resources, except those of another manifest or of a `with` block."""
        listed, _ = gather(backend.context.poller.survey(registry.drivers(kind)))
        peers = [each for each in targets if each.backend.project == backend.project]
        claimed = {(ref.zone, ref.name) for each in peers for ref in map(each.ref, each.places)}
        own = [each for each in listed if backend.owns(each) and labels.PROCESS not in each.labels]
        return [each for each in own if each.ref[1:] not in claimed]

    def task(target: ManifestTarget) -> Task:
        return _apply_task(target, target.name in named, unclaimed)

    if not targets:
        return Work([], notices)
    with Timeout(targets[0].backend.clock, timeout).over("The plan"):
        tasks = _for_each(task, targets)
        if not seconds_left():  # A read that was cut short may have hidden a resource.
            raise OutOfTimeError("Nothing was changed.")
    return Work(tasks, notices)


def plan_delete(source: Sources, backend: Backend | None, force: bool) -> Work:
    specs, notices = specs_in(source, backend)
    tasks, targets = [], in_order(specs)[::-1]
    for target, found in zip(targets, _for_each(ManifestTarget.find, targets), strict=True):
        resources = [target.resource_on(each) for each in found]
        abandon = target.description.origin.abandon
        if not resources:
            tasks.append(_task("absent", target, None))
        for resource in resources:
            obstacles = [] if abandon else _delete_obstacles(resource, force)
            action = "abandon" if abandon else "refused" if obstacles else "delete"
            is_foreign = action == "delete" and not resource.is_own
            notes = ["You did not create it with tpukit."] if is_foreign else obstacles
            tasks.append(_task(action, target, resource, (), notes))
    return Work(tasks, notices)


def _for_each(work: Callable[[ManifestTarget], T], targets: Sequence[ManifestTarget]) -> list[T]:
    for target in targets:  # Logins and imports come first, and in one thread.
        for driver in registry.drivers(target.description.kind):
            target.backend.context.drivers(driver)
    return overlap(targets[0].backend.clock, work, targets) if targets else []


def changes_of(resource: Resource, wanted: Description) -> list[Change]:
    """Only what the manifest states is compared, so nothing that Google fills in is a change."""
    snapshot, rules = resource.snapshot, rules_for(resource)
    if snapshot.phase in DEAD:
        return [Change("state", snapshot.state, "READY", in_place=False)]
    found = rules.changes(wanted)
    found += [Change(f"labels.{key}", old) for key, old in rules.dropped_labels(wanted).items()]
    if wanted.ttl and not snapshot.ttl:
        found.append(Change("ttl", "none", format_duration(wanted.ttl), in_place=False))
    if wanted.idle_timeout and not snapshot.idle_timeout:
        timeout = format_duration(wanted.idle_timeout)
        found.append(Change("idleTimeout", "none", timeout, in_place=False))
    return [change for change in found if change.path not in wanted.origin.unset]


def _unmanaged_notes(
    resource: Resource, wanted: Description, changes: Sequence[Change]
) -> Iterator[str]:
    rules = rules_for(resource)
    unmanaged = rules.unmanaged(wanted)
    yield from unmanaged.notes
    replaced = {
        what
        for path, what in rules.sent_whole.items()
        if any(change.path.startswith(path) for change in changes)
    }
    for what, names in unmanaged.kept.items():
        if names and what not in replaced:
            yield f"It keeps {what} that the manifest does not have: {', '.join(sorted(names))}."


def _names_to_replace(
    replace: bool | str | Collection[str], targets: Sequence[ManifestTarget]
) -> set[str]:
    known = {target.name for target in targets}
    if isinstance(replace, bool):
        return known if replace else set()
    if not isinstance(replace, Iterable):
        raise ManifestError(f"replace takes names, True or False, not {replace!r}.")
    names = {replace} if isinstance(replace, str) else set(replace)
    if unknown := sorted(map(repr, names - known)):
        listed = ", ".join(unknown)
        raise ManifestError(f"replace names {listed}, which no manifest here describes.")
    return names


def _first_zone(backend: Backend, wanted: Description) -> str:
    """Where a create would ask first. Raises if it would refuse the spec."""
    choices = planning.choose(backend, wanted, ask_google=True)
    return buckets.first_near(planning.plan(backend, choices, {})).ref.zone


def _apply_task(target: ManifestTarget, may_replace: bool, unclaimed: _Unclaimed) -> Task:
    backend, wanted, found = target.backend, target.description, target.find()
    notes, moved = list(wanted.origin.notes), list[Change]()
    # The same name in another zone means that the zone was edited. Not so for a nested resource.
    if not (found or wanted.nested):
        others = unclaimed(backend, wanted.kind)
        found = [s for s in others if s.ref.name == target.name and not _is_finished(target, s)][:1]
        moved = [Change("zone", s.ref.zone, ", ".join(wanted.zones), in_place=False) for s in found]
    if len(found) != 1 or _is_finished(target, found[0]):
        zone = _first_zone(backend, wanted)
        for each in found:
            ending = ", and is deleted to make way." if _is_finished(target, each) else "."
            notes.append(f"{each.ref} is {each.state}{ending}")
        finished = target.resource_on(found[0]) if len(found) == 1 else None
        return _task("create", target, finished, (), notes, zone)
    resource = target.resource_on(found[0])
    implied = rules_for(resource).with_implicit_changes(wanted)
    changes = moved + changes_of(resource, implied)
    if all(change.in_place for change in changes):
        notes += _unmanaged_notes(resource, implied, changes)
        return _in_place_task(target, resource, changes, notes)
    _first_zone(backend, wanted)  # Check the new spec before any delete.
    obstacles = _delete_obstacles(resource, force=False)
    if wanted.origin.abandon:
        obstacles.append("Its deletion policy is abandon, so it is never deleted to be replaced.")
    if not (may_replace or obstacles):
        obstacles.append(
            f"Replacing it deletes it, with its data. Allow that with replace=[{target.name!r}] "
            f"(--replace {target.name})."
        )
    action = "refused" if obstacles else "replace"
    return _task(action, target, resource, changes, notes + obstacles)


def _in_place_task(
    target: ManifestTarget, resource: Resource, changes: list[Change], notes: list[str]
) -> Task:
    wanted, snapshot, backend = target.description, resource.snapshot, resource.backend
    if snapshot.phase is not Phase.STOPPED and any(each.needs_stop for each in changes):
        if not (wanted.origin.allow_stopping or wanted.wants_stopped):
            why = "It must stop for this. Allow that with the allow-stopping-for-update annotation."
            return _task("refused", target, resource, changes, [*notes, why])
        notes.append("It is stopped for this.")
    ledger = backend.context.ledger
    if (owner := backend.owner_of(snapshot)) and not resource.is_own:
        notes.append(f"It belongs to {owner}.")
    if backend.owns(snapshot) or ledger.find(snapshot.ref, snapshot.uid, snapshot.google_id):
        return _task("update" if changes else "unchanged", target, resource, changes, notes)
    return _task("acquire", target, resource, changes, notes)


def _is_finished(target: ManifestTarget, snapshot: Snapshot) -> bool:
    """Whether `create` would delete the resource by itself, and is allowed to."""
    backend, context = target.backend, target.backend.context
    expired = snapshot.expires is not None and snapshot.expires <= context.clock.now()
    dead = snapshot.phase in DEAD and not target.description.origin.abandon
    over = dead or expired or context.is_leaving(context.row_for(snapshot))
    return snapshot.phase is Phase.DELETING or (over and backend.owns(snapshot))


def _delete_obstacles(resource: Resource, force: bool) -> list[str]:
    """The reasons why the resource may not be deleted."""
    try:
        resource.backend.require_own(resource.snapshot, force)
    except ConflictError as error:
        return [f"{error.message} Only a delete with force removes it."]
    refusal = resource.driver.why_undeletable(resource.snapshot)
    return [f"{refusal.message} {refusal.hint}"] if refusal else []


def _task(
    action: str,
    target: ManifestTarget,
    resource: Resource | None,
    changes: Sequence[Change] = (),
    notes: Sequence[str] = (),
    zone: str | None = None,
) -> Task:
    form, lines = target.form, []
    for change in changes:
        hidden = change.old is None and change.new is None
        values = "differs" if hidden else f"{change.old!r} -> {change.new!r}"
        immutable = "" if change.in_place else " (cannot change in place)"
        lines.append(f"{form.field_of(change.path)}: {values}{immutable}")
    place = resource.snapshot.ref.zone if resource else next(iter(target.places), "any zone")
    project, zone = target.backend.project, zone or place
    step = Step(action, target.kind, target.name, project, zone, tuple(lines), tuple(notes))
    return Task(step, target, resource)
