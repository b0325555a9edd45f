"""Compute Engine's resources, by path."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tpukit._emulator.compute import errors
from tpukit._emulator.compute.paths import NAME, Path
from tpukit._emulator.ids import new_id
from tpukit._emulator.rest import Request
from tpukit._emulator.status import Json
from tpukit._emulator.times import pacific
from tpukit._emulator.world import World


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

    def new_path(self, request: Request, given: Json) -> Path:
        """Where an insert of this body would go. It raises unless the name is valid and free."""
        name = given.get("name", "")
        path = Path(request["project"], request["scope"], request["collection"], name)
        self.check_new(path)
        return path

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
