"""Reads a spec's disks before a create. A queued request would fail over them only hours later."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tpukit._core.backend import Backend
from tpukit._model.descriptions import Description
from tpukit._model.fields import Json
from tpukit._model.mounts import require_apart, require_outputs_apart
from tpukit._overlap import deadline, prompt_answers
from tpukit._render.progress import say
from tpukit.errors import InvalidSpecError, NotFoundError, TpukitError

# How long several zones have to answer: in all, and after the last one that did.
_READ_SECONDS = 5
_STRAGGLER_SECONDS = 1
# How the names of the disk types start that each generation takes. Google recommends pd-balanced
# among the Persistent Disks, and does not say that the others are refused.
_PERSISTENT, _HYPERDISKS = ("pd-",), ("hyperdisk-balanced", "hyperdisk-ml")
_TYPES = {
    **dict.fromkeys(("v2", "v3", "v4"), _PERSISTENT),
    **dict.fromkeys(("v5e", "v5p"), (*_PERSISTENT, "hyperdisk-ml")),
    **dict.fromkeys(("v6e", "tpu7x"), _HYPERDISKS),
}
_COPY = "Copy the data to a new disk through a snapshot."


def usable_zones(
    backend: Backend, choice: Description, zones: Sequence[str], *, ask_google: bool
) -> list[str]:
    """The zones in which every disk can be attached. Raises if there is none.

    Where a disk cannot be read, Google decides.
    """
    _require_mounts_apart(choice)
    if not choice.attached_disks:
        return list(zones)

    def problem_in(zone: str, *, may_read: bool) -> TpukitError | None:
        try:
            for source, read_only in choice.attached_disks:
                _check_zone(source, zone)
                if may_read and (disk := _read(backend, choice, source, zone)):
                    _check_type(choice, disk)
                    _check_mode(choice, disk, read_only)
        except (InvalidSpecError, NotFoundError) as error:
            return error
        return None

    found = {zone: problem_in(zone, may_read=False) for zone in zones}
    if ask_google:
        unknown, read = [z for z in zones if not found[z]], partial(problem_in, may_read=True)
        with deadline(backend.clock, _READ_SECONDS if len(unknown) > 1 else None):
            found |= prompt_answers(backend.clock, read, unknown, _STRAGGLER_SECONDS)
    problems = {zone: problem for zone, problem in found.items() if problem}
    if len(problems) == len(zones):
        # A disk that exists and does not fit says more than the zones that lack it.
        cause = min(problems.values(), key=lambda each: isinstance(each, NotFoundError))
        others = f" It cannot be attached in any of {', '.join(zones)}." if len(zones) > 1 else ""
        raise InvalidSpecError(cause.message + others, hint=cause.hint)
    if problems and ask_google and (choice.zones or backend.profile.zones):
        first = next(iter(problems.values())).message
        say(f"Left out, since a disk cannot be attached there: {', '.join(problems)}. {first}")
    return [zone for zone in zones if zone not in problems]


def _require_mounts_apart(choice: Description) -> None:
    software = choice.software
    disks = [(f"Disk {each.name}", each.folder) for each in software.disk_mounts]
    workdir = software.workdir.name if software.workdir else ""
    # The hosts get only one of the buckets, so those may share a folder.
    for bucket in [[(str(e.url), e.mount)] for e in software.buckets if e.mount] or [[]]:
        require_apart(disks + bucket, workdir)
        if bucket and software.outputs:
            require_outputs_apart(software.outputs.folder(workdir), *bucket[0])


def _check_zone(source: str, zone: str) -> None:
    *_, scope, home, _, name = ["", "", "", *source.split("/")]
    if scope == "zones" and home != zone:
        raise NotFoundError(
            f"Disk {name} is in {home}, so it cannot be attached in {zone}.",
            hint=f"Use zones({home!r}), or copy the disk through a snapshot.",
        )


def _read(backend: Backend, choice: Description, source: str, zone: str) -> Json | None:
    from tpukit._cloud.project import compute_resource  # Slow to import.

    name = source.rpartition("/")[2]
    _, has_project, rest = source.partition("projects/")
    path = f"projects/{rest}" if has_project else f"projects/{backend.project}/{source}"
    if name == source:
        path = f"projects/{backend.project}/zones/{zone}/disks/{name}"
    try:
        return compute_resource(backend.connection, path, retry=False)
    except NotFoundError:
        if all(each.name != name for each in choice.software.disk_mounts):
            return None
        raise NotFoundError(
            f"There is no disk {name} in {zone}.",
            hint="`gcloud compute disks list` shows each disk's zone. Name that in zones().",
        ) from None
    except TpukitError:
        return None


def _check_type(choice: Description, disk: Json) -> None:
    generation, kind = choice.chips[0].generation if choice.chips else None, _type_of(disk)
    if kind and generation and not kind.startswith(taken := _TYPES.get(generation.name, ("",))):
        names = " or ".join("pd-balanced" if each == "pd-" else each for each in taken)
        raise InvalidSpecError(
            f"Disk {disk['name']} is {kind}, which {generation.name} cannot use.",
            hint=f"It takes {names}. {_COPY}",
        )


def _check_mode(choice: Description, disk: Json, read_only: bool) -> None:
    name, kind, access = disk["name"], _type_of(disk), disk.get("accessMode")
    hosts = (choice.chips[0].hosts or 1) * choice.chips[1] if choice.chips else 1
    if access == "READ_ONLY_MANY" and not read_only:
        message = f"Disk {name} has the access mode READ_ONLY_MANY, so nobody can write to it."
        raise InvalidSpecError(message, hint="Give disk() read_only=True.")
    if hosts == 1 or not kind.startswith("hyperdisk") or access in (None, "READ_ONLY_MANY"):
        return
    update = f"gcloud compute disks update {name} --access-mode=READ_ONLY_MANY"
    raise InvalidSpecError(
        f"Disk {name} is {kind} in the mode {access}, so {hosts} hosts cannot read it at once.",
        hint=f"Fill it, detach it, and run: {update} --zone={_last(disk.get('zone'))}"
        if kind == "hyperdisk-ml"
        else f"Among Hyperdisks, only hyperdisk-ml can be shared that way. {_COPY}",
    )


def _type_of(disk: Json) -> str:
    return _last(disk.get("type"))


def _last(link: str | None) -> str:
    return (link or "").rpartition("/")[2]
