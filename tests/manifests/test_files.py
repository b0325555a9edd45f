"""Files as people save them."""

import json

import pytest
import yaml

from tests.manifests.samples import (
    NODE,
    POOL,
    RESERVATION,
    TPU,
    VM,
    annotated,
    edited,
    joined,
    listed,
)
from tpukit import ManifestError, manifests

DOCUMENTS = (RESERVATION, VM, POOL, TPU)
CLEAN = joined(*DOCUMENTS)
FROM_KUBECTL = """\
status:
  conditions: [{type: Ready, status: "True"}]
  observedGeneration: 3
metadata:
  uid: 5e1f
  generation: 3
  creationTimestamp: 2026-01-01T00:00:00Z
  managedFields: [{manager: kubectl}]
  annotations:
    kubectl.kubernetes.io/last-applied-configuration: '{"kind": "${anything}"}'
"""
SAVED = {
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 from PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "comments": "# ${owner}\n" + CLEAN.replace("spec:\n", "spec:  # why\n\t# aside\n\t\n"),
    "empty documents": joined("", "# none\n", *DOCUMENTS, "", "...\n"),
    "quoted numbers": CLEAN.replace("ount: 2", 'ount: "2"').replace(": true", ": 'True'"),
    "nulls": CLEAN.replace("spec:\n", "spec:\n  resourceID:\n"),
    "anchors": listed(
        edited(RESERVATION, "machineType: n2", "machineType: &type n2"),
        edited(VM, "machineType: n2-standard-4", "machineType: *type"),
        edited(POOL, "location: us-central1-a", "<<: &place {location: us-central1-a}"),
        edited(TPU, "location: us-central1-a", "<<: [*place, {acceleratorType: v2-8}]"),
    ),
    "a List": listed(*DOCUMENTS),
    "kubectl's output": listed(
        *(each.replace("metadata:\n", FROM_KUBECTL, 1) for each in DOCUMENTS)
    ),
    "a JSON List with tabs": json.dumps(yaml.safe_load(listed(*DOCUMENTS)), indent="\t"),
    "a JSON array": json.dumps(list(yaml.safe_load_all(CLEAN))),
}


def problems(source):
    with pytest.raises(ManifestError) as refusal:
        manifests.load(source)
    return str(refusal.value)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_loads_the_same_however_it_was_saved(tmp_path, form):
    content, path = SAVED[form], tmp_path / "saved.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    assert manifests.load(path) == manifests.load(content) == manifests.load(CLEAN)


def test_json_may_escape_an_emoji():
    manifest = yaml.safe_load(TPU + "  description: \N{ROCKET}\n")
    assert manifests.load(json.dumps(manifest)) == [
        manifests.load(TPU)[0].description("\N{ROCKET}")
    ]


def test_text_that_looks_like_a_number_or_a_flag_stays_as_written(sim):
    assert "tf-2.10." in manifests.load(NODE)[0].requests()[0]["body"]["runtimeVersion"]
    body = manifests.load(TPU + "  metadata: {a: 1.10, b: no, c: 010}\n")[0].requests()[0]["body"]
    assert body["metadata"].items() >= {"a": "1.10", "b": "no", "c": "010"}.items()


