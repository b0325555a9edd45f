"""GKE's clusters and node pools."""

import pytest

from tests.emulator import discovery
from tests.emulator.gce import Compute, affinity, refusal
from tests.emulator.gke import Gke
from tests.emulator.wire import ZONE, error_of
from tpukit._emulator.compute.schema import SCHEMA as COMPUTE_SCHEMA
from tpukit._emulator.gke.schema import SCHEMA

TPU = "ct6e-standard-4t"
SLICE = {"placementPolicy": {"type": "COMPACT", "tpuTopology": "4x4"}}


def test_a_pool_is_provisioned_resized_and_deleted_with_its_groups(cloud, clock, gke):
    cloud.delay(create=60, update=10, delete=20)
    operation = gke.create(nodes=2)
    assert (operation["status"], gke.poll(operation)["status"]) == ("PENDING", "RUNNING")
    assert gke.state() == "PROVISIONING"
    clock.advance(60)
    assert (gke.state(), gke.sizes()) == ("RUNNING", [2])
    assert [each["name"] for each in cloud.resources()] == ["p"]
    assert error_of(gke.try_create())[:2] == (409, "ALREADY_EXISTS")
    gke.ok("POST", "p:setSize", {"nodeCount": 5})
    assert gke.state() == "RECONCILING"
    clock.advance(10)
    assert (gke.state(), gke.sizes()) == ("RUNNING", [5])
    gke.ok("DELETE", "p")
    assert gke.state() == "STOPPING"
    clock.advance(20)
    assert gke.get("") == {}
    assert Compute(cloud).get("aggregated/instanceGroupManagers")["items"] == {}


def test_a_regional_pool_has_its_nodes_in_each_zone_and_can_move(cloud, documented):
    gke = Gke(cloud, "us-east5")
    gke.create(nodes=2)
    assert gke.sizes() == [2, 2, 2]
    gke.done("PUT", "p", {"locations": ["us-east5-b"]})
    assert gke.sizes() == [2]
    assert gke.get(gke.cluster)["currentNodeCount"] == 2


def test_clusters_are_listed_everywhere_with_their_pools(cloud, gke):
    gke.create()
    cloud.add_cluster("far", "europe-west4-a")
    cloud.unreachable("europe-west4-a")
    listed = gke.get(f"/v1/projects/{cloud.project}/locations/-/clusters")
    assert [each["nodePools"][0]["name"] for each in listed["clusters"]] == ["p"]
    assert listed["missingZones"] == ["europe-west4-a"]
    assert gke.status(f"/v1/{gke.parent}/clusters/far") == 404


def test_updates_change_what_they_name_and_keep_the_rest(gke):
    gke.create(config={"labels": {"a": "b"}, "taints": [{"key": "k", "effect": "NO_SCHEDULE"}]})
    etag = gke.get("p")["etag"]
    update = {"taints": {}, "diskSizeGb": "50", "resourceLabels": {"labels": {"team": "x"}}}
    gke.done("PUT", "p", update | {"nodeVersion": "1.34.1-gke.1", "etag": etag})
    assert error_of(gke.send("PUT", "p", update | {"etag": etag}))[1] == "ABORTED"
    gke.done("POST", "p:setManagement", {"management": {"autoRepair": True}})
    gke.done("POST", "p:setAutoscaling", {"autoscaling": {"enabled": True, "maxNodeCount": 3}})
    pool = gke.get("p")
    config = pool["config"]
    assert (config["labels"], config.get("taints")) == ({"a": "b"}, None)
    assert (config["bootDisk"]["sizeGb"], config["resourceLabels"]["team"]) == ("50", "x")
    assert (pool["version"], pool["management"]) == ("1.34.1-gke.1", {"autoRepair": True})
    assert pool["autoscaling"] == {"enabled": True, "maxNodeCount": 3, "locationPolicy": "BALANCED"}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"name": "x" * 41}, "must match"),
        ({"locations": ["europe-west4-a"]}, "of the region us-east5"),
        ({"autoscaling": {"enabled": True, "minNodeCount": 3, "maxNodeCount": 2}}, "minimum"),
        ({"autoscaling": {"maxNodeCount": 2, "totalMaxNodeCount": 4}}, "mutually exclusive"),
        ({"upgradeSettings": {"maxSurge": 0}}, "maxSurge"),
        ({"config": {"flexStart": True}}, "Flex-start needs"),
        ({"config": {"sandboxConfig": {"sandboxType": "gvisor"}}}, "Unknown name"),
        ({"config": {"reservationAffinity": affinity("absent")}}, "do not exist"),
        (SLICE, "needs a TPU machine type"),
        ({"machine_type": "tpu7x-standard-4t"}, "does not exist in zone"),
        ({"machine_type": TPU, "nodes": 3, **SLICE}, "0 or 4 nodes"),
        ({"machine_type": "ct6e-standard-8t", "nodes": 2, **SLICE}, "does not suit"),
        ({"machine_type": TPU, "nodes": 4, "locations": [ZONE, "us-east5-b"], **SLICE}, "one zone"),
        ({"machine_type": TPU, "config": {"imageType": "ubuntu_containerd"}}, "Ubuntu"),
    ],
)
def test_a_bad_pool_is_refused_and_nothing_is_made(cloud, gke, arguments, complaint):
    status, name, message = error_of(gke.try_create(**arguments))
    assert (status, name) == (400, "INVALID_ARGUMENT")
    assert complaint in message
    assert cloud.resources() == []


