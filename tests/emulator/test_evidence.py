"""The emulator against what other people wrote: recordings, documents and real clients."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.emulator import discovery, recordings
from tests.emulator.wire import PUBLIC_KEY, ZONE, Api
from tpukit._emulator.tpu import discovery as tensorflow_discovery
from tpukit._emulator.tpu.schema import SCHEMAS

# The recorder replaced these values, so only their presence can be compared.
SUBSTITUTED = {"createTime", "endTime", "id", "cidrBlock", "ipAddress", "externalIp"}


def normalised(value):
    """As the recorder would have kept it: it also drops "done": false."""
    if isinstance(value, list):
        return [normalised(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: type(each) if key in SUBSTITUTED else normalised(each)
        for key, each in value.items()
        if (key, each) != ("done", False)
    }


@pytest.mark.needs("shared")
def test_the_recording_of_a_real_node_replays_to_the_same_replies(cloud, api):
    number = api.get("/compute/v1/projects/recorded-project")["id"]
    exchanges = recordings.read_log(projectNumber=number)
    recorded, ours = recordings.PLACEHOLDERS["operationID"], ""
    for exchange in exchanges:
        path = exchange.path.replace(recorded, ours)
        reply = api.send(exchange.method, path, exchange.body, **exchange.query)
        if exchange.method != "GET":
            ours = reply.json()["name"].rpartition("/")[2]
        assert reply.status_code == exchange.status
        assert normalised(json.loads(reply.text.replace(ours, recorded))) == normalised(
            exchange.reply
        )
    assert len(exchanges) == 8
    assert cloud.nodes() == []


@pytest.mark.needs("shared")
def test_a_node_has_every_field_of_the_one_in_googles_manual(cloud):
    documented = yaml.safe_load((recordings.RECORDINGS / "tpu-vm-describe-v3-8.yaml").read_text())
    api = Api(cloud, project="my-project", zone="us-central1-b")
    network = {"enableExternalIps": True}
    api.create("my-tpu", "v3-8", runtimeVersion="tpu-vm-tf-2.8.0", networkConfig=network)
    ours = api.get("nodes/my-tpu")
    documented["serviceAccount"]["email"] = ours["serviceAccount"]["email"]
    assert normalised({key: ours[key] for key in documented}) == normalised(documented)


@pytest.mark.parametrize("version", ["v2", "v2alpha1"])
def test_every_method_fits_the_discovery_documents(cloud, version):
    api = Api(cloud, version=version)
    api.poll(api.create(labels={"a": "b"}, dataDisks=[{"sourceDisk": "d", "mode": "READ_ONLY"}]))
    cloud.symptom("a", "LOW_MEMORY", details="swapping")
    cloud.maintenance("a", start_in=60)
    api.get("nodes")
    api.get(f"/v1/{api.parent}/nodes/a")
    api.guests()
    api.poll(api.ok("PATCH", "nodes/a", {"tags": ["x"]}, updateMask="tags"))
    api.poll(api.ok("POST", "nodes/a:stop", {}))
    api.poll(api.ok("POST", "nodes/a:start", {}))
    api.poll(api.ok("DELETE", "nodes/a"))
    api.poll(api.queue(slices=2, spot={}, queueingPolicy={"validUntilDuration": "60s"}))
    api.poll(api.ok("POST", "queuedResources/q:reset", {}))
    api.get("nodes/q-1")
    cloud.fail_late(13, "an internal error has occurred", times=2)
    api.poll(api.create("doomed"))
    api.queue("failed")
    api.get("queuedResources/failed")
    api.get("queuedResources")
    api.poll(api.ok("DELETE", "queuedResources/q", force="true"))
    for path in ("operations", "acceleratorTypes", "acceleratorTypes/v6e-8", "runtimeVersions"):
        api.get(path)
    api.get("runtimeVersions/v2-alpha-tpuv6e")
    api.get(f"/{version}/{api.parent}")
    api.get(f"/{version}/projects/p/locations")
    cloud.project_metadata({"enable-oslogin": "TRUE"})
    for path in ("", "/global/networks/default", "/regions/us-east5/subnetworks/default"):
        api.get(f"/compute/v1/projects/p{path}")
    api.ok("POST", "/v1/users/ada@example.com:importSshPublicKey", {"key": PUBLIC_KEY})
    assert len({discovery.check_call(call) for call in cloud.calls}) == 25


@pytest.mark.parametrize(
    ("query", "body", "complaint"),
    [
        ({"nodeName": "a"}, None, "no parameter 'nodeName'"),
        ({}, {"networkConfig": {"externalIps": True}}, "no field 'externalIps'"),
        ({}, {"health": "FINE"}, "'FINE' is not one of"),
        ({}, {"labels": {"a": 1}}, "not of type string"),
        ({}, {"createTime": "noon"}, "not in the format"),
    ],
)
def test_the_checker_notices_what_the_documents_do_not_allow(query, body, complaint):
    with pytest.raises(AssertionError, match=complaint):
        discovery.check_request("POST", "/v2/projects/p/locations/z/nodes", query, body)


@pytest.mark.parametrize("version", ["v2", "v2alpha1"])
def test_the_emulator_knows_exactly_the_documented_fields_and_enum_values(version):
    ours, theirs = SCHEMAS[version], discovery.document("tpu", version).schemas

    def compare(kind, schema):
        kind, schema = kind.strip("[]"), schema.get("items", schema)
        if kind in ours.enums and kind != "ApiVersion":
            assert set(ours.enums[kind]) == set(schema["enum"])
        elif kind in ours.messages:
            fields = theirs[schema["$ref"]].get("properties", {})
            assert set(ours.messages[kind]) == set(fields), kind
            for name, field in fields.items():
                compare(ours.messages[kind][name], field)

    compare("QueuedResource", {"$ref": "QueuedResource"})


def test_enum_numbers_are_those_of_googles_protos():
    from google.cloud import tpu_v2, tpu_v2alpha1

    protos = {
        "NodeState": tpu_v2.Node.State,
        "Health": tpu_v2.Node.Health,
        "ApiVersion": tpu_v2.Node.ApiVersion,
        "SymptomType": tpu_v2.Symptom.SymptomType,
        "Chip": tpu_v2.AcceleratorConfig.Type,
        "DiskMode": tpu_v2.AttachedDisk.DiskMode,
        "RequestState": tpu_v2.QueuedResourceState.State,
        "Initiator": tpu_v2.QueuedResourceState.StateInitiator,
        "MaintenanceType": tpu_v2alpha1.UpcomingMaintenance.MaintenanceType,
        "MaintenanceStatus": tpu_v2alpha1.UpcomingMaintenance.MaintenanceStatus,
    }
    for name, proto in protos.items():
        assert SCHEMAS["v2"].enums[name] == {each.name: each.value for each in proto}


def only_through(cloud):
    """An environment whose proxy is the emulator, which serves no host but itself."""
    proxies = dict.fromkeys(("https_proxy", "HTTPS_PROXY"), cloud.endpoint)
    proxies |= dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1")
    return os.environ | cloud.environment() | proxies


RESOLVE = """
import json, os, sys
import tensorflow as tf
from google.oauth2.credentials import Credentials

resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
    "a",
    zone=sys.argv[1],
    project=os.environ["GOOGLE_CLOUD_PROJECT"],
    credentials=Credentials(os.environ["TPUKIT_TOKEN"]),
    discovery_url=sys.argv[2],
)
print(json.dumps(resolver.cluster_spec().as_dict()))
"""


@pytest.mark.needs("tensorflow")
def test_tensorflows_resolver_finds_every_worker(cloud, api):
    api.create("a", "v6e-16")
    words = [sys.executable, "-c", RESOLVE, ZONE, cloud.endpoint + tensorflow_discovery.PATH]
    done = subprocess.run(words, env=only_through(cloud), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    endpoints = api.get("nodes/a")["networkEndpoints"]
    assert len(endpoints) == 4
    workers = [f"{each['ipAddress']}:{each['port']}" for each in endpoints]
    assert json.loads(done.stdout.splitlines()[-1]) == {"worker": workers}
