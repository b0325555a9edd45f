"""The life of one request, as the history keeps it, and how each observation changes it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from tpukit import errors
from tpukit._model import labels
from tpukit._model.cost import Pauses
from tpukit._model.durations import format_duration, format_moment, moment
from tpukit._model.snapshots import DEAD, Phase, Ref, Snapshot

# The outcomes. The history's file stores these words, so they can never change.
WAITING, RUNNING, STOPPED = "waiting", "running", "stopped"
DELETED, ELSEWHERE, ORPHANED = "deleted", "deleted elsewhere", "orphaned"
PREEMPTED, TTL, IDLE = "preempted", "ttl", "idle"
STOCKOUT, QUOTA, TIMEOUT, REFUSED, FAILED = "stockout", "quota", "timeout", "refused", "failed"
LOST_RACE, WITHDRAWN = "lost race", "withdrawn"
NEVER_GRANTED = (STOCKOUT, QUOTA, TIMEOUT, REFUSED, FAILED, LOST_RACE, WITHDRAWN)
RACE_WAS_LOST = "Another zone or alternative was granted first."

DRIVER_VM = "driver VM"
"""What is billed, in place of a TPU type, for the VM of a launched run."""

UNSEEN_SECONDS = 30
"""A change that follows a longer gap between two reads happened at an unknown time."""

# Reads can lag, so for this long after an end they may still show the resource.
_LAG_SECONDS = 120
# A host's clock, by which a watchdog goes, may be a little ahead of Google's.
_EARLY_SECONDS = 5
_MOST_PAUSES = 20
_TAKEN_BACK = "Google took it back."
_ENDING = (*DEAD, Phase.DELETING, Phase.GONE)
_BY_ERROR: dict[type[BaseException], str] = {
    errors.CapacityError: STOCKOUT,
    errors.QuotaError: QUOTA,
    errors.PreemptedError: PREEMPTED,
    errors.WaitTimeoutError: TIMEOUT,
}

Span = tuple[float, float]


class Milestone(NamedTuple):
    """One of Google's operations on a resource's name.

    Attributes:
        what: "create", or the outcome that it causes: `PREEMPTED`, `TTL`, `IDLE` or `DELETED`.
        finished: When it succeeded, if it has.
        by: The account that asked for it, where Google says.
    """

    began: float
    what: str
    finished: float | None = None
    by: str = ""


@dataclass(frozen=True, slots=True)
class Life:
    """One create call and what became of it. Times are seconds since the epoch.

    Attributes:
        seen: When the resource was last known not to have ended.
        accelerator: The TPU type that is billed, or `DRIVER_VM`. Empty if there is no price.
        state: The outcome to show until it ends.
        started: When billing began.
        ready_noticed: `ready` is only when tpukit looked. So is `ended` with `ended_noticed`.
        cause: The outcome, if it is known. It can be known before the end.
        pauses: When it was seen stopped.
        may_cost_less: It may have been stopped, or not yet granted, while nobody looked.
        asked: Google has been asked for its own times.
    """

    uid: str
    driver: str
    zone: str
    name: str
    requested: float
    seen: float
    google_id: str = ""
    type: str = ""
    tier: str = ""
    accelerator: str = ""
    slices: int = 1
    state: str = WAITING
    started: float | None = None
    ready: float | None = None
    ready_noticed: bool = False
    ended: float | None = None
    ended_noticed: bool = False
    cause: str = ""
    reason: str = ""
    ttl: float | None = None
    expires: float | None = None
    idle_timeout: float | None = None
    pauses: tuple[Span, ...] = ()
    may_cost_less: bool = False
    asked: bool = False

    @property
    def ref(self) -> Ref:
        return Ref(self.driver, self.zone, self.name)

    @property
    def outcome(self) -> str:
        return self.verdict[0]

    @property
    def verdict(self) -> tuple[str, str]:
        """The outcome and the reason. Where nothing stated a cause, they are inferred."""
        if self.ended is None:
            return self.state, ""
        if self.cause:
            return self.cause, self.reason
        # Google forgets the operations that show a delete for idleness.
        maybe = " Its idle timeout may have deleted it." if self.idle_timeout else ""
        start = self.started or self.seen
        deadline = self.expires or (start + self.ttl if self.ttl else None)
        if deadline and self.ended >= deadline - _EARLY_SECONDS:
            ran_out = f"Its ttl ran out at {format_moment(moment(deadline))}."
            doubt = " Nobody saw it end, so it may have ended earlier."
            return TTL, ran_out + (doubt + maybe if self.ended_noticed else "")
        return (
            ELSEWHERE,
            self.reason or f"tpukit on this machine did not record deleting it.{maybe}",
        )

    @property
    def wait(self) -> float | None:
        """Seconds from the request until it was ready. None if that is not known."""
        if self.ready is None or self.ready_noticed:
            return None
        return max(self.ready - self.requested, 0)

    @property
    def lifetime(self) -> float | None:
        """Seconds from ready to ended. With `ended_noticed` this is an upper bound."""
        began = self.started if self.ready_noticed or self.ready is None else self.ready
        if began is None or self.ended is None or self.billed_from is None:
            return None
        return max(self.ended - began, 0)

    @property
    def billed_from(self) -> float | None:
        """None if nothing was billed. For a request that was granted unseen, the earliest time."""
        if self.ready is not None:
            return self.started or self.ready
        if self.may_cost_less and self.cause not in NEVER_GRANTED:
            return self.started or self.seen
        return None

    def billed_seconds(self, now: float) -> float:
        if (start := self.billed_from) is None:
            return 0
        paused = sum(end - begin for begin, end in self.pauses)
        return max((self.ended or now) - start - paused, 0)

    def cost_is_upper_bound(self, now: float) -> bool:
        is_stale = self.ended is None and now - self.seen > UNSEEN_SECONDS
        return self.may_cost_less or self.ended_noticed or is_stale

    def described_by(self, snapshot: Snapshot) -> Life:
        """With the snapshot's settings. What a half-deleted resource no longer reports is kept."""
        accelerator, slices = snapshot.chips or (None, self.slices)
        is_driver_vm = self.driver == "instance" and labels.RUN in snapshot.labels
        billed = DRIVER_VM if is_driver_vm else self.accelerator
        return replace(
            self,
            google_id=self.google_id or snapshot.google_id,
            type=self.type or snapshot.type,
            tier=self.tier or snapshot.tier,
            accelerator=accelerator.name if accelerator else billed,
            slices=self.slices if self.accelerator and snapshot.phase in _ENDING else slices,
            ttl=snapshot.ttl or self.ttl,
            expires=snapshot.expires or self.expires,
            idle_timeout=snapshot.idle_timeout or self.idle_timeout,
        )

    def observed(self, snapshot: Snapshot, now: float, pauses: Pauses | None) -> Life:
        """After a read of the resource."""
        life, phase = self.described_by(snapshot), snapshot.phase
        is_back = phase is Phase.READY or not (phase in _ENDING or life.cause)
        if is_back and life.ended is not None and now - life.ended > _LAG_SECONDS:
            # It has outlived its delete, or was started again.
            life = replace(life, ended=None, ended_noticed=False, cause="", reason="", asked=False)
        if life.ended is None:
            since = snapshot.running_since
            life = replace(life, started=life.started or (since.timestamp() if since else None))
            life = _with_pauses(life, pauses, now)
        if phase in _ENDING:
            if snapshot.is_ending_idle:
                life = _because_idle(life)
            elif phase is Phase.LOST:
                life = life.because(PREEMPTED, _TAKEN_BACK)
            elif life.ended is None and (snapshot.error or phase is Phase.FAILED):
                life = life.because(*cause_of(snapshot.error))
            known = snapshot.changed_time
            return life.over(now, known.timestamp() if known else None)
        if life.ended is not None:
            return life
        if life.ready is None and phase in (Phase.READY, Phase.STOPPED):
            life = _become_ready(life, snapshot, now)
        state = STOPPED if phase is Phase.STOPPED else RUNNING if life.ready else WAITING
        return replace(life, seen=max(now, life.seen), state=state)

    def because(self, outcome: str, reason: str) -> Life:
        """With the cause of its end. The first cause counts: a delete follows most others."""
        return self if self.cause else replace(self, cause=outcome, reason=reason)

    def over(self, now: float, at: float | None = None) -> Life:
        """Ended, at the time `at` if that is known."""
        if self.ended is not None:
            return self
        is_unseen = now - self.seen > UNSEEN_SECONDS
        may_have_run = self.ready is None and (at or now) - self.seen > UNSEEN_SECONDS
        return replace(
            self,
            ended=max(at or now, self.requested),
            ended_noticed=is_unseen and not at,
            may_cost_less=self.may_cost_less or may_have_run,
        )

    def explained_by(self, milestones: list[Milestone]) -> Life:
        """With Google's times in place of those at which tpukit only noticed a change."""
        create, ending = self.own_milestones(milestones)
        life = replace(self, asked=True)
        if create and create.finished and (life.ready_noticed or life.ready is None):
            life = replace(life, ready=create.finished, ready_noticed=False)
            life = replace(life, started=life.started or create.began)
        if not (ending and life.ended and ending.began <= life.ended + _EARLY_SECONDS):
            return life
        if ending.what == PREEMPTED:
            life = life.because(PREEMPTED, _TAKEN_BACK)
        elif ending.what == TTL:
            life = life.because(TTL, "Google ended it when its time ran out.")
        elif ending.what == IDLE:
            life = _because_idle(life)
        elif life.cause in (PREEMPTED, *NEVER_GRANTED):
            return life  # The delete only cleared away what had ended before.
        elif ending.by and not life.cause:
            life = replace(life, reason=f"{ending.by} deleted it.")
        return replace(life, ended=ending.began, ended_noticed=False)

    def own_milestones(self, every: list[Milestone]) -> tuple[Milestone | None, Milestone | None]:
        """Its create and its end, among those of every resource that has had its name."""
        every = sorted(every, key=lambda each: each.began)
        creates = [each for each in every if each.what == "create"]
        create = min(creates, key=lambda each: abs(each.began - self.requested), default=None)
        if create and abs(create.began - self.requested) <= UNSEEN_SECONDS:
            later = every[every.index(create) + 1 :]
        else:
            create, later = None, [each for each in every if each.began >= self.seen]
        return create, later[0] if later and later[0].what != "create" else None