def test_a_tpu7x_pool_takes_its_shape_from_a_policy_which_it_then_holds(cloud, documented):
    gke, gce = Gke(cloud, "us-central1-c"), Compute(cloud, zone="us-central1-c")
    pool = {"machine_type": "tpu7x-standard-4t", "nodes": 4}
    direct = gke.try_create(**pool, placementPolicy={"tpuTopology": "2x2x4"})
    assert "workload policy" in error_of(direct)[2]
    assert "not found" in error_of(gke.try_create(**pool, placementPolicy={"policyName": "s"}))[2]
    gce.add_policy("s", "2x2x4")
    gke.create(**pool, placementPolicy={"policyName": "s"})
    assert "0 or 4" in error_of(gke.send("POST", "p:setSize", {"nodeCount": 2}))[2]
    policy = "regions/us-central1/resourcePolicies/s"
    assert refusal(gce.send("DELETE", policy))[1] == "resourceInUseByAnotherResource"
    gke.done("DELETE", "p")
    gce.done("DELETE", policy)


def test_a_pool_in_a_stockout_stays_in_error_until_it_is_deleted(cloud, gke):
    cloud.stockout(ZONE, "v6e-16")
    operation = gke.poll(gke.create("p", TPU, 4, **SLICE))
    assert operation["error"]["code"] == 8
    assert [each["code"] for each in operation["nodepoolConditions"]] == ["GCE_STOCKOUT"]
    assert (gke.state(), gke.sizes()) == ("ERROR", [0])
    gke.done("DELETE", "p")
    assert cloud.resources() == []


def test_a_pools_nodes_count_against_its_reservation(gce, gke):
    gce.reserve(count=3, specificReservationRequired=True)
    gke.create(nodes=2, config={"reservationAffinity": affinity("r")})
    assert gce.in_use() == 2
    assert "error" in gke.poll(gke.ok("POST", "p:setSize", {"nodeCount": 4}))
    assert (gke.state(), gke.sizes(), gce.in_use()) == ("RUNNING", [2], 2)
    gke.done("POST", "p:setSize", {"nodeCount": 3})
    assert gce.in_use() == 3
    gke.done("DELETE", "p")
    assert gce.in_use() == 0


def test_a_resize_that_fails_in_one_zone_keeps_nothing_in_the_others(cloud, gce):
    gke = Gke(cloud, "us-east5")
    gce.reserve(count=3)
    gke.create()
    cloud.stockout("us-east5-c")
    assert "error" in gke.poll(gke.ok("POST", "p:setSize", {"nodeCount": 3}))
    assert (gke.sizes(), gce.in_use()) == ([1, 1, 1], 1)


