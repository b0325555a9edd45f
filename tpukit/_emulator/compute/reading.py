"""Get, list and aggregated list, which work alike for every collection."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tpukit._emulator.compute import errors
from tpukit._emulator.compute.filters import read_filter
from tpukit._emulator.compute.paths import COLLECTIONS, LINKS, PROJECT, Path, check_scope, path_of
from tpukit._emulator.compute.store import Resource, Store
from tpukit._emulator.compute.views import shown
from tpukit._emulator.rest import Request, Route, page, without_empty
from tpukit._emulator.status import Json
from tpukit._emulator.world import World

LISTING = ("filter", "maxResults", "pageToken", "returnPartialSuccess")
AGGREGATING = (*LISTING, "includeAllScopes")
_LARGEST_PAGE = 500
# The kinds of a collection's list and aggregated list, where they do not follow from its name.
_IRREGULAR_KINDS = {
    "resourcePolicies": ("resourcePolicyList", "resourcePolicyAggregatedList"),
    "futureReservations": (
        "futureReservationsListResponse",
        "futureReservationsAggregatedListResponse",
    ),
}


def paged(world: World, request: Request, items: Mapping[str, Json]) -> tuple[list[Json], str]:
    """The page of those that pass the filter, and the token of the next."""
    passes = read_filter(request.query.get("filter", ""))
    visible = {key: shown(each, request["version"]) for key, each in items.items()}
    kept = {key: each for key, each in visible.items() if passes(each)}
    largest = min(world.largest_page, _LARGEST_PAGE)
    return page(request, kept, largest, size_name="maxResults", usual=_LARGEST_PAGE)


def listing(world: World, request: Request, kind: str, items: Mapping[str, Json]) -> Json:
    served, token = paged(world, request, items)
    return _envelope(request, kind) | without_empty({"items": served, "nextPageToken": token})


def _envelope(request: Request, kind: str) -> Json:
    path = request.path.split("/", 3)[3]
    envelope = {"kind": f"compute#{kind}", "id": path, "selfLink": LINKS + path}
    return shown(envelope, request["version"])


class Reader:
    """Serves whatever is in the store."""

    def __init__(self, world: World, store: Store) -> None:
        self._world = world
        self._store = store
        everywhere = f"{PROJECT}/aggregated/{{collection={'|'.join(COLLECTIONS)}}}"
        self.routes = [
            *(Route("GET", path_of(each) + "/{name}", self._get) for each in COLLECTIONS),
            *(Route("GET", path_of(each), self._list, LISTING) for each in COLLECTIONS),
            Route("GET", everywhere, self._aggregate, AGGREGATING),
            # Google's wait is best effort, and may return before the operation is done.
            Route("POST", path_of("operations") + "/{name}/wait", self._get),
        ]

    def _get(self, request: Request) -> Json:
        check_scope(self._world, request)
        return shown(self._store.get(Path.of(request)).current(), request["version"])

    def _of_project(self, request: Request) -> Iterable[Resource]:
        everyones = self._store.all(request["collection"])
        return (each for each in everyones if each.path.project == request["project"])

    def _list(self, request: Request) -> Json:
        check_scope(self._world, request)
        here = (each for each in self._of_project(request) if each.path.scope == request["scope"])
        items = {each.path.name: each.current() for each in here}
        kind, _ = _kinds(request["collection"])
        return listing(self._world, request, kind, items)

    def _aggregate(self, request: Request) -> Json:
        collection = request["collection"]
        items = {each.path: each.current() for each in self._of_project(request)}
        _, kind = _kinds(collection)
        zonal = "zones" in COLLECTIONS[collection]
        return aggregated(self._world, request, kind, items, zonal=zonal)


def _kinds(collection: str) -> tuple[str, str]:
    one = collection.removesuffix("s")
    return _IRREGULAR_KINDS.get(collection, (f"{one}List", f"{one}AggregatedList"))


def aggregated(
    world: World, request: Request, kind: str, items: Mapping[Path, Json], *, zonal: bool = True
) -> Json:
    collection, zones = request["collection"], world.zones
    silent = [f"zones/{zone}" for zone in sorted(zones.unreachable) if zonal]
    if silent and not request.flag("returnPartialSuccess"):
        raise errors.ComputeError(503, "backendError", f"{silent[0]} is unavailable.")
    hidden = zones.closed | zones.unreachable
    visible = {str(path): each for path, each in items.items() if path.place not in hidden}
    served, token = paged(world, request, visible)
    by_scope: Json = {
        scope: {"warning": {"code": "UNREACHABLE", "message": f"{scope} is unreachable."}}
        for scope in silent
    }
    for each in served:
        scope = Path.parse(each["selfLink"], "", collection, "selfLink").scope
        by_scope.setdefault(scope, {collection: []})[collection].append(each)
    reply = _envelope(request, kind) | {"items": by_scope}
    return reply | without_empty({"nextPageToken": token, "unreachables": silent})
