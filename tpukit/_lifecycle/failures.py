"""What the failures of a search add up to: which zone is tried again, and the final error."""

from __future__ import annotations

from collections import Counter

from tpukit._model.orders import Order
from tpukit._model.snapshots import Ref
from tpukit.errors import CapacityError, CloudError, PreemptedError, QuotaError, TpukitError

_TRIES = 3
_WORTH_REPEATING = (PreemptedError, CloudError)
_PASSING = (CapacityError, QuotaError, *_WORTH_REPEATING)
_SHARED_FIELDS = ("metric", "limit", "location", "transient")


class Failures:
    def __init__(self) -> None:
        self._causes: dict[str, TpukitError] = {}
        self._tries: Counter[Ref] = Counter()

    def add(self, ref: Ref, order: Order | None, error: TpukitError) -> bool:
        """Returns whether that zone deserves another try."""
        self._causes[f"{order.description.title} in {ref.zone}" if order else str(ref)] = error
        self._tries[ref] += 1
        return isinstance(error, _WORTH_REPEATING) and self._tries[ref] < _TRIES

    def overall(self) -> TpukitError:
        """One error with each zone's cause. Of mixed classes, it takes one that may pass."""
        causes = list(self._causes.values())
        if len(causes) == 1:
            return causes[0]
        first = min(
            causes, key=lambda e: (not isinstance(e, CapacityError), not isinstance(e, _PASSING))
        )
        shared = {key: value for key, value in vars(first).items() if key in _SHARED_FIELDS}
        error = type(first)(
            f"All {len(causes)} choices failed.", attempts=list(self._causes.items()), **shared
        )
        error.ends_search = False
        return error
