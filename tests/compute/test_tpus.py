"""What is particular to TPUs on Compute Engine. tests/contract has what both routes promise."""

import contextlib
import os
import subprocess
import sys
import textwrap
import threading

import pytest

import tpukit
from tests.compute.scenes import changes, four_hosts, gce, kinds, one_host
from tests.emulator.gce import BULK, ON_DEMAND, properties
from tests.scenes import A, B, after, eventually, small
from tpukit import (
    ApiDisabledError,
    CloudError,
    ConflictError,
    InvalidSpecError,
    NotFoundError,
    PermissionDeniedError,
    PreemptedError,
)

PARTS = ("instanceTemplates", "resourcePolicies", "instanceGroupManagers")
DISABLED = "Compute Engine API has not been used in project 1 before or it is disabled."


def until_deleted(cloud, leaving=()):
    """If the watchdog never gets there, the failure shows what it logged and what is left."""
    try:
        eventually(lambda: kinds(cloud) == list(leaving))
    except AssertionError as failure:
        for log in sorted(cloud.folder.glob("*/home/*.log")):
            failure.add_note(f"{log}: {log.read_text()}")
        failure.add_note(str([(each["name"], each.get("status")) for each in cloud.resources()]))
        failure.add_note(str([(call.method, call.path, call.status) for call in cloud.calls[-8:]]))
        raise


def test_tpu7x_goes_to_compute_engine_as_a_template_a_policy_and_a_bulk_group(sim):
    template, policy, group = (call["body"] for call in tpukit.tpu("tpu7x-32").requests())
    assert sim.calls == []
    machine = template["properties"]
    assert machine["machineType"] == "tpu7x-standard-4t"
    assert machine["scheduling"]["onHostMaintenance"] == "TERMINATE"
    assert machine["disks"][0]["initializeParams"]["sourceImage"].endswith("-tpu-tpu7x")
    assert machine["serviceAccounts"][0]["scopes"][0].endswith("/cloud-platform")
    assert policy["workloadPolicy"] == {"type": "HIGH_THROUGHPUT", "acceleratorTopology": "2x2x4"}
    assert (group["targetSize"], group["targetSizePolicy"]) == (4, {"mode": "BULK"})
    assert group["resourcePolicies"]["workloadPolicy"].endswith(f"Policies/{policy['name']}")


def test_one_host_is_one_instance(sim):
    (call,) = tpukit.tpu("v6e-8").via("compute").requests()
    assert call["body"]["machineType"].endswith("/ct6e-standard-8t")
    assert call["body"]["advancedMachineFeatures"] == {"threadsPerCore": 1}
    with tpukit.tpu("v5p-8").via("compute"):
        assert kinds(sim) == ["instance"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (tpukit.tpu("v5e-8").via("compute"), "Compute Engine has v5p, v6e, tpu7x"),
        (tpukit.tpu("tpu7x-8").via("tpu-api"), "TPU API does not have"),
        (one_host().preemptible(), "Use spot"),
        (one_host().reserved(), "name its reservation"),
        (one_host().queued(), "only with flex_start"),
        (four_hosts().slices(2), "Multislice"),
        (one_host().tensorflow("2.18"), "no runtime"),
        (one_host().network(cidr_block="10.0.0.0/29"), "no cidr_block"),
    ],
)
def test_what_compute_engine_cannot_do_is_refused_before_anything_is_sent(sim, spec, words):
    with pytest.raises(InvalidSpecError, match=words):
        spec.create()
    assert changes(sim) == []


@pytest.mark.parametrize("refused", PARTS)
def test_a_refusal_at_any_part_leaves_none_of_them(sim, refused):
    sim.fail(403, "Required 'compute.x.create' permission", method="POST", path=f"/{refused}$")
    with pytest.raises(PermissionDeniedError):
        four_hosts().create()
    assert len(changes(sim, PARTS)) == PARTS.index(refused) + 1
    assert sim.resources() == []


