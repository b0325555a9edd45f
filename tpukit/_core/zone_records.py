"""How the caller's recent requests for one type have gone in each zone."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from tpukit._core.backend import Backend
from tpukit._core.past_requests import past_requests
from tpukit._locks import delaying_forks
from tpukit._model import lives
from tpukit._model.descriptions import Description

_DAY = 86400
# Capacity moves, so an old stockout must not count against a zone for ever.
_REMEMBERED_SECONDS = 30 * _DAY
# What a preemption costs beside the next wait: the set-up, and the work since the last checkpoint.
_RESTART_SECONDS = 600
# A request that was withdrawn, or refused for quota or for its settings, says nothing of the zone.
_REFUSALS = (lives.STOCKOUT, lives.TIMEOUT, lives.FAILED, lives.PREEMPTED)


@dataclass
class ZoneRecord:
    """The requests of one type and tier in one zone. Durations are in seconds."""

    requests: list[lives.Life] = field(default_factory=list)

    @property
    def median_wait(self) -> float | None:
        return _median([each.wait for each in self.requests])

    @property
    def median_life(self) -> float | None:
        """Of the preempted TPUs whose end is known. The others were ended by their owner."""
        return _median([each.lifetime for each in self._preempted if not each.ended_noticed])

    @property
    def rank(self) -> tuple[int, float]:
        """Lower is better: zones that mostly grant, then those with no record, then the rest."""
        granted = [each for each in self.requests if each.ready is not None]
        refused = sum(each.ready is None and each.outcome in _REFUSALS for each in self.requests)
        if refused > len(granted):
            return 2, refused / (refused + len(granted))
        if not granted:
            return 1, 0
        # The time that a run of one day would lose there.
        ran = sum((each.ended or each.seen) - (each.ready or 0) for each in granted)
        wait = _RESTART_SECONDS if self.median_wait is None else self.median_wait
        preemptions = len(self._preempted) * _DAY / max(ran, 1)
        return 0, round((wait + preemptions * (wait + _RESTART_SECONDS)) / 60)

    @property
    def _preempted(self) -> list[lives.Life]:
        return [e for e in self.requests if e.ready is not None and e.outcome == lives.PREEMPTED]


def zone_records(backend: Backend, description: Description) -> defaultdict[str, ZoneRecord]:
    """By zone, for the description's type and tier. It reads only the history's file."""
    records = defaultdict[str, ZoneRecord](ZoneRecord)
    if description.chips:
        since = backend.clock.now() - _REMEMBERED_SECONDS
        for life in past_requests(backend, description.chips[0].name, since):
            if life.tier == description.tier:
                records[life.zone].requests.append(life)
    return records


def _median(values: list[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    if not known:
        return None
    with delaying_forks():
        import statistics

    return statistics.median(known)
