"""What must not end a search, or cost it a zone."""

import os

import pytest

import tpukit
from tests.scenes import A, B, small
from tests.teardown.owners import Owners


@pytest.mark.parametrize("zones", [[A], [A, B]])
def test_a_request_that_was_accepted_behind_a_proxys_pages_keeps_its_place(sim, zones):
    sim.stockout()
    sim.proxy_page(502, method="POST", path="queuedResources$", times=7, takes_effect=True)
    tpu = small().zones(*zones).queued().ttl("1h").create(wait=False)
    assert len(sim.queued_resources()) == len(zones)
    assert not [call for call in sim.calls if call.method == "DELETE"]
    sim.restock(A)
    assert tpu.wait().zone == A


def test_a_race_asks_again_in_a_zone_whose_create_never_arrived(sim):
    sim.stockout(B)
    sim.proxy_page(502, method="POST", path="queuedResources$", times=7)
    assert small().zones(A, B).queued().ttl("1h").create(timeout="1h").zone == A


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_that_waits_for_its_parents_failover_makes_no_second_tpu(cloud, home):
    cloud.stockout(A)
    cloud.delay(create=2)
    program = """
tpu = small.zones(A, B).create(wait=False)
if not os.fork():
    tpu.wait()
    os._exit(0)
tpu.wait()
assert os.wait()[1] == 0
tpu.delete()
"""
    with Owners(cloud, home) as owners:
        assert owners.script(program).wait() == 0, owners.read("stderr.log")
        assert cloud.nodes() == []
    assert len([each for each in cloud.history() if each.ready]) == 1


@pytest.mark.parametrize("status", [400, 403])
def test_a_zone_that_refuses_even_reads_does_not_end_a_named_search(sim, status):
    sim.fail(status, "The frobnicator is being recalibrated.", path=A, times=None)
    assert small().zones(A, B).name("n").create().zone == B


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (10, "The operation was aborted due to a conflict in the zone."),
        (1, "Operation cancelled by system."),
        (6, "A network endpoint already exists."),
        (7, "Your project does not have permission to use this accelerator type."),
    ],
)
def test_words_that_only_resemble_a_delete_or_a_denial_rule_out_one_zone(sim, code, words):
    sim.delay(create=5)
    sim.fail_late(code, words, zone=A, times=None)
    assert small().zones(A, B).name("mine").create().zone == B


def test_two_choices_of_one_title_each_keep_their_cause(sim):
    sim.stockout()
    sim.fail(400, "No queue today.", method="POST", path="queuedResources$")
    with pytest.raises(tpukit.CapacityError) as caught:
        small().or_else(small().queued()).create()
    assert [type(error) for _, error in caught.value.attempts] == [
        tpukit.CapacityError,
        tpukit.InvalidSpecError,
    ]
