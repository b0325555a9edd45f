"""Walks Config Connector's schemas: each field is sent, reported on, or refused by its path."""

import copy
import json
import re

import pytest
import yaml

from tests.emulator.discovery import check_request
from tests.manifests import samples, schemas
from tests.outside import SHARED_DATA
from tpukit import ManifestError, manifests

pytestmark = [pytest.mark.needs("shared"), pytest.mark.filterwarnings("ignore::UserWarning")]

BASES = {
    "TPUNode": samples.NODE.partition("  cidrBlock")[0].replace("2.10", "2.13.1"),
    "TPUVirtualMachine": samples.TPU,
    "ComputeReservation": samples.RESERVATION.replace("  specificReservationRequired: true\n", ""),
    "ComputeInstance": samples.VM.partition("  metadataStartupScript")[0],
    "ContainerNodePool": samples.POOL.replace("  nodeCount: 2\n", "").replace("-a\n", "\n"),
}
REFUSED = {
    "TPUVirtualMachine": {
        *(f"networkConfig{s}.{f}" for s in ("", "s") for f in ("canIPForward", "queueCount")),
        "shieldedInstanceConfig.enableSecureBoot",
    },
    "ContainerNodePool": {"nodeConfig.hostMaintenancePolicy.maintenanceInterval"},
}
# The plan says of these that they are not sent.
NOTED = {
    "specificReservation.inUseCount",
    "bootDisk.diskEncryptionKeySha256",
    "attachedDisk.diskEncryptionKeySha256",
    "useServiceNetworking",
}
# A valid value, by the end of a field's path, for each field that cannot take just any.
VALUES = {
    **dict.fromkeys(("zone", "location", "nodeLocations"), "us-central1-c"),
    **dict.fromkeys(("natIpRef", "networkIpRef"), {"external": "10.0.0.9"}),  # noqa: RUF024
    **dict.fromkeys(("SoakDuration", "dialTimeout"), "9s"),
    **dict.fromkeys(("Disk.mode", "Disks.mode"), "READ_ONLY"),
    "autoDelete": False,
    "projectIDRef": {"external": "other"},
    "spec.acceleratorType": "v4-16",
    "acceleratorConfig.type": "V4",
    "acceleratorConfig.topology": "2x1x2",
    "tensorflowVersion": "2.12.1",
    "cidrBlock": "10.9.0.0/29",
    "machineType": "n1-standard-2",
    "interface": "NVME",
    "shareType": "SPECIFIC_PROJECTS",
    "serviceAccountRef": {"external": "robot@example.org"},
    "diskEncryptionKeyRaw": {"value": "a2V5"},
    "desiredStatus": "TERMINATED",
    "networkIp": "10.0.0.9",
    "networkTier": "STANDARD",
    "externalIpv6PrefixLength": "96",
    "ipv6AccessType": "EXTERNAL",
    "nicType": "GVNIC",
    "stackType": "IPV4_IPV6",
    "totalEgressBandwidthTier": "TIER_1",
    "reservationAffinity.type": "SPECIFIC_RESERVATION",
    "specificReservation.key": "compute.googleapis.com/reservation-name",
    "instanceTerminationAction": "STOP",
    "maintenanceInterval": "PERIODIC",
    "nodeAffinities.value": {"key": "k", "operator": "IN", "values": ["v"]},
    "onHostMaintenance": "TERMINATE",
    "provisioningModel": "SPOT",
    "locationPolicy": "ANY",
    "confidentialInstanceType": "SEV",
    "capabilities": "HOST_CAPABILITY_PULL",
    "gpuDriverVersion": "LATEST",
    "gpuSharingStrategy": "MPS",
    "cgroupMode": "CGROUP_MODE_V2",
    "loggingVariant": "MAX_THROUGHPUT",
    "consumeReservationType": "NO_RESERVATION",
    "sandboxType": "gvisor",
    "operator": "IN",
    "effect": "NO_EXECUTE",
    "osVersion": "OS_2019",
    "workloadMetadataConfig.mode": "GKE_METADATA",
    "nodeMetadata": "EXPOSE",
    "placementPolicy.type": "COMPACT",
    "tpuTopology": "2x2",
    "strategy": "BLUE_GREEN",
}
# What else must be set for a field to make sense, by the start of its path.
COMPANIONS = {
    "acceleratorConfig": {
        "acceleratorType": None,
        "acceleratorConfig": {"type": "V5P", "topology": "2x2x1"},
    },
    "dataDisks": {"dataDisks": [{"sourceDisk": "data"}]},
    "autoscaling.total": {"autoscaling": {"totalMaxNodeCount": 9}},
    "autoscaling": {"autoscaling": {"maxNodeCount": 9}},
    "upgradeSettings.blueGreen": {"upgradeSettings": {"strategy": "BLUE_GREEN"}},
    "bootDisk.sourceDiskRef": {"bootDisk": {}},
    "networkInterface.subnetworkProject": {"networkInterface": [{"subnetworkRef": {"name": "s"}}]},
}
_BY_TYPE = {"string": "word", "integer": 3, "boolean": True, "number": 0.5, "object": {"k": "v"}}


