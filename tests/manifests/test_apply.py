"""Plans, and what applying and deleting them does."""

import pandas as pd
import pytest
from typer.testing import CliRunner

import tpukit
from tests.manifests.samples import (
    CONSUMING,
    NODE,
    POOL,
    RESERVATION,
    TPU,
    VM,
    ZONE,
    annotated,
    edited,
    joined,
)
from tests.scenes import after, colleague, foreign_node, press_ctrl_c
from tpukit import ConflictError, ManifestError, manifests
from tpukit._cli import app

# The consumer comes first, so that only the dependency can put them in order.
STACK = joined(VM + CONSUMING, RESERVATION, POOL, TPU)
SSD, HELD = "{interface: NVME}", "{diskSizeGb: 375}"
GPU = """\
  guestAccelerator: [{type: nvidia-l4, count: 1}]
  scheduling: {onHostMaintenance: TERMINATE}
"""


@pytest.fixture(autouse=True)
def cluster(sim):
    sim.add_cluster("train", ZONE)


def writes(cloud, method=None):
    calls = [call for call in cloud.calls if call.method != "GET"]
    return [call for call in calls if method in (None, call.method)]


def actions(steps):
    return {step.name: step.action for step in steps}


def test_a_plan_is_a_diff_and_a_frame_and_changes_nothing(sim):
    plan = manifests.plan(STACK)
    assert f"+ create ComputeReservation held ({sim.project}, {ZONE})" in repr(plan)
    assert repr(plan).endswith("Plan: 4 create.")
    frame = plan.to_frame()
    assert list(frame.columns) == ["action", "kind", "name", "project", "zone", "changes", "notes"]
    assert set(frame["action"]) == {"create"}
    assert not plan.empty
    assert not writes(sim)


def test_apply_goes_in_dependency_order_and_delete_in_reverse(sim):
    order = [each.name for each in manifests.apply(STACK)]
    assert order.index("held") < order.index("driver")
    assert tpukit.attach("held", kind="reservation").in_use_count == 1
    assert [step.name for step in manifests.delete(STACK)] == order[::-1]
    assert [call.path.rpartition("/")[2] for call in writes(sim, "DELETE")] == order[::-1]
    assert not sim.resources() + sim.nodes()
    assert set(actions(manifests.delete(STACK)).values()) == {"absent"}


def test_depends_on_orders_documents_and_a_circle_is_refused():
    def needing(text, what):
        annotation = f"  annotations: {{config.kubernetes.io/depends-on: group/{what}}}\n"
        return edited(text, "metadata:\n", f"metadata:\n{annotation}")

    tpu = needing(TPU, "namespaces/lab/ContainerNodePool/workers")
    assert list(actions(manifests.plan([tpu, POOL]))) == ["workers", "chips"]
    with pytest.raises(ManifestError, match="depend on each other"):
        manifests.plan([tpu, needing(POOL, "TPUVirtualMachine/chips")])


def test_results_show_readiness_as_kubectl_would(sim):
    results = manifests.apply(edited(STACK, "  name: held\n", "  name: held\n  generation: 7\n"))
    sim.clock.advance(600)
    frame = results.to_frame().set_index("Name")
    assert set(zip(frame["Ready"], frame["Status"], strict=True)) == {("True", "UpToDate")}
    assert (frame[["Age", "Status Age"]] >= pd.Timedelta("599s")).all(axis=None)
    assert frame["observedGeneration"].to_dict() == {
        "held": 7,
        "workers": 1,
        "chips": 1,
        "driver": 1,
    }
    assert repr(results).split()[3:8] == ["Age", "Ready", "Status", "Status", "Age"]
    assert {each.conditions[0].type for each in results} == {"Ready"}


@pytest.mark.parametrize(
    ("first", "old", "new", "line"),
    [
        (RESERVATION, "count: 2", "count: 5", "spec.specificReservation.count: 2 -> 5"),
        (VM, "team: vision", "team: speech", "metadata.labels.team: 'vision' -> 'speech'"),
        (VM, "  labels:\n    team: vision\n", "", "metadata.labels.team: 'vision' -> None"),
        (VM, "spec:", "spec:\n  desiredStatus: TERMINATED", "'RUNNING' -> 'TERMINATED'"),
        (VM + "  desiredStatus: TERMINATED\n", "TERMINATED", "RUNNING", "spec.desiredStatus"),
        (VM + "  desiredStatus: TERMINATED\n", "standard-4", "standard-8", "spec.machineType"),
        (VM, "spec:", "spec:\n  metadata: [{key: token, value: hush}]", "token: differs"),
        (POOL, "nodeCount: 2", "nodeCount: 0", "spec.nodeCount: 2 -> 0"),
        (POOL, "nodeCount: 2", "autoscaling: {maxNodeCount: 4}", "maxNodeCount: None -> 4"),
        (POOL + "  autoscaling: {maxNodeCount: 4}\n", "autoscaling", "#", "enabled: True -> False"),
        (edited(POOL, "workers", "w\n  labels: {a: b}"), "a: b", "c: d", "labels.a: 'b' -> None"),
        (TPU, "spec:", "spec:\n  description: new\n  tags: [ssh]", "spec.description: '' -> 'new'"),
    ],
)
def test_a_change_happens_in_place_and_once(sim, first, old, new, line):
    manifests.apply(first)
    second = edited(first, old, new)
    assert line in repr(manifests.plan(second))
    [result] = manifests.apply(second)
    assert (result.action, result.conditions[0].status) == ("update", "True")
    before = len(writes(sim))
    assert [each.action for each in manifests.apply(second)] == ["unchanged"]
    assert len(writes(sim)) == before
    assert not writes(sim, "DELETE")


