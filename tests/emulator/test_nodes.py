"""Nodes over the wire."""

import uuid

import pytest

from tests.emulator.wire import ZONE, Api, error_of, node


def test_a_node_takes_its_time_to_come_and_to_go(cloud, api, clock):
    cloud.delay(create=120, delete=30)
    start = clock.now()
    operation = api.create(labels={"team": "x"})
    clock.advance(119)
    assert (api.state(), api.poll(operation)["done"]) == ("CREATING", False)
    clock.advance(3600)
    assert (api.state(), api.poll(operation)["done"]) == ("READY", True)
    api.ok("DELETE", "nodes/a")
    assert api.state() == "DELETING"
    clock.advance(500)
    assert api.status("nodes/a") == 404
    [life] = cloud.history()
    assert (life.name, life.zone, life.labels, life.chips) == ("a", ZONE, {"team": "x"}, 8)
    assert [time - start for time in (life.created, life.ready, life.deleted)] == [0, 120, 3749]


def test_a_zones_own_delay_wins(cloud, api):
    cloud.delay(create=0, zone="us-east5-b")
    cloud.delay(create=60)
    other = Api(cloud, zone="us-east5-b")
    api.create()
    other.create()
    assert (api.state(), other.state()) == ("CREATING", "READY")


def test_deleting_in_mid_creation_fails_the_create(cloud, api, clock):
    cloud.delay(create=60)
    operation = api.create()
    api.ok("DELETE", "nodes/a")
    clock.advance(60)
    assert api.poll(operation)["error"]["code"] == 10
    assert cloud.nodes() == []
    assert cloud.history()[0].ready is None


def test_a_name_is_taken_once_in_each_project(cloud, api):
    api.create()
    assert error_of(api.try_create())[:2] == (409, "ALREADY_EXISTS")
    other = Api(cloud, project="example.com:other")
    assert other.get("nodes") == {}
    other.create()
    assert len(cloud.nodes()) == 2


def test_a_request_id_makes_a_repeated_create_harmless(cloud, alpha):
    query = {"nodeId": "a", "requestId": str(uuid.uuid4())}
    first, second = (alpha.ok("POST", "nodes", node(), **query) for _ in range(2))
    assert first["name"] == second["name"]
    assert len(cloud.history()) == 1


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"tensorflowVersion": "2.18.0"}, 'Unknown name "tensorflowVersion"'),
        ({"autocheckpointEnabled": True}, 'Unknown name "autocheckpointEnabled"'),
        ({"networkConfig": {"enableExternalIps": "yes"}}, "Invalid value"),
        ({"dataDisks": [{"mode": "APPEND"}]}, "Invalid value"),
        ({"labels": {"Team": "x"}}, "labels are invalid"),
        ({"labels": {"owner": "a@b.c"}}, "labels are invalid"),
        ({"description": "x" * 513}, "at most 512"),
        ({"cidrBlock": "10.0.0.0/24"}, "/29"),
        ({"runtimeVersion": ""}, "runtime_version"),
        ({"acceleratorType": "v4-8"}, "the accelerator v4-8 was not found in zone us-east5-a"),
        ({"acceleratorType": "V6E-8"}, "was not found"),
        ({"schedulingConfig": {"spot": True, "reserved": True}}, "both reserved"),
        ({"name": "Not_A_Name"}, "Invalid resource id"),
    ],
)
def test_a_bad_create_is_refused_and_makes_nothing(cloud, api, fields, complaint):
    status, name, message = error_of(api.try_create(**fields))
    assert (status, name) == (400, "INVALID_ARGUMENT")
    assert complaint in message
    assert cloud.history() == []


def test_an_unknown_query_parameter_or_a_body_that_is_no_object_is_refused(api):
    reply = api.send("POST", "nodes", node(), nodeId="a", requestId=str(uuid.uuid4()))
    assert 'Unknown name "requestId"' in error_of(reply)[2]
    assert api.send("POST", "nodes", [node()], nodeId="a").status_code == 400


def test_enums_are_numbers_when_asked(api):
    config = {"type": 10, "topology": "2x2x2"}
    api.ok("POST", "nodes", {"acceleratorConfig": config, "runtimeVersion": "any"}, nodeId="a")
    numbered = api.get("nodes/a", **{"$alt": "json;enum-encoding=int"})
    assert (numbered["state"], numbered["acceleratorConfig"]) == (2, config)
    named = api.get("nodes/a")
    assert (named["acceleratorType"], named["acceleratorConfig"]["type"]) == ("v5p-16", "V5P")


