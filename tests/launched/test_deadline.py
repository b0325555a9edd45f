"""If a run's driver dies, no request that it has sent can be granted past the deadline."""

from datetime import datetime

import pytest

import tpukit
from tests.capacity.test_supervising import preempted
from tests.scenes import A, B, after
from tpukit._core.spec import description_of
from tpukit._runs.launched.supervision import _LastingReplacements

HOUR = 3600


def on(route, type="v6e-4", zone=A):
    return tpukit.tpu(type).via(route).zones(zone)


API, HOST, SLICE = on("tpu-api"), on("compute"), on("compute", "v6e-16")
# Google answers these at once, so they never wait.
AT_ONCE = {
    "node": API,
    "spot node": API.spot(),
    "host": HOST,
    "spot host": HOST.spot(),
    "reserved host": HOST.reserved("vms"),
}
WAITING = {
    "queued": API.queued(),
    "queued spot": API.spot().queued(),
    "reserved": API.reserved("nodes"),
    "flex-start": API.flex_start(),
    "multislice": API.slices(2),
    "flex-start host": HOST.flex_start(),
    "slice": SLICE,
    "queued slice": SLICE.queued(),
    "or else queued, with its own ttl": API.or_else(API.queued().ttl("10m")),
    "or else a flex-start host, with its own ttl": API.or_else(HOST.flex_start().ttl("10m")),
    "or else a slice": API.or_else(SLICE),
}
REFUSED = {
    "spot": (SLICE.spot(), r"Use via\('tpu-api'\)"),
    "queued spot": (SLICE.spot().queued(), "supervise"),
    "reserved": (SLICE.reserved("vms"), "supervise"),
    "flex-start": (SLICE.flex_start(), "supervise"),
    "not in the TPU API": (tpukit.tpu("tpu7x-16").spot(), "Use an on-demand slice"),
    "or else spot": (API.or_else(API.spot().or_else(SLICE.spot())), "supervise"),
    "or else with its own ttl": (API.or_else(SLICE.ttl("10m")), "own ttl"),
}


@pytest.fixture
def full(sim):
    sim.add_tpu_reservation("nodes", A, "v6e-4", api="tpu-api")
    sim.add_tpu_reservation("vms", A, "v6e-16", api="compute")
    sim.stockout(A)
    return sim


def driver(sim, spec, seconds):
    """The part of a driver that asks for TPUs, that long before its deadline."""
    deadline, wanted = int(sim.clock.now()) + seconds, description_of(spec.ttl("3h").name("run"))
    return _LastingReplacements(sim.session()._backend, wanted, None, deadline=deadline), deadline


def last_grants(sim):
    """For each create call that can wait, the latest time at which Google may grant it."""
    ends = []
    for call in (each for each in sim.calls if each.method == "POST"):
        body, collection = call.body, call.path.rpartition("/")[2]
        if collection == "queuedResources":
            ends.append(moment(body["queueingPolicy"]["validUntilTime"]))
        elif collection == "instanceTemplates":
            ends.append(moment(body["properties"]["scheduling"]["terminationTime"]))
        elif collection == "instances" and body["scheduling"]["provisioningModel"] == "FLEX_START":
            wait = int(body["params"]["requestValidForDuration"]["seconds"])
            assert wait >= 90
            ends.append(call.time + wait)
    return ends


def moment(text):
    return datetime.fromisoformat(text).timestamp()


def ask(tpus, sim):
    """Let the driver ask for half a minute."""

    def stop():
        raise KeyboardInterrupt

    after(sim, 30, stop)
    with pytest.raises(KeyboardInterrupt):
        tpus.next_tpu()


@pytest.mark.parametrize("name", WAITING)
def test_a_request_that_waits_ends_by_the_deadline(full, name):
    tpus, deadline = driver(full, WAITING[name], HOUR)
    if name == "reserved":
        full.delay(queue=HOUR)  # A reservation has no stockout.
    ask(tpus, full)
    ends = last_grants(full)
    assert ends
    assert all(deadline - 300 < each <= deadline for each in ends)


@pytest.mark.parametrize("name", AT_ONCE)
def test_any_other_request_is_answered_at_once(full, name):
    tpus, deadline = driver(full, AT_ONCE[name], 50)
    if "reserved" in name:
        assert tpus.next_tpu().expires_at.timestamp() == deadline
    else:
        with pytest.raises(tpukit.WaitTimeoutError, match="The last try failed"):
            tpus.next_tpu()
    assert (last_grants(full), full.clock.now() < deadline) == ([], True)


def test_a_flex_start_host_is_not_requested_if_its_shortest_wait_is_too_long(full):
    tpus, _ = driver(full, HOST.flex_start(), 80)
    with pytest.raises(tpukit.WaitTimeoutError, match="was not requested"):
        tpus.next_tpu()
    tpus, _ = driver(full, HOST.flex_start().or_else(on("tpu-api", zone=B)), 80)
    assert (tpus.next_tpu().zone, last_grants(full)) == (B, [])


def test_a_flex_start_call_that_is_retried_still_ends_by_the_deadline(full):
    tpus, deadline = driver(full, HOST.flex_start(), 600)
    full.fail(429, "Rate Limit Exceeded", method="POST", path="/instances$", times=4)
    with pytest.raises(tpukit.WaitTimeoutError):
        tpus.next_tpu()
    assert len(last_grants(full)) > 4
    assert max(last_grants(full)) <= deadline


@pytest.mark.parametrize("name", REFUSED)
def test_a_slice_whose_request_has_no_end_is_refused(sim, name):
    spec, advice = REFUSED[name]
    sim.add_bucket("lab", "US")
    with pytest.raises(tpukit.InvalidSpecError, match=f"(?s)has no expiry.*{advice}"):
        tpukit.launch(spec.ttl("1h").bucket("lab/ada"), "true")
    assert [each for each in sim.calls if each.method != "GET"] == []


def test_supervise_still_gets_a_flex_start_host_in_its_last_minutes(sim):
    def job(tpu):
        if tpu.attempt == 1:
            sim.clock.advance(tpu.expires_at.timestamp() - sim.clock.now() - 240)
            sim.fail_late(8, "There is no more capacity in the zone.")
            preempted(sim, tpu)
        return tpu.attempt, list(tpukit.fleet().tier)

    spec = HOST.spot().ttl("1h").or_else(HOST.flex_start())
    assert tpukit.supervise(spec, job) == (2, ["flex-start"])
