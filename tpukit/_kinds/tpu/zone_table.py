"""``zones()``: where a type is offered, at what price, with how much quota, and how it has gone."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tpukit._catalog.zones import is_region
from tpukit._core import defaults
from tpukit._core.backend import Backend
from tpukit._core.fleet import gather
from tpukit._core.quotas import REPORT_SECONDS
from tpukit._core.spec import description_of
from tpukit._core.zone_records import zone_records
from tpukit._kinds.tpu.description import TpuDescription
from tpukit._kinds.tpu.quotas import TpuQuota
from tpukit._kinds.tpu.spec import tpu_spec
from tpukit._model import cost
from tpukit._model.notices import warn
from tpukit._model.snapshots import Snapshot
from tpukit._model.tiers import FLEX_START, ON_DEMAND, SPOT
from tpukit._overlap import Call, overlap
from tpukit._render import frames
from tpukit._render.progress import say
from tpukit.errors import AuthenticationError, NotFoundError, TpukitError

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = {
    "zone": frames.TEXT,
    "tier": frames.TEXT,
    "price": frames.NUMBER,
    "quota": frames.NUMBER,
    "in_use": frames.COUNT,
    "median_wait": frames.DURATION,
    "median_life": frames.DURATION,
    "tries": frames.COUNT,
}
FORMATS: frames.Formats = {
    "price": lambda row: cost.dollars(row["price"]),
    "quota": lambda row: "no limit" if math.isinf(row["quota"]) else f"{row['quota']:,.0f}",
}


def zones_frame(backend: Backend, type: str, via: str | None) -> pd.DataFrame:
    return frames.frame(zone_rows(backend, type, via), COLUMNS, formats=FORMATS)


def zone_rows(backend: Backend, type: str, via: str | None) -> list[dict[str, Any]]:
    """A row for each zone and tier. Whatever cannot be read is None."""
    spec = tpu_spec(type, backend)
    tpu = TpuDescription.of(description_of(spec if via is None else spec.via(via)))
    if tpu.accelerator.generation:
        tpu.validate()
    defaults.require_running(backend)
    backend.context.drivers(tpu.driver)  # Both threads would import it.
    listing = Call(backend.clock, lambda: _fleet(backend, tpu)).begin()
    offered = _offered(backend, tpu)
    tiers = [replace(tpu, tiers=frozenset({tier})) for tier in (ON_DEMAND, SPOT, FLEX_START)]

    def read(each: TpuDescription) -> TpuQuota:
        zones = each.known_zones if each.tier == FLEX_START else offered
        return TpuQuota(backend, each, [z for z in offered if z in zones], REPORT_SECONDS)

    quotas = overlap(backend.clock, read, tiers)
    fleet, silent = listing.result()
    if refusals := [q.why_unknown for q in quotas if not isinstance(q.why_unknown, NotFoundError)]:
        say(f"Google's quotas are unknown. {refusals[0]}")
    rows = []
    for each, quota in zip(tiers, quotas, strict=True):
        records = zone_records(backend, each)
        for zone in quota.limits:
            room = quota.tightest(zone, fleet or (), silent)
            in_use = room.in_use if room else quota.use(zone, fleet or (), silent)
            rows.append(
                {
                    "zone": zone,
                    "tier": each.tier,
                    "price": cost.estimate(each, zone, backend.profile.prices).per_hour,
                    "quota": room.limit.chips if room else None,
                    "in_use": None if fleet is None else in_use,
                    "median_wait": _duration(records[zone].median_wait),
                    "median_life": _duration(records[zone].median_life),
                    "tries": len(records[zone].requests),
                }
            )
    return sorted(rows, key=lambda row: offered.index(row["zone"]))


def _duration(seconds: float | None) -> timedelta | None:
    return None if seconds is None else timedelta(seconds=round(seconds))


def _fleet(backend: Backend, tpu: TpuDescription) -> tuple[list[Snapshot] | None, Sequence[str]]:
    """The TPUs of that route and the zones that did not answer, or None if it cannot be listed."""
    drivers = ["slice", "vm"] if tpu.route == "compute" else ["queued", "node"]
    for answer in (survey := backend.context.poller.survey(drivers)).values():
        if isinstance(answer, AuthenticationError):
            raise answer
        if isinstance(answer, TpukitError):
            warn(f"The use of quota is unknown. {answer}")
            return None, ()
    return gather(survey)


def _offered(backend: Backend, tpu: TpuDescription) -> list[str]:
    """The catalogue's zones, then Google's, then those of a grant, which are often in neither."""
    zones, generation = list(tpu.known_zones), tpu.accelerator.generation
    with contextlib.suppress(TpukitError):
        zones += backend.context.drivers(tpu.driver).zones_with(tpu, "*")
    for key, chips in backend.profile.quota.items():
        name, *rest = key.split("/")
        if generation and name == generation.name and chips:
            zones += [z for z in rest[1:] if not is_region(z) and z not in generation.zones]
    return list(dict.fromkeys(zones))
