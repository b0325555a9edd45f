"""What a TPU promises on any cloud, so that `make test-live` can run this on a real account.

Each test creates one spot TPU, with a ttl. The cost notice counts on that.
"""

import os
import time

import pytest

import tpukit
from tpukit import ConflictError, RemoteError


def host_count(type):
    return tpukit.accelerators().set_index("type").hosts[type]


def test_a_block_gives_a_ready_tpu_and_leaves_nothing(left, spot, type, zone):
    assert [finding for finding in spot.check() if finding.status == "failed"] == []
    with spot.description("mine").labels(team="a") as tpu:
        assert (tpu.state, tpu.health, tpu.accelerator_type) == ("READY", "HEALTHY", type)
        assert (tpu.zone, tpu.description, tpu.labels["team"]) == (zone, "mine", "a")
        assert tpu.scheduling.spot
        assert len(tpu.network_endpoints) == tpu.jax_config(0)["num_processes"] == host_count(type)
        assert all(each.ip_address and each.external_ip for each in tpu.network_endpoints)
        assert tpu.conditions[0].status == "True"
        assert tpu.cost().per_hour == spot.estimate().per_hour != 0
        assert left()
    assert (tpu.state, left()) == ("DELETED", [])


def test_an_exception_leaves_nothing(left, spot):
    with pytest.raises(ZeroDivisionError), spot:
        raise ZeroDivisionError
    assert left() == []


def test_the_same_cell_attaches_to_its_one_row_of_the_fleet(left, spot, route, type, zone, name):
    first = spot.create()
    (row,) = tpukit.fleet().query("name == @name").itertuples()
    assert (row.type, row.hosts, row.owner) == (type, host_count(type), first.owner)
    again = spot.labels(run="2").metadata(a="b").tags("t").create()
    assert (again.create_time, again.expires_at) == (first.create_time, first.expires_at)
    assert tpukit.attach(name).labels["run"] == again.labels["run"] == "2"
    with pytest.raises(ConflictError, match="tier is 'spot', not 'on-demand'"):
        tpukit.tpu(type).via(route).zones(zone).name(name).ttl("20m").create()
    again.delete()
    assert left() == []


def test_labels_can_be_set_and_removed(left, spot):
    with spot.labels(a="1", b="2") as tpu:
        tpu.update(labels={"a": None, "c": "3"})
        assert {k: v for k, v in tpu.refresh().labels.items() if len(k) == 1} == {
            "b": "2",
            "c": "3",
        }


@pytest.mark.parametrize("route", ["tpu-api"])
def test_a_queued_request_is_granted_and_goes_with_its_nodes(left, spot, route):
    with spot.queued() as tpu:
        assert tpu.state == "READY"
    assert left() == []


def test_commands_files_and_functions_reach_every_host(left, hosts, spot, type, tmp_path):
    (tmp_path / "word.txt").write_text("hello")
    with spot.env(WORD="hi") as tpu:
        tpu.upload(tmp_path / "word.txt")
        assert [each.stdout for each in tpu.run("cat word.txt")] == ["hello"] * host_count(type)
        assert tpu.call(lambda: os.environ["WORD"]) == ["hi"] * host_count(type)
        with pytest.raises(RemoteError) as caught:
            tpu.run("exit 7")
        assert caught.value.exit_code == 7


def test_the_ttl_deletes_it_with_no_help_from_this_machine(left, hosts, spot):
    ttl, patience = hosts
    tpu = spot.ttl(ttl).create()
    deadline = tpu.expires_at.timestamp()
    # Of a Compute Engine slice, the template and the policy stay. They cost nothing.
    while len(tpukit.fleet().query("name == @tpu.name and hosts > 0")):
        assert time.time() < deadline + patience
        time.sleep(patience / 200)
    assert time.time() > deadline - 2
    tpu.delete()
    assert left() == []
