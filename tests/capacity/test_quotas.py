"""Quota: what `zones()` and `check()` say of it, and which zones a pattern leaves out."""

import json
import math
import threading

import pytest
from typer.testing import CliRunner

import tpukit
from tests.scenes import A, B, C, colleague, creates, everything, small
from tpukit._cli import app
from tpukit._cloud.quotas import limit_in

DISABLED = "Cloud Quotas API has not been used in project 1 before or it is disabled."
EAST = "us-east*"


def row(type, zone, tier="on-demand", **options):
    return tpukit.zones(type, **options).set_index(["zone", "tier"]).loc[zone, tier]


def tried(sim):
    return [call.path.split("/")[5] for call in creates(sim)]


def quota_findings(spec):
    return {each.check: each for each in spec.check() if each.check.startswith("quota")}


def test_zones_joins_prices_limits_and_everyones_use_with_queued_requests(sim):
    sim.quota(32, zone=A)
    sim.quota(0, zone=C)
    sim.offer("us-west9-z", "v6e-4")
    colleague(sim).tpu("v6e-8").zones(A).spot().create()
    small().via("compute").spot().create()
    sim.stockout(A)
    small().spot().queued().slices(2).create(wait=False)
    table = tpukit.zones("v6e-4").set_index(["zone", "tier"])
    assert table.loc[A, "spot"][["price", "quota", "in_use"]].tolist() == [5.612, 32, 16]
    assert table.loc[A, "on-demand"][["price", "quota", "in_use"]].tolist() == [10.8, 32, 0]
    assert table.in_use[A, "flex-start"] == 16
    assert (table.quota[C, "spot"], table.quota["us-west9-z", "spot"]) == (0, math.inf)
    assert (B, "flex-start") not in table.index
    assert row("v6e-4", A, "spot", via="compute")[["quota", "in_use"]].tolist() == [32, 4]


@pytest.mark.parametrize("via", ["tpu-api", "compute"])
def test_the_room_that_is_shown_in_chips_is_the_room_that_google_enforces(sim, via):
    sim.quota(16)
    sim.quota(12, region="us-east5")
    tpukit.tpu("v5p-8").zones("us-central1-a").via(via).create()
    assert row("v5p-8", "us-central1-a", via=via)[["quota", "in_use"]].tolist() == [8, 4]
    tpukit.tpu("v6e-8").zones(B).via(via).create()
    assert row("v6e-4", A, via=via)[["quota", "in_use"]].tolist() == [12, 8]
    too_much = tpukit.tpu("v6e-8").zones(A).via(via)
    (finding,) = quota_findings(too_much).values()
    assert finding.status == "failed"
    assert "the limit in us-east5 is 12" in finding.detail
    assert "8 in use" in finding.detail
    with pytest.raises(tpukit.QuotaError) as caught:
        too_much.create()
    assert (caught.value.limit, caught.value.location) == (12, "us-east5")
    fits = small().via(via).name("last")
    fits.create()
    assert quota_findings(fits)[f"quota in {A}"].status == "passed"


def test_a_check_fails_only_if_the_request_fits_nowhere(sim):
    sim.quota(4, zone=A)
    large = tpukit.tpu("v6e-8").zones(A)
    assert not large.check().ok
    for elsewhere in (large.zones(A, B), large.or_else(small())):
        findings = elsewhere.check()
        assert findings.ok
        assert any((f.check, f.status) == (f"quota in {A}", "warning") for f in findings)


def test_a_pattern_leaves_out_zones_without_quota_and_a_named_zone_is_still_tried(sim, capsys):
    sim.quota(0, zone=C)
    sim.quota(1, zone=A)
    sim.stockout(B)
    with pytest.raises(tpukit.CapacityError):
        small(EAST).create()
    assert tried(sim) == [B, A]
    assert f"no quota: v6e-4 on-demand in {C} (from TPUV6EPer" in capsys.readouterr().err
    sim.calls.clear()
    with pytest.raises(tpukit.CapacityError):
        small().zones(C, EAST).create()
    assert tried(sim) == [C, B, A]


def test_with_no_quota_anywhere_nothing_is_sent_and_the_error_shows_the_way_round(sim):
    sim.quota(0)
    with pytest.raises(tpukit.QuotaError, match=rf"(?s){C}, {A}, {B}.*name it in zones"):
        small(EAST).create()
    assert creates(sim) == []
    sim.quota(None)
    tpukit.configure(quota={"v6e/spot": 0})
    assert small(EAST).spot().or_else(small(EAST)).create().zone == C
    assert len(creates(sim)) == 1


