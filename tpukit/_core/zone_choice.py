"""Which zones to ask, and in what order. Zones that the spec names are left alone."""

from __future__ import annotations

import fnmatch
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from tpukit._catalog.zones import is_pattern
from tpukit._core import registry
from tpukit._core.backend import Backend
from tpukit._core.planning import Choices, exceeded_limit
from tpukit._core.quotas import Quota, read_quota
from tpukit._core.zone_records import zone_records
from tpukit._lifecycle.acquisition import Found
from tpukit._model.descriptions import Description
from tpukit._model.notices import warn
from tpukit._model.orders import Order, Waves
from tpukit._render.progress import say
from tpukit._render.text import counted
from tpukit.errors import QuotaError

_CREATE_SECONDS = 1.0
"""How long a create waits for Google's quotas, before it goes on without them."""

_WAY_ROUND = "To try a zone all the same, name it in zones(), or state its `quota` in the profile."


@dataclass
class ZoneChoice:
    """The zones in the order to ask them.

    Attributes:
        choices: Still with the zones that have no quota, since the name may exist in one of those.
        without_quota: Each alternative and zone that has none, with the limit that says so.
        over_quota: The same for the zones that a spec names, which are asked all the same.
    """

    choices: list[tuple[Description, Sequence[str]]] = field(default_factory=list)
    without_quota: list[tuple[Description, str, str]] = field(default_factory=list)
    over_quota: list[tuple[Description, str, str]] = field(default_factory=list)

    def narrowed(self, waves: Waves, found: Found) -> Waves:
        """The orders to send. Raises if there are none, and nothing to attach to."""
        adopted = [order for order, _ in found]

        def is_kept(order: Order) -> bool:
            left_out = (each[:2] for each in self.without_quota)
            return order in adopted or (order.description, order.ref.zone) not in left_out

        kept = [orders for wave in waves if (orders := list(filter(is_kept, wave)))]
        if self.over_quota and not found:
            warn(
                f"There is no quota for {_summary(self.over_quota)}. tpukit asks all the same, "
                "because the spec names the zone. Google may bill you outside your grant."
            )
        if found or not self.without_quota:
            return kept
        if not kept:
            raise QuotaError(
                f"No zone that matches has quota: {_summary(self.without_quota)}.",
                hint=f"tpukit.zones(type) shows where you have some. {_WAY_ROUND}",
                limit=0,
            )
        say(f"Left out, for having no quota: {_summary(self.without_quota)}. {_WAY_ROUND}")
        return kept


def _summary(entries: Sequence[tuple[Description, str, str]]) -> str:
    zones: dict[tuple[str, str], list[str]] = {}
    for choice, zone, source in entries:
        zones.setdefault((choice.title, source), []).append(zone)
    return "; ".join(
        f"{title} in {', '.join(each)} (from {source})" for (title, source), each in zones.items()
    )


def by_stated_quota(backend: Backend, choices: Choices) -> ZoneChoice:
    """What the profile alone says. Google may grant more than a grant's chips, and bill them."""
    chosen = ZoneChoice()
    for choice, zones in choices:
        for zone in zones if registry.kind(choice.kind).quota else ():
            if limit := exceeded_limit(backend.profile, choice, zone):
                entries = chosen.over_quota if zone in choice.zones else chosen.without_quota
                size = f", which allows only {counted(int(limit.chips), 'chip')}"
                entries.append((choice, zone, limit.source + (size if limit.chips else "")))
    return chosen


def choose_zones(backend: Backend, choices: Choices) -> ZoneChoice:
    chosen, began = by_stated_quota(backend, choices), time.monotonic()
    for choice, zones in choices:
        wanted = choice.zones or backend.profile.zones
        # The default zone is tpukit's choice too, so it must not lead out of a stated grant.
        is_open = any(map(is_pattern, wanted)) if wanted else bool(backend.profile.quota)
        matched = [z for z in zones if z not in wanted] if is_open else []
        seconds = max(began + _CREATE_SECONDS - time.monotonic(), 0)
        if matched and (quota := read_quota(backend, choice, matched, seconds)):
            zones = _in_order(backend, choice, zones, wanted, quota)
            for zone in (z for z in matched if not exceeded_limit(backend.profile, choice, z)):
                none = [limit.source for limit in quota.limits[zone] if limit.chips == 0]
                chosen.without_quota += [(choice, zone, source) for source in none[:1]]
        chosen.choices.append((choice, zones))
    return chosen


def _in_order(
    backend: Backend, choice: Description, zones: Sequence[str], wanted: Sequence[str], quota: Quota
) -> list[str]:
    """Each pattern's zones are sorted in the pattern's place. One with too little quota is last."""
    records = zone_records(backend, choice)

    def rank(zone: str) -> tuple[object, ...]:
        if zone in wanted:
            return (wanted.index(zone),)
        places = (i for i, each in enumerate(wanted) if fnmatch.fnmatchcase(zone, each))
        return next(places, len(wanted)), quota.most(zone) < quota.needed, records[zone].rank

    return sorted(zones, key=rank)
