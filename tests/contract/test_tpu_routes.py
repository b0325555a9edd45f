"""What a TPU promises, whichever API made it and however many hosts it has."""

import pytest

import tpukit
from tests.scenes import A, B, after, colleague, eventually, press_ctrl_c
from tpukit import CapacityError, ConflictError, NotFoundError, PreemptedError, QuotaError

HOSTS = {"v6e-4": 1, "v6e-16": 4}


@pytest.fixture(params=["tpu-api", "compute"])
def route(request):
    return request.param


@pytest.fixture(params=HOSTS)
def type(request):
    return request.param


@pytest.fixture
def spec(route, type):
    return tpukit.tpu(type).via(route).zones(A)


def remains(cloud):
    found = cloud.nodes() + cloud.queued_resources() + cloud.resources()
    return [each for each in found if each.get("kind") != "compute#reservation"]


def test_a_block_gives_a_ready_tpu_and_leaves_nothing(sim, spec, type):
    sim.delay(create=5, delete=3)
    with spec.description("mine").labels(team="a") as tpu:
        assert (tpu.state, tpu.health, tpu.accelerator_type) == ("READY", "HEALTHY", type)
        assert (tpu.zone, tpu.description, tpu.labels["team"]) == (A, "mine", "a")
        assert len(tpu.network_endpoints) == HOSTS[type]
        assert all(each.ip_address and each.external_ip for each in tpu.network_endpoints)
        assert tpu.jax_config(0)["num_processes"] == HOSTS[type]
        assert tpu.network == f"projects/{sim.project}/global/networks/default"
        assert tpu.service_account.endswith("-compute@developer.gserviceaccount.com")
        assert tpu.conditions[0].status == "True"
        assert tpu.cost().per_hour == spec.estimate().per_hour > 0
    assert (tpu.state, remains(sim)) == ("DELETED", [])


def test_an_exception_or_ctrl_c_in_mid_creation_leaves_nothing(sim, spec):
    with pytest.raises(ZeroDivisionError), spec:
        raise ZeroDivisionError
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


def test_it_is_one_row_of_the_fleet_and_the_same_cell_attaches(sim, spec, type):
    first = spec.name("sweep").create()
    (row,) = tpukit.fleet().itertuples()
    assert (row.name, row.type, row.hosts, row.owner) == ("sweep", type, HOSTS[type], first.owner)
    again = spec.name("sweep").labels(run="2").metadata(a="b").tags("t").create()
    assert (again.labels["run"], len(sim.history())) == ("2", 1)
    assert tpukit.attach("sweep").labels == again.labels
    with pytest.raises(ConflictError, match="tier is 'on-demand', not 'spot'"):
        spec.name("sweep").spot().create()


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


def test_labels_can_be_set_and_removed(sim, spec):
    tpu = spec.labels(a="1", b="2").create().update(labels={"a": None, "c": "3"})
    assert {k: v for k, v in tpu.labels.items() if len(k) == 1} == {"b": "2", "c": "3"}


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


def test_check_passes_a_good_spec_and_fails_a_zone_without_the_type(sim, spec):
    assert spec.ttl("1h").check().ok
    failed = [f.check for f in spec.zones("us-west4-a").check() if f.status == "failed"]
    assert failed == ["type in us-west4-a"]


def test_commands_and_calls_reach_every_host_until_a_preemption(cloud, route):
    with tpukit.tpu("v6e-16").via(route).zones(A).spot().env(WORD="hi") as tpu:
        homes = [each.stdout.strip() for each in tpu.run("echo $HOME", stream=False)]
        assert homes == [str(cloud.host_folder(tpu.name, worker)) for worker in range(4)]
        assert tpu.call(lambda: __import__("os").environ["WORD"]) == ["hi"] * 4
        cloud.preempt(tpu.name)
        with pytest.raises(PreemptedError):
            tpu.run("true")
