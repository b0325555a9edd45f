import getpass
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC

import pytest

import tpukit
from tests.scenes import A, B, C, api, colleague, creates, foreign_node, names, small
from tpukit import ConflictError, NotFoundError, TpukitWarning


def test_a_handle_reports_what_google_does(sim):
    spec = tpukit.tpu("v6e-16").name("big").zones(A).tensorflow("2.18.0").description("why")
    tpu = spec.labels(team="a").create()
    (node,) = sim.nodes()
    assert (tpu.name, tpu.zone, tpu.project, tpu.owner) == (
        "big",
        A,
        sim.project,
        getpass.getuser(),
    )
    assert (tpu.state, tpu.health, tpu.api_version) == ("READY", "HEALTHY", "V2")
    assert (tpu.accelerator_type, tpu.tensorflow_version) == ("v6e-16", "2.18.0")
    assert (tpu.description, tpu.labels["team"]) == ("why", "a")
    assert (tpu.network, tpu.cidr_block) == (node["networkConfig"]["network"], node["cidrBlock"])
    assert tpu.service_account == node["serviceAccount"]["email"]
    assert tpu.create_time.tzinfo is UTC
    assert [(e.ip_address, e.port, e.external_ip) for e in tpu.network_endpoints] == [
        (e["ipAddress"], e["port"], e["accessConfig"]["externalIp"])
        for e in node["networkEndpoints"]
    ]
    assert (len(tpu.network_endpoints), tpu.port) == (4, 8470)
    assert (tpu.expires_at, tpu.protection, tpu.use_service_networking) == (None, None, False)


@pytest.mark.parametrize("tier", ["spot", "preemptible", "reserved"])
def test_each_tier_is_sent_and_read_back(sim, tier):
    tpu = getattr(small(), tier)().create()
    assert sim.nodes()[0]["schedulingConfig"] == {tier: True}
    assert [name for name, on in vars(tpu.scheduling).items() if on] == [tier]


def test_unnamed_tpus_get_names_and_ids_of_their_own(sim):
    first, second = small().create(), small().create()
    assert first.name != second.name
    assert first.labels["tpukit-id"] != second.labels["tpukit-id"]


def test_labels_and_description_can_be_updated_without_losing_others(sim):
    tpu = small().labels(keep="1", drop="1").create()
    api(
        sim, "PATCH", f"nodes/{tpu.name}?updateMask=labels", {"labels": {**tpu.labels, "late": "1"}}
    )
    tpu.update(labels={"drop": None, "new": "2"}, description="changed")
    assert {k for k in tpu.labels if not k.startswith("tpukit-")} == {"keep", "late", "new"}
    assert "tpukit-id" in tpu.labels
    assert sim.nodes()[0]["description"] == "changed"


def test_a_single_host_stops_and_starts(sim):
    sim.delay(update=40)
    tpu = small().create()
    assert tpu.stop().state == sim.nodes()[0]["state"] == "STOPPED"
    assert tpu.start().state == sim.nodes()[0]["state"] == "READY"


@pytest.mark.parametrize("spec", [tpukit.tpu("v6e-16"), small().queued(), small().spot()])
def test_what_google_cannot_restart_is_not_stopped(sim, spec):
    with pytest.raises(ConflictError, match="cannot stop"):
        spec.create().stop()
    assert sim.nodes()[0]["state"] == "READY"


def test_attach_finds_what_another_tool_made_in_any_zone(sim):
    foreign_node(sim, "theirs", B)
    tpu = tpukit.attach("theirs")
    assert (tpu.zone, tpu.owner, tpu.state) == (B, None, "READY")
    with pytest.raises(NotFoundError):
        tpukit.attach("theirs", A)
    foreign_node(sim, "theirs", A)
    with pytest.raises(ConflictError, match="one zone"):
        tpukit.attach("theirs")


def test_the_fleet_spans_pages_and_zones_and_warns_of_silent_ones(sim):
    for index, zone in enumerate([A, A, A, B, B, C]):
        foreign_node(sim, f"n{index}", zone)
    colleague(sim).tpu("v6e-4").zones(B).name("queue").queued().create()
    sim.page_size(2)
    sim.unreachable(C)
    with pytest.warns(TpukitWarning, match=f"{C} did not answer"):
        fleet = tpukit.fleet().set_index("name")
    assert list(fleet.index) == ["n0", "n1", "n2", "n3", "n4", "queue"]
    assert list(fleet.loc["queue", ["kind", "state", "owner"]]) == ["queued", "READY", "colleague"]