def test_a_name_is_found_in_a_zone_that_has_lost_its_quota(sim):
    spec = small(EAST).name("kept")
    assert spec.create().zone == C
    sim.quota(0, zone=C)
    assert spec.create().zone == tpukit.attach("kept").zone == C
    sim.quota(0)
    assert spec.create().zone == C
    with pytest.raises(tpukit.ConflictError), spec:
        pass
    assert len(everything(sim)) == len(creates(sim)) == 1


def test_two_creates_of_one_name_agree_although_they_see_different_quotas(cloud):
    sessions = [cloud.session(quota={f"v6e/on-demand/{zone}": 0}) for zone in (A, B)]
    gate, zones = threading.Barrier(2), []

    def create(session):
        gate.wait()
        zones.append(session.tpu("v6e-4").zones("us-east5-*").name("one").create().zone)

    threads = [threading.Thread(target=create, args=[each]) for each in sessions]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert zones in ([A, A], [B, B])
    assert len(everything(cloud)) == 1


@pytest.mark.parametrize(("status", "message"), [(403, DISABLED), (404, None), (503, None)])
def test_a_quota_that_cannot_be_read_is_unknown_and_blocks_nothing(sim, status, message):
    sim.fail(status, message, path="quotaInfos", times=None)
    assert small(EAST).create().zone == C
    assert sum("quotaInfos" in call.path for call in sim.calls) == 2
    assert [each.status for each in quota_findings(small()).values()] == ["unknown"]
    assert tpukit.zones("v6e-4").quota.isna().all()


def test_a_create_goes_on_while_the_quotas_have_not_answered(sim, monkeypatch):
    from tpukit._cloud.connection import Connection

    created, rest = threading.Event(), Connection.rest

    def held_up(self, service, *arguments, **options):
        if service == "cloudquotas":
            created.wait()
            return {}
        return rest(self, service, *arguments, **options)

    monkeypatch.setattr(Connection, "rest", held_up)
    try:
        assert small(EAST).create().zone == C
    finally:
        created.set()


@pytest.mark.parametrize("type", ["v3-8", "v5e-8", "v4-8"])
def test_no_zone_is_left_out_on_a_guess_at_the_quotas_id(sim, type):
    sim.quota(0)
    with pytest.raises(tpukit.QuotaError):
        tpukit.tpu(type).zones("us-central*").create()
    assert creates(sim)


def test_a_limit_is_taken_only_from_an_entry_that_applies():
    entries = [
        {"details": {}, "applicableLocations": ["us-east1"]},
        {"dimensions": {"tpu_family": "CT5P", "region": "us-east1"}, "details": {"value": "7"}},
        {"dimensions": {"tpu_family": "CT6E", "region": "us-east5"}, "details": {"value": "9"}},
        {"dimensions": {"region": "us-east5"}, "details": {"value": "-1"}},
        {"dimensions": {"region": "us-west1"}},
    ]
    regions = ("us-east1", "us-east5", "us-west1", "us-west4")
    found = [limit_in({"dimensionsInfos": entries}, r, {"tpu_family": "CT6E"}) for r in regions]
    assert found == [0, 9, None, None]


def test_the_profile_states_a_grant_in_place_of_googles_figure(sim):
    sim.quota(0)
    tpukit.configure(quota={" V6e / Preemptible / us-west9-z": 64, "v6e/on_demand/us-east5": 8})
    assert row("v6e-4", "us-west9-z", "spot").quota == 64
    assert (row("v6e-4", B).quota, row("v6e-4", C).quota) == (8, 0)
    with pytest.raises(tpukit.QuotaError):
        small(EAST).create()
    assert tried(sim) == [A, B]


def test_a_spec_without_zones_stays_within_a_stated_grant(sim):
    tpukit.configure(quota={f"v6e/spot/{B}": 64, "v6e": 0})
    with pytest.raises(tpukit.QuotaError, match="profile"):
        tpukit.tpu("v6e-4").create()
    tpukit.tpu("v6e-4").spot().create()
    assert tried(sim) == [B]


