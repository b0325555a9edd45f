"""The nearest right word for a mistyped one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tpukit._catalog.zones import REGION_STEMS
from tpukit._locks import delaying_forks

# A zone, a region or a pattern, with any separators: the words, the number and the rest.
_PLACE = re.compile(r"([a-z][a-z_ -]*?)[_ -]?([0-9]+)[_ -]*([a-z*?][a-z0-9*?]*)?")


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that is most like `word`, if any is like it."""
    with delaying_forks():
        import difflib

    words = list(known)
    # difflib rates swapped letters low: it would take "us-esat" for "us-west".
    swapped = [each for each in words if sorted(each) == sorted(word)]
    return next(iter(difflib.get_close_matches(word, swapped or words, n=1, cutoff=cutoff)), None)


def did_you_mean(word: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A question to put before the rest of a hint. Empty if no known word is near."""
    close = nearest(str(word), known, cutoff)
    return f"Did you mean {close!r}? " if close else ""


def respelt_place(place: str) -> str | None:
    """``us-east5-a`` for ``us-esat5-a`` or ``us-east5a``. None if it is right, or like nothing."""
    parts = _PLACE.fullmatch(place)
    stem = parts and nearest(parts[1], REGION_STEMS, cutoff=0.8)
    if not (parts and stem):
        return None
    right = f"{stem}{parts[2]}-{parts[3]}" if parts[3] else f"{stem}{parts[2]}"
    return None if right == place else right


def no_attribute(
    owner: str, name: str, known: Iterable[str], hint: str | None = None
) -> AttributeError:
    """The error for a name that `owner` lacks, with `hint` or else the nearest public name."""
    hint = hint or did_you_mean(name, (each for each in known if not each.startswith("_")))
    # Without name=None, Python 3.12 and later would add a guess of their own.
    return AttributeError(f"{owner} has no attribute {name!r}. {hint}".strip(), name=None)


class SuggestsMembers:
    """A base class whose objects answer a mistyped member with the nearest right one."""

    __slots__ = ()

    def _where_to_find(self, name: str) -> str | None:
        """A hint, if the missing member belongs to a related object."""
        return None

    if not TYPE_CHECKING:  # A type checker that saw this method would accept any name.

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or hasattr(type(self), name):
                # Raises Python's own error, or the AttributeError from inside a property.
                return object.__getattribute__(self, name)
            raise no_attribute(type(self).__name__, name, dir(self), self._where_to_find(name))
