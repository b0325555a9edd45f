"""The working state behind a handle, and the steps from its create to its delete."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

from tpukit._core import registry
from tpukit._core.backend import Backend
from tpukit._core.preparation import Preparation
from tpukit._core.registry import Kind
from tpukit._core.rivals import rival_rows
from tpukit._lifecycle import expiry, ttls
from tpukit._lifecycle.acquisition import Acquisition
from tpukit._lifecycle.attempt import not_ready_error
from tpukit._lifecycle.driver import Driver
from tpukit._lifecycle.ledger import GUARDED, Row
from tpukit._lifecycle.poller import deleted_snapshot
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.supervisor_leases import cancel_supervisors
from tpukit._lifecycle.teardown import finishing_command, hand_over, tear_down
from tpukit._lifecycle.timeout import Timeout
from tpukit._lifecycle.tracker import Tracker
from tpukit._lifecycle.waiting import wait_until_ready
from tpukit._model import cost, labels, lives
from tpukit._model.descriptions import Description
from tpukit._model.durations import format_moment, moment
from tpukit._model.notices import warn
from tpukit._model.snapshots import Phase, Snapshot
from tpukit._overlap import OutOfTimeError, deadline, no_deadline, seconds_left
from tpukit._render.progress import say
from tpukit.errors import AuthenticationError, TeardownError, TpukitError, WaitTimeoutError

# After a timeout, how long a create waits for its deletes before it leaves them to the guard.
_WITHDRAWAL_SECONDS = 3


class Resource:
    """One resource. tpukit's own code works with this, and users get a `Handle` on it.

    A kind can override `prepare`, `finish_work`, `before_delete` and `resume`.

    Attributes:
        acquisition: The search for capacity, if this process started it or joined it.
        created: Whether this call created the resource, so that `with` deletes it.
    """

    can_be_undeletable: ClassVar[bool] = False
    """Whether `delete` first asks Google if a setting forbids the delete."""

    def __init__(
        self,
        backend: Backend,
        tracker: Tracker,
        *,
        acquisition: Acquisition | None = None,
        description: Description | None = None,
        created: bool = False,
    ) -> None:
        self.backend = backend
        self.context = backend.context
        self.tracker = tracker
        self.acquisition = acquisition
        self.description = description or Description()
        self.created = created
        self.prepared = False
        self._pid = os.getpid()
        self._preparation = Preparation(self.context.clock)

    @property
    def snapshot(self) -> Snapshot:
        return self.tracker.snapshot

    @property
    def granted(self) -> Description:
        """The description, or the alternative of it that Google granted."""
        order = self.acquisition and self.acquisition.leading_order
        return order.description if order else self.description

    @property
    def driver(self) -> Driver:
        return self.context.drivers(self.snapshot.ref.driver)

    @property
    def kind(self) -> Kind:
        return registry.kind_of(self.snapshot.ref.driver)

    @property
    def has_spec(self) -> bool:
        """False for a resource that was only attached by its name."""
        return type(self.granted) is not Description

    @property
    def is_own(self) -> bool:
        return self.backend.owns(self.snapshot)

    @property
    def has_watchdog(self) -> bool:
        snapshot = self.snapshot
        return snapshot.phase is not Phase.GONE and self.context.watchdogs.applies_to(snapshot)

    @property
    def known_protection(self) -> str | None:
        """The handle's `protection`, with no call to Google."""
        context, snapshot = self.context, self.snapshot
        if snapshot.phase is Phase.GONE:
            return None
        failing = context.watchdogs.status(snapshot).problem
        if snapshot.enforcer and not failing:
            return snapshot.enforcer
        row = context.row_for(snapshot)
        if row.mode in GUARDED and context.guard.covers(row.process):
            return "guard"
        ttl_is_guarded = failing and ttls.is_covered(context, snapshot)
        return "guard" if ttl_is_guarded and not context.guard.unreliable_reason() else None

    def prepare(self) -> None:
        """Runs once, when the resource is ready."""

    def finish_work(self) -> None:
        """Runs before the normal end of a `with` block deletes the resource."""

    def before_delete(self) -> None:
        """Release what this process holds for the resource."""

    def resume(self) -> None:
        """Runs when `create` finds the resource stopped."""
        raise not_ready_error(self.snapshot)

    def cost_until(self, now: float) -> cost.Estimate:
        """The total is unknown if the resource ended at an unknown time."""
        until = self.tracker.seen_at if self.snapshot.phase is Phase.GONE else now
        pauses = self.context.pauses.until(self.snapshot, until)
        spent = cost.cost_so_far(self.snapshot, until, self.backend.profile.prices, pauses)
        if self.tracker.ended_unseen:
            return replace(spent, total=None, seconds=None, is_upper_bound=False)
        return spent

    def refresh(self) -> Self:
        if self.acquisition and self.tracker.choosing:
            self.context.poller.changed(self.snapshot.ref)
            self.acquisition.step()
        elif self.snapshot.phase is not Phase.GONE:
            self.context.poller.refresh(self.snapshot.ref)
        return self

    def wait(self, timeout: Timeout | None = None) -> None:
        timeout = timeout or Timeout(self.context.clock)
        self._await_ready(timeout)
        if not self.prepared:
            with timeout.over(f"The set-up of {self.snapshot.ref}"):
                self._preparation.run(self.prepare)
            self.prepared = True

    def delete(self, force: bool = False) -> None:
        if self.can_be_undeletable:
            # A teardown would refuse too, but would then leave the delete to the guard.
            with contextlib.suppress(TpukitError):
                self.context.poller.refresh(self.snapshot.ref)
            is_there = self.snapshot.phase is not Phase.GONE
            if is_there and (refusal := self.driver.why_undeletable(self.snapshot)):
                raise refusal
        self.backend.require_own(self.snapshot, force)
        rows = self._all_rows()
        if not self.created:
            cancel_supervisors(self.context, rows)
        # An acquisition knows its own race. Without one, another handle or process may run it.
        with rival_rows(self.backend, [] if self.acquisition else [self.snapshot]) as rivals:
            for notice in self._tear_down([*rows, *rivals]):
                warn(notice)

    def enter(self) -> None:
        """Begin a `with` block. The resource is deleted when the block or this process ends."""
        if self.created and self.acquisition:
            try:
                self.acquisition.scope()
                self._label_as_scoped()
            except BaseException as error:
                self._clean_up(self._all_rows(), error)
                raise
        else:
            say(f"{self.snapshot.ref} was only attached, so `with` will not delete it.")

    def exit(self, error: BaseException | None) -> None:
        """End a `with` block."""
        # A forked child that unwinds through the block is not its owner.
        if not self.created or os.getpid() != self._pid:
            return
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._exit_on_error(error)
            return
        try:
            if self.snapshot.phase is not Phase.GONE:
                self.finish_work()
        except BaseException as interruption:
            self._exit_on_error(interruption)
            raise
        self.delete()

    def existing(self) -> Snapshot:
        """A fresh snapshot. Raises if it is gone, since a change by name could hit another."""
        if self.refresh().snapshot.phase is Phase.GONE:
            raise not_ready_error(self.snapshot)
        return self.snapshot

    def begin(self, *, scoped: bool, wait: bool, timeout: Timeout, prepare: bool) -> None:
        """Send the create. If that fails or is interrupted, withdraw what was sent."""
        assert self.acquisition
        try:
            with ttls.checking_account(self.context, self.tracker):
                if wait and prepare:
                    self.wait(timeout)
                elif wait:
                    self._await_ready(timeout)
                else:
                    self._send_only(self.acquisition, timeout)
            if not self.created:
                with timeout.over("Attaching"):
                    self.review_ttl()
        except BaseException as error:
            if isinstance(error, AuthenticationError) and not (scoped or self.acquisition.failed):
                raise  # The request stays queued, and after a login the same cell attaches.
            if self.created and self.snapshot.phase is Phase.READY:
                self._exit_on_error(error, timeout)
            else:
                rows = self.acquisition.cancel()
                for row in rows if isinstance(error, WaitTimeoutError) else ():
                    reason = "It was not ready before the timeout."
                    self.context.history.decide(row.ref, row.uid, lives.TIMEOUT, reason)
                if isinstance(error, WaitTimeoutError):
                    rows = self._hand_over_silent(self.acquisition, rows, error)
                self._clean_up(rows, error, timeout)
            raise

    def reconcile(self) -> None:
        if self.snapshot.phase is Phase.READY:
            self.driver.reconcile(self.granted, self.snapshot)
            self.refresh()

    def on_attach(self) -> None:
        """Start the ttl if nobody has yet, and warn if nothing enforces it."""
        if self.is_own:
            expiry.start_ttl(self.context, self.tracker)
        if until := self.context.row_for(self.snapshot).delete_after:
            say(f"{self.snapshot.ref} is kept until {format_moment(moment(until))}; see extend().")
        self.review_ttl()
        self.warn_if_unprotected()

    def review_ttl(self) -> None:
        """Check that the watchdog runs. If it does not, the owner's guard enforces the ttl."""
        if self.has_watchdog:
            self.context.watchdogs.refresh(self.snapshot)
            if self.is_own:
                ttls.enforce_by_guard(self.context, self.snapshot, is_new=False)

    def warn_if_unprotected(self) -> None:
        snapshot = self.snapshot
        if snapshot.ttl and snapshot.phase is Phase.STOPPED and not snapshot.enforcer:
            self.context.watchdogs.refresh(snapshot)
            warn(
                f"While {snapshot.ref} is stopped, nothing enforces its ttl. It stays stopped "
                "until it is started, deleted or reaped."
            )

    def _send_only(self, acquisition: Acquisition, timeout: Timeout) -> None:
        with timeout.over(f"The create of {self.snapshot.ref}"):
            acquisition.step()
            acquisition.drive_in_background()
            if not (seconds_left() or acquisition.is_placed):
                raise OutOfTimeError("No zone had accepted it.")

    def _hand_over_silent(
        self, acquisition: Acquisition, rows: Sequence[Row], error: BaseException
    ) -> list[Row]:
        """Leave to the guard what Google does not answer for. Returns the rows to delete here."""
        silent = [row for row in rows if row.ref in acquisition.silent]
        if not silent or hand_over(self.context, silent):
            return list(rows)
        for row in silent:
            _add_notice(
                error,
                f"The timeout cut short a request for {row.ref}, which may exist. tpukit's guard "
                "deletes it, and needs this machine to stay on. To make sure, run this later: "
                + finishing_command(self.context, row),
            )
        return [row for row in rows if row not in silent]

    def _await_ready(self, timeout: Timeout) -> None:
        acquisition = self.acquisition
        try:
            with self.backend.progress() as report:
                wait_until_ready(self.context, self.tracker, acquisition, timeout, report)
        except TpukitError as error:
            if acquisition and acquisition.failed:
                self._clean_up(acquisition.cancel(), error, timeout)
            raise

    def _label_as_scoped(self) -> None:
        """Lets `reap` find the owner without the ledger. Some resources refuse the label."""
        snapshot = self.snapshot
        if snapshot.phase is Phase.READY and labels.PROCESS not in snapshot.labels:
            with contextlib.suppress(TpukitError):
                self.driver.relabel(snapshot, {labels.PROCESS: str(Process.current())})

    def _exit_on_error(self, error: BaseException, timeout: Timeout | None = None) -> None:
        """Delete the resource, or keep it for `keep_on_error`. Never hides the error."""
        notice = None
        if self.granted.keep_on_error and isinstance(error, Exception):
            try:
                with deadline(self.context.clock, _patience(timeout)):
                    notice = self._keep(self.granted.keep_on_error)
            except BaseException as interruption:
                self._clean_up(self._all_rows(), interruption, timeout)
                raise
        if notice:
            _add_notice(error, notice)
        else:
            self._clean_up(self._all_rows(), error, timeout)

    def _keep(self, seconds: float) -> str | None:
        """Returns what to tell the user, or None if there is nothing to look at."""
        with contextlib.suppress(TpukitError):
            self.refresh()
        snapshot = self.snapshot
        if snapshot.phase not in (Phase.READY, Phase.BUSY, Phase.STOPPED):
            return None
        until, unreliable_reason = expiry.keep_for(self.context, snapshot, seconds)
        command = finishing_command(self.context, self.context.row_for(snapshot))
        kept = f"{snapshot.ref} is kept until {format_moment(moment(until))}."
        if unreliable_reason:
            kept += f" Nothing may delete it then: {unreliable_reason}"
        return f"{kept} To end it sooner: {command}"

    def _clean_up(
        self, rows: Sequence[Row], error: BaseException, timeout: Timeout | None = None
    ) -> None:
        try:
            with no_deadline():
                notices = self._tear_down(rows, _patience(timeout))
        except TeardownError as failure:
            notices = [str(failure)]
        except Exception as failure:
            notices = [f"The teardown failed ({type(failure).__name__}): {failure}"]
        for notice in notices:
            _add_notice(error, notice)

    def _all_rows(self) -> list[Row]:
        rows = self.acquisition.cancel(everything=True) if self.acquisition else []
        snapshot = self.snapshot
        known = any(row.uid == snapshot.uid for row in rows)
        return rows if known or not snapshot.raw else [*rows, self.context.row_for(snapshot)]

    def _tear_down(self, rows: Sequence[Row], patience: float = math.inf) -> list[str]:
        if not rows:
            return []
        self._preparation.stop()
        self.before_delete()
        with self.backend.progress() as report:
            notices = tear_down(self.context, rows, report, patience)
        snapshot = self.snapshot
        if not notices and (not snapshot.raw or any(row.uid == snapshot.uid for row in rows)):
            self.tracker.set_snapshot(deleted_snapshot(snapshot))
        return notices


def resource_on(
    backend: Backend, snapshot: Snapshot, description: Description | None = None
) -> Resource:
    """The `Resource` for a snapshot of something that already exists."""
    context, kind = backend.context, registry.kind_of(snapshot.ref.driver)
    tracker = Tracker(context.poller, context.clock, snapshot)
    return kind.resource.value(backend, tracker, description=description)


def _patience(timeout: Timeout | None) -> float:
    return timeout.left + _WITHDRAWAL_SECONDS if timeout else math.inf


def _add_notice(error: BaseException, notice: str) -> None:
    """Print the notice and add it to the error, since the user may see only one of them."""
    error.add_note(f"tpukit: {notice}")
    say(notice)
