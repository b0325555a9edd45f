"""What Compute Engine remembers, and how it spells links and times."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpukit._emulator.compute import errors
from tpukit._emulator.ids import new_id
from tpukit._emulator.rest import Request
from tpukit._emulator.status import Json
from tpukit._emulator.times import pacific
from tpukit._emulator.world import World

LINKS = "https://www.googleapis.com/compute/v1/"
PROJECT = "/compute/{version=v1|beta}/projects/{project}"
ZONAL = PROJECT + "/{scope=zones/[^/]+}"
REGIONAL = PROJECT + "/{scope=regions/[^/]+}"
ANYWHERE = PROJECT + "/{scope=zones/[^/]+|regions/[^/]+|global}"
NAME = re.compile(r"[a-z](?:[-a-z0-9]{0,61}[a-z0-9])?")
_REFERENCE = re.compile(
    r"(?:(?:https?://.+/|/)?projects/([^/]+)/)?(global|(?:zones|regions)/[^/]+)/(\w+)/([^/]+)"
)
_USERS_TEXT = {"metadata", "description", "labels"}
_ONLY_IN_BETA = {"maintenanceInterval"}


class Path(NamedTuple):
    """A resource's full name. `scope` is ``zones/Z``, ``regions/R`` or ``global``."""

    project: str
    scope: str
    collection: str
    name: str

    def __str__(self) -> str:
        return f"projects/{self.project}/{self.scope}/{self.collection}/{self.name}"

    @classmethod
    def of(cls, request: Request, name: str | None = None) -> Path:
        name = request["name"] if name is None else name
        return cls(request["project"], request["scope"], request["collection"], name)

    @classmethod
    def parse(cls, reference: str, project: str, collection: str, where: str) -> Path:
        """Read a URL, whole or partial. A bare name is refused."""
        match = _REFERENCE.fullmatch(reference)
        if not match or match[3] != collection:
            raise errors.bad_field(where, reference, "The URL is malformed.")
        return cls(match[1] or project, match[2], collection, match[4])

    @property
    def link(self) -> str:
        return LINKS + str(self)

    @property
    def place(self) -> str:
        """The bare name of its zone or region."""
        return last(self.scope)

    @property
    def scope_field(self) -> Json:
        link = f"{LINKS}projects/{self.project}/{self.scope}"
        return {} if self.scope == "global" else {self.scope.partition("s/")[0]: link}


@dataclass(eq=False)
class Resource:
    """`refresh` brings up to date the fields that follow from other resources."""

    path: Path
    fields: Json = field(repr=False)
    refresh: Callable[[], object] = field(default=lambda: None, repr=False)

    def current(self) -> Json:
        self.refresh()
        return self.fields


class Store:
    """Every project's resources, of every collection."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.by_path: dict[Path, Resource] = {}

    def check_new(self, path: Path) -> None:
        if not NAME.fullmatch(path.name):
            why = f"Must be a match of regex '{NAME.pattern}'"
            raise errors.bad_field("resource.name", path.name, why)
        if path in self.by_path:
            raise errors.taken(str(path))

    def add(self, path: Path, kind: str, fields: Json) -> Resource:
        identity = {
            "kind": f"compute#{kind}",
            "id": new_id(),
            "creationTimestamp": pacific(self._world.timeline.now),
            "name": path.name,
            "selfLink": path.link,
        }
        self.by_path[path] = Resource(path, fields | identity | path.scope_field)
        return self.by_path[path]

    def remove(self, resource: Resource) -> None:
        if self.holds(resource):
            del self.by_path[resource.path]

    def holds(self, resource: Resource) -> bool:
        return self.by_path.get(resource.path) is resource

    def get(self, path: Path) -> Resource:
        """By name or by numeric id."""
        if path in self.by_path:
            return self.by_path[path]
        for each in self.all(path.collection) if path.name.isdigit() else ():
            if each.path[:2] == path[:2] and each.fields["id"] == path.name:
                return each
        raise errors.missing(str(path))

    def all(self, collection: str) -> Iterator[Resource]:
        return (each for each in list(self.by_path.values()) if each.path.collection == collection)


def shown(value: Any, version: str = "v1") -> Any:
    """A fresh copy as that version of the API has it. What users wrote is left as it is."""
    if isinstance(value, list):
        return [shown(each, version) for each in value]
    if isinstance(value, dict):
        return {
            key: _copied(each) if key in _USERS_TEXT else shown(each, version)
            for key, each in value.items()
            if each is not None and (version == "beta" or key not in _ONLY_IN_BETA)
        }
    if isinstance(value, str) and value.startswith(LINKS):
        return value.replace("/v1/", f"/{version}/", 1)
    return value


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()}
    return [_copied(each) for each in value] if isinstance(value, list) else value


def check_scope(world: World, request: Request) -> None:
    kind, _, zone = request["scope"].partition("/")
    if kind == "zones":
        world.zones.check_access(zone)
        if not re.fullmatch(r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", zone):
            raise errors.bad_field("zone", zone, "Unknown zone.")


def last(reference: str) -> str:
    return reference.rpartition("/")[2]