@dataclass(frozen=True)
class JobNote:
    """What was last seen of a job. Its text is masked.

    Attributes:
        exit_codes: By worker, for the workers on which it has ended.
        last_lines: The end of the log of the workers where it failed, or else of the first.
    """

    id: str
    name: str
    command: str
    status: str
    exit_codes: dict[int, int]
    last_lines: str


def cause_of(error: errors.TpukitError | None, *, refused: bool = False) -> tuple[str, str]:
    """The outcome and the reason for a request that failed."""
    if error is None:
        return FAILED, "Google gave no reason."
    known = (outcome for kind, outcome in _BY_ERROR.items() if isinstance(error, kind))
    reason = " ".join(filter(None, [error.message, error.google_message]))
    return next(known, REFUSED if refused else FAILED), reason


def _because_idle(life: Life) -> Life:
    timeout = f" of {format_duration(life.idle_timeout)}" if life.idle_timeout else ""
    return life.because(
        IDLE, f"It deleted itself: every host was idle for its idle_timeout{timeout}."
    )


def _become_ready(life: Life, snapshot: Snapshot, now: float) -> Life:
    if now - life.seen <= UNSEEN_SECONDS:
        return replace(life, ready=now)
    # For a request that queued, Google's time of the grant is nearer than the time of a look.
    since, created = snapshot.running_since, snapshot.create_time
    if since and created and since > created and since.timestamp() >= life.seen:
        return replace(life, ready=since.timestamp())
    return replace(life, ready=now, ready_noticed=True)


def _with_pauses(life: Life, pauses: Pauses | None, now: float) -> Life:
    if pauses is None:
        return life
    spans = list(life.pauses)
    if (more := pauses.seconds - sum(end - begin for begin, end in spans)) > 0.001:
        if spans and (life.state == STOPPED or len(spans) >= _MOST_PAUSES):
            spans[-1] = spans[-1][0], spans[-1][1] + more
        else:
            spans.append((now - more, now))
    return replace(life, pauses=tuple(spans), may_cost_less=pauses.may_be_more)
