"""Rules that Google documents, and that a request has to follow to be granted."""

import pytest

import tpukit
from tests.compute.scenes import booking, changes, four_hosts, one_host, places, vm
from tests.scenes import A, B, after, creates, everything, small

BLOCK = "/reservationBlocks/b1"


def pending(cloud):
    return [each for each in cloud.resources() if each.get("status") == "PENDING"]


def test_a_slice_in_a_stockout_gives_the_cause_and_fails_over(sim):
    sim.stockout(A)
    with pytest.raises(tpukit.CapacityError, match="does not have enough resources"):
        four_hosts().create(timeout="1h")
    assert everything(sim) == []
    assert four_hosts().zones(A, B).create(timeout="1h").zone == B


def test_a_queued_slice_keeps_its_place_while_its_vms_are_pending(sim):
    sim.stockout(A, duration=600)
    seen = []
    after(sim, 300, lambda: seen.extend(pending(sim)))
    assert four_hosts().queued().create().state == "READY"
    assert len(seen) == 4
    assert len(changes(sim, "/instanceGroupManagers")) == 1


@pytest.mark.parametrize(
    ("change", "sent"),
    [
        (lambda pool: pool.tpu("v6e-16").flex_start(), (False, True)),
        (lambda pool: pool.fields(management={"auto_repair": False}), (False, True)),
        (lambda pool: pool.fields(management={"auto_upgrade": False}), (True, False)),
    ],
)
def test_a_pool_turns_off_only_the_management_that_it_names(sim, change, sent):
    sim.add_cluster("train", A, release_channel="REGULAR" if sent[1] else None)
    change(tpukit.node_pool("train")).create()
    management = changes(sim, "/nodePools")[0].body["nodePool"]["management"]
    assert tuple(management.get(flag, False) for flag in ("autoRepair", "autoUpgrade")) == sent


def test_a_change_of_a_pools_labels_keeps_a_deadline_that_another_handle_moved(sim):
    sim.add_cluster("train", A)
    with pytest.warns(tpukit.TpukitWarning, match="no deadline"):
        pool = tpukit.node_pool("train").name("p").ttl("1h").create()
    pool.extend("1h")
    sim.busy_cluster("train", 60)
    other = sim.session().attach("p", kind="node_pool")
    moved = []

    def extend_first():
        other.extend("5h")
        moved.append(other.expires_at)
        sim.fail(409, "The etag does not match that of the node pool.", method="PUT")

    after(sim, 1, extend_first)
    tpukit.node_pool("train").name("p").labels(team="a").create()
    assert (pool.refresh().labels["team"], [pool.expires_at]) == ("a", moved)


@pytest.mark.parametrize("by", ["handle", "name", "name that cannot be read"])
def test_a_booking_is_consumed_on_the_tpu_api_as_reservation_bound(sim, by):
    booked = booking(sim).book(confirm="march")
    sim.clock.advance(10 * 86400 + 60)
    if by == "name that cannot be read":
        sim.fail(403, method="GET", path="/compute/.*eservations/", times=None)
    spec = tpukit.tpu("v6e-16").zones(A).reserved(booked if by == "handle" else "march")
    assert spec.create().state == "READY"
    (call,) = creates(sim)
    assert call.path.startswith("/v2alpha1/")
    assert call.body["provisioningModel"] == "RESERVATION_BOUND"
    assert call.body["reservationName"].endswith(f"/locations/{A}/reservations/march")
    if by == "handle":
        assert spec.requests()[0]["body"]["provisioningModel"] == "RESERVATION_BOUND"


@pytest.mark.parametrize("api", ["tpu-api", "compute"])
@pytest.mark.parametrize("name", ["ours", "projects/emulated-project/reservations/ours"])
def test_any_other_reservation_is_consumed_through_v2(sim, api, name):
    sim.add_tpu_reservation("ours", A, "v6e-4", api=api)
    small().reserved(name).create()
    (call,) = creates(sim)
    assert call.path.startswith("/v2/")
    assert "provisioningModel" not in call.body


