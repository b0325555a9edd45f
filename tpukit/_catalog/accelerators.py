"""Accelerator types: reading what people type, and what each type consists of."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tpukit._catalog.generations import Generation, generation_spelt, generations
from tpukit._locks import delaying_forks
from tpukit.errors import InvalidSpecError

_CHIPS_PER_SLICE_VM = 4
_CHIPS_PER_CUBE = 64
_TYPE = re.compile(r"(?:tpu-?(?=v|tpu)|tpu-(?=[a-z]))?([a-z0-9]+)-([1-9][0-9]{0,5})")
_FUTURE_GENERATION = re.compile(r"(v|tpu)([7-9]|1[0-9])[a-z]*")


@dataclass(frozen=True)
class Accelerator:
    """An accelerator type. Of a future generation, only `name` and `size` are known."""

    name: str
    size: int
    generation: Generation | None

    @property
    def chips(self) -> int | None:
        return self.size // self.generation.units_per_chip if self.generation else None

    @property
    def chips_per_host(self) -> int | None:
        if self.generation is None or self.chips is None:
            return None
        return self.chips if self.chips <= self.generation.largest_host else _CHIPS_PER_SLICE_VM

    @property
    def hosts(self) -> int | None:
        """The number of VMs, which is not the number of physical hosts in Google's tables."""
        return self.chips // self.chips_per_host if self.chips and self.chips_per_host else None

    @property
    def topology(self) -> str | None:
        return self.generation.sizes.get(self.size) if self.generation else None

    @property
    def zones(self) -> tuple[str, ...]:
        """The zones that Google documents for this type."""
        if self.generation is None:
            return ()
        limits = self.generation.zone_sizes
        return tuple(
            zone
            for zone in self.generation.zones
            if zone not in limits or limits[zone][0] <= self.size <= limits[zone][1]
        )


def listed_accelerators() -> list[Accelerator]:
    """Every type in the catalogue."""
    return [of_size(each, size) for each in generations().values() for size in each.sizes]


def of_size(generation: Generation, size: int) -> Accelerator:
    """The type of that generation and size, whether or not the catalogue lists it."""
    return Accelerator(f"{generation.prefix}-{size}", size, generation)


def parse_accelerator(text: str) -> Accelerator:
    """Read a type as people write it (``v5e-8``, ``V6E-16``, ``tpu-v4-8``)."""
    if not isinstance(text, str):
        raise InvalidSpecError(f"A TPU type is text such as 'v6e-16', not {text!r}.")
    cleaned = re.sub(r"[\s_\u2010-\u2015-]+", "-", text.strip().lower())
    match = _TYPE.fullmatch(re.sub(r"^tpu-(?=[0-9])", "tpu", cleaned))
    if match:
        prefix, size = match[1], int(match[2])
        if generation := generation_spelt(prefix):
            return _checked(generation, size, text)
        if _FUTURE_GENERATION.fullmatch(prefix) and prefix != "tpu7":
            return Accelerator(f"{prefix}-{size}", size, None)
    raise InvalidSpecError(f"{text!r} is not a TPU type.", hint=_suggestion(cleaned))


def _checked(generation: Generation, size: int, text: str) -> Accelerator:
    whole_cubes = size % (_CHIPS_PER_CUBE * generation.units_per_chip) == 0
    fits = size // generation.units_per_chip <= generation.most_chips
    if size in generation.sizes or (whole_cubes and fits):
        return of_size(generation, size)
    nearest = sorted(sorted(generation.sizes, key=lambda listed: abs(listed - size))[:2])
    choices = " or ".join(f"'{generation.name}-{listed}'" for listed in nearest)
    raise InvalidSpecError(
        f"{text!r} is not a size that {generation.name} comes in.", hint=f"Did you mean {choices}?"
    )


def _suggestion(cleaned: str) -> str:
    with delaying_forks():
        import difflib

    names = [
        f"{spelling}-{size}"
        for each in generations().values()
        for spelling in {each.name, each.prefix}
        for size in each.sizes
    ]
    see_all = "tpukit.accelerators() lists every type."
    close = difflib.get_close_matches(cleaned.removeprefix("tpu-"), names, n=3, cutoff=0.6)
    if not close:
        return f"A type looks like 'v6e-16'. {see_all}"
    return f"Did you mean {' or '.join(map(repr, close))}? {see_all}"
