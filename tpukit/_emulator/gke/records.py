"""What GKE remembers."""

from __future__ import annotations

from dataclasses import dataclass, field

from tpukit._catalog.zones import region_of
from tpukit._emulator.compute.capacity import Claim
from tpukit._emulator.compute.offerings import zones_of
from tpukit._emulator.compute.paths import Path
from tpukit._emulator.compute.store import Resource
from tpukit._emulator.status import Json

LINKS = "https://container.googleapis.com/v1/"
VERSION = "1.35.1-gke.1396002"


@dataclass(eq=False)
class Cluster:
    """`operations` are all that it ever had, by name."""

    project: str
    location: str
    name: str
    created: float
    release_channel: str | None = None
    pools: dict[str, Pool] = field(default_factory=dict)
    operations: dict[str, Json] = field(default_factory=dict)

    @property
    def is_zonal(self) -> bool:
        return self.location.count("-") > 1

    @property
    def region(self) -> str:
        return region_of(self.location) if self.is_zonal else self.location

    @property
    def zones(self) -> list[str]:
        """Where a pool's nodes go unless it says otherwise."""
        usual = [zone for zone in zones_of(self.region) if zone[-2:] in ("-a", "-b", "-c")]
        return [self.location] if self.is_zonal else usual

    @property
    def under_way(self) -> Json | None:
        return next((each for each in self.operations.values() if each["status"] != "DONE"), None)

    def parent(self, project: str) -> str:
        """The start of a link, in which `project` is its id or its number."""
        return (
            f"{LINKS}projects/{project}/{'zones' if self.is_zonal else 'locations'}/{self.location}"
        )


@dataclass(eq=False)
class Pool:
    """`size` is the number of nodes in each zone, and `groups` are Compute Engine's, by zone."""

    cluster: Cluster
    fields: Json = field(repr=False)
    policy: Path | None
    slice_size: int | None
    size: int = 0
    groups: dict[str, Resource] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.fields["name"])
