"""Slices on Compute Engine: a template, a workload policy and a bulk group."""

import json

import pytest

from tests.emulator.gce import FLEX_START, LOGIN, ON_DEMAND, Compute, metadata, refusal
from tests.emulator.wire import ZONE, eventually, run, run_on_all
from tpukit.errors import ConflictError, InvalidSpecError

SPOT = {"provisioningModel": "SPOT", "instanceTerminationAction": "STOP"}
PARTS = ("global/instanceTemplates/s", "regions/us-east5/resourcePolicies/s")
ASK = """python -c '
import os, sys, urllib.request as web
url = "http://" + os.environ["GCE_METADATA_HOST"] + "/computeMetadata/v1/instance/" + sys.argv[1]
opener = web.build_opener(web.ProxyHandler({}))
print(opener.open(web.Request(url, headers={"Metadata-Flavor": "Google"})).read().decode())' """


def obstacle(gce):
    progress = gce.group_status()["bulkInstanceOperation"]
    return progress["inProgress"], progress["lastProgressCheck"]["error"]["errors"][0]["code"]


def test_a_slice_comes_up_whole_and_its_parts_go_only_in_order(cloud, clock, gce):
    cloud.delay(create=60, delete=30)
    assert gce.failure(gce.slice(labels={"team": "x"})) is None
    assert (gce.topology_state(), gce.group_status()["isStable"]) == ("ACTIVATING", False)
    clock.advance(60)
    assert (gce.topology_state(), gce.group_status()["isStable"]) == ("ACTIVE", True)
    members = gce.members()
    assert [gce.get(each["instance"])["labels"] for each in members] == [{"team": "x"}] * 4
    assert list(gce.get("aggregated/instanceGroupManagers")["items"]) == [f"zones/{ZONE}"]
    gce.ok("DELETE", "instanceGroupManagers/s")
    assert gce.topology_state() == "DEACTIVATING"
    for part in (*PARTS, members[0]["instance"]):
        assert refusal(gce.send("DELETE", part))[1] == "resourceInUseByAnotherResource"
    clock.advance(30)
    for part in PARTS:
        gce.done("DELETE", part)
    assert cloud.resources() == []
    (life,) = cloud.history()
    assert (life.name, life.accelerator_type, life.deleted - life.created) == ("s", "v6e-16", 90)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"size": 3}, "needs 0 or 4 VMs"),
        ({"topology": "2x2x4"}, "does not suit"),
        ({"group": {"resourcePolicies": {"workloadPolicy": "s"}}}, "URL is malformed"),
        ({"group": {"resourcePolicies": {}}}, "needs a workload policy"),
        ({"group": {"targetSizePolicy": {}}}, "BULK"),
        ({"group": {"instanceLifecyclePolicy": {}}}, "DO_NOTHING"),
        ({"group": {"instanceTemplate": "global/instanceTemplates/other"}}, "was not found"),
        ({"scheduling": SPOT | {"instanceTerminationAction": "DELETE"}}, "action STOP"),
        ({"scheduling": SPOT | {"maxRunDuration": {"seconds": 60}}}, "STANDARD or FLEX_START"),
    ],
)
def test_a_group_that_breaks_the_rules_is_refused(cloud, gce, arguments, complaint):
    assert complaint in refusal(gce.try_slice(**arguments))[2]
    assert cloud.resources("instanceGroupManagers") == cloud.resources("instances") == []


def test_a_lone_instance_cannot_have_a_workload_policy(gce):
    gce.add_policy()
    assert "only to a managed" in refusal(gce.try_create(resourcePolicies=[PARTS[1]]))[2]


def test_a_group_waits_for_quota_and_stock_and_says_which(cloud, gce):
    cloud.quota(8)
    cloud.stockout(ZONE, "v6e-16")
    gce.slice()
    assert obstacle(gce) == (True, "QUOTA_EXCEEDED")
    cloud.quota(None)
    assert obstacle(gce) == (True, "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS")
    assert [each["currentAction"] for each in gce.members()] == ["CREATING"] * 4
    assert [each["instanceStatus"] for each in gce.members()] == ["PENDING"] * 4
    waiting = gce.get("instances")["items"]
    assert [each["status"] for each in waiting] == ["PENDING"] * 4
    assert gce.send("DELETE", waiting[0]["selfLink"]).status_code == 400
    with pytest.raises(ConflictError, match="has no instances"):
        cloud.preempt("s")
    cloud.restock()
    running = [(each["id"], each["status"]) for each in gce.get("instances")["items"]]
    assert running == [(each["id"], "RUNNING") for each in waiting]
    assert gce.topology_state() == "ACTIVE"


def test_a_group_that_is_deleted_while_it_waits_never_gets_instances(cloud, gce):
    cloud.stockout()
    gce.slice()
    gce.done("DELETE", "instanceGroupManagers/s")
    cloud.restock()
    assert cloud.resources("instances") == cloud.history() == []


