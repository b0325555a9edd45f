"""From paths, text or specs to targets: the resources that manifests name, in working order."""

from __future__ import annotations

import fnmatch
import functools
import graphlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tpukit._catalog.zones import is_pattern
from tpukit._core import attaching, defaults, registry
from tpukit._core.backend import Backend
from tpukit._core.exporting import export_format, rules_of
from tpukit._core.fleet import list_all
from tpukit._core.resource import Resource, resource_on
from tpukit._core.spec import Spec, backend_of, description_of, with_default_backend
from tpukit._formats import loading
from tpukit._formats.format import Format
from tpukit._formats.reader import LARGEST_FILE
from tpukit._model.descriptions import Description
from tpukit._model.snapshots import Ref, Snapshot
from tpukit._overlap import overlap
from tpukit.errors import ManifestError

AnySpec: TypeAlias = Spec[Any, Any]
_Source: TypeAlias = str | bytes | os.PathLike[str] | AnySpec
Sources: TypeAlias = _Source | Iterable[_Source]

_SUFFIXES = (".yaml", ".yml", ".json")


@functools.cache
def formats() -> Mapping[str, Format]:
    """Every format that can be loaded, by its manifests' ``kind``."""
    found = [form.value() for kind in registry.kinds().values() for form in kind.formats]
    return {form.kind: form for form in found}


def specs_in(sources: Sources, backend: Backend | None) -> tuple[list[AnySpec], list[str]]:
    """The specs, and notices of what was skipped. A reference can point into another file."""
    single = isinstance(sources, str | bytes | Mapping) or not isinstance(sources, Iterable)
    given: list[Any] = [sources] if single else list(sources)  # type: ignore[arg-type]

    files = [file for each in given if not isinstance(each, Spec) for file in _files(each)]
    loaded, notices = loading.load(
        files, lambda: (backend or defaults.current()).project, formats()
    )
    specs = [registry.kind(each.kind).spec.value(each, backend) for each in loaded]
    specs += [with_default_backend(each, backend) for each in given if isinstance(each, Spec)]
    return specs, notices


def _files(source: object) -> Iterator[loading.Source]:
    if isinstance(source, bytes) or (isinstance(source, str) and _is_text(source)):
        yield loading.Source("<text>", source)
        return
    if not isinstance(source, str | os.PathLike):
        raise ManifestError(
            f"Give a path, a manifest's text or specs, not {type(source).__name__}."
        )
    path = Path(os.path.expanduser(source))  # Path.expanduser raises for an unknown user.
    try:
        if not path.is_dir():
            yield _read(path, lenient=False)
            return
        inside = sorted(p for p in path.iterdir() if p.suffix.lower() in _SUFFIXES and p.is_file())
        if not (visible := [each for each in inside if not each.name.startswith(".")]):
            raise ManifestError(f"{path} holds no {', '.join(_SUFFIXES)} file.")
        yield from (_read(each, lenient=True) for each in visible)
    except OSError as error:
        raise ManifestError(f"{error.filename or path} cannot be read: {error.strerror}.") from None


def _is_text(source: str) -> bool:
    """Empty text counts as text, so that it is never taken for the current folder."""
    if not source.strip() or "\n" in source or "\0" in source:
        return True
    return (source.lstrip("\ufeff ")[:1] in "{[" or ": " in source) and not os.path.exists(source)


def _read(path: Path, *, lenient: bool) -> loading.Source:
    with path.open("rb") as file:
        return loading.Source(str(path), file.read(LARGEST_FILE + 1), lenient)


@dataclass(frozen=True, eq=False)
class ManifestTarget:
    """A named spec, with the backend of its project."""

    spec: AnySpec
    backend: Backend

    @property
    def description(self) -> Description:
        return description_of(self.spec)  # type: ignore[no-any-return]

    @property
    def form(self) -> Format:
        """The format that it was loaded from, or else the one that it is exported in."""
        description = self.description
        return formats().get(description.origin.kind) or export_format(description.kind)

    @property
    def name(self) -> str:
        return self.description.name or ""

    @property
    def kind(self) -> str:
        return self.form.kind

    @property
    def places(self) -> Sequence[str]:
        """The zones or region in which to look for the resource. Empty if any is a pattern."""
        description = self.description
        if description.place:
            return [description.place]
        named = [zone for zone in description.zones if not is_pattern(zone)]
        return named if len(named) == len(description.zones) else []

    def ref(self, place: str) -> Ref:
        return self.description.ref(place, self.name)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def find(self) -> list[Snapshot]:
        """The live resource, if any. There are several only while it races in several zones."""
        backend, drivers = self.backend, registry.drivers(self.description.kind)
        if self.places:
            refs = map(self.ref, self.places)
            found = overlap(
                backend.clock, lambda ref: attaching.look(backend, drivers, *ref[1:]), refs
            )
        else:
            found = [each for each in list_all(backend, drivers) if self.may_be(each)]
        present = [each for each in found if each]
        attaching.require_one_race(backend, present)
        return present

    def resource_on(self, snapshot: Snapshot) -> Resource:
        return resource_on(self.backend, snapshot, self.description)

    def may_be(self, snapshot: Snapshot) -> bool:
        zones = self.places or self.description.zones or ("*",)
        here = any(fnmatch.fnmatchcase(snapshot.ref.zone, each) for each in zones)
        return here and snapshot.ref.name == self.ref(snapshot.ref.zone).name


def in_order(specs: Sequence[AnySpec]) -> list[ManifestTarget]:
    """Each target comes after those that it depends on. Otherwise the order stays as given."""
    targets = [_target(spec) for spec in specs]
    _require_distinct(targets)
    index: defaultdict[tuple[str, str], list[ManifestTarget]] = defaultdict(list)
    for target in targets:
        index[target.kind.rpartition(":")[2], target.description.origin.name].append(target)
        index[target.description.kind, target.name].append(target)
    sorter = graphlib.TopologicalSorter(dict.fromkeys(targets, ()))
    for target in targets:
        needs = [*target.description.origin.after, *target.description.depends_on]
        sorter.add(target, *(other for need in needs for other in index.get(need, ())))
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        circle = " -> ".join(map(str, error.args[1]))
        raise ManifestError(f"These depend on each other: {circle}.") from None


def _target(spec: AnySpec) -> ManifestTarget:
    """The name must be fixed, so that a second apply finds the resource of the first."""
    backend, given = backend_of(spec), description_of(spec)
    description = rules_of(given.kind).pinned(backend, given)
    if not description.name:
        where = f"{description.origin.place}: " if description.origin.place else ""
        raise ManifestError(
            f"{where}{description.title} has no name, so a later apply could not find it.",
            hint="Give it metadata.name, or name() on the spec.",
        )
    return ManifestTarget(type(spec)(description, backend), backend)


def _require_distinct(targets: Sequence[ManifestTarget]) -> None:
    seen: dict[tuple[str, ...], ManifestTarget] = {}
    for target in targets:
        for place in target.places or ["*"]:
            key = (target.backend.project, target.description.kind, *target.ref(place)[1:])
            if (first := seen.setdefault(key, target)) is not target:
                where = filter(None, (each.description.origin.place for each in (first, target)))
                raise ManifestError(
                    f"{target} is described twice: {' and '.join(where) or 'by two specs'}.",
                    hint="Keep one, or apply them one after the other.",
                )