@pytest.mark.parametrize("block", [BLOCK, f"{BLOCK}/reservationSubBlocks/s1"])
def test_a_block_of_a_reservation_reaches_google(sim, block):
    sim.add_tpu_reservation("chips", A, "v6e-16", api="compute")
    sim.add_cluster("train", A)
    places().name("vms").specific_only().create()
    own = f"projects/{sim.project}/zones/{A}/reservations"
    one_host().reserved(f"chips{block}").create()
    vm().reserved(f"{own}/vms{block}").create()
    tpukit.node_pool("train").tpu("v6e-4").reserved(f"{own}/chips{block}").create()
    bodies = [call.body for call in changes(sim, "/instances")]
    bodies.append(changes(sim, "/nodePools")[0].body["nodePool"]["config"])
    named = [body["reservationAffinity"]["values"] for body in bodies]
    assert named == [[f"chips{block}"], [f"vms{block}"], [f"chips{block}"]]
    with pytest.raises(tpukit.InvalidSpecError, match=r'via\("compute"\)'):
        small().reserved(f"chips{block}").create()


def test_flex_start_on_compute_engine_runs_for_ten_minutes_at_least(sim):
    plain = vm().fields(scheduling={"provisioningModel": "FLEX_START"})
    for spec in (one_host().flex_start(), four_hosts().flex_start(), plain):
        with pytest.raises(tpukit.InvalidSpecError, match="at least 10 minutes"):
            spec.ttl("599s").create()
    assert changes(sim) == []
    assert one_host().flex_start().ttl("10m").create().state == "READY"


def test_a_flex_start_replacement_with_minutes_left_keeps_the_deadline(sim):
    deadlines = []

    def work(tpu):
        deadlines.append(tpu.expires_at)
        if len(deadlines) == 1:
            sim.clock.advance(55 * 60)
            sim.stockout(accelerator_type="v6e-8")
            sim.preempt(tpu.name)
            raise tpukit.PreemptedError("It was taken back.")

    spec = tpukit.tpu("v6e-8").zones(A).spot().ttl("1h").or_else(one_host().flex_start())
    tpukit.supervise(spec, work)
    assert deadlines == [deadlines[0]] * 2
    (call,) = changes(sim, "/instances")
    assert call.body["scheduling"]["maxRunDuration"] == {"seconds": "600"}
    assert "startup-script" in [item["key"] for item in call.body["metadata"]["items"]]


@pytest.mark.parametrize(
    ("type", "version", "runtime"),
    [
        ("v4-8", "2.10.0", "tpu-vm-tf-2.10.0-v4"),
        ("v4-32", "2.9.1", "tpu-vm-tf-2.9.1-pod-v4"),
        ("v4-8", "2.10.1", "tpu-vm-tf-2.10.1"),
        ("v3-8", "2.10.0", "tpu-vm-tf-2.10.0"),
    ],
)
def test_old_tensorflow_on_v4_gets_its_own_runtime(sim, type, version, runtime):
    tpukit.tpu(type).tensorflow(version).create()
    assert creates(sim)[0].body["runtimeVersion"] == runtime


def test_an_old_tensorflow_runtime_for_other_chips_is_doubted_on_v4(sim):
    with pytest.warns(tpukit.TpukitWarning, match="use 'tpu-vm-tf-2.10.0-v4'"):
        tpukit.tpu("v4-8").runtime("tpu-vm-tf-2.10.0").create()


@pytest.mark.parametrize("queued", [False, True])
def test_a_subnetwork_alone_is_sent_with_its_network(sim, queued):
    sim.add_network("lab", {"us-east5": "east"})
    spec = small().name("n").network(subnetwork="east")
    spec = spec.queued() if queued else spec
    assert spec.create().network == f"projects/{sim.project}/global/networks/lab"
    spec.create()
    assert len(creates(sim)) == 1


def test_a_network_that_cannot_be_read_is_left_to_google(sim):
    sim.add_network("lab", {"us-east5": "east"})
    sim.fail(403, method="GET", path="/networks/", times=None)
    assert small().network("lab").create().state == "READY"
