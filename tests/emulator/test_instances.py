"""Compute Engine's instances, operations and lists."""

import base64
import hashlib
import json
import uuid

import pytest
import requests

from tests.emulator.gce import FLEX_START, IMAGE, ON_DEMAND, Compute, metadata, properties, refusal
from tests.emulator.wire import ZONE

TPU = "ct6e-standard-4t"
SPOT = {"provisioningModel": "SPOT"}
STOCKOUT = "ZONE_RESOURCE_POOL_EXHAUSTED"


def test_an_instance_is_staged_runs_stops_starts_and_goes(cloud, clock, gce):
    cloud.delay(create=30, update=10, delete=20)
    for call, seconds, during, after in [
        (gce.create, 30, "STAGING", "RUNNING"),
        (lambda: gce.ok("POST", "instances/a/stop"), 10, "STOPPING", "TERMINATED"),
        (lambda: gce.ok("POST", "instances/a/start"), 10, "STAGING", "RUNNING"),
    ]:
        operation = call()
        assert gce.ok("POST", operation["selfLink"] + "/wait")["status"] == "RUNNING"
        assert gce.state() == during
        assert refusal(gce.send("POST", "instances/a/stop"))[1] == "resourceNotReady"
        clock.advance(seconds)
        assert (gce.failure(operation), gce.state()) == (None, after)
    assert gce.ok("DELETE", "instances/a")["name"] == gce.ok("DELETE", "instances/a")["name"]
    clock.advance(20)
    assert refusal(gce.send("GET", "instances/a"))[:2] == (404, "notFound")
    (life,) = cloud.history()
    assert (life.ready - life.created, life.deleted - life.created, life.chips) == (30, 70, 0)


def test_deleting_an_instance_in_mid_creation_fails_its_insert(cloud, clock, gce):
    cloud.delay(create=30)
    insert = gce.create()
    gce.done("DELETE", "instances/a")
    clock.advance(30)
    assert (gce.failure(insert), cloud.resources()) == ("ABORTED", [])


@pytest.mark.parametrize(
    ("machine_type", "fields", "complaint"),
    [
        ("n2-standard-2", {"name": "Capital"}, "match of regex"),
        ("n2-enormous", {}, "does not exist"),
        ("tpu7x-standard-4t", {"scheduling": ON_DEMAND}, f"does not exist in zone '{ZONE}'"),
        ("n2-standard-2", {"colour": "red"}, 'Unknown name "colour"'),
        ("n2-standard-2", {"disks": []}, "boot disk"),
        ("n2-standard-2", {"disks": "big"}, "Invalid value at 'resource.disks'"),
        ("n2-standard-2", {"labels": {"Team": "x"}}, "format constraints"),
        ("n2-standard-2", {"tags": {"items": ["a_b"]}}, "match of regex"),
        ("n2-standard-2", {"scheduling": {"maxRunDuration": {"seconds": 60}}}, "needs an inst"),
        ("n2-standard-2", {"scheduling": SPOT | {"maxRunDuration": {"seconds": 9}}}, "between 30"),
        ("n2-standard-2", {"scheduling": SPOT | {"automaticRestart": True}}, "cannot restart"),
        (
            "n2-standard-2",
            {"scheduling": SPOT | {"terminationTime": "2020-01-01T00:00:00Z"}},
            "future",
        ),
        (TPU, {}, "must be TERMINATE"),
        (TPU, {"scheduling": FLEX_START | {"maxRunDuration": {"seconds": 8 * 86400}}}, "604800"),
        (
            TPU,
            {"scheduling": SPOT, "params": {"requestValidForDuration": {"seconds": 7201}}},
            "2 h",
        ),
        ("ct6e-standard-8t", {"scheduling": SPOT}, "one thread per core"),
    ],
)
def test_a_bad_instance_is_refused_and_nothing_is_made(cloud, gce, machine_type, fields, complaint):
    reply = gce.try_create(machine_type=machine_type, **fields)
    assert reply.status_code == 400
    assert complaint in reply.json()["error"]["message"]
    assert cloud.resources() == cloud.history() == []