@pytest.mark.parametrize("zones", [[], [A, B], ["us-east5-*"]])
def test_more_chips_than_a_grant_has_are_refused_unless_the_spec_names_the_zone(sim, zones):
    tpukit.configure(zones=zones, quota={f"v6e/spot/{A}": 4, f"v6e/spot/{B}": 8, "v6e": 0})
    large = tpukit.tpu("v6e-16").spot().name("large")
    for spec in (large, large.zones(EAST), tpukit.tpu("v6e-8").spot().slices(2).ttl("1h")):
        with pytest.raises(tpukit.QuotaError, match="your profile's `quota`"):
            spec.create()
    assert creates(sim) == []
    assert large.or_else(tpukit.tpu("v6e-8").spot()).name("smaller").create().zone == B
    with pytest.warns(tpukit.TpukitWarning, match="allows only 4 chips.*may bill you"):
        large.zones(A).create()
    assert large.zones(A).create().zone == A
    assert tried(sim) == [B, A]


def test_a_run_with_more_chips_than_a_grant_has_gets_no_driver(cloud):
    cloud.add_bucket("lab-bucket", "us-east5")
    tpukit.configure(zones=[A], quota={"v6e": 4})
    with pytest.raises(tpukit.QuotaError, match="allows only 4 chips"):
        tpukit.launch(tpukit.tpu("v6e-8").ttl("1h").bucket("gs://lab-bucket/run"), "true")
    assert everything(cloud) == []


@pytest.mark.parametrize(
    ("quota", "says"),
    [
        (64, "takes a table"),
        ({"v6e-64/spot": 64}, "no size"),
        ({"v6e/us-east5-a": 64}, "second part must be on-demand or spot"),
        ({"v6e/spot/us-east5a": 64}, "not a valid zone"),
        ({"v6e/spot/us-*": 64}, "not a valid zone"),
        ({"v6e": "64"}, "whole number of chips"),
        ({"v6e": -1}, "whole number of chips"),
        ({"v6e/spot": 8, "v6e/preemptible": 16}, "twice"),
    ],
)
def test_a_slip_in_the_profiles_quota_is_named(quota, says):
    with pytest.raises(tpukit.InvalidSpecError, match=says):
        tpukit.Session("lab-project", quota=quota)


def test_the_command_prints_a_table_or_strict_json(sim):
    sim.quota(8, zone=A)
    table = CliRunner().invoke(app, ["zones", "v6e-4"]).stdout
    assert [A, "spot", "$5.61", "8", "0", "-", "-", "0"] in map(str.split, table.splitlines())
    rows = json.loads(CliRunner().invoke(app, ["zones", "v6e-4", "--json"]).stdout)
    assert {r["quota"] for r in rows} == {8, -1}


@pytest.mark.parametrize("via", ["tpu-api", "compute"])
def test_a_pattern_goes_by_the_record_and_listed_zones_keep_their_order(sim, via):
    central, europe = "us-central1-b", "europe-west4-a"
    spot = tpukit.tpu("v6e-4").spot().via(via)
    sim.stockout(central)
    with pytest.raises(tpukit.CapacityError):
        spot.zones(central).create()
    for zone, wait, life, is_preempted in [(A, 60, 900, True), (B, 300, 900, False)]:
        sim.delay(create=wait)
        tpu = spot.zones(zone).create()
        sim.clock.advance(life)
        tpu.refresh()
        if is_preempted:
            sim.preempt(tpu.name)
            tpu.refresh()
        tpu.delete()
    table = tpukit.zones("v6e-4").set_index(["zone", "tier"])
    assert table.median_wait[B, "spot"].total_seconds() == pytest.approx(300, abs=20)
    assert table.median_life[A, "spot"].total_seconds() == pytest.approx(900, abs=20)
    assert table.median_life.count() == 1
    assert table.tries[table.tries > 0].to_dict() == {(z, "spot"): 1 for z in (central, A, B)}

    def order(*zones):
        with pytest.raises(tpukit.CapacityError) as caught:
            spot.zones(*zones).create()
        return [where.split()[-1] for where, _ in caught.value.attempts]

    sim.delay(create=0)
    sim.stockout()
    assert order(europe, "us-*") == [europe, B, A, C, "us-south1-ai1b", central]
    assert order(central, A, B) == [central, A, B]
    sim.clock.advance(31 * 86400)
    assert tpukit.zones("v6e-4").tries.sum() == 0
