"""Real gcloud as a client of the emulator's TPU API, Compute Engine and GKE."""

import json
import subprocess

import pytest

from tests import outside
from tests.emulator import discovery
from tests.emulator.gke import Gke
from tests.emulator.test_evidence import only_through
from tests.emulator.wire import ZONE

pytestmark = pytest.mark.needs("gcloud")
TPU_VM = "compute tpus tpu-vm"
QUEUED = "compute tpus queued-resources"


@pytest.fixture
def gcloud(cloud):
    def run(command, *, succeeds=True):
        words = [outside.program("gcloud"), *command.split()]
        words += [f"--zone={ZONE}", "--format=json", "--quiet"]
        done = subprocess.run(words, env=only_through(cloud), capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds, done.stderr
        return json.loads(done.stdout or "null") if succeeds else done.stderr

    yield run
    for call in cloud.calls:
        discovery.check_call(call)


def test_gcloud_creates_describes_lists_stops_starts_and_deletes_a_tpu(cloud, gcloud):
    shape = "--accelerator-type=v6e-8 --version=v2-alpha-tpuv6e"
    gcloud(f"{TPU_VM} create a {shape} --labels=team=x")
    described = gcloud(f"{TPU_VM} describe a")
    assert (described["state"], described["labels"]) == ("READY", {"team": "x"})
    assert described["networkEndpoints"][0]["accessConfig"] == {"externalIp": "127.0.0.1"}
    gcloud(f"{TPU_VM} stop a")
    assert [each["state"] for each in gcloud(f"{TPU_VM} list")] == ["STOPPED"]
    gcloud(f"{TPU_VM} start a")
    assert cloud.nodes()[0]["state"] == "READY"
    gcloud(f"{TPU_VM} delete a")
    assert cloud.nodes() == []


def test_gcloud_queues_a_multislice_request_and_needs_force_to_delete_it(cloud, gcloud):
    cloud.stockout()
    gcloud(
        f"{QUEUED} create q --node-count=2 --accelerator-type=v6e-16 --spot "
        "--runtime-version=v2-alpha-tpuv6e --valid-until-duration=1h"
    )
    assert gcloud(f"{QUEUED} describe q")["state"]["state"] == "WAITING_FOR_RESOURCES"
    cloud.restock()
    assert [each["state"]["state"] for each in gcloud(f"{QUEUED} list")] == ["ACTIVE"]
    assert len(cloud.nodes()) == 2
    assert "state is ACTIVE" in gcloud(f"{QUEUED} delete q", succeeds=False)
    gcloud(f"{QUEUED} delete q --force")
    assert cloud.nodes() == cloud.queued_resources() == []


def test_gcloud_creates_describes_and_deletes_a_reservation_and_an_instance_in_it(cloud, gcloud):
    machine = "--machine-type=n2-standard-2"
    gcloud(f"compute reservations create r {machine} --vm-count=2 --require-specific-reservation")
    gcloud(f"compute instances create a {machine} --reservation-affinity=specific --reservation=r")
    instance = gcloud("compute instances describe a")
    assert instance["status"] == "RUNNING"
    assert instance["networkInterfaces"][0]["accessConfigs"][0]["natIP"] == "127.0.0.1"
    reserved = gcloud("compute reservations describe r")["specificReservation"]
    assert (reserved["count"], reserved["inUseCount"]) == ("2", "1")
    gcloud("compute instances delete a")
    gcloud("compute reservations delete r")
    assert cloud.resources() == []


def test_gcloud_creates_describes_and_deletes_a_tpu_node_pool(cloud, gcloud):
    gke = Gke(cloud)
    shape = "--machine-type=ct6e-standard-4t --tpu-topology=4x4 --num-nodes=4"
    gcloud(f"container node-pools create p --cluster=c {shape} --spot")
    pool = gcloud("container node-pools describe p --cluster=c")
    assert (pool["status"], pool["placementPolicy"]["tpuTopology"]) == ("RUNNING", "4x4")
    assert gke.sizes() == [4]
    gcloud("container node-pools delete p --cluster=c")
    assert cloud.resources() == []