def test_a_repeated_request_id_gives_the_first_operation_even_after_a_lost_reply(cloud, gce):
    body = properties(f"zones/{ZONE}/machineTypes/e2-medium", name="a")
    request_id = str(uuid.uuid4())
    cloud.lose_reply(method="POST")
    with pytest.raises(requests.ConnectionError):
        gce.send("POST", "instances", body, requestId=request_id)
    again = gce.ok("POST", "instances", body, requestId=request_id)
    assert [each["name"] for each in gce.get("operations")["items"]] == [again["name"]]
    assert refusal(gce.send("POST", "instances", body))[:2] == (409, "alreadyExists")
    assert gce.send("DELETE", "instances/a", requestId=str(uuid.UUID(int=0))).status_code == 400


def test_deletion_protection_holds_until_it_is_lifted(cloud, gce):
    gce.create(deletionProtection=True)
    assert "protected against deletion" in refusal(gce.send("DELETE", "instances/a"))[2]
    gce.done("POST", "instances/a/setDeletionProtection", deletionProtection="false")
    gce.done("DELETE", "instances/a")
    assert cloud.resources() == []


@pytest.mark.parametrize(
    ("method", "holder", "key", "change"),
    [
        ("setLabels", lambda vm: vm, "labelFingerprint", {"labels": {"team": "x"}}),
        ("setMetadata", lambda vm: vm["metadata"], "fingerprint", metadata({"k": "v"})),
        ("setTags", lambda vm: vm["tags"], "fingerprint", {"items": ["web"]}),
    ],
)
def test_the_second_writer_with_one_fingerprint_is_refused(gce, method, holder, key, change):
    gce.create()
    body = change | {key: holder(gce.get("instances/a"))[key]}
    gce.done("POST", f"instances/a/{method}", body)
    assert change.items() <= holder(gce.get("instances/a")).items()
    assert refusal(gce.send("POST", f"instances/a/{method}", body))[:2] == (412, "conditionNotMet")


@pytest.mark.parametrize(
    ("method", "body", "trace"),
    [
        ("setMachineType", {"machineType": f"zones/{ZONE}/machineTypes/e2-small"}, "/e2-small"),
        ("setScheduling", SPOT, '"preemptible": true'),
        ("setServiceAccount", {"email": "default"}, "-compute@developer"),
        ("setMinCpuPlatform", {"minCpuPlatform": "Intel Ice Lake"}, "Ice Lake"),
    ],
)
def test_some_changes_need_a_stopped_instance(gce, method, body, trace):
    gce.create()
    assert "must be stopped" in refusal(gce.send("POST", f"instances/a/{method}", body))[2]
    gce.done("POST", "instances/a/stop")
    gce.done("POST", f"instances/a/{method}", body)
    assert trace in json.dumps(gce.get("instances/a"))


def test_a_tpu_instance_cannot_be_stopped(gce):
    gce.create("a", TPU, scheduling=ON_DEMAND)
    assert "do not support stop" in refusal(gce.send("POST", "instances/a/stop"))[2]


def test_an_encryption_key_comes_back_only_as_its_hash(cloud, gce):
    key = bytes(range(32))
    text = base64.b64encode(key).decode()
    new = {"sourceImage": IMAGE, "sourceImageEncryptionKey": {"rawKey": text}}
    disks = [{"boot": True, "initializeParams": new, "diskEncryptionKey": {"rawKey": text}}]
    gce.create(disks=disks)
    template = {"name": "t", "properties": properties("e2-small", disks=disks)}
    gce.done("POST", "global/instanceTemplates", template)
    digest = base64.b64encode(hashlib.sha256(key).digest()).decode()
    assert gce.get("instances/a")["disks"][0]["diskEncryptionKey"] == {"sha256": digest}
    assert text not in json.dumps(cloud.resources()) + repr(cloud.calls)
    assert "c2hvcnQ=" not in gce.try_create("b", instanceEncryptionKey={"rawKey": "c2hvcnQ="}).text
    assert gce.status("instances/b") == 404


