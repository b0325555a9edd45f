"""Zones and their regions."""

from __future__ import annotations

from tpukit._catalog.generations import generations


def region_of(zone: str) -> str:
    """``us-south1`` for ``us-south1-ai1b``: a zone's suffix can be several characters."""
    return zone.rpartition("-")[0]


def is_pattern(zone: str) -> bool:
    """Whether it stands for several zones, as ``us-east5-*`` does."""
    return "*" in zone or "?" in zone


def listed_zones() -> list[str]:
    """Every zone that Google documents for some generation."""
    return sorted({zone for each in generations().values() for zone in each.zones})
