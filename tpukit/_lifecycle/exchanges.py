"""An acquisition's creates and reads, overlapped so that a zone that hangs delays no other."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from tpukit._lifecycle.attempt import Attempt
from tpukit._lifecycle.context import Context
from tpukit._model.orders import Order
from tpukit._model.snapshots import Ref
from tpukit._overlap import (
    Call,
    OutOfTimeError,
    deadline,
    in_time,
    no_deadline,
    recent_rate_limit,
    seconds_left,
    wait_for,
    wait_for_most,
    wait_for_stragglers,
)
from tpukit.errors import CloudError, TpukitError

# How long a step waits for a zone after the others. Its call goes on, and a later step takes it up.
_STRAGGLER_SECONDS = 0.5
# A read that all candidates share may take this long. Then each is read alone, until all answer.
_SHARED_READ_SECONDS = 3
_ALONE_SECONDS = 60
# A create without a reply is given up after this long, if another choice waits behind it.
_SILENT_CREATE_SECONDS = 15
_SHORTEST_SILENCE_SECONDS = 2
_HANGING_SECONDS = 5
_GLANCE_SECONDS = 0.05
_ENDING_SECONDS = 0.2

T = TypeVar("T")
Check = Callable[[], TpukitError | None]


def silence_note() -> str:
    """For the progress of a resource whose latest request has told nothing of it."""
    return "over Google's rate limit" if recent_rate_limit() else "no answer from Google"


class _Send(NamedTuple):
    call: Call[TpukitError | None]
    patience: float


class Exchanges:
    """The calls under way for an acquisition's candidates. Use it under the acquisition's lock.

    Attributes:
        silent: The candidates whose latest create or read has had no answer.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._clock = context.clock
        # The create's own deadline. A later wait with a short timeout must not hurry its zones.
        self._until = self._clock.monotonic() + seconds_left()
        self._sends: dict[Attempt, _Send] = {}
        self._checks: dict[Attempt, Call[TpukitError | None]] = {}
        self._alone_until: dict[Ref, float] = {}
        self.silent: set[Ref] = set()

    @property
    def is_sending(self) -> bool:
        return any(not send.call.done for send in self._sends.values())

    @property
    def is_getting_on(self) -> bool:
        """Whether a create is under way that does not hang, such as one that waits for its turn."""
        calls = (send.call for send in self._sends.values())
        return any(not call.done and call.silent_for < _HANGING_SECONDS for call in calls)

    def send(self, attempt: Attempt, order: Order) -> None:
        """Begin the create. Its row must already be in the ledger."""

        def submit() -> TpukitError | None:
            try:
                attempt.submit(order)
            except TpukitError as error:
                is_cut_short = isinstance(error, CloudError) and not seconds_left()
                return OutOfTimeError(error.message, transient=True) if is_cut_short else error
            return None

        # Half of a short timeout is left for the next choice.
        left = self._until - self._clock.monotonic()
        patience = min(_SILENT_CREATE_SECONDS, left / 2) if left > 0 else _SILENT_CREATE_SECONDS
        patience = max(patience, _SHORTEST_SILENCE_SECONDS)
        self._sends[attempt] = _Send(call := Call(self._clock, submit), patience)
        call.begin()

    def await_sends(self, stop: threading.Event, *, has_next: bool) -> None:
        """Wait until all have ended, or one is accepted and the slowest have had their time."""
        sends = self._sends.values()
        while seconds_left() and not stop.is_set():
            if wait_for([send.call for send in sends], _GLANCE_SECONDS):
                return
            if self._is_one_accepted():
                wait_for_stragglers([send.call for send in sends], _STRAGGLER_SECONDS)
                return
            if has_next and self._all_hang():
                return
        # A create that pauses between tries ends at the deadline, and then knows its outcome.
        with no_deadline():
            wait_for([send.call for send in sends], 0 if stop.is_set() else _ENDING_SECONDS)

    def ended_sends(self, *, give_up: bool) -> list[tuple[Attempt, TpukitError | None]]:
        """The creates that have ended, with any error. `give_up` ends them if all hang."""
        give_up, ended = give_up and self._all_hang() and not self._is_one_accepted(), []
        for attempt, (call, _) in list(self._sends.items()):
            ref = attempt.row.ref
            self.silent.add(ref)
            if call.done:
                error = call.result()
            elif call.orphaned:  # The parent process sends it, so reads will show how it went.
                error = None
            elif give_up:
                call.stop()
                error = CloudError(f"{ref.zone} did not answer.", hint="Try again.", transient=True)
            else:
                continue
            if not isinstance(error, CloudError):
                self.silent.discard(ref)
            del self._sends[attempt]
            ended.append((attempt, error))
        return ended

    def has_unanswered_create(self, attempt: Attempt) -> bool:
        return attempt in self._sends

    def checks(
        self, attempts: Sequence[Attempt], interval: float, *, has_several: bool
    ) -> dict[Attempt, Check]:
        """For each candidate that could be read, a function that acts as its `check_reading`."""
        now, seconds = self._clock.monotonic(), _SHARED_READ_SECONDS if has_several else None
        free = [each for each in attempts if each not in self._sends and each not in self._checks]
        self._alone_until = {
            ref: now + _ALONE_SECONDS if self.silent & self._alone_until.keys() else until
            for ref, until in self._alone_until.items()
            if now < until
        }
        alone = [each for each in free if each.row.ref in self._alone_until]
        shared = [each for each in free if each not in alone]
        checks = self._check_together(shared, interval, seconds) if shared else {}
        for attempt in alone:
            check = functools.partial(self._check_alone, attempt)
            self._checks[attempt] = Call(self._clock, check).begin()
        awaited = [each for each in alone if each.row.ref not in self.silent]
        awaited = awaited if awaited or shared else alone
        with deadline(self._clock, _SHARED_READ_SECONDS):
            wait_for_most([self._checks[each] for each in awaited], _STRAGGLER_SECONDS)
        for attempt, call in list(self._checks.items()):
            if call.done or call.orphaned:
                checks[attempt] = self._checks.pop(attempt).result
        return {each: checks[each] for each in attempts if each in checks}

    def stop(self, attempt: Attempt) -> None:
        """Send nothing more for it. Its row stays in doubt, since a create may be on its way."""
        if send := self._sends.pop(attempt, None):
            send.call.stop()
        if check := self._checks.pop(attempt, None):
            check.stop()
        self._alone_until.pop(attempt.row.ref, None)

    def _is_one_accepted(self) -> bool:
        return any(call.done and call.result() is None for call, _ in self._sends.values())

    def _all_hang(self) -> bool:
        running = [send for send in self._sends.values() if not send.call.done]
        return all(send.call.silent_for >= send.patience for send in running)

    def _check_together(
        self, attempts: Sequence[Attempt], interval: float, seconds: float | None
    ) -> dict[Attempt, Check]:
        refs = [attempt.row.ref for attempt in attempts]

        def within_limit(whose: Sequence[Ref], work: Callable[[], T]) -> T:
            with deadline(self._clock, seconds):
                try:
                    return work()
                finally:
                    if seconds and not seconds_left():
                        until = self._clock.monotonic() + _ALONE_SECONDS
                        self._alone_until.update(dict.fromkeys(whose, until))

        read = functools.partial(self._context.poller.read, refs, interval)
        try:
            answers = within_limit(refs, lambda: in_time(self._clock, read))
        except OutOfTimeError as error:
            answers = dict.fromkeys(refs, error)
        return {
            each: functools.partial(
                within_limit, [ref], functools.partial(each.check_reading, answers[ref])
            )
            for each, ref in zip(attempts, refs, strict=True)
        }

    def _check_alone(self, attempt: Attempt) -> TpukitError | None:
        return attempt.check_reading(self._context.poller.look(attempt.row.ref))
