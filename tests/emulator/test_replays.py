"""Exchanges recorded against Compute Engine and GKE, replayed on the emulator's v1 paths."""

import json
import re
from fnmatch import fnmatchcase

import pytest
import yaml

from tests.emulator import discovery, recordings
from tests.emulator.gce import BOUND, Compute, affinity
from tests.emulator.wire import Api
from tpukit._emulator import EmulatedCloud

pytestmark = pytest.mark.needs("shared")
PROJECT = "example-project"
KINDS = r"/(reservations|instances|instanceTemplates|nodePools)(/|$)"

# Fields whose values the server or the recorder made up. They must be there, with the same type.
ARBITRARY = """
    id targetId user etag *ingerprint *Time *Timestamp networkInterfaces.networkIP version
    instanceGroupUrls networkConfig.podRange networkConfig.podIpv4CidrBlock cpuPlatform
"""
BETA_ONLY = "shieldedVmConfig* shieldedVmIntegrityPolicy*"
# The fields that are not compared at all, for each recording.
IGNORED = {
    "reservation-basic.log": "",
    "reservation-full-resize.log": "",
    "reservation-share-add.log": "",
    # The second follows from a setting of the recorded project.
    "instance-minimal.log": f"{BETA_ONLY} resourceStatus.effectiveInstanceMetadata*",
    # Its disks existed already, and the emulator knows nothing about those.
    "instance-lifecycle.log": f"""{BETA_ONLY} resourceStatus.effectiveInstanceMetadata*
        disks.architecture disks.diskSizeGb disks.guestOsFeatures* disks.licenses""",
    # From 2024, when the image had another feature and the zone lacked isolation.
    "instance-from-template.vcr.yaml": f"{BETA_ONLY} disks.guestOsFeatures* satisfiesPzi",
    "nodepool-basic.log": "",
    "nodepool-advanced-machine-features.log": "",
    # From 2025, before pools had a network tier.
    "nodepool-crud.vcr.yaml": "networkConfig.networkTierConfig*",
}


def leaves(value, path=""):
    """Each value by its path, with the positions in lists in brackets."""
    if isinstance(value, dict) and value:
        parts = {f"{path}.{key}".lstrip("."): each for key, each in value.items()}
    elif isinstance(value, list) and value:
        parts = {f"{path}[{index}]": each for index, each in enumerate(value)}
    else:
        return {path: value}
    return {key: leaf for name, each in parts.items() for key, leaf in leaves(each, name).items()}


def matches(path, patterns):
    return any(fnmatchcase(re.sub(r"\[\d+\]", "", path), each) for each in patterns.split())


def comparable(reply, ignored):
    return {
        path: type(value) if matches(path, ARBITRARY) else value
        for path, value in leaves(reply).items()
        if not matches(path, ignored)
    }


def is_about_our_kinds(exchange):
    target = (exchange.reply or {}).get("targetLink", exchange.path)
    return re.search(KINDS, target) or "desiredNodePoolAutoscaling" in json.dumps(exchange.body)


class Replay:
    """Sends recorded requests, with the ids and fingerprints that the emulator gave instead."""

    def __init__(self, cloud):
        self.api, self.ours = Api(cloud), {}

    def send(self, exchange):
        path, body = exchange.path, exchange.body
        for recorded, ours in self.ours.items():
            path = path.replace(recorded, ours)
        if body and "labelFingerprint" in body:
            instance = self.api.get(path.removesuffix("/setLabels"))
            body = body | {"labelFingerprint": instance["labelFingerprint"]}
        reply = self.api.send(exchange.method, path, body, **exchange.query)
        text = reply.text
        if exchange.method != "GET" and reply.ok:
            self.ours[exchange.reply["name"]] = reply.json()["name"]
            if exchange.reply.get("targetId", "").isdigit():
                self.ours[exchange.reply["targetId"]] = reply.json()["targetId"]
        for recorded, ours in self.ours.items():
            text = text.replace(ours, recorded)
        return reply.status_code, json.loads(text)


@pytest.mark.parametrize("name", IGNORED)
def test_a_recording_replays_to_the_same_replies(name, clock):
    with EmulatedCloud(project=PROJECT, clock=clock) as cloud:
        number = Api(cloud).get(f"/compute/v1/projects/{PROJECT}")["id"]
        ids = dict.fromkeys(("reservationID", "instanceID", "diskID", "networkID"), "recorded")
        exchanges = recordings.read(name, projectId=PROJECT, projectNumber=number, **ids)
        exchanges = list(filter(is_about_our_kinds, exchanges))
        if cluster := re.search(r"locations/([^/]+)/clusters/([^/]+)", exchanges[0].path):
            cloud.add_cluster(cluster[2], cluster[1])
        replay, compared = Replay(cloud), 0
        for exchange in exchanges:
            is_poll = exchange.method == "GET" and "/operations/" in exchange.path
            if is_poll and exchange.reply["status"] != "DONE":
                continue  # How long an operation took is no part of the API.
            status, reply = replay.send(exchange)
            assert status == exchange.status, (exchange.path, reply)
            if exchange.reply is not None:
                recorded = json.loads(
                    re.sub(r"/123456789/", f"/{number}/", json.dumps(exchange.reply))
                )
                assert comparable(reply, IGNORED[name]) == comparable(recorded, IGNORED[name])
                compared += 1
        assert compared >= 6
        assert cloud.resources() == []
        for call in cloud.calls:
            reply = call.reply if call.status == 200 else None
            discovery.check_request(call.method, call.path, call.query, reply=reply)


def test_a_tpu_reservation_has_the_form_of_the_one_in_googles_manual(clock):
    path = recordings.RECORDINGS / "reservations-describe-tpu7x.yaml"
    documented = yaml.safe_load(path.read_text(encoding="utf-8"))
    with EmulatedCloud(project=PROJECT, clock=clock) as cloud:
        cloud.add_tpu_reservation(documented["name"], "us-central1-c", "tpu7x-256", api="compute")
        gce, use = Compute(cloud, zone="us-central1-c"), affinity(documented["name"])
        for index in range(12):
            gce.create(f"a{index}", "tpu7x-standard-4t", scheduling=BOUND, reservationAffinity=use)
        (ours,) = cloud.resources("reservations")
    shared = ours.keys() - {"shareSettings"}  # The manual's is shared with another project.
    assert "aggregateReservation" in shared
    assert comparable({key: ours[key] for key in shared}, "") == comparable(
        {key: documented[key] for key in shared}, ""
    )


def test_a_boot_disk_has_the_values_of_the_recorded_one(cloud):
    exchanges = recordings.read("instance-minimal.log", instanceID="a", networkID="default")
    insert = next(each for each in exchanges if each.path.endswith("/instances"))
    read = next(each for each in exchanges if "/disks/" in each.path)
    Api(cloud).ok("POST", insert.path, insert.body)
    ours = Api(cloud).get(read.path)
    assert {"sourceImage", "type", "sizeGb"} <= ours.keys()
    assert comparable(ours, "") == comparable({key: read.reply[key] for key in ours}, "")