def test_only_beta_has_the_maintenance_interval(cloud, gce):
    beta = Compute(cloud, version="beta")
    assert "/compute/beta/" in beta.create(scheduling={"maintenanceInterval": "PERIODIC"})["zone"]
    assert beta.get("instances/a")["scheduling"]["maintenanceInterval"] == "PERIODIC"
    assert "maintenanceInterval" not in gce.get("instances/a")["scheduling"]


@pytest.mark.parametrize("scheduling", [ON_DEMAND, SPOT])
def test_a_stockout_fails_the_operation_late_and_leaves_nothing(cloud, gce, scheduling):
    cloud.stockout(ZONE, "v6e-4")
    operation = gce.create("a", TPU, scheduling=scheduling)
    assert gce.failure(operation) == STOCKOUT
    assert gce.poll(operation)["httpErrorStatusCode"] == 503
    assert cloud.resources() == []
    assert gce.failure(gce.create("driver")) is None


def test_a_start_in_a_stockout_leaves_the_instance_stopped(cloud, gce):
    gce.create()
    gce.done("POST", "instances/a/stop")
    cloud.stockout()
    assert gce.failure(gce.ok("POST", "instances/a/start")) == STOCKOUT
    assert gce.state() == "TERMINATED"


def test_quota_is_kept_apart_by_tier_and_a_scripted_failure_comes_late(cloud, gce):
    cloud.quota(4)
    tiers = {"a": ON_DEMAND, "b": SPOT, "c": ON_DEMAND}
    codes = [gce.failure(gce.create(name, TPU, scheduling=each)) for name, each in tiers.items()]
    assert codes == [None, None, "QUOTA_EXCEEDED"]
    cloud.fail_late(13, "an internal error has occurred")
    assert gce.failure(gce.create("d")) == "INTERNAL_ERROR"


def test_flex_start_waits_for_capacity_and_its_run_time_counts_from_then(cloud, clock, gce):
    cloud.stockout(duration=500)
    operation = gce.create("a", TPU, scheduling=FLEX_START)
    clock.advance(499)
    assert (gce.state(), gce.poll(operation)["status"]) == ("PENDING", "RUNNING")
    clock.advance(3600)
    assert (gce.state(), gce.failure(operation)) == ("RUNNING", None)
    assert "terminationTimestamp" in gce.get("instances/a")["resourceStatus"]["scheduling"]
    clock.advance(1)
    assert cloud.resources() == []


def test_flex_start_gives_up_when_its_request_expires(cloud, clock, gce):
    cloud.quota(0)
    wait = {"requestValidForDuration": {"seconds": 90}}
    operation = gce.create("a", TPU, scheduling=FLEX_START, params=wait)
    assert gce.state() == "PENDING"
    clock.advance(90)
    assert (gce.failure(operation), cloud.resources()) == (STOCKOUT, [])


@pytest.mark.parametrize(("action", "left"), [("STOP", ["TERMINATED"]), ("DELETE", [])])
def test_preemption_follows_the_termination_action_and_leaves_an_operation(
    cloud, gce, action, left
):
    link = gce.create(scheduling=SPOT | {"instanceTerminationAction": action})["targetLink"]
    cloud.preempt("a")
    assert [each["status"] for each in cloud.resources()] == left
    wanted = f'(targetLink = "{link}") (operationType = "compute.instances.preempted")'
    assert [each["user"] for each in gce.get("operations", filter=wanted)["items"]] == ["system"]


