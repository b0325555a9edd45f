"""The dated price table."""

from __future__ import annotations

import datetime
import functools
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpukit._catalog.accelerators import Accelerator
from tpukit._catalog.zones import region_of


@functools.cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("prices.toml").read_text(encoding="utf-8"))


def price_date() -> datetime.date:
    date: datetime.date = _table()["date"]
    return date


def overriding_price(
    accelerator: Accelerator, tier: str, zone: str, overrides: Mapping[str, float]
) -> float | None:
    """The most specific of ``v6e/spot/us-east5``, ``v6e/spot``, ``v6e`` and ``*``."""
    name = accelerator.generation.name if accelerator.generation else ""
    keys = (f"{name}/{tier}/{region_of(zone)}", f"{name}/{tier}", name, "*")
    return next((overrides[key] for key in keys if key in overrides), None)


def listed_price(accelerator: Accelerator, tier: str, zone: str) -> float | None:
    """Dollars per chip-hour, or None where the table has no figure."""
    name = accelerator.generation.name if accelerator.generation else ""
    prices: dict[str, float] = _table().get(name, {}).get(region_of(zone), {})
    if tier == "on-demand" and accelerator.hosts == 1 and "one-host" in prices:
        return prices["one-host"]
    return prices.get("spot" if tier == "preemptible" else tier)
