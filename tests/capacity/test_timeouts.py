"""A timeout holds, whichever step the time goes into."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest

import tpukit
from tests.manifests.samples import VM, annotated, edited
from tests.relay import relay, session_through
from tests.scenes import A, B, eventually, remains, small
from tpukit._lifecycle.guard import ThreadGuard
from tpukit._lifecycle.timeout import GRACE_SECONDS
from tpukit._model.buckets import StoragePath
from tpukit._runs.launched.run import Run

RATE_LIMIT = "Quota exceeded for quota metric 'Requests' and limit 'Requests per minute'"
# The last request, the withdrawal, and a poll of each.
OVERRUN = 7
LARGER = annotated(edited(VM, "standard-4", "standard-8"), "allow-stopping-for-update", "true")

pytestmark = pytest.mark.filterwarnings("ignore::tpukit.TpukitWarning")


@contextlib.contextmanager
def within(sim, timeout, overrun=GRACE_SECONDS):
    began = sim.clock.now()
    yield
    assert sim.clock.now() - began <= timeout + overrun + 0.01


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


def dev(session):
    return session.tpu("v6e-4").zones(A).name("dev").ttl("1h")


def stopped(session):
    dev(session).create().stop()
    return dev(session)


def relabelled(session):
    dev(session).create()
    return dev(session).labels(team="vision")


SPECS = {
    "named": dev,
    "failover": lambda session: session.tpu("v6e-4").zones(A, B),
    "race": lambda session: session.tpu("v6e-4").zones("us-east5-*").queued().name("dev"),
    "slice on Compute Engine": lambda session: session.tpu("v6e-16").zones(A).via("compute"),
    "instance": lambda session: session.instance("n2-standard-2").zones(A).ttl("1h"),
    "node pool": lambda session: session.node_pool("train").tpu("v6e-16").name("pool"),
    "stopped": stopped,
    "relabelled": relabelled,
}


class CallersClock(tpukit.emulator.SimulatedClock):
    """The retries of the guard and of other threads take none of the caller's time."""

    def sleep(self, seconds):
        if threading.current_thread() is threading.main_thread():
            self.advance(seconds)


@contextlib.contextmanager
def failing_after(count):
    """A cloud whose API goes down for good, `count` requests after `arm()`."""
    with (
        tpukit.emulator.Emulator(clock=CallersClock(), startup_scripts=False) as sim,
        relay(sim) as proxy,
        session_through(proxy, sim) as session,
    ):
        asked = []

        def hook(method, path):
            if len(asked) == count:
                sim.fail(503, times=None)
            asked.append(path)

        def arm():
            sim.delay(create=6, update=6, delete=120)
            proxy.hook = hook

        sim.add_cluster("train", A)
        yield sim, session, arm, asked


@pytest.mark.parametrize("make", SPECS.values(), ids=SPECS)
def test_a_creates_timeout_holds_wherever_an_outage_begins(make):
    timed_out = 0
    for count in range(100):
        with failing_after(count) as (sim, session, arm, asked):
            spec = make(session)
            arm()
            with within(sim, 15, OVERRUN):
                try:
                    spec.create(timeout=15)
                except (tpukit.WaitTimeoutError, tpukit.CloudError) as error:
                    timed_out += isinstance(error, tpukit.WaitTimeoutError)
            if len(asked) <= count:
                break
    assert 2 < count < 99
    assert timed_out


def test_a_timeout_does_not_wait_for_a_slow_withdrawal(sim):
    sim.stockout()
    sim.delay(delete=120)
    with within(sim, 10, OVERRUN), pytest.raises(tpukit.WaitTimeoutError) as late:
        small().queued().create(timeout=10)
    assert "Google is still deleting" in late.value.__notes__[0]
    assert [call.status for call in sim.calls if call.method == "DELETE"] == [200]
    eventually(lambda: not remains(sim), sim)


def test_a_withdrawal_that_fails_after_a_timeout_is_left_to_the_guard(sim):
    sim.stockout()
    sim.fail(503, method="DELETE", times=None)
    with within(sim, 10, OVERRUN), pytest.raises(tpukit.WaitTimeoutError) as late:
        small().name("dev").queued().create(timeout=10)
    assert "tpukit down dev" in late.value.__notes__[0]
    sim.heal()
    eventually(lambda: not remains(sim), sim)


@pytest.mark.parametrize("why", ["ends with the machine", "did not start"])
def test_a_withdrawal_outlasts_the_timeout_if_the_guard_may_not_finish_it(sim, monkeypatch, why):
    if why == "did not start":
        monkeypatch.setattr(ThreadGuard, "unreliable_reason", lambda _: "it did not start.")
    else:
        monkeypatch.setattr(ThreadGuard, "outlives_owner", True)
        monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(ThreadGuard, "arm", lambda *_: None)
    sim.stockout()
    sim.fail(503, method="DELETE", times=9)
    with pytest.raises(tpukit.WaitTimeoutError):
        small().queued().create(timeout=10)
    assert not remains(sim)


def test_applys_timeout_holds_for_its_plan(sim):
    sim.fail(429, RATE_LIMIT, times=None)
    with within(sim, 10), pytest.raises(tpukit.WaitTimeoutError, match=r"The plan.*rate limit"):
        tpukit.manifests.apply(VM, timeout=10)


def test_an_update_that_outlasts_applys_timeout_is_finished_by_the_next_apply(sim):
    tpukit.manifests.apply(VM)
    sim.delay(update=60)
    with within(sim, 90), pytest.raises(tpukit.WaitTimeoutError, match=r"update of.*1m30s") as late:
        tpukit.manifests.apply(LARGER, timeout=90)
    assert "network" not in str(late.value)
    [result] = tpukit.manifests.apply(LARGER)
    assert (result.handle.state, result.handle.machine_type) == ("RUNNING", "n2-standard-8")


def test_a_replacement_whose_delete_outlasts_applys_timeout_is_finished_by_the_next_apply(sim):
    small().name("dev").create()
    spot = small().name("dev").spot().to_manifest()
    sim.delay(delete=120)
    with within(sim, 10), pytest.raises(tpukit.WaitTimeoutError, match="The delete of dev"):
        tpukit.manifests.apply(spot, replace=True, timeout=10)
    tpukit.manifests.apply(spot, replace=True)
    assert [node["schedulingConfig"] for node in sim.nodes()] == [{"spot": True}]


def test_a_timeout_holds_while_the_name_of_googles_host_is_looked_up(cloud, monkeypatch):
    real, answer, answered = socket.getaddrinfo, threading.Event(), []

    def slow(*arguments, **options):
        answered.append(answer.wait(60))
        return real(*arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", slow)
    try:
        with pytest.raises(tpukit.WaitTimeoutError, match="Planning"):
            small().name("dev").create(timeout=0.1)
        assert not answered
    finally:
        answer.set()
    assert not remains(cloud)
