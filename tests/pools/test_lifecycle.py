"""Pools on the emulator: creating, changing and deleting them."""

import contextlib
import sqlite3

import pytest

import tpukit
from tests.scenes import after, colleague, press_ctrl_c

ZONAL = tpukit.node_pool("zonal")
IRONWOOD = tpukit.node_pool("regional").tpu("tpu7x-32")


def sent(cloud):
    return [call for call in cloud.calls if call.method != "GET"]


def pools():
    return list(tpukit.fleet(kind="node_pool")["name"])


def in_ledger(cloud):
    with contextlib.closing(sqlite3.connect(cloud.folder / "tpukit" / "ledger.sqlite3")) as db:
        return db.execute("SELECT name, mode FROM resources").fetchall()


def test_a_block_makes_a_slice_tells_what_a_pod_needs_and_leaves_nothing(gke):
    gke.delay(create=300, delete=120)
    with ZONAL.tpu("v6e-16").spot().name("slice") as pool:
        assert (pool.name, pool.cluster, pool.state) == ("slice", "zonal", "RUNNING")
        assert pool.size() == 4
        assert pool.node_selectors == {
            "cloud.google.com/gke-nodepool": "slice",
            "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
            "cloud.google.com/gke-tpu-topology": "4x4",
        }
        assert pool.resource_limits == {"google.com/tpu": 4}
        [row] = tpukit.fleet(kind="node_pool").to_dict("records")
        assert (row["type"], row["tier"], row["owner"]) == ("v6e-16", "spot", pool.owner)
    assert pool.state == "DELETED"
    assert not gke.resources()


def test_a_tpu7x_slice_goes_to_one_zone_and_takes_its_policy_with_it(gke):
    gke.delay(create=60, delete=60)
    with IRONWOOD as pool:
        assert (pool.zone, pool.zones, pool.size()) == ("us-central1", ["us-central1-c"], 4)
        assert pool.node_selectors["cloud.google.com/gke-tpu-topology"] == "2x2x4"
    assert not gke.resources()


def test_a_refused_create_takes_back_its_policy(gke):
    gke.fail(403, "Permission denied", method="POST", path="nodePools")
    with pytest.raises(tpukit.PermissionDeniedError):
        IRONWOOD.create()
    assert not gke.resources()


@pytest.mark.parametrize("spec", [ZONAL.tpu("v6e-16"), IRONWOOD])
def test_a_stockout_is_a_capacity_error_and_the_failed_pool_goes(gke, spec):
    gke.stockout()
    with pytest.raises(tpukit.CapacityError, match="flex_start"):
        spec.create()
    assert not gke.resources()


def test_a_lost_reply_makes_one_pool(gke):
    gke.delay(create=30)
    gke.lose_reply(method="POST", path="nodePools")
    assert ZONAL.name("once").create().state == "RUNNING"
    assert pools() == ["zonal/once"]


def test_a_busy_cluster_is_waited_out_to_create_change_and_delete(gke):
    started = gke.clock.now()
    gke.busy_cluster("zonal", 600)
    with ZONAL as pool:
        gke.busy_cluster("zonal", 600)
        assert pool.resize(2).size() == 2
        gke.busy_cluster("zonal", 300)
    assert gke.clock.now() - started >= 1500
    assert not gke.resources()


def test_a_timeout_ends_the_wait_for_a_busy_cluster(gke):
    gke.busy_cluster("regional", 3600)
    with pytest.raises(tpukit.WaitTimeoutError, match="busy"):
        IRONWOOD.create(timeout="2m")
    assert not gke.resources()


def test_a_reap_during_a_long_wait_for_the_cluster_leaves_the_pool_to_the_guard(gke):
    gke.busy_cluster("zonal", 1000)
    after(gke, 950, lambda: tpukit.reap(dry_run=False))
    with ZONAL.name("late"):
        assert in_ledger(gke) == [("zonal/late", "scoped")]
    assert not gke.resources()


def test_a_reap_during_a_wait_for_the_cluster_spares_the_pools_policy(gke):
    gke.busy_cluster("regional", 1000)
    for seconds in (100, 950):
        after(gke, seconds, lambda: tpukit.reap(dry_run=False))
    with IRONWOOD as pool:
        assert pool.state == "RUNNING"