def test_an_empty_fleet_still_has_its_columns_and_types(sim):
    fleet = tpukit.fleet()
    assert fleet.empty
    assert (str(fleet.create_time.dt.tz), fleet.age.dtype.kind) == ("UTC", "m")


def test_running_the_cell_again_attaches_and_applies_what_can_change(sim):
    spec = small().name("again").ttl("1h")
    first = spec.create()
    sim.clock.advance(600)
    second = spec.ttl("9h").labels(new="1").tags("t").create()
    assert len(creates(sim)) == 1
    assert second.expires_at == first.expires_at
    assert (second.labels["new"], sim.nodes()[0]["tags"]) == ("1", ["t"])


@pytest.mark.parametrize(
    ("changed", "field"),
    [
        (tpukit.tpu("v6e-8").zones(A), "type is 'v6e-4', not 'v6e-8'"),
        (small().spot(), "tier"),
        (small().network(external_ips=False), "external_ips"),
        (small().ttl("1h"), "ttl"),
        (small().startup_script("true"), "startup_script"),
    ],
)
def test_a_difference_that_cannot_be_applied_is_named(sim, changed, field):
    small().name("fixed").create()
    with pytest.raises(ConflictError, match=field):
        changed.name("fixed").create()
    assert names(sim.nodes()) == ["fixed"]


def test_running_the_cell_again_replaces_ones_own_preempted_tpu(sim):
    spec = small().name("again").spot()
    old = spec.create()
    sim.preempt("again")
    new = spec.create()
    assert (new.state, old.refresh().state) == ("READY", "DELETED")
    old.delete()
    assert names(sim.nodes()) == ["again"]


def test_running_the_cell_again_starts_ones_own_stopped_tpu(sim):
    small().name("again").create().stop()
    assert small().name("again").create().state == "READY"


def test_another_persons_tpu_is_neither_taken_over_nor_deleted_unasked(sim):
    colleague(sim).tpu("v6e-4").zones(A).name("shared").create()
    with pytest.raises(ConflictError, match="belongs to colleague"):
        small().name("shared").create()
    with pytest.raises(ConflictError, match="force=True"):
        tpukit.attach("shared").delete()
    assert names(sim.nodes()) == ["shared"]
    tpukit.attach("shared").delete(force=True)
    assert sim.nodes() == []


def test_one_spec_serves_many_blocks_at_once(cloud):
    spec = small()

    def use(_):
        with spec as outer, spec as inner:
            return outer.name, inner.name

    with ThreadPoolExecutor(4) as pool:
        used = [name for pair in pool.map(use, range(4)) for name in pair]
    assert len(set(used)) == 8
    assert cloud.nodes() == []


def test_editing_a_cells_zones_does_not_make_a_second_tpu(sim):
    small(B).name("once").create()
    with pytest.raises(ConflictError, match="its zone"):
        small(A).name("once").create()
    (sim.folder / "tpukit" / "ledger.sqlite3").unlink()
    assert tpukit.tpu("v6e-4").name("once").create().zone == B
    assert len(creates(sim)) == 1


@pytest.mark.parametrize("delay", [0, 20])
def test_a_lost_reply_does_not_fail_a_stop_or_a_start(sim, delay):
    tpu = small().create()
    sim.delay(update=delay)
    sim.lose_reply(path=":stop")
    sim.lose_reply(path=":start")
    assert (tpu.stop().state, tpu.start().state) == ("STOPPED", "READY")


def test_a_wait_ends_on_a_failed_repair_and_deletes_nothing(sim):
    tpu = small().name("n").create()
    sim.set_state("n", "UNKNOWN")
    for wait in (tpu.wait, small().name("n").create):
        with pytest.raises(ConflictError, match="repair failed"):
            wait()
    assert names(sim.nodes()) == ["n"]


def test_a_missing_wheel_is_found_before_anything_is_created(sim, tmp_path):
    with pytest.raises(tpukit.InvalidSpecError, match="does not exist"):
        small().pip(tmp_path / "missing.whl").create()
    assert sim.calls == []


def test_an_outage_of_compute_engine_does_not_hide_the_tpu_apis_tpus(sim):
    small().name("n").create()
    sim.fail(503, path="/compute/", times=None)
    with pytest.warns(TpukitWarning, match="Compute Engine or GKE did not answer"):
        assert list(tpukit.fleet().name) == ["n"]
