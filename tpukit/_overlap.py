"""Calls to Google that run at the same time, and the deadline that cuts them short.

A call runs in a daemon thread, so one that hangs never keeps Python from exiting. On a simulated
clock it runs at once in the caller's thread, which keeps seeded runs reproducible.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tpukit._clock import Clock
from tpukit._locks import new_event
from tpukit._model import notices
from tpukit._tracebacks import short_interrupts
from tpukit.errors import CloudError, TpukitError

T = TypeVar("T")
Item = TypeVar("Item")

AT_ONCE = 64
# Windows delivers Ctrl-C only between two waits.
_WAKE_SECONDS = 0.2
_GLANCE_SECONDS = 0.05
# Longer than any pause between two tries. An older rate limit is not what held a request up.
_RECENT_SECONDS = 20


class OutOfTimeError(CloudError):
    """A request was not sent, or not tried again, because its deadline had passed."""


class StillWorkingError(CloudError):
    """The deadline passed during work that goes on, through no fault of the network."""

    def __init__(self, message: str, hint: str = "Allow a longer timeout.") -> None:
        super().__init__(message, hint=hint)


@dataclass
class _Limit:
    clock: Clock
    until: float
    outer: _Limit | None
    caller: _Limit | None = None
    asked_at: list[float] = field(default_factory=list)
    rate_limit: tuple[float, CloudError] | None = None

    def left(self) -> float:
        own = self.until - self.clock.monotonic()
        return min(own, self.outer.left()) if self.outer else own


class _Local(threading.local):
    # Not a context variable: watchers and users' callbacks copy the context, and have no deadline.
    limit: _Limit | None = None
    call: _Limit | None = None


_local = _Local()
request_seconds = contextvars.ContextVar("request_seconds", default=math.inf)
"""How long each request may take with its retries. A deadline would also cut many quick pages."""


def seconds_left() -> float:
    """The time until this thread's deadline. Infinite if it has none, and never negative."""
    return max(_local.limit.left(), 0) if _local.limit else math.inf


def deadline(clock: Clock, seconds: float | None) -> contextlib.AbstractContextManager[None]:
    """Requests in the block, and in the calls that it begins, end within that many seconds."""
    until = math.inf if seconds is None else clock.monotonic() + seconds
    return _under(_Limit(clock, until, _local.limit))


def record_rate_limit(error: CloudError | None) -> None:
    """Tell this thread's deadlines, so that a timeout can name its cause. None: it has passed."""
    limit = _local.limit
    while limit:
        limit.rate_limit = (limit.clock.monotonic(), error) if error else None
        limit = limit.outer


def recent_rate_limit() -> CloudError | None:
    """The rate limit, if any, that a request under this thread's deadline has just met."""
    if not ((limit := _local.limit) and limit.rate_limit):
        return None
    when, error = limit.rate_limit
    return error if limit.clock.monotonic() - when < _RECENT_SECONDS else None


def no_deadline() -> contextlib.AbstractContextManager[None]:
    """For cleaning up, which must go on after the deadline."""
    return _under(None)


@contextlib.contextmanager
def _under(limit: _Limit | None) -> Iterator[None]:
    before, _local.limit = _local.limit, limit
    try:
        yield
    finally:
        _local.limit = before


@contextlib.contextmanager
def held_in_time(lock: threading.RLock) -> Iterator[None]:
    """Take turns at a request. At the deadline the block runs without the lock, and soon fails."""
    is_held = lock.acquire(timeout=min(seconds_left(), threading.TIMEOUT_MAX))
    try:
        yield
    finally:
        if is_held:
            lock.release()


@contextlib.contextmanager
def awaiting_reply() -> Iterator[None]:
    """Around one request, so that `Call.silent_for` can tell a hang from a pause between tries."""
    with contextlib.ExitStack() as stack:
        call = _local.call
        while call:
            call.asked_at.append(now := call.clock.monotonic())
            stack.callback(call.asked_at.remove, now)
            call = call.caller
        yield


