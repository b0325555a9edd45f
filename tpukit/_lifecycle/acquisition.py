"""Gets one resource out of several candidates, by trying zones in order or by racing in queues."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from tpukit._lifecycle import ttls
from tpukit._lifecycle.attempt import Attempt, deleted_early, rank
from tpukit._lifecycle.claims import NameClaim, is_name_taken
from tpukit._lifecycle.context import Context, Report
from tpukit._lifecycle.exchanges import Exchanges, silence_note
from tpukit._lifecycle.expiry import start_ttl
from tpukit._lifecycle.failures import Failures
from tpukit._lifecycle.ledger import DISMISSED, LEAVING, Mode, Row
from tpukit._lifecycle.poller import FAST, SLOW, STEADY, deleted_snapshot
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.removal import Removal
from tpukit._lifecycle.steps import Steps
from tpukit._lifecycle.teardown import hand_over
from tpukit._lifecycle.tracker import Tracker
from tpukit._locks import new_event, new_lock
from tpukit._model import lives
from tpukit._model.events import Progress
from tpukit._model.notices import warn
from tpukit._model.orders import Order, Race, Waves
from tpukit._model.snapshots import DELETED, GRANTED, Phase, Ref, Snapshot
from tpukit._overlap import OutOfTimeError, seconds_left
from tpukit._render.progress import say
from tpukit.errors import (
    AuthenticationError,
    CloudError,
    LedgerError,
    NotFoundError,
    TpukitError,
)

_FAST_POLL_SECONDS = 5
# A read that answers for several resources costs less for each, so it stays frequent for longer.
_SHARED_FAST_POLL_SECONDS = 30
_LONG_QUEUE_SECONDS = 60
# A caller that does not wait may exit next, so it stays this long for a slow zone's answer.
_LATE_LOOK_SECONDS = 15
_UNRELIABLE_GUARD = "If this process is killed, tpukit may not clean up after it: "

Found = Sequence[tuple[Order | None, Snapshot]]


class Acquisition:
    """One create across all its candidate zones and alternatives.

    `step` never waits for the resource, so a waiter, a thread or the guard can call it.

    Attributes:
        tracker: Follows the candidate that is closest to ready.
        standings: The latest progress of each candidate.
        finished: The acquisition has succeeded, failed or been cancelled, and sends nothing more.
        on_ready: Called when the winner is ready, before its ttl is started. It must not wait.
    """

    def __init__(
        self,
        context: Context,
        waves: Waves,
        *,
        scoped: bool,
        found: Found = (),
        check: Callable[[], None] = lambda: None,
        claim: NameClaim | None = None,
    ) -> None:
        """`found` are the caller's candidates that already exist.

        `check` is called before each round, and may raise to stop the acquisition.
        """
        self._check = check
        self._claim = claim
        self._context = context
        self._all_waves = waves
        self._scoped = scoped
        self._lock = new_lock()
        self._stop = new_event()
        self._started = context.clock.monotonic()
        self._waves = deque(list(wave) for wave in waves)
        self._unsent: list[Order] = []
        self._live: list[Attempt] = []
        self._removals: list[Removal] = []
        self._removal_steps = Steps[Removal, None](context.clock)
        self._exchanges = Exchanges(context)
        self._failures = Failures()
        self._has_candidate = bool(found)
        self._waiting_for_name = False
        self._error: TpukitError | None = None
        self._read_error: TpukitError | None = None
        self._guard_armed = self._guard_checked = False
        self._has_several = max(sum(map(len, waves)), len(found)) > 1
        self._unpublished: deque[Progress | str] = deque()
        self.standings: dict[Ref, Progress] = {}
        self.leading_order = found[0][0] if found else waves[0][0]
        self.finished = False
        self.on_ready: Callable[[], None] | None = None
        if found:
            self._adopt_existing(found)
            first = found[0][1]
        else:
            first = context.drivers(waves[0][0].ref.driver).expected(waves[0][0])
        self.tracker = Tracker(context.poller, context.clock, first, choosing=self._has_several)

    @property
    def interval(self) -> float:
        """Seconds until the next step."""
        waited = self._context.clock.monotonic() - self._started
        is_shared = self._context.poller.reads_several
        fast_for = _SHARED_FAST_POLL_SECONDS if is_shared else _FAST_POLL_SECONDS
        if self._removals or not self._live or waited <= fast_for:
            return FAST
        queued = all(attempt.snapshot.phase is Phase.WAITING for attempt in self._live)
        return SLOW if queued and waited > _LONG_QUEUE_SECONDS else STEADY

    @property
    def failed(self) -> bool:
        return self._error is not None

    @property
    def is_placed(self) -> bool:
        """Whether Google has accepted a create, or there was a resource to attach to."""
        return self._has_candidate

    @property
    def silent(self) -> frozenset[Ref]:
        """The candidates whose latest create or read has had no answer."""
        return frozenset(self._exchanges.silent)

    def step(self, report: Report | None = None) -> bool:
        """Returns whether the resource is ready. If all candidates failed, every call raises."""
        # Another thread's step may be waiting for Google, with a later deadline or none.
        if not self._lock.acquire(timeout=min(seconds_left(), threading.TIMEOUT_MAX)):
            return False
        try:
            try:
                return self._step()
            finally:
                self._lock.release()
        finally:
            self._publish(report or _report_alarms)

    def _step(self) -> bool:
        if self._error:
            raise self._error
        if self.finished:
            return self.tracker.snapshot.phase is Phase.READY
        try:
            while seconds_left() and self._advance():
                pass
        except TpukitError as error:
            # A candidate that cannot be read may be fine, so a later wait can continue.
            unreadable = error is self._read_error or isinstance(error, AuthenticationError)
            if not (unreadable and self._live):
                self._error = error
            elif not (self._scoped or hasattr(error, "__notes__")):
                refs = ", ".join(str(attempt.row.ref) for attempt in self._live)
                error.add_note(f"Still in place, and billing once granted: {refs}.")
            raise
        return self.finished

    def drive_in_background(self) -> None:
        """Continue in a thread, for a caller that does not wait. One candidate needs no thread."""
        while self._is_still_placing() and seconds_left():
            self._context.clock.sleep(FAST)
            self.step()
        if self._has_several and not self.finished:
            run = contextvars.copy_context().run
            threading.Thread(
                target=run, args=[self._step_until_done], name="tpukit-acquire", daemon=True
            ).start()

    def scope(self) -> None:
        """Mark all candidates, present and future, to be deleted when this process ends."""
        with self._lock:
            self._scoped = True
            for attempt in self._live:
                attempt.row = replace(self._context.row_for(attempt.snapshot), mode=Mode.SCOPED)
                self._context.ledger.put(attempt.row)
                self._arm_guard(attempt.row)
            self._warn_if_guard_unreliable()
        self._publish(_report_alarms)

    def cancel(self, *, everything: bool = False) -> list[Row]:
        """Stop sending. Returns the rows to delete: those that this object created, or all."""
        self._stop.set()
        with self._lock:
            self.finished, self.tracker.choosing = True, False
            self._removal_steps.stop()
            for attempt in self._live:
                self._exchanges.stop(attempt)
            rows = [attempt.row for attempt in self._live if attempt.sent or everything]
            for ref in self.standings.keys() & {row.ref for row in rows}:
                self.standings[ref] = Progress(ref, "WITHDRAWN")
            rows += [removal.row for removal in self._removals if not removal.finished]
            self._live, self._removals = [], []
            return list({row.uid: row for row in rows}.values())

    def _is_still_placing(self) -> bool:
        """Whether creates would be lost if the process ended now."""
        with self._lock:
            awaits_name = bool(self._waiting_for_name or self._unsent) and not self._live
            is_young = self._context.clock.monotonic() - self._started < _LATE_LOOK_SECONDS
            awaits_name |= bool(is_young and self._claim and self._claim.late_looks)
            return not self.finished and (awaits_name or self._exchanges.is_getting_on)

    def _step_until_done(self) -> None:
        clock, poller = self._context.clock, self._context.poller
        while not clock.wait(self._stop, poller.until_tick(self.interval)):
            try:
                self.step()
            except TpukitError as error:
                if self.failed:
                    hand_over(self._context, self.cancel())
                    deleted = deleted_snapshot(self.tracker.snapshot)
                    self.tracker.set_snapshot(replace(deleted, error=error))

    def _add_progress(self, progress: Progress) -> None:
        self.standings[progress.ref] = progress
        self._unpublished.append(progress)

    def _publish(self, report: Report) -> None:
        """Send progress and warnings. They run users' code, so the lock is not held meanwhile."""
        while True:
            try:
                each = self._unpublished.popleft()
            except IndexError:
                return
            if isinstance(each, str):
                warn(each)
            else:
                report(each)

    def _adopt_existing(self, found: Found) -> None:
        self._live = [Attempt.found(self._context, order, snapshot) for order, snapshot in found]
        adopted = [order for order, _ in found]
        while self._waves:
            wave = self._waves.popleft()
            if any(order in adopted for order in wave):
                self._unsent = [order for order in wave if order not in adopted]
                break
        if self._claim:
            self._claim.mark_checked(attempt.row.uid for attempt in self._live)
        self._take_over_race()

    def _join_other_creates(self) -> None:
        """Follow the resources that another create of this name made, instead of making more."""
        if not self._claim:
            return
        found, self._waiting_for_name = self._claim.other_creates()
        followed = {attempt.row.uid for attempt in self._live}
        if not (found := [each for each in found if each[1].uid not in followed]):
            return
        if not self._has_candidate:
            self._claim.on_join()
        self._has_candidate = True
        self._live += [Attempt.found(self._context, order, snapshot) for order, snapshot in found]
        joined = {snapshot.ref for _, snapshot in found}
        if rest := [order for order in self._unsent if order.ref not in joined]:
            self._waves.appendleft(rest)
        self._unsent = []
        self._take_over_race()

    def _take_over_race(self) -> None:
        if len(self._live) > 1 or self._live[0].row.mode is Mode.RACING:
            # This process now runs the race, so its guard must be told.
            for attempt in (each for each in self._live if each.row.mode not in LEAVING):
                attempt.row = replace(attempt.row, mode=Mode.RACING, process=str(Process.current()))
                self._context.ledger.put(attempt.row)
            self._arm_guard(self._live[0].row)

    def _advance(self) -> bool:
        """Run one round. Returns True if another round should follow at once."""
        self._check()
        if self._claim:
            self._claim.judge_late_looks()
        self._step_removals()
        self._take_in_sends()
        if not self._live:
            self._submit_next()
        elif self._waiting_for_name or any(each.row.race and not each.sent for each in self._live):
            self._join_other_creates()
        self._warn_if_guard_unreliable()
        if not self._live:
            return not (self._unsent or self._waiting_for_name)
        self._check_candidates()
        if not self._live:
            return True
        self._choose_leader()
        return False

    def _check_candidates(self) -> None:
        exchanges, refused = self._exchanges, []
        checks = exchanges.checks(self._live, self.interval, has_several=self._has_several)
        for attempt in list(self._live):
            ref = attempt.row.ref
            no_answer = Progress(ref, attempt.snapshot.state, silence_note())
            if attempt not in checks:
                exchanges.silent.add(ref)
                self._add_progress(no_answer)
                continue
            try:
                failure = checks[attempt]()
            except TpukitError as error:
                self._add_progress(no_answer)
                if isinstance(error, CloudError):
                    exchanges.silent.add(ref)
                else:
                    refused.append(error)
                continue
            exchanges.silent.discard(ref)
            if failure:
                self._fail(attempt, failure)
            else:
                self._add_progress(Progress(ref, attempt.snapshot.state))
        # Wait through an outage, and do not let one zone's refusal stop the other zones.
        if refused and len(refused) == len(self._live):
            self._read_error = refused[0]
            raise refused[0]

    def _submit_next(self) -> None:
        live_before = len(self._live)
        self._join_other_creates()
        if self._waiting_for_name or len(self._live) > live_before:
            return
        if not self._unsent:
            if not self._waves:
                raise self._failures.combined_error()
            self._unsent = self._waves.popleft()
        racing = len(self._unsent) + len(self._live) > 1
        taken = {removal.row.ref for removal in self._removals if not removal.gone}
        taken |= {e.ref for e in self._unsent if self._context.abandoned_delete(e.ref).was(True)}
        sent: list[Attempt] = []
        for order in [order for order in self._unsent if order.ref not in taken]:
            mode = Mode.SCOPED if self._scoped else Mode.RACING if racing else Mode.KEPT
            # Arming again would wait for the guard to start. It stays while it has such a row.
            attempt = self._submit(order, mode, is_guarded=any(each in self._live for each in sent))
            if attempt is None:
                self._waiting_for_name = True
                break
            sent.append(attempt)
            if not self._exchanges.is_sending:
                self._take_in_sends()
        if sent:
            self._exchanges.await_sends(self._stop, has_next=bool(self._waves) and not live_before)
            self._take_in_sends()

    def _submit(self, unsent: Order, mode: Mode, *, is_guarded: bool) -> Attempt | None:
        """Returns None if another create has claimed the name.

        Wherever Ctrl-C falls, a row must be gone or known to `cancel`. The guard would take any
        other for a race whose owner was killed, and ask every zone again.
        """
        order = unsent.again()
        attempt = Attempt.new(self._context, order, mode)
        try:
            if self._claim is None:
                self._context.ledger.put(attempt.row)
            elif not self._claim.write(attempt.row):
                return None
            self._context.history.requested(order, attempt.snapshot)
            has_ttl = ttls.watch(self._context, attempt.snapshot)
            if mode is not Mode.KEPT and not is_guarded:
                self._arm_guard(attempt.row)
            elif has_ttl and not is_guarded:
                self._context.guard.arm()
            self._unsent.remove(unsent)
            self._live.append(attempt)
        except BaseException:
            self._context.remove_row(attempt.row)
            raise
        self._exchanges.send(attempt, order)
        return attempt

    def _take_in_sends(self) -> None:
        """Judge every create that has ended, even if an earlier one ends the search."""
        exchanges, fatal = self._exchanges, []
        give_up = bool(self._waves) and all(map(exchanges.has_unanswered_create, self._live))
        for attempt, error in exchanges.ended_sends(give_up=give_up):
            if error is None:
                self._has_candidate = True
            elif isinstance(error, OutOfTimeError) and attempt.order:
                self._drop(attempt, refused=True)  # Not the zone's fault: a later wait tries again.
                self._unsent.append(attempt.order)
            else:
                try:
                    self._fail(attempt, error, refused=True)
                except TpukitError as failure:
                    fatal.append(failure)
        if fatal:
            raise fatal[0]

    def _arm_guard(self, row: Row) -> None:
        needs_race = not (self._scoped or self._guard_armed)
        self._context.guard.arm(Race(row.race, self._all_waves) if needs_race else None)
        self._guard_armed = True

    def _warn_if_guard_unreliable(self) -> None:
        """Call only after the create is sent, because this waits for the guard to start."""
        if self._guard_armed and not self._guard_checked:
            self._guard_checked = True
            if unreliable_reason := self._context.guard.unreliable_reason():
                advice = "" if self.tracker.snapshot.ttl else " Set a ttl."
                self._unpublished.append(_UNRELIABLE_GUARD + unreliable_reason + advice)

    def _fail(self, attempt: Attempt, error: TpukitError, *, refused: bool = False) -> None:
        order, ref = attempt.order, attempt.row.ref
        if attempt.stalled:
            raise error
        row = self._context.row_for(attempt.snapshot)
        dismissed = row.race == DISMISSED
        if not refused and row.mode in LEAVING and not dismissed:
            error = deleted_early(ref)  # Someone asked to delete it, and that is final.
        if refused or error.google_message or not isinstance(error, NotFoundError):
            cause = lives.cause_of(error, refused=refused)
            self._context.history.decide(ref, attempt.row.uid, *cause)
        self._drop(attempt, refused=refused)
        if order:
            with contextlib.suppress(TpukitError):
                error = self._context.drivers(ref.driver).explain(error, order)
        error.operation = error.operation or attempt.row.operation or None
        if self._claim and order and is_name_taken(error, ref):
            self._claim.refused(ref, error)
            self._unsent.append(order)
            self._waiting_for_name = True
            return
        # A deleted resource is not created again. If one request of a race is deleted, the other
        # requests continue.
        explained = refused or dismissed or error.google_message
        deleted = isinstance(error, NotFoundError) and not explained
        self._add_progress(Progress(ref, DELETED if deleted else "FAILED", error.message))
        # If the name is taken, another zone would only make a second resource of that name.
        if error.ends_search or is_name_taken(error, ref) or (deleted and not self._live):
            raise error
        # A refused call has already been retried.
        if self._failures.add(ref, order, error) and order and not refused:
            self._unsent.append(order)

    def _drop(self, attempt: Attempt, *, refused: bool) -> None:
        if refused and not attempt.row.doubt_until:
            self._context.remove_row(attempt.row)
            self._live.remove(attempt)
            return
        self._discard(attempt)
        if refused:  # The create may still take effect, and this process may be killed meanwhile.
            self._context.guard.arm()

    def _discard(self, attempt: Attempt) -> None:
        self._exchanges.stop(attempt)
        attempt.update_row(mode=Mode.CLOSING, race=DISMISSED, process=str(Process.current()))
        self._removals.append(Removal(self._context, attempt.row, was_used=False))
        self._live.remove(attempt)  # Last, so that `cancel` finds it after Ctrl-C.

    def _choose_leader(self) -> None:
        # In a tie, one that was found may hold work. Then the user's order of zones decides.
        leader, *others = sorted(
            self._live, key=lambda a: (a.unexplained, rank(a.snapshot), a.sent)
        )
        if leader.unexplained:
            return
        if leader.snapshot.phase in GRANTED and (others or leader.snapshot.phase is Phase.READY):
            if not self._mark_winner(leader, others):
                # Another process also runs this race and chose first, or is deleting the leader.
                self._live.remove(leader)
                if not self._live:
                    raise deleted_early(leader.row.ref)
                return
            for other in others:
                self._discard(other)
                if other.order:
                    self._unsent.append(other.order)
                if other.snapshot.phase in GRANTED:
                    progress = Progress(other.row.ref, "DELETING", "double grant", alarming=True)
                else:
                    progress = Progress(other.row.ref, "WITHDRAWN")
                self._add_progress(progress)
            self._step_removals()
        elif leader.snapshot.phase is Phase.WAITING and self._unsent:
            self._submit_next()
        self.leading_order = leader.order
        self.tracker.set_snapshot(leader.snapshot)
        if leader.snapshot.phase is Phase.READY:
            self._finish(leader)

    def _mark_winner(self, leader: Attempt, others: Sequence[Attempt]) -> bool:
        try:
            return self._context.ledger.mark_winner(leader.row, [other.row for other in others])
        except LedgerError:  # A full disk must not lose a granted TPU.
            return True

    def _step_removals(self) -> None:
        steps = {removal: removal.step for removal in self._removals}
        silent = all(removal.row.ref in self._exchanges.silent for removal in self._removals)
        for step in self._removal_steps.take(steps, 0 if silent else FAST, patient=False).values():
            try:
                step.result()
            except TpukitError:
                if not self._live:  # Otherwise the guard gets this delete in `_finish`.
                    raise
        self._removals = [removal for removal in self._removals if not removal.finished]

    def _finish(self, winner: Attempt) -> None:
        with contextlib.suppress(LedgerError):
            self._context.ledger.keep(winner.row)
        self.tracker.choosing = False
        if on_ready := self.on_ready:
            on_ready()
        start_ttl(self._context, self.tracker)
        leftovers = [removal.row for removal in self._removals if not removal.finished]
        self._removals = []
        if leftovers and (unreliable_reason := hand_over(self._context, leftovers)):
            refs = ", ".join(str(row.ref) for row in leftovers)
            note = f"run `tpukit reap` for {refs}: {unreliable_reason}"
            self._add_progress(Progress(winner.row.ref, "READY", note, alarming=True))
        self.finished = True
        self._stop.set()


def _report_alarms(progress: Progress) -> None:
    """The report for when nobody waits: prints only alarming progress."""
    if progress.alarming:
        say(f"{progress.ref}: {progress.state} ({progress.note})")
