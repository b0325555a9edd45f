"""Updates that are cut short, and those that leave something as it was."""

import re

import pytest

import tpukit
from tests.manifests.samples import POOL, TPU, VM, ZONE, annotated, edited
from tests.scenes import after, colleague, press_ctrl_c
from tpukit import manifests

LARGER = annotated(edited(VM, "standard-4", "standard-8"), "allow-stopping-for-update", "true")
SCALING = POOL + "  autoscaling: {maxNodeCount: 4}\n"


def driver():
    return tpukit.attach("driver", kind="instance")


def fail_after_the_stop(sim):
    manifests.apply(VM)
    sim.fail(400, path="setMachineType")
    with pytest.raises(tpukit.TpukitError):
        manifests.apply(LARGER)
    assert driver().state == "TERMINATED"


@pytest.mark.parametrize("seconds", [30, 90, 150, 210])
def test_a_vm_runs_again_wherever_its_update_was_interrupted(sim, seconds):
    [before] = manifests.apply(VM)
    sim.delay(update=60)
    after(sim, seconds, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        manifests.apply(LARGER)
    [result] = manifests.apply(LARGER)
    assert (result.handle.state, result.handle.machine_type) == ("RUNNING", "n2-standard-8")
    assert result.handle.fields["labels"] == before.handle.fields["labels"]
    assert manifests.plan(LARGER).empty


def test_going_back_to_the_old_manifest_starts_what_a_failed_update_stopped(sim):
    fail_after_the_stop(sim)
    assert "'TERMINATED' -> 'RUNNING'" in repr(manifests.plan(VM))
    assert manifests.apply(VM)[0].handle.state == "RUNNING"
    assert "tpukit-restart" not in driver().fields["labels"]


def test_a_vm_that_someone_has_stopped_since_stays_stopped(sim):
    fail_after_the_stop(sim)
    sim.clock.advance(60)
    driver().start().stop()
    assert manifests.apply(LARGER)[0].handle.state == "TERMINATED"


def test_a_colleagues_pool_keeps_its_autoscaling(sim):
    sim.add_cluster("train", ZONE)
    colleague(sim).manifests.apply(SCALING)
    [step] = manifests.plan(POOL)
    assert not step.changes
    assert "It keeps settings that the manifest does not have: autoscaling." in step.notes


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (VM + "  tags: [open]\n", VM, "keeps tags .*: open"),
        (VM + "  metadata: [{key: token, value: hush}]\n", VM, r"keeps metadata .*: token\.$"),
        (VM + "  attachedDisk: [{sourceDiskRef: {name: data}}]\n", VM, "keeps disks .*: data"),
        (edited(VM, "default", "default\n    accessConfig: [{}]"), VM, "keeps external IPs"),
        (VM + "  serviceAccount: {scopes: [compute-ro]}\n", VM, "scopes .*: compute.readonly"),
        (TPU + "  metadata: {note: x}\n", TPU, "keeps metadata .*: note"),
        (TPU, TPU + "  metadata: {ssh-keys: 'ada:ssh-ed25519 AAAA'}\n", "lacks some .* ssh-keys"),
        (POOL + "    labels: {a: b}\n", POOL, "keeps node labels .*: a"),
        (POOL, edited(POOL, "nodeCount: 2", "initialNodeCount: 5"), "set nodeCount"),
    ],
    ids=range(9),
)
def test_a_plan_says_what_stays_unlike_the_manifest(sim, first, second, words):
    sim.add_cluster("train", ZONE)
    manifests.apply(first)
    assert not manifests.plan(first)[0].notes
    [step] = manifests.plan(second)
    [note] = step.notes
    assert step.action == "unchanged"
    assert re.search(words, note)
