"""The results of reads and listings, and listings that later reads keep current."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

from tpukit._model.snapshots import Listing, Phase, Ref, Snapshot
from tpukit.errors import TpukitError

# Seconds between reads. FAST: during a delete and at the start of a create. STEADY: while Google
# provisions, which takes minutes. SLOW: in a long queue, or for a resource that is only watched.
FAST = 1.0
STEADY = 1.5
SLOW = 5.0

Place = tuple[str, str | None]
"""A driver, and a zone or None for all zones."""
Answer = Snapshot | TpukitError | None
Survey = Mapping[str, Listing | TpukitError]


class Reading(NamedTuple):
    """The result of one read.

    Attributes:
        answer: None if the resource does not exist.
        sequence: Higher for a read that was started later.
    """

    answer: Answer
    sequence: int
    time: float


class Follower(Protocol):
    """Receives every reading of its resource, whoever asked for the read."""

    @property
    def snapshot(self) -> Snapshot: ...

    @property
    def missing(self) -> bool: ...

    def receive(self, reading: Reading) -> None: ...


def snapshots_in(survey: Survey) -> Iterator[Snapshot]:
    for listing in survey.values():
        if isinstance(listing, Listing):
            yield from listing.snapshots


class LatestListings:
    """Each driver's last listing of all zones, so that a watcher can follow a change for free."""

    def __init__(self) -> None:
        self._survey: dict[str, Listing | TpukitError] = {}
        self._sequences: dict[str, int] = {}

    def clear(self) -> None:
        self._survey, self._sequences = {}, {}

    def record(self, survey: Survey, sequence: int) -> None:
        for driver, listing in survey.items():
            if sequence > self._sequences.get(driver, -1):
                self._survey[driver], self._sequences[driver] = listing, sequence

    def take_in(self, readings: Mapping[Ref, Reading]) -> Survey | None:
        """Apply the readings that are newer than the listings. Returns these if a state changed."""
        listed = {each.ref: each for each in snapshots_in(self._survey)} if readings else {}
        news: dict[Ref, Snapshot | None] = {}
        for ref in listed.keys() & readings.keys():
            old, (new, sequence, _) = listed[ref], readings[ref]
            if sequence <= self._sequences[ref.driver]:
                continue
            if isinstance(new, Snapshot) and new.state != old.state:
                news[ref] = new
            elif new is None and old.phase is Phase.DELETING:  # Any other absence may be a lag.
                news[ref] = None
                news.update((part.ref, None) for part in listed.values() if part.part_of == ref)
        for driver, listing in self._survey.items() if news else ():
            if isinstance(listing, Listing):
                current = (news.get(each.ref, each) for each in listing.snapshots)
                self._survey[driver] = replace(listing, snapshots=tuple(filter(None, current)))
        return dict(self._survey) if news else None
