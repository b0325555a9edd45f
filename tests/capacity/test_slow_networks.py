"""Requests overlap, and a zone that hangs delays no other."""

import contextlib
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tpukit
from tpukit._core import name_lookups
from tpukit._lifecycle import exchanges, poller
from tpukit._lifecycle.acquisition import Acquisition
from tpukit._lifecycle.ledger import Ledger

A, B = "us-east5-a", "us-east5-b"
ZONES = [f"us-west{number}-z" for number in range(11, 23)]

pytestmark = pytest.mark.filterwarnings("ignore::tpukit.TpukitWarning")


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def zones_of(resources):
    return sorted(each["name"].split("/")[3] for each in resources)


def creates_in(cloud, zone):
    return [c for c in cloud.calls if c.method == "POST" and f"/{zone}/" in c.path]


def test_a_named_race_asks_all_zones_at_once_and_withdraws_its_losers_at_once(
    cloud, network, monkeypatch
):
    monkeypatch.setattr(name_lookups, "_LISTING_SECONDS", 25)
    for zone in ZONES:
        cloud.offer(zone, "v6e-4")
    cloud.stockout()
    meetings = {
        "POST": threading.Barrier(12, timeout=25),
        "DELETE": threading.Barrier(11, timeout=25),
    }

    def meet(method, path):
        if method in meetings and "/queuedResources" in path:
            meetings[method].wait()

    network.proxy.hook = meet
    tpu = network.tpu(*ZONES).name("train").queued().create(wait=False)
    until(lambda: len(cloud.queued_resources()) == 12)
    first = min(call.time for call in cloud.calls if call.method == "POST")
    assert sum(call.time < first for call in cloud.calls) <= 8  # It was six for each zone.
    cloud.restock(ZONES[5])
    assert tpu.wait().zone == ZONES[5]
    until(lambda: zones_of(cloud.queued_resources()) == [ZONES[5]])
    assert not any(meeting.broken for meeting in meetings.values())


def test_named_creates_at_once_share_their_look_ups_and_still_find_a_taken_name(
    cloud, network, monkeypatch
):
    monkeypatch.setattr(name_lookups, "_LISTING_SECONDS", 25)
    for zone in ZONES:
        cloud.offer(zone, "v6e-4")
    network.tpu(ZONES[11]).name("taken").create(wait=False)
    network.session._backend.context.ledger.path.unlink()  # As if another machine had made it.
    before = len(cloud.calls)
    names = [*(f"n{index}" for index in range(11)), "taken"]
    shared = name_lookups._shared

    def create(name, zone):
        with contextlib.suppress(tpukit.ConflictError):
            return network.tpu(zone).name(name).spot().create(wait=False).name

    network.hangs = lambda method, path: not path.endswith("/locations")
    own = network.session._backend.context.poller
    with ThreadPoolExecutor(12) as pool:
        made = pool.map(create, names, ZONES)
        until(lambda: own in shared and shared[own].lookups == 12)
        network.heal()
        assert list(made) == [*names[:11], None]
    assert sum("/instances/" in call.path for call in cloud.calls[before:]) <= 2
    assert len(creates_in(cloud, ZONES[11])) == 1


@pytest.mark.parametrize("queued", [True, False])
def test_a_zone_that_hangs_delays_no_other_and_its_late_create_is_deleted(
    cloud, network, monkeypatch, queued
):
    monkeypatch.setattr(exchanges, "_SILENT_CREATE_SECONDS", 0.3)
    network.hangs = lambda method, path: f"/{A}/" in path
    spec = network.tpu(A, B).name("train")
    assert (spec.queued() if queued else spec).create(timeout=25).zone == B
    assert [method for method, _ in network.held].count("POST") == 1
    network.heal()
    until(lambda: [call for call in creates_in(cloud, A) if call.status == 200])
    until(lambda: zones_of(cloud.nodes()) == [B])
    until(lambda: A not in zones_of(cloud.queued_resources()))


def test_a_race_is_won_although_listings_and_one_zone_begin_to_hang(cloud, network, monkeypatch):
    monkeypatch.setattr(exchanges, "_SHARED_READ_SECONDS", 0.5)
    cloud.stockout()
    tpu = network.tpu(A, B).queued().create(wait=False)
    until(lambda: len(cloud.queued_resources()) == 2)
    network.hangs = lambda method, path: f"/{A}/" in path or "/-/" in path
    until(lambda: network.held)
    cloud.restock(B)
    assert tpu.wait(25).zone == B
    network.heal()
    until(lambda: zones_of(cloud.queued_resources()) == [B])


