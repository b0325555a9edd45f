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
        # By zone and choice, since two choices can have one title.
        self._causes: dict[tuple[Ref, int], tuple[str, TpukitError]] = {}
        self._tries: Counter[tuple[Ref, int]] = Counter()

    def add(self, ref: Ref, order: Order | None, error: TpukitError) -> bool:
        """Returns whether that zone deserves another try."""
        key = ref, id(order and order.description)
        self._causes[key] = f"{order.description.title} in {ref.zone}" if order else str(ref), error
        self._tries[key] += 1
        return isinstance(error, _WORTH_REPEATING) and self._tries[key] < _TRIES

    def overall(self) -> TpukitError:
        """One error with each zone's cause. Of mixed classes, it takes one that may pass."""
        causes = [error for _, error in self._causes.values()]
        if len(causes) == 1:
            return causes[0]
        first = min(
            causes, key=lambda e: (not isinstance(e, CapacityError), not isinstance(e, _PASSING))
        )
        shared = {key: value for key, value in vars(first).items() if key in _SHARED_FIELDS}
        error = type(first)(
            f"All {len(causes)} choices failed.", attempts=list(self._causes.values()), **shared
        )
        error.ends_search = False
        return error