def test_maintenance_takes_down_only_what_cannot_migrate(cloud, clock, gce):
    gce.create("a", TPU, scheduling=ON_DEMAND)
    gce.create("b")
    for name in "ab":
        cloud.maintenance(name, start_in=10, duration=60)
    notice = gce.get("instances/a")["resourceStatus"]["upcomingMaintenance"]
    assert notice["maintenanceStatus"] == "PENDING"
    clock.advance(10)
    assert [gce.state(name) for name in "ab"] == ["REPAIRING", "RUNNING"]
    clock.advance(60)
    assert gce.state() == "RUNNING"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('name = "a"', "a"),
        ("labels.team=x", "ab"),
        ("labels.team:*", "ab"),
        ("labels.team = x AND name != a", "b"),
        ('name eq "[bc]"', "bc"),
    ],
)
def test_a_list_is_filtered(gce, text, names):
    for name in "abc":
        gce.create(name, labels={} if name == "c" else {"team": "x"})
    assert [each["name"] for each in gce.get("instances", filter=text)["items"]] == list(names)


@pytest.mark.parametrize("text", ["name = a OR name = b", 'name eq "("', "name"])
def test_a_filter_that_is_not_understood_is_refused(gce, text):
    assert "Invalid list filter" in refusal(gce.send("GET", "instances", filter=text))[2]


def test_an_aggregated_list_comes_in_pages_and_names_the_zones_that_are_silent(cloud, gce):
    for zone in (ZONE, "us-east5-b", "us-east5-c"):
        Compute(cloud, zone=zone).create()
    Compute(cloud, project="another").create()
    cloud.unreachable("us-east5-b")
    cloud.page_size(1)
    assert gce.status("aggregated/instances") == 503
    first = gce.get("aggregated/instances", returnPartialSuccess="true")
    token = first["nextPageToken"]
    second = gce.get("aggregated/instances", returnPartialSuccess="true", pageToken=token)
    listed = [k for each in (first, second) for k, v in each["items"].items() if "instances" in v]
    assert listed == [f"zones/{ZONE}", "zones/us-east5-c"]
    assert (first["unreachables"], second.get("nextPageToken")) == (["zones/us-east5-b"], None)


def test_a_closed_zone_refuses_and_is_not_listed(cloud, gce):
    cloud.close_zone(ZONE)
    assert "LOCATION_POLICY_VIOLATED" in gce.try_create().text
    names = {each["name"] for each in gce.get("zones")["items"]}
    assert names & {ZONE, "us-east5-b"} == {"us-east5-b"}


def test_places_machine_types_and_images_can_be_read(cloud, gce):
    assert gce.get(f"zones/{ZONE}")["selfLink"] in gce.get("regions/us-east5")["zones"]
    assert "us-east5" in [each["name"] for each in gce.get("regions")["items"]]
    assert gce.get(f"machineTypes/{TPU}")["accelerators"][0]["guestAcceleratorCount"] == 4
    assert gce.status("machineTypes/tpu7x-standard-4t") == 404
    cloud.offer(ZONE, "tpu7x-8")
    where = gce.get("aggregated/machineTypes", filter='name eq "tpu7x-standard-4t"')["items"]
    assert set(where) == {f"zones/{ZONE}", "zones/us-central1-c", "zones/us-central1-ai1a"}
    families = "/compute/v1/projects/ubuntu-os-accelerator-images/global/images/family"
    assert gce.get(f"{families}/ubuntu-accel-2404-amd64-tpu-tpu7x")["status"] == "READY"
    assert gce.status(f"{families}/ubuntu-accelerator-2204-amd64-with-tpu-v6e") == 404


def test_the_iam_policy_and_private_google_access_are_scripted(cloud, gce):
    def bindings():
        return gce.ok("POST", f"/v1/projects/{cloud.project}:getIamPolicy", {})["bindings"]

    account = gce.get(gce.root)["defaultServiceAccount"]
    assert bindings() == [{"role": "roles/editor", "members": [f"serviceAccount:{account}"]}]
    cloud.iam_policy({"roles/viewer": ["user:ada@example.com"]})
    assert bindings() == [{"role": "roles/viewer", "members": ["user:ada@example.com"]}]
    cloud.add_network("inner", private_google_access=True)
    subnetworks = [gce.get(f"regions/us-east5/subnetworks/{n}") for n in ("inner", "default")]
    assert [each["privateIpGoogleAccess"] for each in subnetworks] == [True, False]