def test_an_offer_adds_even_a_future_generation_to_a_zone(cloud, api):
    assert api.try_create("a", "v8e-16").status_code == 400
    cloud.offer(ZONE, "v8e-16")
    api.create("a", "v8e-16")
    assert len(api.get("nodes/a")["networkEndpoints"]) == 4
    assert api.get("acceleratorTypes/v8e-16")["type"] == "v8e-16"


def test_pages_cover_all_zones_even_as_nodes_are_deleted(cloud, api):
    for name in "abc":
        api.create(name)
        Api(cloud, zone="us-east5-b").create(name)
    cloud.page_size(2)
    everywhere, pages = Api(cloud, zone="-"), []
    while not pages or "nextPageToken" in pages[-1]:
        token = pages[-1]["nextPageToken"] if pages else ""
        pages.append(everywhere.get("nodes", pageSize=1000, pageToken=token))
        api.ok("DELETE", f"/v2/{pages[-1]['nodes'][0]['name']}")
    assert [len(each["nodes"]) for each in pages] == [2, 2, 2]
    assert len({item["name"] for each in pages for item in each["nodes"]}) == 6
    assert everywhere.send("GET", "nodes", pageToken="?").status_code == 400


def test_a_patch_changes_only_what_its_mask_names(api):
    api.create(description="old", labels={"a": "1"}, tags=["kept"])
    given = {"description": "new", "networkConfig": {"enableExternalIps": True}}
    api.ok("PATCH", "nodes/a", given, updateMask="labels,network_config.enable_external_ips")
    after = api.get("nodes/a")
    assert (after["description"], after["tags"], "labels" in after) == ("old", ["kept"], False)
    assert after["networkEndpoints"][0]["accessConfig"] == {"externalIp": "127.0.0.1"}
    api.ok("PATCH", "nodes/a", {"labels": {"b": "2"}}, updateMask="labels")
    assert api.get("nodes/a")["labels"] == {"b": "2"}
    assert api.send("PATCH", "nodes/a", node(), updateMask="runtimeVersion").status_code == 400


def test_labels_wait_for_creation_and_patches_do_not_overlap(cloud, api, clock):
    cloud.delay(create=60, update=10)
    api.create()

    def patch():
        return api.send("PATCH", "nodes/a", {"labels": {"a": "1"}}, updateMask="labels")

    assert error_of(patch())[1] == "FAILED_PRECONDITION"
    clock.advance(60)
    assert [patch().status_code, patch().status_code] == [200, 409]
    clock.advance(10)
    assert api.get("nodes/a")["labels"] == {"a": "1"}


def test_a_single_host_stops_and_starts(cloud, api, clock):
    cloud.delay(update=10)
    api.create()
    states = []
    for verb in ("stop", "start"):
        api.ok("POST", f"nodes/a:{verb}")
        states.append(api.state())
        clock.advance(10)
        states.append(api.state())
    assert states == ["STOPPING", "STOPPED", "STARTING", "READY"]


def test_pods_queued_nodes_and_preempted_nodes_do_not_stop_or_start(cloud, api):
    api.create("pod", "v6e-16")
    api.queue()
    api.create("lost")
    cloud.preempt("lost")
    assert "pod nodes" in error_of(api.send("POST", "nodes/pod:stop"))[2]
    assert "queued resource" in error_of(api.send("POST", "nodes/q-node:stop"))[2]
    assert "while in state PREEMPTED" in error_of(api.send("POST", "nodes/lost:start"))[2]


def test_a_preemptible_node_lasts_a_day_and_a_spot_node_longer(api, clock):
    api.create("old", schedulingConfig={"preemptible": True})
    api.create("spot", schedulingConfig={"spot": True})
    clock.advance(24 * 3600)
    assert (api.state("old"), api.state("spot")) == ("PREEMPTED", "READY")


def test_networks_exist_once_added(cloud, api):
    paths = ["global/networks/lab", "regions/us-east5/subnetworks/east"]
    paths = [f"/compute/v1/projects/p/{path}" for path in paths]
    assert [error_of(api.send("GET", path))[:2] for path in paths] == [(404, None)] * 2
    cloud.add_network("lab", subnetworks={"us-east5": "east"})
    network, subnetwork = (api.get(path) for path in paths)
    assert network["subnetworks"] == [subnetwork["selfLink"]]
    assert api.status("/compute/v1/projects/p/regions/us-west4/subnetworks/east") == 404