def test_a_long_wait_for_the_cluster_that_times_out_leaves_nothing(gke):
    gke.busy_cluster("regional", 3600)
    with pytest.raises(tpukit.WaitTimeoutError, match="busy"):
        IRONWOOD.create(timeout="6m")
    assert not gke.resources()
    gke.clock.advance(3600)
    assert tpukit.reap(dry_run=False).empty
    assert (gke.resources(), in_ledger(gke)) == ([], [])


def test_an_interrupt_withdraws_the_pool(gke):
    gke.delay(create=10)
    after(gke, 5, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        IRONWOOD.create()
    assert not gke.resources()


def test_size_autoscaling_management_upgrades_and_version_change_in_place(gke):
    gke.delay(update=45)
    pool = tpukit.node_pool("regional").version("1.30.1-gke.100").taint("a", "b").create()
    assert pool.resize(2).size() == 6
    assert pool.autoscale(1, 5).fields["autoscaling"]["maxNodeCount"] == 5
    limits = pool.autoscale(0, 9, total=True, policy="ANY").fields["autoscaling"]
    assert limits == {"enabled": True, "totalMaxNodeCount": 9, "locationPolicy": "ANY"}
    pool.update(management={"auto_repair": False}, upgrade_settings={"max_unavailable": 2})
    assert pool.fields["management"] == {"autoUpgrade": True}
    surge = {"maxSurge": 1, "maxUnavailable": 2, "strategy": "SURGE"}
    assert pool.fields["upgradeSettings"] == surge
    assert pool.upgrade("1.31.2-gke.200").version == "1.31.2-gke.200"
    pool.update(autoscaling={"enabled": False}, config={"taints": []})
    assert not pool.fields.get("autoscaling")
    assert "taints" not in pool.fields["config"]


def test_a_change_that_cannot_work_sends_nothing(gke):
    pool = ZONAL.tpu("v6e-16").create()
    before = len(sent(gke))
    with pytest.raises(tpukit.InvalidSpecError, match="4 nodes or none"):
        pool.resize(3)
    with pytest.raises(tpukit.ConflictError, match="diskSizeGb"):
        pool.update(config={"disk_size_gb": 500}, management={"auto_repair": False})
    assert len(sent(gke)) == before
    assert pool.resize(0).size() == 0


@pytest.mark.parametrize(
    "spec", [ZONAL.labels(team="a").tags("x"), IRONWOOD, IRONWOOD.flex_start()]
)
def test_running_the_cell_again_attaches_and_sends_nothing(gke, spec):
    first = spec.name("again").create()
    before = len(sent(gke))
    assert spec.name("again").create().labels == first.labels
    assert len(sent(gke)) == before


def test_running_it_again_with_another_shape_says_what_differs(gke):
    IRONWOOD.name("shape").create()
    with pytest.raises(tpukit.ConflictError, match="tpuTopology is '2x2x4', not '2x4x4'"):
        IRONWOOD.tpu("tpu7x-64").name("shape").create()


def test_namesakes_in_two_clusters_are_told_apart(gke):
    ZONAL.name("twin").create()
    tpukit.node_pool("regional").name("twin").create()
    with pytest.raises(tpukit.ConflictError):
        tpukit.attach("twin", kind="node_pool")
    tpukit.attach("regional/twin", kind="node_pool").delete()
    assert tpukit.attach("twin", kind="node_pool").cluster == "zonal"


def test_a_colleagues_pool_is_neither_taken_nor_deleted(gke):
    colleague(gke).node_pool("zonal").name("theirs").create()
    with pytest.raises(tpukit.ConflictError, match="belongs to colleague"):
        ZONAL.name("theirs").create()
    with pytest.raises(tpukit.ConflictError, match="force"):
        tpukit.attach("theirs", kind="node_pool").delete()
    assert pools() == ["zonal/theirs"]


def test_a_ttl_says_that_only_reap_enforces_it(gke):
    with pytest.warns(tpukit.TpukitWarning, match="only `tpukit reap`"):
        pool = ZONAL.ttl("1h").labels(team="a").create()
    deadline = pool.expires_at
    assert pool.protection is None
    assert (pool.extend("30m").expires_at - deadline).total_seconds() == 1800
    assert pool.labels["team"] == "a"


def test_a_cluster_that_is_not_there_is_named(gke):
    with pytest.raises(tpukit.NotFoundError, match="no GKE cluster missing"):
        tpukit.node_pool("missing").create()
    with pytest.raises(tpukit.NotFoundError, match="It is in us-east5-a"):
        ZONAL.location("us-east5").create()
    with pytest.raises(tpukit.InvalidSpecError, match="within us-east5"):
        ZONAL.zones("us-east1-d").create()
    assert not tpukit.node_pool("missing").check().ok
    assert ZONAL.check().ok
    assert not sent(gke)


def test_a_profiles_zones_hold_for_the_clusters_own(gke):
    tpukit.configure(zones=["us-central1-*"])
    with pytest.raises(tpukit.InvalidSpecError, match="us-east5-a is not among"):
        ZONAL.create()
    assert tpukit.node_pool("regional").name_prefix("cpu-").create().name.startswith("cpu-")


@pytest.mark.parametrize("specific", [True, False])
def test_a_pool_consumes_a_reservation_and_goes_before_it(gke, specific):
    reserving = (
        tpukit.reservation("n2-standard-4", 2).zones("us-central1-b").specific_only(specific)
    )
    spec = tpukit.node_pool("regional").machine_type("n2-standard-4").size(2)
    with reserving as held, spec.reserved(held) as pool:
        assert pool.zones == ["us-central1-b"]
        assert held.refresh().in_use_count == 2
    assert not gke.resources()


def test_a_reservation_of_another_zone_or_shape_is_caught_first(gke):
    held = tpukit.reservation("n2-standard-4").zones("us-central1-b").name("held").create()
    before = len(sent(gke))
    with pytest.raises(tpukit.InvalidSpecError, match="is in us-central1-b"):
        ZONAL.machine_type("n2-standard-4").reserved("held").create()
    with pytest.raises(tpukit.InvalidSpecError, match="not n2-standard-8"):
        tpukit.node_pool("regional").machine_type("n2-standard-8").reserved(held).create()
    assert len(sent(gke)) == before


def test_fields_that_exclude_each_other_are_refused_before_they_are_sent(gke):
    swap = {"bootDiskProfile": {"swapSizeGib": 1, "swapSizePercent": 5}}
    with pytest.raises(tpukit.InvalidSpecError, match="bootDiskProfile"):
        ZONAL.fields(config={"linuxNodeConfig": {"swapConfig": swap}}).create()
    assert not sent(gke)


def test_a_resize_that_fails_leaves_the_pool_in_place(gke):
    spec = ZONAL.name("working")
    pool = spec.create()
    gke.stockout()
    with pytest.raises(tpukit.CapacityError):
        pool.resize(5)
    assert tpukit.reap(dry_run=False).empty
    assert spec.create().labels == pool.labels


@pytest.mark.filterwarnings("ignore:.*only `tpukit reap`")
def test_a_ttl_counts_from_ready_and_is_reaped_without_an_update_of_the_pool(gke):
    gke.delay(create=300)
    pool = ZONAL.ttl("1h").create()
    assert pool.expires_at.timestamp() - gke.clock.now() == pytest.approx(3600, abs=60)
    gke.clock.advance(3000)
    assert colleague(gke).attach(pool.name, kind="node_pool").expires_at == pool.expires_at
    assert tpukit.reap().empty
    gke.clock.advance(700)
    assert list(tpukit.reap(dry_run=False).name) == [f"zonal/{pool.name}"]
    assert [call.method for call in sent(gke)] == ["POST", "DELETE"]


def test_entering_a_block_and_keeping_it_for_a_post_mortem_leave_the_nodes_alone(gke):
    with pytest.raises(ZeroDivisionError), ZONAL.keep_on_error("1h").create() as pool:
        raise ZeroDivisionError
    assert pool.refresh().state == "RUNNING"
    assert pool.expires_at.timestamp() - gke.clock.now() == pytest.approx(3600, abs=60)
    assert [call.method for call in sent(gke)] == ["POST"]


def test_an_open_reservation_without_room_is_refused_rather_than_billed_on_demand(gke):
    held = tpukit.reservation("n2-standard-4", 2).zones("us-east5-a").create()
    tpukit.instance("n2-standard-4").reserved(held).create()
    with pytest.raises(tpukit.CapacityError, match="no room for 2 more"):
        ZONAL.machine_type("n2-standard-4").size(2).reserved(held).create()
    assert pools() == []