def test_a_machine_type_changes_only_where_stopping_is_allowed(sim):
    [created] = manifests.apply(VM)
    larger = edited(VM, "standard-4", "standard-8")
    with pytest.raises(ConflictError, match="allow-stopping-for-update"):
        manifests.apply(larger, replace=True)
    assert len(writes(sim)) == 1
    [result] = manifests.apply(
        manifests.load(annotated(larger, "allow-stopping-for-update", "true"))
    )
    assert (result.handle.machine_type, result.handle.state) == ("n2-standard-8", "RUNNING")
    assert result.handle.instance_id == created.handle.instance_id


@pytest.mark.parametrize(
    ("first", "old", "new", "field"),
    [
        (
            RESERVATION,
            "standard-4",
            "standard-8",
            "specificReservation.instanceProperties.machineType",
        ),
        (VM, "size: 20", "size: 30", "bootDisk.initializeParams.size"),
        (VM, "debian-cloud/debian-12", "cos-cloud/cos-stable", "bootDisk.initializeParams.sourceI"),
        (VM, "debian-12", "debian-11", "bootDisk.initializeParams.sourceImageRef"),
        (VM, "name: default", "name: other", "networkInterface"),
        (VM, "central1-a", "central1-b", "zone"),
        (VM + f"  scratchDisk: [{SSD}]\n", SSD, f"{SSD}, {SSD}", "scratchDisk"),
        (VM + GPU, "count: 1", "count: 0", "guestAccelerator"),
        (RESERVATION + f"      localSsds: [{HELD}, {HELD}]\n", f"{HELD}, ", "", "specific.*Ssds"),
        (TPU + "  dataDisks: [{sourceDisk: d, mode: READ_ONLY}]\n", "ONLY", "WRITE", "dataDisks"),
        (POOL, "standard-4", "standard-8", "nodeConfig.machineType"),
        (TPU, "v5p-8", "v5p-16", "acceleratorType"),
        (NODE, "2.10", "2.12", "tensorflowVersion"),
        (NODE, "10.2.0.0", "10.3.0.0", "cidrBlock"),
    ],
)
def test_an_immutable_field_is_refused_by_name_unless_replacing_is_allowed(
    sim, first, old, new, field
):
    [result] = manifests.apply(first)
    second, bystander = edited(first, old, new), edited(TPU, "chips", "bystander")
    with pytest.raises(ConflictError, match=rf"spec\.{field}.*cannot change in place"):
        manifests.apply([bystander, second], replace="bystander")
    assert len(writes(sim)) == 1
    assert actions(manifests.apply(second, replace=[result.name])) == {result.name: "replace"}
    assert len(writes(sim, "DELETE")) == len(sim.resources() + sim.nodes()) == 1
    assert manifests.plan(second).empty


def test_what_exists_is_acquired_once_and_left_alone_by_reap(sim):
    fields = {"acceleratorType": "v5p-8", "runtimeVersion": "v2-alpha-tpuv5", "labels": {"a": "b"}}
    foreign_node(sim, "chips", ZONE, networkConfig={"enableExternalIps": True}, **fields)
    assert actions(manifests.apply(TPU)) == {"chips": "acquire"}
    assert actions(manifests.plan(TPU)) == {"chips": "unchanged"}
    assert tpukit.reap(dry_run=False).empty
    assert len(writes(sim)) == 1
    assert "You did not create it" in repr(manifests.delete(TPU))
    assert not sim.nodes()


def test_a_colleagues_resource_is_never_replaced_and_is_deleted_only_by_force(sim):
    colleague(sim).manifests.apply(TPU)
    manifests.apply(POOL)
    assert "belongs to colleague" in repr(manifests.plan(TPU))
    with pytest.raises(ConflictError, match="belongs to colleague"):
        manifests.apply(edited(TPU, "v5p-8", "v5p-16"), replace=True)
    with pytest.raises(ConflictError, match="Nothing was changed"):
        manifests.delete([TPU, POOL])
    assert actions(manifests.plan(edited(TPU, "central1-a", "east5-a"))) == {"chips": "create"}
    assert not writes(sim, "DELETE")
    manifests.delete(TPU, force=True)
    assert not sim.nodes()


