"""What the installed Google client is too old to express goes by plain REST, whole."""

import proto
import pytest
import requests
from google.protobuf import json_format

import tpukit
from tests.compute.scenes import booking, changes, places, vm
from tests.emulator.discovery import check_call
from tests.scenes import A


@pytest.fixture
def old_clients(monkeypatch):
    """Clients that know no field."""

    def from_json(message_class, text, ignore_unknown_fields=False):
        if not ignore_unknown_fields:
            raise json_format.ParseError(f"{message_class.__name__} has no such field")

    monkeypatch.setattr(proto.message.MessageMeta, "from_json", from_json)


@pytest.fixture
def checked(sim, old_clients):
    """The emulator, where every call of the test must fit Google's documents."""
    yield sim
    for call in sim.calls:
        check_call(call)


def test_a_tpu_is_created_queued_and_changed(checked):
    spec = tpukit.tpu("v6e-8").zones(A).spot().labels(team="a")
    for each in (spec.name("direct"), spec.name("waiting").queued()):
        with each as tpu:
            tpu.update(labels={"team": "b"}, description="second try")
            (node,) = checked.nodes()
            assert (node["labels"]["team"], node["description"]) == ("b", "second try")
            assert node["schedulingConfig"] == {"spot": True}
    assert not checked.resources()


def test_an_instance_and_a_reservation_are_created_and_changed(checked):
    with vm() as machine:
        machine.stop().update(machine_type="n2-standard-4", labels={"team": "b"})
        machine.update(metadata={"run": "7"}).start()
        assert (machine.state, machine.machine_type) == ("RUNNING", "n2-standard-4")
        assert (machine.labels["team"], machine.metadata["run"]) == ("b", "7")
    with places().shared_with("111") as held:
        assert held.resize(5).count == 5
        assert held.share("222").shared_with == ["222"]
    assert not checked.resources()


def test_a_booking_is_still_sent_only_once(checked):
    checked.fail(503, method="POST")
    with pytest.raises(tpukit.CloudError, match="may have been booked"):
        booking(checked).book(confirm="march")
    assert len(changes(checked)) == 1
    assert booking(checked).book(confirm="march").count == 16


def test_a_node_pool_is_created_and_changed(checked):
    checked.add_cluster("zonal", A)
    with tpukit.node_pool("zonal").tpu("v6e-4") as pool:
        assert pool.resize(2).size() == 2
        pool.autoscale(0, 3)
        pool.update(management={"auto_repair": False}, config={"labels": {"team": "b"}})
        assert pool.fields["autoscaling"]["enabled"]
        assert not pool.fields["management"].get("autoRepair")
        assert pool.fields["config"]["labels"]["team"] == "b"
    assert not checked.resources()


def test_an_update_keeps_a_setting_that_no_client_knows_yet(sim):
    sim.add_cluster("zonal", A)
    with tpukit.node_pool("zonal").tpu("v6e-4").name("pool") as pool:
        requests.put(
            f"{sim.endpoint}/v1/projects/{sim.project}/locations/{A}/clusters/zonal/nodePools/pool",
            json={"kubeletConfig": {"nextYearsSetting": "on"}},
            headers={"Authorization": f"Bearer {sim.token}"},
            timeout=30,
        ).raise_for_status()
        sim.clock.advance(600)
        pool.update(config={"kubelet_config": {"pod_pids_limit": 2048}})
        kubelet = pool.fields["config"]["kubeletConfig"]
        assert (kubelet["podPidsLimit"], kubelet["nextYearsSetting"]) == ("2048", "on")