def test_parts_that_a_dead_process_left_halfway_are_reaped_once_no_create_can_be_on(sim):
    for call in four_hosts().name("half").requests()[:2]:
        gce(sim, "POST", call["url"].partition(f"{sim.project}/")[2], call["body"])
    assert list(tpukit.fleet().state) == ["CREATING"]
    assert tpukit.reap().empty
    sim.clock.advance(600)
    assert list(tpukit.reap(dry_run=False).name) == ["half"]
    assert sim.resources() == []


def test_a_part_without_our_id_is_never_touched(sim):
    body = {"name": f"sweep-{A}", "properties": properties("n2-standard-2")}
    gce(sim, "POST", "global/instanceTemplates", body)
    with pytest.raises(ConflictError):
        four_hosts().name("sweep").create()
    assert kinds(sim) == ["instanceTemplate"]


def test_of_another_tools_slice_only_the_group_is_deleted(sim):
    machine = properties("ct6e-standard-4t", scheduling=ON_DEMAND)
    template = gce(sim, "POST", "global/instanceTemplates", {"name": "t", "properties": machine})
    workload = {"type": "HIGH_THROUGHPUT", "acceleratorTopology": "4x4"}
    policy = gce(
        sim, "POST", "regions/us-east5/resourcePolicies", {"name": "p", "workloadPolicy": workload}
    )
    group = {"name": "theirs", "instanceTemplate": template["targetLink"], "targetSize": 4, **BULK}
    group["resourcePolicies"] = {"workloadPolicy": policy["targetLink"]}
    gce(sim, "POST", f"zones/{A}/instanceGroupManagers", group)
    tpu = tpukit.attach("theirs")
    assert (tpu.accelerator_type, tpu.state, tpu.owner) == ("v6e-16", "READY", None)
    assert len(tpukit.fleet()) == 1
    tpu.delete()
    assert kinds(sim) == ["instanceTemplate", "resourcePolicy"]


def test_the_longest_name_races_two_zones_of_one_region(sim):
    sim.stockout()
    after(sim, 10, lambda: sim.restock(B))
    tpu = four_hosts().zones(A, B).name("n" * 63).queued().ttl("1h").create()
    assert tpu.zone == B
    assert eventually(lambda: kinds(sim).count("instanceTemplate") == 1, sim)


def test_a_slice_that_google_fails_to_form_is_tried_again(sim):
    sim.fail_late(13, "an internal error has occurred", times=None)
    with pytest.raises(CloudError, match="internal error"):
        four_hosts().create()
    assert (len(changes(sim, "/instanceGroupManagers")), sim.resources()) == (3, [])


@pytest.mark.parametrize(
    "spec", [one_host(), one_host().spot(), four_hosts(), four_hosts().flex_start()]
)
def test_google_itself_ends_the_ttl_where_it_can(sim, spec):
    tpu = spec.ttl("1h").create()
    assert tpu.protection == "google"
    with pytest.raises(ConflictError, match="Google's own"):
        tpu.extend("1h")
    sim.clock.advance(3700)
    assert sim.resources("instances") == []
    with pytest.raises(NotFoundError):
        tpu.wait()
    tpukit.reap(dry_run=False)
    assert sim.resources() == []


def test_worker_0_ends_a_spot_slice_at_its_extended_deadline_and_reap_takes_the_rest(cloud):
    tpu = four_hosts().spot().ttl("1h").startup_script("touch booted").create()
    assert tpu.protection == "worker-0"
    first = tpu.expires_at
    assert (tpu.extend("1h").expires_at - first).total_seconds() == 3600
    eventually((cloud.host_folder(tpu.name) / "booted").exists)
    # A watchdog that is slow to start deletes the slice as soon as worker 0 has the label.
    worker_0 = min(cloud.resources("instances"), key=lambda each: each["name"])
    labels = {"labels": worker_0["labels"] | {"tpukit-expires": "1"}}
    labels["labelFingerprint"] = worker_0["labelFingerprint"]
    gce(cloud, "POST", f"zones/{A}/instances/{worker_0['name']}/setLabels", labels)
    with contextlib.suppress(NotFoundError):
        cloud.reboot(tpu.name)
    until_deleted(cloud, leaving=["instanceTemplate", "resourcePolicy"])
    # For its first seconds, a missing group may be a read that lags.
    assert eventually(lambda: list(tpukit.reap(dry_run=False).name)) == [tpu.name]
    assert cloud.resources() == []