@pytest.mark.parametrize("ending", [tpukit.WaitTimeoutError, KeyboardInterrupt])
def test_a_create_that_is_on_its_way_when_the_caller_gives_up_is_deleted(cloud, network, ending):
    def hangs(method, path):
        if method == "POST" and ending is KeyboardInterrupt:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return method == "POST"

    network.session.fleet()
    network.hangs = hangs
    with pytest.raises(ending) as caught:
        network.tpu(A).create(timeout=1 if ending is tpukit.WaitTimeoutError else None)
    assert "guard" in caught.value.__notes__[0]
    assert len(network.held) == 1
    network.heal()
    until(lambda: creates_in(cloud, A))
    until(lambda: not cloud.nodes())


def test_a_wait_ends_although_another_threads_read_hangs(cloud, network):
    cloud.stockout()
    tpu = network.tpu(A).queued().create(wait=False)
    network.hangs = lambda method, path: True
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(tpu.wait)
        until(lambda: network.held)
        with pytest.raises(tpukit.WaitTimeoutError):
            tpu.wait(0.1)
        assert len(network.held) == 1  # That read has not even been given up yet.
        cloud.restock()
        network.heal()
        patient.result()


@pytest.mark.parametrize("write", ["put", "update"])
def test_ctrl_c_during_a_write_to_the_ledger_leaves_no_row_for_the_guard_to_race(
    sim, monkeypatch, write
):
    real, ledgers = getattr(Ledger, write), []

    def interrupted(ledger, row, **changes):
        is_due = row.zone == B and not ledgers and (write == "put" or "mode" in changes)
        if write == "put" or not is_due:
            real(ledger, row, **changes)
        if is_due:
            ledgers.append(ledger)
            raise KeyboardInterrupt

    sim.stockout(A)
    if write == "update":
        sim.fail_late(8, "There is no more capacity in the zone", zone=B)
    monkeypatch.setattr(Ledger, write, interrupted)
    with pytest.raises(KeyboardInterrupt):
        tpukit.tpu("v6e-4").zones(A, B).name("train").queued().create()
    assert not sim.queued_resources()
    assert not ledgers[0].rows()


def made_elsewhere(network, spec):
    tpu = spec.create()
    network.session._backend.context.ledger.path.unlink()
    return tpu


@pytest.mark.parametrize("wait", [True, False])
def test_a_name_that_a_slow_zone_reports_late_is_attached_to(cloud, network, monkeypatch, wait):
    monkeypatch.setattr(name_lookups, "_LISTING_SECONDS", 0.3)
    cloud.delay(create=600, zone=B)
    first = made_elsewhere(network, network.tpu(A).name("train"))
    network.hangs = lambda method, path: f"/{A}/" in path or "/-/" in path
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(network.tpu(B, A).name("train").create, wait=wait, timeout=25)
        until(lambda: creates_in(cloud, B))
        network.heal()
        tpu = again.result(30)
    assert (tpu.zone, tpu.labels) == (A, first.labels)
    assert zones_of(cloud.nodes()) == [A]


def test_with_spares_another_machines_tpu_that_the_listing_lacked(cloud, network):
    made_elsewhere(network, network.tpu(A).name("train").queued())
    cloud.stockout(B)
    network.proxy.hook = lambda method, path: (
        (200, b"{}") if "/-/" in path and not creates_in(cloud, B) else None
    )
    with network.tpu(B, A).name("train").queued().create() as tpu:
        assert tpu.zone == A
    assert zones_of(cloud.queued_resources()) == [A]


def test_a_short_wait_neither_cuts_off_nor_gives_up_a_slow_create(cloud, network, monkeypatch):
    monkeypatch.setattr("tpukit._lifecycle.timeout.GRACE_SECONDS", 0.4)
    monkeypatch.setattr(Acquisition, "drive_in_background", lambda _: None)
    cloud.delay(create=1, zone=A)
    cloud.stockout(A)
    network.hangs = lambda method, path: method == "POST" and f"/{B}/" in path
    tpu = network.tpu(A, B, "europe-west4-a").create(wait=False)
    waits_since_sent = 0
    while waits_since_sent < 3:
        with pytest.raises(tpukit.WaitTimeoutError):
            tpu.wait(0.3)
        waits_since_sent += bool(network.held)
    network.heal()
    assert tpu.wait(25).zone == B
    assert len(creates_in(cloud, B)) == 1


def test_creates_at_once_ask_for_googles_time_once(cloud):
    for zone in ZONES:
        cloud.offer(zone, "v6e-4")
    cloud.latency(0.3)
    session = tpukit.Session(cloud.project, cloud.token, cloud.endpoint, progress=False)
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda zone: session.tpu("v6e-4").zones(zone).create(wait=False), ZONES))
    assert sum(call.path.endswith("/locations") for call in cloud.calls) == 1


@pytest.fixture
def hang_a(network, monkeypatch):
    """Makes zone A hang, and with it every listing of all zones. A try lasts 30 seconds."""
    monkeypatch.setattr(poller, "_SILENT_LISTING_SECONDS", 0.5)

    def hang():
        network.hangs = lambda method, path: bool(re.search(f"/({A}|-|aggregated)/", path))

    return hang