def test_all_of_a_files_errors_come_together_with_line_path_and_suggestion(tmp_path):
    path = tmp_path / "infra.yaml"
    faulty = joined(
        RESERVATION.replace("held", "held-${env}").replace(
            "    count: 2", "    count: 2\n    count: 3"
        ),
        "kind: [unclosed\n",
        POOL.replace("  nodeCount", "\tnodeCount").replace("machineType", "machinetype"),
        TPU.replace("v5p-8", "v5p-9").replace("  location: us-central1-a\n", ""),
    )
    path.write_text(faulty)
    heading, *lines = problems(path).splitlines()
    expected = [
        (4, "metadata.name: The placeholder ${env} is unfilled. Put in its value."),
        (10, "spec.specificReservation.count: Duplicate key, first on line 9. Keep one"),
        (15, "kind: This is not YAML or JSON"),
        (24, "spec.nodeCount: YAML cannot be indented with a tab. Use spaces."),
        (26, "spec.nodeConfig.machinetype: There is no such field. Did you mean 'machineType'?"),
        (32, "spec.location: This required field is missing. Add it."),
        (33, "spec.acceleratorType: 'v5p-9' is not a size that v5p comes in. Did you mean"),
    ]
    assert heading == "7 problems:"
    for line, (number, words) in zip(lines, expected, strict=True):
        assert line.startswith(f"{path}:{number}: {words}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (edited(VM, "ComputeInstance", "ComputeInstnace"), "Did you mean 'ComputeInstance'"),
        (edited(VM, "compute.cnrm", "computer.cnrm"), ":1: apiVersion: A ComputeInstance has"),
        (edited(VM, "spec:", "specs:"), ":7: specs: There is no such field. Did you mean 'spec'"),
        (edited(VM, "labels:", "lables:"), "metadata.lables"),
        (edited(VM, "vision", "Vision"), ":6: metadata.labels.team: 'Vision' is not a valid"),
        (edited(VM, "vision", "${team}"), "metadata.labels.team: The placeholder"),
        (edited(VM, "name: default", "name: '{{ net }}'"), "networkRef.name: The placeholder"),
        (edited(VM, "size: 20", "size: 020"), "whole number such as 2, not '020'"),
        (edited(VM, "  - networkRef", "    networkRef"), "takes a list"),
        (VM + "  desiredStatus: TERMINATE\n", "Did you mean 'TERMINATED'"),
        (VM + "  canIpForward: maybe\n", "true or false"),
        (VM + "  tags: *none\n", "no anchor"),
        (VM + "  tags: &self [*self]\n", "no anchor"),
        (
            annotated(VM, "deletion-polcy", "abandon"),
            "Did you mean 'cnrm.cloud.google.com/deletion-",
        ),
        (annotated(VM, "deletion-policy", "Abandon"), "Did you mean 'abandon'"),
        (annotated(VM, "project-id", "${project}"), "project-id: The placeholder"),
        (POOL + "  autoscaling: {minNodeCount: 3, maxNodeCount: 1}\n", ":5: spec: Autoscaling"),
        (POOL + "  namePrefix: a-\n  resourceID: b\n", "name or a name prefix"),
        (edited(VM, "Instance", "\uff29\uff4e\uff53tance"), "Did you mean 'ComputeInstance'"),
        (f"```yaml\n{VM}```\n", "Remove the Markdown fence"),
        (edited(VM, "kind: ", "kind:\xa0"), "no-break space"),
        (VM.encode("cp1252"), ":20: It is not UTF-8"),
        (VM + "# \x07\n", ":22: It holds a control character"),
    ],
)
def test_a_fault_is_named_where_it_is(text, words):
    assert words in problems(text)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("name: workers", "name: ${name}"),
        ("name: workers", "name: Workers"),
        ("metadata:", "metadata:\n  labels: {team: Vision}"),
        ("metadata:", "metadata:\n  annotations: {deletion-policy: abandon}"),
        ("container.cnrm", "containers.cnrm"),
    ],
)
def test_a_fault_outside_the_spec_does_not_hide_fields_that_disagree(old, new):
    text = edited(POOL, old, new) + "  autoscaling: {minNodeCount: 3, maxNodeCount: 1}\n"
    heading, _, last = problems(text).splitlines()
    assert heading == "2 problems:"
    assert "spec: Autoscaling needs" in last


def test_a_field_that_cannot_be_read_is_not_also_said_to_disagree():
    text = POOL + "  autoscaling: {minNodeCount: 3, maxNodeCount: many}\n"
    [line] = problems(text).splitlines()
    assert "maxNodeCount: This takes a whole number" in line


def test_loading_runs_no_code(tmp_path):
    mark = tmp_path / "ran"
    text = TPU + f"  description: !!python/object/apply:os.mkdir ['{mark}']\n"
    assert "is not supported" in problems(text)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 10_000_001 + "\n", "larger than the limit of 10 MB"),
        ("[" * 1_000_000, "deeper than the limit of 64"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "deeper"),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)),
            "aliases expand",
        ),
    ],
    ids=["size", "depth", "depth by aliases", "expansion"],
)
def test_a_file_past_a_limit_is_refused(text, limit):
    assert limit in problems(text)


def test_a_file_of_nothing_but_errors_gets_a_message_that_can_be_read():
    assert len(problems(joined(*[edited(TPU, "location", "locaton")] * 300)).splitlines()) == 102
    assert "Reading stopped" in problems(joined(*["a: [\n"] * 50))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "metadata:",
            "metadata:\n  annotations: {deletion-policy: abandon}",
            ":4: .* Did you mean",
        ),
        (
            "metadata:",
            "metadata:\n  labels: {cnrm.cloud.google.com/deletion-policy: abandon}",
            ":4: .* Move it to metadata.annotations",
        ),
        ("spec:", "items: []\nspec:", ":5: items: There is no such field"),
        ("count: 2", "count: 0", ":9: spec.specificReservation.count: .* from 1 to"),
    ],
)
def test_a_slip_that_could_pass_unseen_is_refused_at_its_line(old, new, words):
    with pytest.raises(ManifestError, match=words):
        manifests.load(edited(RESERVATION, old, new))


def test_a_kustomization_in_a_folder_is_not_taken_for_a_pulumi_program(tmp_path):
    (tmp_path / "kustomization.yaml").write_text("resources: [tpu.yaml]\n")
    (tmp_path / "tpu.yaml").write_text(TPU + "  networkConfig: {canIPForward: False}\n")
    with pytest.warns(UserWarning, match="kustomization.yaml:1: Skipped"):
        assert manifests.load(tmp_path) == manifests.load(TPU)
