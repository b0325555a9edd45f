"""Real gcloud as a client of the emulator's Compute Engine and GKE."""

import json
import subprocess

import pytest

from tests import outside
from tests.emulator import discovery
from tests.emulator.gke import Gke
from tests.emulator.test_evidence import only_through
from tests.emulator.wire import ZONE

pytestmark = pytest.mark.needs("gcloud")


@pytest.fixture
def gcloud(cloud):
    def run(command):
        words = [outside.program("gcloud"), *command.split()]
        words += [f"--zone={ZONE}", "--format=json", "--quiet"]
        done = subprocess.run(words, env=only_through(cloud), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout or "null")

    yield run
    for call in cloud.calls:
        discovery.check_call(call)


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
