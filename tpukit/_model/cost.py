"""Estimates of cost. An unknown price is None, never zero."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tpukit._catalog import prices
from tpukit._catalog.accelerators import Accelerator
from tpukit._model.descriptions import Description
from tpukit._model.durations import format_duration
from tpukit._model.snapshots import Phase, Snapshot

DRIVER_VM_PER_HOUR = 0.023
"""An e2-small in a US region: $0.017 for the VM, $0.005 for its address and $0.001 for its disk."""


@dataclass(frozen=True, repr=False)
class Estimate:
    """US dollars for the chips alone: disks, network and storage come on top.

    Attributes:
        per_hour: None where the price is unknown.
        total: For a spec, over its ttl. For a TPU, so far. None where either factor is unknown.
        seconds: The time that `total` covers.
        as_of: The price table's date; None where the price is the user's own.
        alternatives: The other zones and choices that a spec may end up with.
        is_upper_bound: The TPU may have been stopped for longer than tpukit saw, and cost less.
    """

    what: str
    per_hour: float | None
    total: float | None
    seconds: float | None
    as_of: datetime.date | None
    alternatives: tuple[Estimate, ...] = ()
    is_upper_bound: bool = False

    def __repr__(self) -> str:
        lines = [f"Estimate from {_source(self)}: {_figures(self)}"]
        for each in self.alternatives:
            source = "" if each.as_of == self.as_of else f", from {_source(each)},"
            lines.append(f"  or{source} {_figures(each)}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Pauses:
    """For how long a resource was seen stopped, and whether it could have been stopped unseen."""

    seconds: float
    may_be_more: bool


def _source(estimate: Estimate) -> str:
    return f"list prices of {estimate.as_of}" if estimate.as_of else "your own prices"


def _figures(estimate: Estimate) -> str:
    if estimate.per_hour is None:
        return f"{estimate.what}, price unknown"
    span = ""
    if estimate.seconds:
        span = f", {total_text(estimate)} for {format_duration(estimate.seconds)}"
    return f"{estimate.what}, {dollars(estimate.per_hour)} an hour{span}"


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"


def total_text(estimate: Estimate) -> str:
    return ("at most " if estimate.is_upper_bound else "") + dollars(estimate.total)


def bounded(amount: float | None, is_upper_bound: bool) -> str:
    """An amount for a narrow column."""
    is_marked = is_upper_bound and amount is not None
    return ("\N{LESS-THAN OR EQUAL TO}" if is_marked else "") + dollars(amount)


def estimate(description: Description, zone: str, overrides: Mapping[str, float]) -> Estimate:
    what, (tier, seconds) = f"{description.title} in {zone}", description.billing
    return _priced(what, description.chips, tier, zone, seconds, overrides)


def cost_so_far(
    snapshot: Snapshot, until: float, overrides: Mapping[str, float], pauses: Pauses | None
) -> Estimate:
    """Counts from the creation of the machines, without the pauses that are known."""
    since, ref = snapshot.running_since, snapshot.ref
    paused = pauses.seconds if pauses else 0
    seconds: float | None = max(until - since.timestamp() - paused, 0) if since else 0.0
    is_over = snapshot.phase in (Phase.LOST, Phase.ENDED)
    if is_over or (snapshot.phase is Phase.STOPPED and pauses is None):
        seconds = None  # Google does not report when the machines stopped.
    spent = _priced(str(ref), snapshot.chips, snapshot.tier, ref.zone, seconds, overrides)
    return replace(spent, is_upper_bound=bool(spent.total and pauses and pauses.may_be_more))


def per_hour(
    chips: tuple[Accelerator, int], tier: str, zone: str, overrides: Mapping[str, float]
) -> float | None:
    return _priced("", chips, tier, zone, None, overrides).per_hour


def _priced(
    what: str,
    chips: tuple[Accelerator, int] | None,
    tier: str,
    zone: str,
    seconds: float | None,
    overrides: Mapping[str, float],
) -> Estimate:
    per_hour, own = None, None
    if chips:
        accelerator, slices = chips
        own = prices.overriding_price(accelerator, tier, zone, overrides)
        price = prices.listed_price(accelerator, tier, zone) if own is None else own
        if price is not None and (accelerator.chips or price == 0):
            per_hour = round(price * (accelerator.chips or 0) * slices, 4)
    total = None if per_hour is None or seconds is None else round(per_hour * seconds / 3600, 4)
    return Estimate(what, per_hour, total, seconds, prices.price_date() if own is None else None)