def test_a_ttl_that_worker_0_would_lack_the_scope_to_enforce_is_refused(sim):
    spec = four_hosts().ttl("1h").service_account("a@example.org", ["devstorage.read_only"])
    with pytest.raises(InvalidSpecError, match="cloud-platform scope"):
        spec.spot().create()
    assert changes(sim) == []
    assert spec.create().protection == "google"
    assert spec.spot().service_account("a@example.org", ["cloud-platform"]).requests()


def test_a_ttl_too_short_for_google_is_kept_by_the_host(cloud):
    deadline = one_host().ttl("2s").create().expires_at.timestamp()
    until_deleted(cloud)
    assert cloud.history()[0].deleted >= deadline - 1


def test_a_run_in_flight_learns_that_google_took_its_vm(cloud):
    with one_host().spot() as tpu:
        started = cloud.host_folder(tpu.name) / "started"
        taker = threading.Thread(
            target=lambda: eventually(started.exists) and cloud.preempt(tpu.name)
        )
        taker.start()
        with pytest.raises(PreemptedError):
            tpu.run("touch started; sleep 600")
        taker.join()
        assert cloud.resources() == []


def test_it_cannot_be_stopped_or_described_anew(sim):
    tpu = one_host().create()
    with pytest.raises(ConflictError, match="cannot be stopped"):
        tpu.stop()
    with pytest.raises(ConflictError, match="Use a label"):
        tpu.update(description="new", labels={"a": "b"})
    assert "a" not in tpu.refresh().labels


def test_a_zone_pattern_finds_what_google_offers_beyond_the_catalogue(sim):
    sim.offer("us-west9-a", "v6e-4")
    assert one_host("us-west9-*").create().zone == "us-west9-a"


@pytest.mark.parametrize("message", [DISABLED, "Required 'compute.instances.list' permission"])
def test_a_closed_compute_api_does_not_stop_work_on_the_tpu_api(sim, message):
    sim.fail(403, message, path="^/compute/", times=None)
    with small().name("n"):
        assert list(tpukit.fleet().name) == [tpukit.attach("n").name]
        assert tpukit.reap().empty
    with pytest.raises(ApiDisabledError if message == DISABLED else PermissionDeniedError):
        one_host().create()


def test_a_name_that_only_the_tpu_api_allows_is_not_asked_of_compute_engine(sim):
    with pytest.raises(NotFoundError):
        tpukit.attach("Old_Name", A)
    assert not [call for call in sim.calls if call.path.startswith("/compute/")]


def test_work_on_the_tpu_api_never_imports_compute_v1(cloud):
    four_hosts().name("beside").create()
    program = """
        import sys, tpukit
        tpukit.instance("e2-small").image("a/b"), tpukit.reservation("v6e-4"), tpukit.tpu("tpu7x-8")
        assert not [name for name in sys.modules if name.startswith("google.cloud.")]
        tpu = tpukit.tpu("v6e-4").name("n").create()
        assert list(tpukit.fleet().name) == ["beside", "n"]
        tpukit.attach("beside"), tpukit.reap(), tpukit.doctor(), tpukit.reservations()
        tpu.delete()
        assert "google.cloud.compute_v1" not in sys.modules
    """
    environment = {**os.environ, **cloud.environment()}
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], env=environment, check=True)


@pytest.mark.parametrize("seed", range(4))
def test_under_random_faults_each_block_makes_one_slice_and_leaves_no_part(sim, seed):
    sim.chaos(seed, errors=0.1, rate_limits=0.05, lost_replies=0.1)
    for count in (1, 2, 3):
        with four_hosts().spot().ttl("1h").name("n") as tpu:
            assert (tpu.state, len(sim.history())) == ("READY", count)
        assert sim.resources() == []
