"""Which columns and headline figures each public kind has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tpukit._render import fleet_table as parts
from tpukit._render.fleet_table import Column, Entry
from tpukit._render.markup import Html


@dataclass(frozen=True)
class View:
    title: str
    columns: tuple[Column, ...]
    tiles: tuple[Callable[[Sequence[Entry]], Html], ...]


_FIRST = (parts.NAME, parts.TYPE, parts.ZONE, parts.STATE)
_LAST = (parts.OWNER, parts.AGE, parts.TIME_LEFT)
_COUNTS = (parts.ready_tile, parts.attention_tile)

_VIEWS = {
    "tpu": View(
        "TPUs",
        (*_FIRST, parts.HEALTH, *_LAST, parts.PER_HOUR, parts.SO_FAR),
        (*_COUNTS, parts.cost_tiles),
    ),
}


def view_of(family: str) -> View:
    plain = View(f"{family.replace('_', ' ').capitalize()}s", (*_FIRST, *_LAST), _COUNTS)
    return _VIEWS.get(family, plain)
