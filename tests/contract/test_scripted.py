"""The promises that take a scripted cloud: stockouts, faults, preemptions and colleagues."""

import pytest

import tpukit
from tests.scenes import A, B, after, colleague, eventually, press_ctrl_c, remains
from tpukit import CapacityError, ConflictError, NotFoundError, PreemptedError, QuotaError


@pytest.fixture
def spec(route, type):
    return tpukit.tpu(type).via(route).zones(A)


def test_ctrl_c_in_mid_creation_leaves_nothing(sim, spec):
    sim.delay(create=90)
    after(sim, 3, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        spec.create()
    assert remains(sim) == []


def test_a_stockout_fails_over_and_one_everywhere_says_so(sim, spec):
    sim.stockout(A)
    with spec.zones(A, B) as tpu:
        assert tpu.zone == B
    sim.stockout(B)
    with pytest.raises(CapacityError) as caught:
        spec.zones(A, B).create()
    assert len(caught.value.attempts) == 2
    assert eventually(lambda: not remains(sim), sim)


def test_quota_is_told_apart_from_a_stockout(sim, spec):
    sim.quota(1)
    with pytest.raises(QuotaError) as caught:
        spec.create()
    assert caught.value.limit == 1
    assert remains(sim) == []


def test_lost_replies_neither_duplicate_nor_orphan(sim, spec):
    sim.lose_reply(method="POST", times=3)
    sim.lose_reply(method="DELETE", times=2)
    with spec:
        assert len(tpukit.fleet()) == 1
    assert (len(sim.history()), remains(sim)) == (1, [])


def test_the_default_network_and_service_account_are_reported(sim, spec):
    tpu = spec.create()
    assert tpu.network == f"projects/{sim.project}/global/networks/default"
    assert tpu.service_account.endswith("-compute@developer.gserviceaccount.com")


def test_a_name_is_one_tpu_across_both_routes(sim, spec, route):
    spec.name("sweep").create()
    other = spec.name("sweep").via("compute" if route == "tpu-api" else "tpu-api")
    with pytest.raises(ConflictError, match="via is"):
        other.create()


def test_a_colleagues_tpu_is_deleted_only_by_force(sim, route, type):
    colleague(sim).tpu(type).via(route).zones(A).name("theirs").create()
    with pytest.raises(ConflictError, match="belongs to colleague"):
        tpukit.attach("theirs", A).delete()
    tpukit.attach("theirs").delete(force=True)
    assert remains(sim) == []


@pytest.mark.parametrize("tier", ["spot", "flex_start", "reserved"])
def test_each_tier_is_granted_and_reported(sim, spec, route, tier):
    sim.add_tpu_reservation("ours", A, "v6e-32", api=route)
    with spec.reserved("ours") if tier == "reserved" else getattr(spec, tier)() as tpu:
        assert [name for name, on in vars(tpu.scheduling).items() if on] == [tier]
    assert remains(sim) == []


def test_the_ttl_counts_from_ready_and_has_an_enforcer(sim, spec):
    sim.delay(create=30)
    tpu = spec.ttl("1h").create()
    assert tpu.expires_at.timestamp() - sim.clock.now() == pytest.approx(3600, abs=10)
    assert tpu.protection in ("google", "worker-0")


def test_flex_start_waits_in_all_zones_and_keeps_the_first_granted(sim, spec):
    zones = (A, "asia-northeast1-b")
    sim.stockout()
    after(sim, 10, lambda: sim.restock(zones[1]))
    with spec.zones(*zones).flex_start().ttl("1h") as tpu:
        assert tpu.zone == zones[1]
    assert eventually(lambda: not remains(sim), sim)


def test_a_preemption_is_an_event_and_the_block_still_cleans_up(sim, spec):
    with spec.spot() as tpu:
        sim.preempt(tpu.name)
        assert tpu.refresh().state == "PREEMPTED"
        assert "preempted" in list(tpu.history().event)
        with pytest.raises(PreemptedError):
            tpu.run("true")
    assert (tpu.state, remains(sim)) == ("DELETED", [])


def test_maintenance_is_announced_and_then_shows_in_health(sim, spec):
    tpu = spec.create()
    sim.maintenance(tpu.name, start_in=100, duration=100)
    assert tpu.refresh().upcoming_maintenance.start_time > tpu.create_time
    sim.clock.advance(150)
    assert tpu.refresh().health == "UNHEALTHY_MAINTENANCE"
    sim.clock.advance(100)
    assert (tpu.refresh().state, tpu.health) == ("READY", "HEALTHY")


def test_supervise_replaces_a_preempted_tpu_in_another_zone(sim, spec):
    def job(tpu):
        if tpu.attempt == 1:
            sim.stockout(A)
            sim.preempt(tpu.name)
            tpu.refresh().run("true")
        return tpu.attempt, tpu.zone

    assert tpukit.supervise(spec.zones(A, B).spot().ttl("2h"), job) == (2, B)
    assert eventually(lambda: not remains(sim), sim)


def test_supervise_never_undoes_a_deliberate_delete(sim, spec):
    def job(tpu):
        sim.session().attach(tpu.name).delete()
        tpu.refresh().run("true")

    with pytest.raises(NotFoundError):
        tpukit.supervise(spec.spot(), job)
    assert len(sim.history()) == 1


def test_check_fails_a_zone_without_the_type(sim, spec):
    failed = [f.check for f in spec.zones("us-west4-a").check() if f.status == "failed"]
    assert failed == ["type in us-west4-a"]


def test_each_worker_is_its_own_host_until_a_preemption(cloud, route):
    with tpukit.tpu("v6e-16").via(route).zones(A).spot() as tpu:
        homes = [each.stdout.strip() for each in tpu.run("echo $HOME", stream=False)]
        assert homes == [str(cloud.host_folder(tpu.name, worker)) for worker in range(4)]
        cloud.preempt(tpu.name)
        with pytest.raises(PreemptedError):
            tpu.run("true")
