"""Listing and deleting a fleet, with 150 ms on every reply."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tpukit
from tests.benchmarks.reporting import against
from tests.scenes import A, eventually
from tests.teardown.owners import Owners
from tests.trips import LATENCY, round_trips
from tpukit._core.attaching import delete_named
from tpukit._core.handle import resource_of

MANY = 50
WATCHED_SECONDS = 10
HOLDER = """
import contextlib, sys, time, tpukit
with contextlib.ExitStack() as stack:
    for _ in range(int(sys.argv[1])):
        stack.enter_context(tpukit.tpu("v6e-1").zones("us-east5-a"))
    print(flush=True)
    time.sleep(600)
"""


def _specs(session, count):
    return [session.tpu("v6e-1").zones(A).name(f"tpu-{index}") for index in range(count)]


def _calls(cloud, action):
    cloud.latency(LATENCY)
    before = len(cloud.calls)
    action()
    cloud.latency(0)
    return list(cloud.calls)[before:]


def _listing(cloud):
    session = cloud.session(progress=False)
    spec = session.tpu("v6e-4").zones(A).ttl("1h")
    tpus = [each.create() for each in (spec, spec.queued(), spec.via("compute"))]
    tpus.append(session.tpu("v6e-16").zones(A).via("compute").create())
    session.fleet()  # Imports would spread out the requests.
    for size, pages in ((MANY, 1), (1, len(cloud.resources("instances")))):
        cloud.page_size(size)
        for name in ("fleet", "doctor"):
            calls = _calls(cloud, getattr(cloud.session(progress=False), name))
            detail = f"{len(calls)} requests in a new session, for a TPU of each of four drivers."
            what = f"Round trips of {name}(), with {pages} page(s)"
            against(what, round_trips(calls), 1 + pages, detail, unit="")
    cloud.page_size(500)
    for tpu in tpus:
        tpu.delete()


def _seconds_to_delete(cloud, prepare, count):
    """`prepare` creates that many TPUs, and returns what deletes them."""
    delete = prepare(count)
    assert len(cloud.nodes()) == count
    time.sleep(1 - time.monotonic() % 1)  # Every run begins at the same point of a poll's tick.
    cloud.latency(LATENCY)
    began = time.monotonic()
    delete()
    seconds = time.monotonic() - began
    cloud.latency(0)
    assert not cloud.nodes()
    return seconds


def _deleting(cloud, owners):
    projects = (f"project-{index}" for index in itertools.count())

    def new_session():
        """Google limits the creates of a project, and tpukit would wait for that."""
        return cloud.session(next(projects), progress=False)

    def named(count):
        tpus = [spec.create() for spec in _specs(new_session(), count)]
        backend, names = resource_of(tpus[0]).backend, [tpu.name for tpu in tpus]
        return lambda: delete_named(backend, names, None, "tpu", force=False)

    def reaped(count):
        session = new_session()
        for spec in _specs(session, count):
            cloud.set_state(spec.create().name, "PREEMPTED")
        return lambda: session.reap(dry_run=False)

    def in_manifests(count):
        session = new_session()
        specs = _specs(session, count)
        session.manifests.apply(specs)
        return lambda: session.manifests.delete(specs)

    def guarded(count):
        command = [sys.executable, "-W", "ignore", "-c", HOLDER, str(count)]
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        owner = subprocess.Popen(command, env=owners.environment, **quiet)
        owner.stdout.readline()

        def kill():
            os.kill(owner.pid, signal.SIGKILL)
            owner.wait()
            eventually(lambda: not owners.guards())

        return kill

    ways = {"name": named, "reap": reaped, "manifests": in_manifests, "the guard": guarded}
    for way, prepare in ways.items():
        one, many = (_seconds_to_delete(cloud, prepare, count) for count in (1, MANY))
        detail = f"{many:.1f} s and {one:.1f} s."
        against(f"Deleting {MANY} TPUs by {way}, beside one", many / one, 3, detail)


def _dashboard(cloud):
    session = cloud.session(progress=False)

    spec = session.tpu("v6e-4").zones(A)

    def of_a_delete(tpu):
        cloud.delay(delete=WATCHED_SECONDS - 2)  # It ends halfway between two polls.
        time.sleep(5.3 - time.monotonic() % 5)
        end = time.monotonic() + WATCHED_SECONDS
        return len(
            _calls(cloud, lambda: (tpu.delete(), time.sleep(max(end - time.monotonic(), 0))))
        )

    alone = of_a_delete(spec.create())
    watched = spec.create()  # The dashboard logs in once to read its chips, delete or no delete.
    dashboard = session.dashboard()
    time.sleep(7.5 - time.monotonic() % 5 + 3)
    idle = len(_calls(cloud, lambda: time.sleep(WATCHED_SECONDS)))
    both = of_a_delete(watched)
    dashboard.close()
    detail = f"In {WATCHED_SECONDS} s: {both} together, {idle} and {alone} apart."
    what = "Requests of a dashboard during a delete, beside the two apart"
    against(what, both / (idle + alone), 1, detail)


def main():
    with (
        tempfile.TemporaryDirectory() as home,
        tpukit.emulator.Emulator(startup_scripts=False) as cloud,
        Owners(cloud, Path(home)) as owners,
    ):
        _listing(cloud)
        # Google takes longer. A delete that is over at once would need no wait at all.
        cloud.delay(delete=1)
        _deleting(cloud, owners)
        _dashboard(cloud)
