"""Calls that run at the same time, and their deadline."""

import gc
import signal
import sys
import threading
import warnings

import pytest

from tpukit._clock import Clock, SimulatedClock
from tpukit._locks import new_event, new_lock
from tpukit._model.notices import warn
from tpukit._overlap import deadline, or_error, overlap, seconds_left
from tpukit.errors import CloudError


def test_calls_overlap_up_to_the_bound_and_keep_their_order():
    together, threads = threading.Barrier(3, timeout=30), set()

    def double(number):
        threads.add(threading.get_ident())
        together.wait()
        return 2 * number

    assert overlap(Clock(), double, range(9), at_once=3) == list(range(0, 18, 2))
    assert len(threads) == 3


def test_on_a_simulated_clock_they_run_in_order_in_the_callers_thread():
    seen = []
    overlap(SimulatedClock(), lambda n: seen.append((n, threading.get_ident())), range(5))
    assert seen == [(n, threading.get_ident()) for n in range(5)]


def test_the_earliest_error_is_raised_or_each_is_returned():
    def fail(text):
        raise CloudError(text)

    with pytest.raises(CloudError, match="first"):
        overlap(Clock(), fail, ["first", "second"])
    assert [e.message for e in overlap(Clock(), or_error(fail), "ab")] == ["a", "b"]


def test_they_get_the_callers_deadline_and_warn_at_the_callers_line():
    with warnings.catch_warnings(record=True) as caught, deadline(Clock(), 100):
        warnings.simplefilter("always")
        left = overlap(Clock(), lambda text: warn(text) or seconds_left(), "ab")
    assert all(0 < each <= 100 for each in left)
    assert [each.filename for each in caught] == [__file__] * 2


def test_ctrl_c_returns_at_once_and_nothing_more_is_sent():
    together, go_on, left = threading.Barrier(2, timeout=30), threading.Event(), []
    ended = threading.Barrier(3, timeout=30)

    def hang(number):
        if together.wait() == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        go_on.wait(30)
        left.append(seconds_left())
        ended.wait()

    with pytest.raises(KeyboardInterrupt):
        overlap(Clock(), hang, range(10), at_once=2)
    go_on.set()
    ended.wait()
    assert left == [0, 0]


@pytest.mark.parametrize("make", [new_event, new_lock])
def test_dropping_a_calls_event_or_lock_runs_no_code_that_could_swallow_ctrl_c(make):
    held, entered = [make()], []
    gc.disable()
    sys.setprofile(lambda frame, what, _: what == "call" and entered.append(frame.f_code))
    try:
        held.clear()
    finally:
        sys.setprofile(None)
        gc.enable()
    assert entered == []
