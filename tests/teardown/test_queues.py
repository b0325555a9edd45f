from datetime import datetime

import pytest

import tpukit
from tests.scenes import A, after, api, creates, everything, names, press_ctrl_c, small
from tpukit import ConflictError


def test_a_wait_has_no_limit_and_the_ttl_starts_at_ready(sim):
    sim.stockout(duration=1800)
    sim.delay(create=120)
    tpu = small().queued().spot().ttl("10m").create()
    (request,) = sim.queued_resources()
    assert "queueingPolicy" not in request
    assert (tpu.state, tpu.scheduling.spot) == ("READY", True)
    assert tpu.expires_at.timestamp() == pytest.approx(sim.history()[0].ready + 600, abs=3)
    assert list(tpu.history().query("event == 'state'").new)[-3:] == [
        "WAITING_FOR_RESOURCES",
        "PROVISIONING",
        "READY",
    ]


def test_a_timeout_is_also_the_requests_own(sim):
    sim.stockout()
    started = sim.clock.now()
    with pytest.raises(tpukit.WaitTimeoutError):
        small().queued().create(timeout="5m")
    until = datetime.fromisoformat(creates(sim)[0].body["queueingPolicy"]["validUntilTime"])
    assert until.timestamp() == pytest.approx(started + 300, abs=1)
    assert everything(sim) == []


def test_a_request_that_lapsed_unwatched_is_a_timeout_too(sim):
    sim.stockout()
    tpu = small().queued().create(wait=False, timeout="5m")
    sim.clock.advance(400)
    with pytest.raises(tpukit.WaitTimeoutError):
        tpu.wait()
    assert everything(sim) == []


def test_interrupting_a_later_wait_keeps_the_place_in_the_queue(sim):
    sim.stockout()
    tpu = small().queued().create(wait=False)
    after(sim, 30, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        tpu.wait()
    with pytest.raises(tpukit.WaitTimeoutError):
        tpu.wait(timeout=5)
    with pytest.raises(ConflictError, match="no hosts yet"):
        tpu.run("true")
    sim.restock()
    assert (tpu.wait().state, len(creates(sim))) == ("READY", 1)


def test_a_new_machine_attaches_to_a_request_that_is_still_waiting(sim, tmp_path):
    sim.stockout(duration=100)
    spec = small().name("line").queued().ttl("1h")
    spec.create(wait=False)
    (sim.folder / "tpukit" / "ledger.sqlite3").unlink()
    elsewhere = sim.session().tpu("v6e-4").zones(A).name("line").queued().ttl("1h")
    assert (elsewhere.create().state, len(creates(sim))) == ("READY", 1)


def test_slices_share_one_handle_with_hosts_in_slice_order(sim):
    with tpukit.tpu("v6e-16").name("multi").slices(12) as tpu:
        assert names(sim.nodes()) == sorted(f"multi-{index}" for index in range(12))
        assert len(tpu.network_endpoints) == 48
        sim.symptom("multi-10", "LOW_MEMORY", worker=1)
        sim.set_state("multi-2", health="TIMEOUT")
        assert (tpu.refresh().symptoms[0].worker_id, tpu.health) == ("41", "TIMEOUT")
        assert list(tpukit.fleet().hosts) == [48]
    assert everything(sim) == []


def test_a_named_reservation_goes_in_a_request(sim):
    assert small().reserved("ours").create().scheduling.reserved
    path = f"projects/{sim.project}/locations/{A}/reservations/ours"
    assert sim.queued_resources()[0]["reservationName"] == path


def test_flex_start_leaves_the_deadline_to_google(sim):
    sim.delay(create=60)
    tpu = small().flex_start().ttl("2h").create()
    (call,) = creates(sim)
    assert call.path.startswith("/v2alpha1/")
    assert call.body["runDuration"] == {"maxRunDuration": "7200s"}
    assert (tpu.protection, tpu.scheduling.flex_start) == ("google", True)
    with pytest.raises(ConflictError, match="Google's own"):
        tpu.extend("1h")
    sim.clock.advance(tpu.expires_at.timestamp() - sim.clock.now() - 2)
    assert tpu.refresh().state == "READY"
    sim.clock.advance(4)
    assert (tpu.refresh().state, sim.nodes()) == ("SUSPENDED", [])
    assert "preempted" not in list(tpu.history().event)


@pytest.mark.parametrize(
    ("stage", "then", "state"),
    [
        (lambda sim: sim.stockout(), None, "WAITING_FOR_RESOURCES"),
        (lambda sim: sim.delay(create=8), None, "PROVISIONING"),
        (lambda sim: None, None, "READY"),
        (
            lambda sim: (sim.fail_late(8, "no"), sim.delay(create=1)),
            lambda sim: sim.clock.advance(2),
            "FAILED",
        ),
        (lambda sim: None, lambda sim: sim.preempt("n"), "SUSPENDED"),
        (lambda sim: sim.delay(delete=8), lambda sim: sim.preempt("n"), "SUSPENDING"),
    ],
)
def test_delete_removes_nodes_and_request_in_every_state(sim, stage, then, state):
    stage(sim)
    small().name("n").queued().spot().create(wait=False)
    if then:
        then(sim)
    tpu = tpukit.attach("n")
    assert tpu.state == state
    tpu.delete()
    assert everything(sim) == []


@pytest.mark.parametrize("zone", [None, A])
def test_a_node_of_gclouds_request_is_attached_with_its_request(sim, zone):
    node = {"acceleratorType": "v6e-4", "runtimeVersion": "v2-alpha-tpuv6e"}
    spec = {"parent": f"projects/{sim.project}/locations/{A}", "nodeId": "inner", "node": node}
    api(sim, "POST", "queuedResources?queuedResourceId=outer", {"tpu": {"nodeSpec": [spec]}})
    tpukit.attach("inner", zone).delete()
    assert everything(sim) == []


def test_one_slice_of_several_is_not_mistaken_for_the_whole(sim):
    tpukit.tpu("v6e-4").zones(A).name("multi").slices(2).create()
    with pytest.raises(ConflictError, match="part of multi"):
        tpukit.attach("multi-1", A)


def test_a_refused_read_costs_neither_the_tpu_nor_its_place(sim):
    sim.stockout(duration=100)
    spec = small().name("n").queued()
    tpu = spec.create(wait=False)
    after(sim, 2, lambda: sim.fail(403, method="GET", path="/v2/"))
    with pytest.raises(tpukit.PermissionDeniedError) as caught:
        spec.create()
    assert "Still in place" in caught.value.__notes__[0]
    sim.clock.advance(100)
    sim.fail(403, method="GET")
    with pytest.raises(tpukit.PermissionDeniedError):
        tpu.wait()
    assert (tpu.wait().state, len(creates(sim))) == ("READY", 1)