def test_a_scripted_failure_shows_in_the_groups_status(cloud, gce):
    cloud.fail_late(13, "an internal error has occurred")
    gce.slice()
    assert (gce.topology_state(), obstacle(gce)) == ("FAILED", (False, "INTERNAL_ERROR"))


def test_an_empty_group_takes_names_for_a_whole_slice_only(gce):
    gce.slice(size=0)
    path, named = "instanceGroupManagers/s/createInstances", [{"name": n} for n in "wxyz"]
    assert "0 or 4" in refusal(gce.send("POST", path, {"instances": named[:2]}))[2]
    gce.done("POST", path, {"instances": named})
    assert [gce.state(name) for name in "wxyz"] == ["RUNNING"] * 4
    assert "that is empty" in refusal(gce.send("POST", path, {"instances": named}))[2]


def test_preempting_one_vm_stops_the_slice_and_frees_its_quota(cloud, gce):
    cloud.quota(16)
    gce.slice(scheduling=SPOT)
    gce.slice("next", scheduling=SPOT)
    cloud.preempt(gce.members()[2]["name"])
    assert {each["instanceStatus"] for each in gce.members()} == {"TERMINATED"}
    assert (gce.topology_state(), gce.topology_state("next")) == ("INCOMPLETE", "ACTIVE")


def test_at_its_time_limit_a_slice_loses_its_vms_and_keeps_its_parts(cloud, clock, gce):
    gce.slice(scheduling=FLEX_START)
    clock.advance(3600)
    kinds = [each["kind"].removeprefix("compute#") for each in cloud.resources()]
    assert kinds == ["instanceTemplate", "resourcePolicy", "instanceGroupManager"]
    assert gce.get("instanceGroupManagers/s")["targetSize"] == 0


def test_a_slices_vms_are_hosts_of_one_jax_job(cloud, gce):
    gce.slice(**LOGIN)
    guests = [gce.guest(each["name"]) for each in gce.members()]
    command = "echo $TPU_WORKER_ID $OMPI_COMM_WORLD_RANK $OMPI_COMM_WORLD_SIZE "
    command += "$JAX_NUM_CPU_DEVICES $HOME $JAX_COORDINATOR_ADDRESS"
    lines = [each.split() for each in run_on_all(guests, command)]
    homes = [str(cloud.host_folder("s", worker)) for worker in range(4)]
    assert [each[:5] for each in lines] == [[str(i), str(i), "4", "4", homes[i]] for i in range(4)]
    assert len({each[5] for each in lines}) == 1


def test_an_ordinary_vm_runs_its_startup_script_at_each_boot_and_keeps_its_files(cloud, gce):
    script = "echo boot${TPU_WORKER_ID} >> boots"
    gce.create(metadata=metadata({"startup-script": script}))
    boots = cloud.host_folder("a") / "boots"
    eventually(lambda: boots.exists() and boots.read_text())
    gce.done("POST", "instances/a/stop")
    gce.done("POST", "instances/a/start")
    eventually(lambda: boots.read_text().count("\n") == 2)
    cloud.reboot("a")
    eventually(lambda: boots.read_text().count("\n") == 3)
    assert boots.read_text() == "boot\n" * 3
    assert list(gce.guest()) == ["ssh-port"], "Host keys need enable-guest-attributes."
    gce.done("DELETE", "instances/a")
    assert not boots.exists()


def test_a_vms_token_reaches_its_own_slice_and_nothing_else(cloud, gce):
    gce.create("stranger")
    gce.slice(**LOGIN)
    name = gce.members()[0]["name"]
    guest = gce.guest(name)
    assert run(guest, ASK + "name").stdout.strip() == name
    token = json.loads(run(guest, ASK + "service-accounts/default/token").stdout)["access_token"]
    inside = Compute(cloud, token=token)
    mark = inside.get(f"instances/{name}")["labelFingerprint"]
    inside.done("POST", f"instances/{name}/setLabels", {"labelFingerprint": mark})
    assert [inside.status(each) for each in PARTS] == [200, 200]
    assert [inside.status(each) for each in ("instances", "instances/stranger")] == [403, 403]
    assert inside.try_create().status_code == 403
    assert inside.send("POST", f"instances/{name}/setMetadata", {}).status_code == 403
    cloud.deny_service_account("s")
    assert inside.status("instanceGroupManagers/s") == 403
    cloud.heal()
    inside.ok("DELETE", "instanceGroupManagers/s")
    assert [each["name"] for each in cloud.resources("instances")] == ["stranger"]
    assert inside.status(PARTS[0]) == 401


def test_a_name_that_both_apis_have_must_be_given_in_full(cloud, api, gce):
    api.create("a")
    gce.create("a", "ct6e-standard-4t", scheduling=ON_DEMAND)
    with pytest.raises(InvalidSpecError, match="several places"):
        cloud.preempt("a")
    cloud.preempt(f"projects/{cloud.project}/zones/{ZONE}/instances/a")
    assert (api.state(), gce.state()) == ("READY", "TERMINATED")