def test_what_is_to_be_abandoned_is_neither_deleted_nor_replaced(sim):
    kept = annotated(TPU, "deletion-policy", "abandon")
    manifests.apply([kept, POOL])
    with pytest.raises(ConflictError, match="abandon"):
        manifests.apply(edited(kept, "v5p-8", "v5p-16"), replace=True)
    done = manifests.delete(manifests.load([kept, POOL]))
    assert actions(done) == {"chips": "abandon", "workers": "delete"}
    assert (len(sim.nodes()), sim.resources()) == (1, [])


def test_deletion_protection_stops_a_delete_before_anything_goes(sim):
    protected = [VM + "  deletionProtection: true\n", TPU]
    manifests.apply(protected)
    with pytest.raises(ConflictError, match="deletion protection"):
        manifests.delete(protected)
    assert not writes(sim, "DELETE")


@pytest.mark.parametrize("seconds", [30, 90, 150, 210])
def test_an_interrupted_apply_can_be_run_again(sim, seconds):
    sim.delay(create=60)
    after(sim, seconds, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        manifests.apply(STACK)
    assert "Apply again" in interrupt.value.__notes__[-1]
    assert {each.conditions[0].status for each in manifests.apply(STACK)} == {"True"}
    assert len(sim.resources() + sim.nodes()) == 4
    assert manifests.plan(STACK).empty


def test_apply_waits_for_what_a_killed_one_left_half_made(sim):
    sim.delay(create=300)
    for spec in manifests.load([TPU, POOL, VM]):
        spec.create(wait=False)
    results = manifests.apply([TPU, POOL, VM])
    assert [each.handle.state for each in results] == ["READY", "RUNNING", "RUNNING"]
    assert len(writes(sim)) == 3


def test_a_preempted_tpu_is_created_again_unless_it_is_to_be_abandoned(sim):
    manifests.apply(NODE)
    sim.preempt("legacy")
    assert "PREEMPTED, and is deleted" in repr(manifests.plan(NODE))
    with pytest.raises(ConflictError, match="abandon"):
        manifests.apply(annotated(NODE, "deletion-policy", "abandon"))
    assert not writes(sim, "DELETE")
    assert [(each.action, each.handle.state) for each in manifests.apply(NODE)] == [
        ("create", "READY")
    ]


def test_a_namesake_in_a_with_block_is_not_taken_for_one_that_has_moved(sim):
    with manifests.load(VM)[0]:
        elsewhere = edited(VM, "central1-a", "central1-b")
        assert actions(manifests.apply(elsewhere, replace=True)) == {"driver": "create"}
        assert not writes(sim, "DELETE")


def test_a_pool_with_a_name_prefix_is_found_again():
    prefixed = POOL + "  namePrefix: cpu-\n"
    [result] = manifests.apply(prefixed)
    assert result.name.startswith("cpu-")
    assert actions(manifests.plan(prefixed)) == {result.name: "unchanged"}


def test_specs_built_by_hand_are_applied_too(sim):
    sim.add_cluster("wide", "us-east5")
    specs = [tpukit.node_pool("wide").tpu("v6e-16").name("slice"), tpukit.tpu("v6e-4").name("one")]
    manifests.apply(specs)
    assert actions(manifests.plan(specs)) == {"slice": "unchanged", "one": "unchanged"}


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ([TPU, TPU], {}, "described twice: <text>:1 and <text>:1"),
        (tpukit.tpu("v6e-4"), {}, "has no name"),
        (TPU, {"replace": "chip"}, "no manifest here"),
        (TPU, {"replace": None}, "replace takes names"),
        ([TPU, edited(POOL, "train", "missing")], {}, "no GKE cluster missing"),
    ],
)
def test_what_cannot_be_applied_whole_is_not_begun(sim, source, options, words):
    with pytest.raises(tpukit.TpukitError, match=words):
        manifests.apply(source, **options)
    assert not writes(sim)


def test_a_plan_shows_the_users_text_as_text():
    manifests.apply(TPU)
    html = manifests.plan(TPU + "  description: <b>x</b>\n")._repr_html_()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


def test_the_command_line_plans_applies_and_takes_down(sim, tmp_path):
    def run(*words, **options):
        return CliRunner().invoke(app, list(map(str, words)), **options)

    (path := tmp_path / "infra.yaml").write_text(STACK)
    assert "Plan: 4 create." in run("plan", "-f", path).stdout
    assert run("apply", "-f", tmp_path).stdout.count("UpToDate") == 4
    larger = edited(TPU, "v5p-8", "v5p-16")
    assert run("plan", "-f", "-", input=larger).exit_code == 1
    assert "replace" in run("apply", "-f", "-", "--replace", "chips", input=larger).stdout
    assert "Plan: 4 delete." in run("down", "-f", path, "--yes").stdout
    assert not sim.resources() + sim.nodes()
