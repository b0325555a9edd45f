"""Requests overlap, a zone that hangs delays no other, and a timeout holds."""

import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import tpukit
from tests.relay import relay, session_through
from tpukit._core import name_lookups
from tpukit._lifecycle import exchanges
from tpukit._lifecycle.acquisition import Acquisition
from tpukit._lifecycle.ledger import Ledger
from tpukit._lifecycle.timeout import GRACE_SECONDS
from tpukit._model.buckets import StoragePath
from tpukit._runs.launched.run import Run

A, B = "us-east5-a", "us-east5-b"
ZONES = [f"us-west{number}-z" for number in range(11, 23)]
RATE_LIMIT = "Quota exceeded for quota metric 'Requests' and limit 'Requests per minute'"

pytestmark = pytest.mark.filterwarnings("ignore::tpukit.TpukitWarning")


def until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


class Network:
    """Holds back the requests that `hangs` picks, until `heal`. They then take effect."""

    def __init__(self, proxy, session):
        self.proxy, self.session, self.held = proxy, session, []
        self.hangs, self._healed = lambda method, path: False, threading.Event()
        self.heal = self._healed.set
        proxy.hook = self._hook

    def _hook(self, method, path):
        if self.hangs(method, path):
            self.held.append((method, path))
            self._healed.wait(120)

    def tpu(self, *zones):
        return self.session.tpu("v6e-4").zones(*zones)


@pytest.fixture
def network(cloud, monkeypatch):
    monkeypatch.setattr(name_lookups, "_STRAGGLER_SECONDS", 0.3)
    monkeypatch.setattr(exchanges, "_STRAGGLER_SECONDS", 0.3)
    monkeypatch.setattr(exchanges, "_HANGING_SECONDS", 0.3)
    with relay(cloud) as proxy, session_through(proxy, cloud) as session:
        network = Network(proxy, session)
        try:
            yield network
        finally:
            network.heal()


def zones_of(resources):
    return sorted(each["name"].split("/")[3] for each in resources)


def creates_in(cloud, zone):
    return [c for c in cloud.calls if c.method == "POST" and f"/{zone}/" in c.path]


def test_a_named_race_asks_all_zones_at_once_and_withdraws_its_losers_at_once(cloud, network):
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


def test_named_creates_at_once_share_their_look_ups_and_still_find_a_taken_name(cloud, network):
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
    poller = network.session._backend.context.poller
    with ThreadPoolExecutor(12) as pool:
        made = pool.map(create, names, ZONES)
        until(lambda: poller in shared and shared[poller].lookups == 12)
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


@contextlib.contextmanager
def within(sim, timeout):
    began = sim.clock.now()
    yield
    assert sim.clock.now() - began <= timeout + GRACE_SECONDS + 0.01


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("wait", [False, True])
def test_a_creates_timeout_holds_through_a_rate_limit(sim, named, wait):
    spec = tpukit.tpu("v6e-4").zones(A)
    sim.fail(429, RATE_LIMIT, times=None)
    with within(sim, 10), pytest.raises(tpukit.WaitTimeoutError, match=r"10s.*rate limit") as late:
        (spec.name("train") if named else spec).create(wait=wait, timeout=10)
    assert RATE_LIMIT in late.value.google_message
    assert "did not answer" not in str(late.value)
    assert not sim.nodes()


def test_a_timeout_names_a_rate_limit_that_another_thread_met(cloud, capsys):
    cloud.fail(429, RATE_LIMIT, method="POST", times=None)
    with pytest.raises(tpukit.WaitTimeoutError, match=r"confirmed no create.*rate limit"):
        tpukit.tpu("v6e-4").zones(A).create(timeout=5)
    assert "no answer" not in capsys.readouterr().err


def test_a_timeout_does_not_blame_the_rate_limit_of_a_zone_that_has_lost(cloud):
    cloud.delay(create=20)
    cloud.fail(429, RATE_LIMIT, method="POST", path=f"/{B}/", times=None)
    with pytest.raises(tpukit.WaitTimeoutError, match="more zones"):
        tpukit.tpu("v6e-4").zones(A, B).queued().create(timeout=8)


def test_a_timeout_does_not_blame_a_rate_limit_for_the_outage_after_it(sim):
    sim.delay(create=60)
    tpu = tpukit.tpu("v6e-4").zones(A).create(wait=False)
    sim.fail(429, RATE_LIMIT)
    sim.fail(503, times=None)
    with pytest.raises(tpukit.WaitTimeoutError) as late:
        tpu.wait(8)
    assert {429, 503} <= {call.status for call in sim.calls}
    assert "rate limit" not in str(late.value)


def test_a_timeout_does_not_blame_a_rate_limit_that_has_passed(sim):
    sim.stockout()
    sim.fail(429, RATE_LIMIT, method="POST", times=2)
    with pytest.raises(tpukit.WaitTimeoutError, match="more zones") as late:
        tpukit.tpu("v6e-4").zones(A).queued().create(timeout=10)
    assert "rate limit" not in str(late.value)


def test_a_waits_timeout_holds_through_retries_and_the_deadlines_label(sim):
    sim.delay(create=60)
    tpu = tpukit.tpu("v6e-4").zones(A).ttl("1h").create(wait=False)
    sim.fail(429, RATE_LIMIT, times=None)
    with within(sim, 10), pytest.raises(tpukit.WaitTimeoutError, match="rate limit"):
        tpu.wait(10)
    sim.heal()
    sim.clock.advance(60)
    sim.fail(429, RATE_LIMIT, method="PATCH", times=None)
    with within(sim, 10):
        assert tpu.wait(10).expires_at


def test_a_runs_wait_ends_in_time_through_a_rate_limit(sim):
    record = SimpleNamespace(name="train", command="true", id="1")
    run = Run(sim.session()._backend, StoragePath("lab", "runs"), record)
    sim.fail(429, RATE_LIMIT, times=None)
    with within(sim, 10), pytest.raises(tpukit.WaitTimeoutError, match="goes on"):
        run.wait(10)
    assert sim.calls[-1].status == 429


def test_applys_timeout_holds_through_a_rate_limit(sim):
    manifest = tpukit.tpu("v6e-4").name("dev").zones(A).to_manifest()
    sim.fail(429, RATE_LIMIT, method="POST", times=None)
    with within(sim, 10), pytest.raises(tpukit.WaitTimeoutError, match="rate limit"):
        tpukit.manifests.apply(manifest, timeout=10)
    assert not sim.nodes()


def test_a_supervisors_timeout_holds_and_does_not_reach_into_the_job(sim):
    def job(tpu):
        sim.clock.advance(100)
        return tpu.refresh().state

    spec = tpukit.tpu("v6e-4").zones(A).spot()
    assert tpukit.supervise(spec, job, timeout=10) == "READY"
    sim.fail(429, RATE_LIMIT, method="POST", times=None)
    with within(sim, 10), pytest.raises(tpukit.WaitTimeoutError, match="rate limit"):
        tpukit.supervise(spec, job, timeout=10)
    assert not sim.nodes()
