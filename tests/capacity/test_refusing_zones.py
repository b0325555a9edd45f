"""A refusal ends the search only if no zone could do better."""

import pytest

import tpukit
from tests.scenes import A, B, C, after, api, creates, remains, small

UNHEARD_OF = "The flux capacitor is not calibrated."


@pytest.mark.parametrize("code", [3, 5, 7, 9, 10, 12])
@pytest.mark.parametrize("queued", [False, True])
def test_a_late_failure_in_new_words_rules_out_its_zone_alone(sim, code, queued):
    sim.fail_late(code, UNHEARD_OF, zone=A, times=None)
    sim.delay(queue=20, zone=B)
    spec = small().zones(A, B).ttl("1h")
    with spec.queued() if queued else spec as tpu:
        assert tpu.zone == B
    assert remains(sim) == []


@pytest.mark.parametrize("status", [400, 403, 404, 412])
def test_so_does_a_refused_call(sim, status):
    sim.fail(status, UNHEARD_OF, method="POST", path=A, times=None)
    assert small().zones(A, B).create().zone == B


def test_a_missing_permission_ends_it(sim):
    sim.fail(403, "Permission 'tpu.nodes.create' denied", method="POST", times=None)
    with pytest.raises(tpukit.PermissionDeniedError):
        small().zones(A, B).create()
    assert len(creates(sim)) == 1


def test_zones_that_agree_give_their_class_and_each_operation(sim):
    sim.fail_late(3, UNHEARD_OF, times=None)
    with pytest.raises(tpukit.InvalidSpecError) as caught:
        small().zones(A, B).create()
    operations = [call.reply["name"] for call in creates(sim)]
    assert [cause.operation for _, cause in caught.value.attempts] == operations
    assert all(name in str(caught.value) for name in operations)


def test_zones_that_differ_give_the_class_of_a_cause_that_may_pass(sim):
    sim.fail_late(3, UNHEARD_OF, zone=A)
    sim.fail_late(13, "an internal error has occurred", zone=B, times=None)
    with pytest.raises(tpukit.CloudError) as caught:
        small().zones(A, B).create()
    causes = [type(cause) for _, cause in caught.value.attempts]
    assert causes == [tpukit.InvalidSpecError, tpukit.CloudError]


def test_a_spot_vm_that_is_preempted_as_it_starts_is_tried_again(sim):
    sim.fail_late(9, "Instance failed to start due to preemption.", zone=A)
    with small().via("compute").spot() as tpu:
        assert tpu.zone == A


def test_a_delete_from_elsewhere_is_not_undone_in_the_next_zone(sim):
    sim.delay(create=60)
    after(sim, 10, lambda: api(sim, "DELETE", "nodes/train"))
    with pytest.raises(tpukit.NotFoundError, match="deleted before it was ready"):
        small().zones(A, B, C).name("train").create()
    assert len(creates(sim)) == 1
