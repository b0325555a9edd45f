"""What generic code needs from a kind that has quota, and what `check()` says of that quota."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tpukit._catalog.zones import region_of
from tpukit._core import registry
from tpukit._core.backend import Backend
from tpukit._core.planning import Choices
from tpukit._model.descriptions import Description
from tpukit._model.findings import Finding, Status, finding_from
from tpukit._model.quotas import Limit
from tpukit._model.snapshots import Snapshot
from tpukit._model.tiers import RESERVED
from tpukit._overlap import overlap
from tpukit._render.text import counted
from tpukit.errors import TpukitError

REPORT_SECONDS = 10.0
"""How long a check or a table waits for Google's quotas."""


@dataclass(frozen=True)
class Room:
    """A limit, and the chips that count against it. `in_use` is None if a listing failed."""

    limit: Limit
    in_use: int | None

    @property
    def free(self) -> float:
        return self.limit.chips - (self.in_use or 0)


class Quota(ABC):
    """One description's quota in some zones. Reading it never raises.

    Attributes:
        needed: The chips that the description asks for.
        limits: Each zone's limits, which all apply. Empty where they are unknown.
    """

    needed: int
    limits: Mapping[str, Sequence[Limit]]
    why_unknown: TpukitError

    @abstractmethod
    def held_by(self, snapshot: Snapshot) -> int:
        """How many chips of this quota the resource holds."""

    def most(self, zone: str) -> float:
        """The most that the zone is known to allow, if nothing else held any."""
        return min((limit.chips for limit in self.limits[zone]), default=math.inf)

    def use(self, place: str, fleet: Sequence[Snapshot], silent: Sequence[str]) -> int | None:
        """The chips that the fleet holds in a zone or region. None if a zone there is silent."""

        def is_there(zone: str) -> bool:
            return place in (zone, region_of(zone))

        if any(map(is_there, silent)):
            return None
        return sum(self.held_by(each) for each in fleet if is_there(each.ref.zone))

    def tightest(self, zone: str, fleet: Sequence[Snapshot], silent: Sequence[str]) -> Room | None:
        rooms = [Room(each, self.use(each.place, fleet, silent)) for each in self.limits[zone]]
        return min(rooms, key=lambda room: room.free, default=None)


def read_quota(
    backend: Backend, description: Description, zones: Sequence[str], seconds: float
) -> Quota | None:
    """None for a resource whose quota tpukit does not read, or that needs none."""
    reader = registry.kind(description.kind).quota
    if reader is None or description.tier == RESERVED:
        return None
    return reader.value(backend, description, zones, seconds)


def quota_findings(
    backend: Backend, choices: Choices, fleet: Sequence[Snapshot], silent: Sequence[str]
) -> Iterator[Finding]:
    """A zone without room is only a warning, as long as the request may fit in another."""
    findings: list[Finding] = []
    # `create` would attach to the caller's resource of that name, which needs no more quota.
    name = choices[0][0].name
    others = [each for each in fleet if each.ref.name != name or not backend.owns(each)]
    may_fit = False
    quotas = overlap(backend.clock, lambda c: read_quota(backend, *c, REPORT_SECONDS), choices)
    for (choice, zones), quota in zip(choices, quotas, strict=True):
        if quota:
            findings += [
                _finding(choice, quota, zone, quota.tightest(zone, others, silent))
                for zone in zones
            ]
        else:
            may_fit = True
    may_fit |= any(each.status != "failed" for each in findings)
    for each in findings:
        status: Status = "warning" if may_fit and each.status == "failed" else each.status
        yield Finding(each.check, status, each.detail, each.fix)
    if findings:
        yield Finding("capacity", "unknown", "Only a create or a queued request shows it.")
    else:
        detail = "Only a create or a queued request shows them."
        yield Finding("quota and capacity", "unknown", detail)


def _finding(choice: Description, quota: Quota, zone: str, room: Room | None) -> Finding:
    if room is None:
        return finding_from("quota", "unknown", quota.why_unknown)
    check, limit = f"quota in {zone}", room.limit
    needs = f"{choice.title} needs {counted(quota.needed, 'chip')}"
    if math.isinf(limit.chips):
        return Finding(check, "passed", f"{needs}, and Google reports no limit.")
    smallest = min(quota.limits[zone], key=lambda each: each.chips)
    if smallest.chips < quota.needed:
        fix = "Ask Google for more quota, or choose another zone, tier or size."
        return Finding(check, "failed", f"{needs}, and {smallest}.", fix)
    if room.in_use is None:
        return Finding(check, "unknown", f"{needs}, and {limit}, but its use could not be listed.")
    detail = f"{needs}, and {limit}, with {room.in_use:,} in use."
    if room.free < quota.needed:
        fix = "`tpukit ls` shows what holds it, queued requests included. Delete one, or wait."
        return Finding(check, "failed", detail, fix)
    return Finding(check, "passed", detail)