def test_a_busy_cluster_refuses_changes_and_names_its_operation(cloud, clock, gke):
    cloud.busy_cluster("c", 300)
    (operation,) = gke.get(f"/v1/{gke.parent}/operations")["operations"]
    message = f"Cluster is running incompatible operation {operation['name']}."
    assert error_of(gke.try_create()) == (400, "FAILED_PRECONDITION", message)
    assert cloud.resources() == []
    clock.advance(300)
    assert gke.try_create().ok


def test_googles_client_creates_and_reads_a_pool_with_enums_as_numbers(cloud, gke):
    from google.cloud import container_v1
    from google.oauth2.credentials import Credentials

    transport = container_v1.ClusterManagerClient.get_transport_class("rest")(
        host=cloud.endpoint, credentials=Credentials(cloud.token)
    )
    client, cluster = container_v1.ClusterManagerClient(transport=transport), gke.cluster[4:]
    pool = {"name": "p", "config": {"taints": [{"key": "k", "effect": "NO_EXECUTE"}]}}
    operation = client.create_node_pool(parent=cluster, node_pool=pool)
    (ours,) = client.get_cluster(name=cluster).node_pools
    transport.close()
    assert operation.operation_type.name == "CREATE_NODE_POOL"
    assert (ours.status.name, ours.config.taints[0].effect.name) == ("RUNNING", "NO_EXECUTE")
    assert gke.get("p")["config"]["taints"] == pool["config"]["taints"]


def test_every_enum_of_a_pool_has_the_numbers_of_googles_protos():
    from google.cloud import container_v1

    def has_enums(message, depth=0):
        fields = message.fields if message and depth < 8 else ()
        return any(f.enum_type or has_enums(f.message_type, depth + 1) for f in fields)

    def compare(kind, message):
        for field in message.fields:
            ours = SCHEMA.messages[kind].get(field.json_name, "").strip("[]")
            if field.enum_type:
                theirs = {each.name: each.number for each in field.enum_type.values}
                assert SCHEMA.enums[ours].items() <= theirs.items(), ours
                assert len(SCHEMA.enums[ours]) == len(theirs) or kind == "Condition", ours
            elif has_enums(field.message_type) and field.json_name != "updateInfo":
                compare(ours, field.message_type)

    compare("Create", container_v1.CreateNodePoolRequest.pb().DESCRIPTOR)
    compare("Update", container_v1.UpdateNodePoolRequest.pb().DESCRIPTOR)


@pytest.mark.parametrize(
    ("api", "schema", "roots"),
    [
        ("container", SCHEMA, "Create:CreateNodePoolRequest Update:UpdateNodePoolRequest"),
        ("compute", COMPUTE_SCHEMA, "Instance InstanceTemplate ResourcePolicy Reservation"),
        ("compute", COMPUTE_SCHEMA, "InstanceGroupManager FutureReservation"),
    ],
)
def test_no_documented_field_of_a_request_is_refused(api, schema, roots):
    documented = discovery.document(api, "v1").schemas

    def refused(kind, described):
        ours, described = schema.messages[kind], documented.get(described.get("$ref"), described)
        for key, field in described.get("properties", {}).items():
            inner = ours.get(key, "").strip("[]")
            if not inner and "*" not in ours:
                yield f"{kind}.{key}"
            elif inner in schema.messages:
                yield from refused(inner, field.get("items", field))

    pairs = [(each.split(":")[0], {"$ref": each.split(":")[-1]}) for each in roots.split()]
    assert [field for pair in pairs for field in refused(*pair)] == []


def test_a_cluster_on_a_release_channel_refuses_to_turn_auto_upgrade_off(cloud, gke):
    gke.create(management={})
    enrolled = Gke(cloud, cluster="enrolled", release_channel="REGULAR")
    assert enrolled.get(enrolled.cluster)["releaseChannel"] == {"channel": "REGULAR"}
    assert "Auto_upgrade cannot be false" in enrolled.try_create(management={}).text
    enrolled.create(management={"autoUpgrade": True})
    assert enrolled.send("POST", "p:setManagement", {"management": {}}).status_code == 400