def test_a_wait_ends_although_a_wait_in_another_zone_hangs(cloud, network, hang_a):
    cloud.stockout()
    first, second = (network.tpu(zone).queued().create(wait=False) for zone in (A, B))
    hang_a()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(first.wait)
        try:
            until(lambda: network.held)
            cloud.restock()
            assert second.wait(25).state == "READY"
            assert not other.done()
        finally:
            network.heal()
        assert other.result().state == "READY"


@pytest.mark.parametrize("with_dashboard", [False, True])
def test_a_preemption_is_heard_although_another_watched_zone_hangs(
    cloud, network, hang_a, with_dashboard
):
    tpus, heard = [network.tpu(zone).spot().create() for zone in (A, B)], []
    with contextlib.ExitStack() as stack:
        if with_dashboard:
            stack.callback(network.session.dashboard().close)
        for tpu in tpus:
            tpu.on("state", lambda event, tpu=tpu: heard.append(tpu.zone))
        hang_a()
        until(lambda: any(f"/{A}/" in path for _, path in network.held))
        cloud.preempt(tpus[1].name)
        until(lambda: heard, 25)
        assert (heard, tpus[1].state) == ([B], "PREEMPTED")
        network.heal()


def test_a_pattern_goes_on_without_a_zone_that_hangs(cloud, network, monkeypatch):
    monkeypatch.setattr("tpukit._kinds.tpu.api.driver._OFFER_SECONDS", 120)
    for zone in ZONES[:3]:
        cloud.offer(zone, "v6e-4")
    network.hangs = lambda method, path: f"/{ZONES[0]}/" in path
    assert network.tpu("us-west1?-z").create(timeout=25).zone == ZONES[1]
    assert len(network.held) == 1


def test_a_patterns_slow_zone_is_still_tried_after_the_others(cloud, network):
    for zone in ZONES[:2]:
        cloud.offer(zone, "v6e-4")
    cloud.stockout(ZONES[1])
    network.hangs = lambda method, path: f"/{ZONES[0]}/acceleratorTypes" in path
    assert network.tpu("us-west1?-z").create(timeout=25).zone == ZONES[0]
    assert creates_in(cloud, ZONES[1])[0].time < creates_in(cloud, ZONES[0])[0].time


def test_a_delete_that_a_timeout_cut_short_cannot_hit_the_next_tpu_of_that_name(cloud, network):
    cloud.stockout()
    spec = network.tpu(A).name("train").queued()
    network.hangs = lambda method, path: method == "DELETE" and not network.held
    with pytest.raises(tpukit.WaitTimeoutError):
        spec.create(timeout=2)
    until(lambda: not cloud.queued_resources())
    cloud.restock()
    with pytest.raises(tpukit.WaitTimeoutError):
        spec.create(timeout=1)
    assert len(creates_in(cloud, A)) == 1
    network.heal()
    assert spec.create(timeout=60).refresh().state == "READY"


def test_a_zone_that_never_answered_a_create_does_not_hold_up_the_next(cloud, network):
    network.hangs = lambda method, path: f"/{A}/" in path
    spec = network.tpu(A, B).name("train").queued()
    cloud.stockout()
    with pytest.raises(tpukit.WaitTimeoutError):
        spec.create(timeout=3)
    cloud.restock()
    first = spec.create(timeout=25)
    assert (first.zone, spec.create(timeout=25).labels) == (B, first.labels)


def test_a_preempted_tpu_is_replaced_although_a_losing_zone_hangs(cloud, network):
    def job(tpu):
        if tpu.attempt == 1:
            cloud.preempt(tpu.name, zone=B)
            raise tpukit.PreemptedError("It was preempted.")
        return tpu.attempt, tpu.zone

    network.hangs = lambda method, path: f"/{A}/" in path
    spec = network.tpu(A, B).spot().queued().ttl("1h")
    assert network.session.supervise(spec, job, timeout=25) == (2, B)


def test_a_name_without_zones_is_created_in_time_although_the_listing_hangs(cloud, network):
    network.hangs = lambda method, path: "/-/" in path or "/aggregated/" in path
    assert network.session.tpu("v6e-4").name("train").create(timeout=9).state == "READY"


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_keep_on_error_neither_outlasts_a_timeout_nor_leaves_a_tpu_unguarded(
    cloud, network, monkeypatch, is_interrupted
):
    def prepare(resource):
        network.hangs = hangs
        raise tpukit.RemoteError("The set-up failed.")

    def hangs(method, path):
        if is_interrupted:
            network.hangs = lambda *_: False
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return True

    monkeypatch.setattr("tpukit._kinds._shared.machine.MachineResource.prepare", prepare)
    with pytest.raises(KeyboardInterrupt if is_interrupted else tpukit.RemoteError):
        network.tpu(A).keep_on_error("1s").create(timeout=5)
    assert len(network.held) == 1
    network.heal()
    until(lambda: not cloud.nodes())
