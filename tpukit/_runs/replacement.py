"""The TPUs of one supervised job: one at a time, under one name and one deadline."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

from tpukit import _overlap
from tpukit._core import planning
from tpukit._core.backend import Backend
from tpukit._core.creation import RetryContext, create
from tpukit._core.resource import Resource
from tpukit._kinds._shared.vm_fields import SHORTEST_FLEX_START, SHORTEST_RUN
from tpukit._kinds.tpu.description import LONGEST_FLEX_START, TpuDescription
from tpukit._kinds.tpu.handle import Tpu
from tpukit._lifecycle import expiry
from tpukit._lifecycle.ledger import LEAVING, Row
from tpukit._lifecycle.poller import SLOW
from tpukit._lifecycle.removal import Removal
from tpukit._lifecycle.supervisor_leases import SupervisorLease, Waiting
from tpukit._lifecycle.timeout import GRACE_SECONDS
from tpukit._model.snapshots import Ref
from tpukit._model.tiers import FLEX_START
from tpukit._render.progress import Story
from tpukit._runs.kept_bucket import KeptBucket
from tpukit.errors import (
    CapacityError,
    CloudError,
    LedgerError,
    PreemptedError,
    QuotaError,
    WaitTimeoutError,
)

_RETRY_SECONDS = 60
_LOSER_SECONDS = 3
_QUOTA_SECONDS = 30 * 60


class Replacements:
    """Creates each TPU of a supervised job. `timeout` is how long to wait for each one.

    Args:
        check: Called while waiting for a TPU. It may raise, which withdraws the request.
        bucket: Given if other TPUs must keep the same bucket.
        deadline: Given if it was fixed before the first TPU. That TPU is then waited for too.
    """

    is_scoped = True
    """Whether a TPU is deleted when this process ends."""

    def __init__(
        self,
        backend: Backend,
        description: TpuDescription,
        timeout: float | None,
        *,
        check: Callable[[], None] = lambda: None,
        bucket: KeptBucket | None = None,
        deadline: float | None = None,
    ) -> None:
        self._backend = backend
        self._context = backend.context
        self._clock = backend.clock
        self.story = Story(backend.clock, backend.place, enabled=backend.shows_progress)
        self._description = description
        self._timeout = math.inf if timeout is None else timeout
        self._name = planning.name_for(description)
        self._lease = SupervisorLease(self._context, self._name, check)
        self._bucket = bucket or KeptBucket(backend, description, self.story.tell)
        self._said: set[str] = set()
        self._avoided: set[Ref] = set()
        self._last_row: Row | None = None
        self._deadline = deadline
        self._expires = deadline or math.inf
        self._first_ttl = (description.ttl or 0.0) if deadline else 0.0

    def close(self) -> None:
        self._lease.release()

    @property
    def has_expired(self) -> bool:
        return self._expires <= self._clock.now()

    def next(self) -> contextlib.AbstractContextManager[Tpu]:
        """A ready TPU that is tied to this process, for the caller's `with` to delete."""
        return self.next_tpu()

    def next_tpu(self) -> Tpu:
        try:
            with self.story.one_output():
                return self._keep_asking()
        finally:
            self.story.is_retrying = False

    def _keep_asking(self) -> Tpu:
        self._clock.sync()
        began = self._clock.now()
        give_up = min(began + self._timeout, self._expires)
        if self._last_row:
            wanted, expires = (
                self._description,
                None if self._expires == math.inf else self._expires,
            )
            type = wanted.accelerator.name
            self._lease.show_waiting(Waiting(self._name, type, wanted.tier, began, expires))
        while True:
            try:
                self._await_removal(give_up)
                return self._create(give_up)
            except WaitTimeoutError as error:
                if self.has_expired:
                    raise out_of_time() from error
                raise
            except (CapacityError, CloudError, PreemptedError, QuotaError) as error:
                # Preemptions come when stock is short, so a replacement has to be waited for.
                # Quota comes back soon if the lost TPU is what still holds it.
                retry_for = _QUOTA_SECONDS if isinstance(error, QuotaError) else math.inf
                next_try = self._clock.now() + _RETRY_SECONDS
                is_patient = self._last_row or self._deadline
                if is_patient and next_try >= self._expires:
                    raise WaitTimeoutError(
                        "The ttl ran out, or would have by the next try for a replacement. "
                        f"The last try failed: {error}",
                        hint=out_of_time().hint,
                    ) from error
                if not is_patient or next_try >= min(give_up, began + retry_for):
                    raise
                if not self.story.is_retrying:
                    self.story.tell("There is no replacement yet. tpukit asks again each minute.")
                self.story.is_retrying = True
                self._lease.pause(_RETRY_SECONDS)

    def adopt(self, tpu: Resource) -> None:
        """Record a new TPU and its deadline. Call inside its `with` block, before any work."""
        self._last_row = self._context.row_for(tpu.snapshot)
        self._lease.follow(self._last_row)
        self._lease.raise_if_cancelled()
        self._bucket.adopt(tpu)
        self._first_ttl = self._first_ttl or tpu.granted.ttl or 0
        if (tpu.snapshot.expires or 0) > self._expires:
            expiry.shorten(self._context, tpu.snapshot, self._expires)
        self._expires = min(self._expires, tpu.tracker.expires or math.inf)

    def update_deadline(self, tpu: Resource) -> None:
        """Read the deadline again. After a preemption, only the ledger may know of an extension."""
        known = (tpu.tracker.expires, self._context.row_for(tpu.snapshot).expires)
        self._expires = max(filter(None, known), default=math.inf)
        self._expires = min(self._expires, self._deadline or math.inf)

    def _await_removal(self, give_up: float) -> None:
        """Wait until earlier TPUs are gone: they hold the name, and a host may still be writing.

        A request that never ran the job is not waited for if its zone does not answer.
        """
        self._avoided = set()
        if not self._last_row:
            return
        rows = {self._last_row.uid: self._last_row}
        with contextlib.suppress(LedgerError):
            for row in self._context.ledger.rows():
                own = (row.process, row.name) == (self._last_row.process, self._name)
                if own and row.mode in LEAVING and not row.delete_after:
                    rows[row.uid] = row
        pending, announced = [Removal(self._context, row) for row in rows.values()], False
        while True:
            with _overlap.deadline(self._clock, give_up - self._clock.now() + GRACE_SECONDS):
                _overlap.overlap(self._clock, self._step, pending)
            for removal in pending:
                if self._never_ran(removal) and isinstance(removal.obstacle, CloudError):
                    self._avoided.add(removal.row.ref)
            pending = [
                each
                for each in pending
                if not (each.gone or (self._never_ran(each) and each.row.ref in self._avoided))
            ]
            if not pending:
                return
            ref = pending[0].row.ref
            if self._clock.now() >= give_up:
                raise WaitTimeoutError(f"{ref} is not gone yet, so it was not replaced.")
            if not announced:
                self.story.tell(
                    f"Waiting until {ref} is gone, so that two TPUs never run the job at once."
                )
            announced = True
            self._lease.pause(SLOW)

    def _never_ran(self, removal: Removal) -> bool:
        return bool(self._last_row and removal.row.uid != self._last_row.uid)

    def _step(self, removal: Removal) -> None:
        with _overlap.deadline(self._clock, _LOSER_SECONDS if self._never_ran(removal) else None):
            removal.step()

    def _create(self, give_up: float) -> Tpu:
        description, now = self._bucket.applied_to(self._description), self._clock.now()
        self._lease.raise_if_cancelled()
        if self._expires < math.inf:
            on_compute = any(each.route == "compute" for each in description.choices())
            if self._expires <= now + (SHORTEST_RUN if on_compute else 0):
                raise out_of_time()
            description = self._cap_ttl(description, self._backend.profile.ttl, self._expires - now)
        expires = self._expires if self._expires < math.inf else None
        tpu = create(
            self._backend,
            description,
            scoped=self.is_scoped,
            timeout=None if give_up == math.inf else max(give_up - now, 0),
            prepare=False,
            retry=RetryContext(
                self._name, expires, self._lease.raise_if_cancelled, self._said, self._avoided
            ),
        )
        assert isinstance(tpu, Tpu)
        return tpu

    def _cap_ttl(self, tpu: TpuDescription, inherited: float | None, left: float) -> TpuDescription:
        """Set each choice's ttl to the time left. A ttl shorter than the first TPU's is kept."""
        own = tpu.ttl or inherited
        limits = [left, own if own and own < self._first_ttl else math.inf]
        limits += [LONGEST_FLEX_START] if tpu.tier == FLEX_START else []
        others = tuple(self._cap_ttl(other, own, left) for other in tpu.alternatives)
        # Flex-start has a minimum duration, so worker 0 deletes the TPU at the earlier deadline.
        least = SHORTEST_FLEX_START if (tpu.tier, tpu.route) == (FLEX_START, "compute") else 0
        return replace(tpu, ttl=max(min(limits), least), alternatives=others)


def out_of_time() -> WaitTimeoutError:
    return WaitTimeoutError(
        "The ttl ran out before the job was complete.",
        hint="It covers all attempts together: allow a longer one.",
    )