class Call(Generic[T]):
    """Work that goes on while the caller does something else, with its context and deadline."""

    def __init__(self, clock: Clock, work: Callable[[], T]) -> None:
        self._clock = clock
        self._work = work
        self._limit = _Limit(clock, math.inf, _local.limit, caller=_local.call)
        self._ended = new_event()
        self._pid = os.getpid()
        self._warnings: list[str] = []
        self._error: BaseException | None = None
        self._value: T

    def begin(self) -> Call[T]:
        self._clock.begin(functools.partial(contextvars.copy_context().run, self._run))
        if self.done and not isinstance(self._error, Exception | None):
            raise self._error
        return self

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    @property
    def orphaned(self) -> bool:
        """Whether it will never be done here, in a fork of the process that runs it."""
        return self._pid != os.getpid() and not self.done

    @property
    def silent_for(self) -> float:
        """For how many seconds a request has had no reply, in it or in a call that it began."""
        now = self._clock.monotonic()
        return now - min(self._limit.asked_at.copy(), default=now)

    def stop(self) -> None:
        """Let it send no further request. One that has left may still take effect."""
        self._limit.until = -math.inf

    @short_interrupts()
    def wait(self, seconds: float = math.inf) -> bool:
        """Wait at most that many real seconds. Returns whether it is done."""
        until = time.monotonic() + seconds
        while not (self.done or self.orphaned) and (left := until - time.monotonic()) > 0:
            self._ended.wait(min(left, _WAKE_SECONDS))
        return self.done

    def result(self) -> T:
        """Wait for its value or its error. Its warnings are given here, at the user's line."""
        if not self.wait():
            raise CloudError("This process was forked during a call to Google.", transient=True)
        while self._warnings:
            notices.warn(self._warnings.pop(0))
        if self._error:
            raise self._error
        return self._value

    def _run(self) -> None:
        notices.postponed.set((threading.current_thread(), self._warnings))
        before, _local.call = _local.call, self._limit
        try:
            with _under(self._limit):
                self._value = self._work()
        except BaseException as error:
            self._error = error
        finally:
            _local.call = before
            self._ended.set()


def wait_for(calls: Iterable[Call[T]], seconds: float) -> bool:
    """Wait at most that long in all, and not past the deadline. Returns whether all are done."""
    until = time.monotonic() + min(seconds, seconds_left())
    return all([call.wait(until - time.monotonic()) for call in calls])  # noqa: C419


def wait_for_stragglers(calls: Collection[Call[T]], seconds: float) -> None:
    """Wait for as long as the calls keep ending, each within that many seconds of the last."""
    running, glances = len(calls), 0
    # Glances are counted, since a pause of this whole process is no fault of a call.
    while seconds_left() and glances * _GLANCE_SECONDS < seconds:
        if wait_for(calls, _GLANCE_SECONDS):
            return
        before, running = running, sum(not call.done for call in calls)
        glances = glances + 1 if running == before else 0


def wait_for_most(calls: Collection[Call[T]], seconds: float) -> None:
    """Wait for the first call to end, and then as `wait_for_stragglers`."""
    while calls and seconds_left() and not any(call.done or call.orphaned for call in calls):
        wait_for(calls, _GLANCE_SECONDS)
    wait_for_stragglers(calls, seconds)


def prompt_answers(
    clock: Clock, function: Callable[[Item], T], items: Iterable[Item], seconds: float
) -> dict[Item, T]:
    """Call the function for all items at once. Leaves out those that `wait_for_most` gives up."""
    calls: dict[Item, Call[T]] = {}
    try:
        for item in items:
            if len(running := [each for each in calls.values() if not each.done]) >= AT_ONCE:
                wait_for_most(running, seconds)
            calls[item] = Call(clock, functools.partial(function, item)).begin()
        wait_for_most(calls.values(), seconds)
        return {item: call.result() for item, call in calls.items() if call.done}
    finally:
        for call in calls.values():
            call.stop()


def in_time(clock: Clock, work: Callable[[], T], *, silence: float = math.inf) -> T:
    """Do the work, but raise at the deadline even if it waits for a lock or a trickling reply.

    It also raises once a request has had no reply for `silence` seconds.
    """
    if seconds_left() == silence == math.inf:
        return work()
    call = Call(clock, work)
    try:
        call.begin()
        while not (call.done or call.orphaned) and seconds_left() and call.silent_for < silence:
            wait_for([call], silence - call.silent_for)
        if call.done:
            return call.result()
    finally:
        call.stop()
    raise OutOfTimeError("Google did not answer in time.", hint="Try again.", transient=True)


def overlap(
    clock: Clock, function: Callable[[Item], T], items: Iterable[Item], at_once: int = AT_ONCE
) -> list[T]:
    """Like `map`, with up to `at_once` calls at a time.

    After an error or Ctrl-C no further item is begun. The earliest item's error is raised once the
    running calls have ended. Ctrl-C is raised at once, and they then send no further request.
    """
    waiting = deque(enumerate(items))
    if len(waiting) < 2:
        return [function(item) for _, item in waiting]
    values: dict[int, T] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while True:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                values[index] = function(item)
            except BaseException as error:
                errors[index] = error
                waiting.clear()

    workers = [Call(clock, work) for _ in range(min(len(waiting), at_once))]
    try:
        for worker in workers:
            worker.begin()
        for worker in workers:
            worker.result()
    except BaseException:
        waiting.clear()
        for worker in workers:
            worker.stop()
        raise
    if errors:
        raise errors[min(errors)]
    return [values[index] for index in sorted(values)]


def or_error(function: Callable[[Item], T]) -> Callable[[Item], T | TpukitError]:
    """The same function, returning tpukit's errors, so that one item's error stops no other."""

    def caught(item: Item) -> T | TpukitError:
        try:
            return function(item)
        except TpukitError as error:
            return error

    return caught