def is_leaf(path, schema):
    return "properties" not in schema or "external" in schema["properties"] or path.endswith("Raw")


def leaves(schema, path="spec"):
    schema = schema.get("items", schema)
    if is_leaf(path, schema):
        return [path.removeprefix("spec.")]
    return [p for key, each in schema["properties"].items() for p in leaves(each, f"{path}.{key}")]


def with_field(value, schema, keys, path="spec"):
    """`value`, with the field at those keys set, and whatever the schema requires beside it."""
    if "items" in schema:
        return [with_field(value and value[0], schema["items"], keys, path)]
    if is_leaf(path, schema):
        any_value = {"external": "word"} if "properties" in schema else _BY_TYPE[schema["type"]]
        return next((each for end, each in VALUES.items() if path.endswith(end)), any_value)
    value = dict(value or {})
    for key in {*schema.get("required", ())} - {"projectRef"} | {*keys[:1]}:
        if key not in value or key in keys[:1]:
            inner = keys[1:] if key in keys[:1] else []
            value[key] = with_field(
                value.get(key), schema["properties"][key], inner, f"{path}.{key}"
            )
    return value


def outcome(manifest):
    """The path, query and body of its request, then its spec and its export."""
    [spec] = manifests.load(json.dumps(manifest))
    [request] = spec.requests()
    path, _, query = request["url"].split("/", 3)[3].partition("?")
    check_request("POST", f"/{path}", body=request["body"])
    export = spec.to_manifest()
    unique = r'(tpukit-id|requestId)(": "|=)[\w-]+'
    return (
        path,
        re.sub(unique, "", query),
        re.sub(unique, "", json.dumps(request["body"])),
        spec,
        export,
    )


@pytest.mark.parametrize("kind", BASES)
def test_no_field_is_dropped_silently(sim, kind):
    schema, refused = schemas.schemas()[kind][1]["properties"]["spec"], {}
    for path in leaves(schema):
        base = yaml.safe_load(BASES[kind])
        base["spec"] |= next((v for k, v in COMPANIONS.items() if path.startswith(k)), {})
        changed = copy.deepcopy(base)
        changed["spec"] = with_field(base["spec"], schema, path.split("."))
        # Only this very field may differ, not the required ones that came with it.
        base["spec"] = without(changed["spec"], base["spec"], path.split("."))
        try:
            after = outcome(changed)
        except ManifestError as error:
            refused[path] = str(error).replace("[0]", "")
            continue
        schemas.validate(after[4])
        assert manifests.load(
            after[4].replace("${tpukit-secret}", "a2V5" if "Raw" in path else "word")
        ) == [after[3]], path
        if path in NOTED:
            assert path.rpartition(".")[2] in repr(manifests.plan(json.dumps(changed)))
        elif path.endswith("header.value"):  # requests() masks it.
            sim.add_cluster("train", "us-central1")
            assert '"value": ["word"]' in json.dumps(after[3].create().fields)
        elif path == "desiredStatus":
            assert manifests.apply(json.dumps(changed))[0].handle.state == "TERMINATED"
        else:
            assert after[:3] != attempt(base), path
    assert set(refused) == REFUSED.get(kind, set()), refused
    for path, message in refused.items():
        assert f"spec.{path.removesuffix('.maintenanceInterval')}: " in message


def without(changed, base, keys):
    if isinstance(changed, list):
        return [without(changed[0], (base or [None])[0], keys)]
    old, rest = (base or {}).get(keys[0]), {k: v for k, v in changed.items() if k != keys[0]}
    inner = without(changed[keys[0]], old, keys[1:]) if keys[1:] else old
    return rest if inner is None else rest | {keys[0]: inner}


def attempt(manifest):
    """None where the field that was taken out is a required one, which is not dropped either."""
    try:
        return outcome(manifest)[:3]
    except ManifestError:
        return None


def test_every_required_field_is_among_those_that_work():
    lines = (SHARED_DATA / "required-fields.txt").read_text().splitlines()
    for kind, path in (line.split() for line in lines if line and not line.startswith("#")):
        assert path in leaves(schemas.schemas()[kind][1]["properties"]["spec"])
        assert path not in REFUSED.get(kind, ())
