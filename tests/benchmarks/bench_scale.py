"""Watching many TPUs and for a day, on a simulated clock, and deleting many with slow replies."""

import gc
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from unittest import mock

import psutil

import tpukit
from tests.benchmarks.reporting import against
from tests.benchmarks.server import emulator
from tests.scenes import A, B, foreign_node
from tests.trips import LATENCY
from tpukit._lifecycle.poller import SLOW

PAGE, DELETE_SECONDS = 200, 10


def watching(count, seconds):
    """Reads per simulated minute. Each round of the poller is let finish before time moves on."""
    clock = PacedClock()
    with tpukit.emulator.Emulator(clock=clock, startup_scripts=False) as cloud:
        cloud.page_size(PAGE)
        for index in range(count):
            foreign_node(cloud, f"n{index}", (A, B)[index % 2])
        seen = []
        for index in range(count):
            tpukit.attach(f"n{index}", (A, B)[index % 2]).on("health", seen.append)
        clock.run_for(2 * SLOW)
        since = clock.now()
        for index in range(count):
            cloud.set_state(f"n{index}", health="TIMEOUT")
        clock.run_for(seconds)
        assert len(seen) == count
        return sum(call.time > since for call in cloud.calls) * 60 / seconds


class PacedClock(tpukit.emulator.SimulatedClock):
    """The poller's own waits move time, up to a limit."""

    def __init__(self):
        super().__init__()
        self.limit, self.idle = 0, threading.Event()

    def run_for(self, seconds):
        self.idle.clear()
        self.limit = self.now() + seconds
        self.idle.wait()

    def wait(self, event, seconds):
        while self.now() + seconds > (limit := self.limit):
            if event.wait(0.005):
                return True
            if limit == self.limit:
                self.idle.set()
        self.advance(seconds)
        return False


def a_day():
    """Resident memory, Python's live blocks and threads, after each hour of watching ten TPUs."""
    clock, hourly = PacedClock(), []
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, TPUKIT_HOME=home),
        emulator(latency=0),
    ):
        session = tpukit.Session(progress=False)
        session._backend.clock = clock
        tpus = [session.tpu("v6e-4").zones(A).create() for _ in range(10)]
        for tpu in tpus:
            tpu.on("state", print)
        for _ in range(24):
            clock.run_for(3600)
            assert all(clock.now() - tpu._resource.tracker.seen_at <= SLOW for tpu in tpus)
            gc.collect()
            memory = psutil.Process().memory_info().rss
            hourly.append((memory, sys.getallocatedblocks(), threading.active_count()))
        session._backend.close()
    return hourly


def deleting(count):
    with tempfile.TemporaryDirectory() as home, tpukit.emulator.Emulator() as cloud:
        names = [f"n{index}" for index in range(count)]
        environment = os.environ | cloud.environment() | {"TPUKIT_HOME": home}

        def python(*words):
            subprocess.run(
                [sys.executable, *words], env=environment, check=True, capture_output=True
            )

        python(
            "-c",
            f"import tpukit\nfor n in {names}: tpukit.tpu('v6e-4').zones({A!r}).name(n).create()",
        )
        cloud.delay(delete=DELETE_SECONDS)
        cloud.latency(LATENCY)
        began = time.time()
        python("-m", "tpukit", "down", *names)
        assert cloud.nodes() == []
        return time.time() - began


def main():
    first, *_, last = a_day()  # before anything else has used memory
    rates = {count: watching(count, 120) for count in (1, 100, 1000)}
    for count, rate in rates.items():
        pages = math.ceil(count / PAGE)
        detail = f"{rate:.0f} a minute for {pages} page(s); one per TPU is {count * 60 / SLOW:.0f}."
        against(
            f"Reads per page watching {count}, beside watching 1",
            rate / pages / rates[1],
            1.05,
            detail,
        )

    one, fifty = deleting(1), deleting(50)
    detail = f"{fifty:.1f} s and {one:.1f} s, where a delete takes {DELETE_SECONDS} s."
    against("Deleting 50, beside deleting 1", fifty / one, 2, detail)

    measures = {"Resident memory": 1.02, "Python's live blocks": 1.02, "Threads": 1}
    for (what, most), early, late in zip(measures.items(), first, last, strict=True):
        against(
            f"{what} after 24 simulated hours, beside the first",
            late / early,
            most,
            f"{early:,} and {late:,}.",
        )
