"""What a manifest loads as."""

import base64

import pytest

import tpukit
from tests.manifests.samples import (
    NODE,
    POOL,
    PULUMI,
    RESERVATION,
    TPU,
    VM,
    annotated,
    edited,
    joined,
)
from tpukit import ManifestError, manifests

LEGACY = tpukit.tpu("v3-8").name("legacy").zones("us-central1-b").preemptible().tensorflow("2.10")
LEGACY = LEGACY.network(cidr_block="10.2.0.0/29")


def sent(source, index=0):
    return manifests.load(source)[index].requests()[-1]


def other(kind, name, **spec):
    return f"{{kind: {kind}, metadata: {{name: {name}}}, spec: {spec}}}\n"


def test_documents_load_as_the_specs_that_verbs_build():
    held, pool, tpu = manifests.load(joined(RESERVATION, POOL, TPU))
    zone = "us-central1-a"
    assert held == tpukit.reservation("n2-standard-4", 2).name("held").zones(zone).specific_only()
    by_hand = tpukit.node_pool("train").location(zone).name("workers").size(2)
    assert pool == by_hand.machine_type("e2-standard-4").fields(initial_node_count=None)
    by_hand = tpukit.tpu("v5p-8").name("chips").zones(zone).runtime("v2-alpha-tpuv5")
    assert tpu == by_hand.network(external_ips=False)


def test_a_loaded_spec_takes_more_verbs_and_works_in_a_block(sim):
    [spec] = manifests.load(VM)
    with spec.labels(run="one") as vm:
        assert vm.labels.items() >= {"team": "vision", "run": "one"}.items()
        assert vm.metadata["startup-script"].startswith('for f in ${FILES}; do\n\techo "${f:-é}"')
    assert not sim.resources()


def test_a_folder_loads_its_manifests_and_passes_over_other_files(tmp_path):
    (tmp_path / "a.yml").write_text(RESERVATION)
    (tmp_path / "b.YAML").write_text(TPU)
    (tmp_path / "values.yaml").write_text("replicas: 3\n")
    (tmp_path / "notes.txt").write_text("[")
    with pytest.warns(tpukit.TpukitWarning, match="values.yaml:1: Skipped"):
        assert manifests.load(tmp_path) == manifests.load(joined(RESERVATION, TPU))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("missing.yaml", "cannot be read"),
        ("~$draft.yaml", "cannot be read"),
        (3, "not int"),
        ({"kind": "TPUNode"}, "not dict"),
        ("replicas: 3\n", "no manifest"),
    ],
)
def test_what_is_no_manifest_is_refused(source, words):
    with pytest.raises(ManifestError, match=words):
        manifests.load(source)


def test_empty_text_is_not_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text(TPU)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(tpukit.TpukitWarning, match="it is empty"):
        assert manifests.load("") == []


def test_the_name_is_resource_id_or_else_the_documents(sim):
    renamed = edited(VM, "name: driver", "name: Any.Name") + "  resourceID: real\n"
    assert (sent(VM)["body"]["name"], sent(renamed)["body"]["name"]) == ("driver", "real")


def test_the_project_is_the_reference_then_the_annotation_then_the_sessions(sim):
    noted = annotated(TPU, "project-id", "noted")
    referring = noted + "  projectRef:\n    external: projects/referred\n"
    projects = [sent(each)["url"].split("/")[5] for each in (referring, noted, TPU)]
    assert projects == ["referred", "noted", sim.project]
    [spec] = sim.session("mine").manifests.load(TPU)
    assert "/projects/mine/" in spec.requests()[0]["url"]


def test_a_spec_that_names_a_project_goes_to_the_cloud_of_the_moment():
    [spec] = manifests.load(annotated(TPU, "project-id", "noted"))
    with tpukit.emulator.Emulator() as cloud:
        assert spec.requests()[0]["url"].startswith(f"{cloud.endpoint}/v2/projects/noted/")


@pytest.mark.filterwarnings("ignore:.*Skipped")
def test_a_name_resolves_among_the_documents_or_is_the_resources_own(sim):
    vm = VM + "  serviceAccount: {scopes: [storage-ro], serviceAccountRef: {name: robot}}\n"
    alone = sent(vm)["body"]
    assert alone["networkInterfaces"][0]["network"].endswith(
        f"{sim.project}/global/networks/default"
    )
    assert alone["serviceAccounts"] == [
        {
            "email": f"robot@{sim.project}.iam.gserviceaccount.com",
            "scopes": ["https://www.googleapis.com/auth/devstorage.read_only"],
        }
    ]
    network = other("ComputeNetwork", "default", resourceID="vpc", projectRef={"name": "host"})
    project = other("Project", "host", resourceID="host-123")
    account = other("IAMServiceAccount", "robot", resourceID="r2")
    together = sent([vm, network, project, account])["body"]
    assert together["networkInterfaces"][0]["network"] == "projects/host-123/global/networks/vpc"
    assert together["serviceAccounts"][0]["email"].startswith("r2@")


@pytest.mark.filterwarnings("ignore:.*Skipped")
def test_a_secret_comes_from_its_document_and_is_never_shown(sim):
    key = base64.b64encode(b"k" * 32).decode()
    reference = "diskEncryptionKeyRaw: {valueFrom: {secretKeyRef: {name: keys, key: disk}}}"
    vm = edited(VM, "  bootDisk:\n", f"  bootDisk:\n    {reference}\n")
    with pytest.raises(ManifestError, match="Key 'disk' of Secret 'keys' is missing"):
        manifests.load(vm)
    data = base64.b64encode(key.encode()).decode()
    both = joined(vm, f"{{kind: Secret, metadata: {{name: keys}}, data: {{disk: '{data}'}}}}")
    [spec], [result] = manifests.load(both), manifests.apply(both)
    [insert] = [call for call in sim.calls if call.method == "POST"]
    assert insert.body["disks"][0]["diskEncryptionKey"] == {"rawKey": key}
    shown = [spec, result, manifests.plan(both), spec.to_manifest(), result.handle.to_manifest()]
    assert key not in repr(shown)


def test_other_kinds_are_skipped_with_a_notice():
    with pytest.warns(tpukit.TpukitWarning, match="Skipped ComputeInstanceTemplate base"):
        assert len(manifests.load(joined(other("ComputeInstanceTemplate", "base"), TPU))) == 1


def test_labels_of_kubernetes_and_of_reservations_are_not_sent_and_the_plan_says_so(sim):
    labels = "metadata:\n  labels: {app.kubernetes.io/name: x, team: a}\n"
    plan = manifests.plan([edited(each, "metadata:\n", labels) for each in (TPU, RESERVATION)])
    assert "app.kubernetes.io/name" in plan[0].notes[0]
    assert "no labels" in plan[1].notes[1]


def test_a_tpu_node_becomes_a_tpu_vm_and_the_plan_says_how(sim):
    assert manifests.load(NODE) == [LEGACY]
    assert "TensorFlow 2.10 becomes runtime tpu-vm-tf-2.10.1" in repr(manifests.plan(NODE))
    assert "retired" in manifests.plan(NODE)[0].notes[0]


@pytest.mark.parametrize(
    ("version", "type", "nearest"),
    [
        ("1.15", "v3-8", "is 2.4.0"),
        ("2.12.7", "v3-8", "is 2.12.1"),
        ("2.99", "v3-8", "is 2.18.0"),
        ("2.12", "v5p-8", "is 2.15.0"),
        ("nightly", "v3-8", "newest, 2.18.0"),
    ],
)
def test_a_tensorflow_version_without_a_runtime_names_the_nearest(version, type, nearest):
    with pytest.raises(ManifestError, match=f":8: spec.tensorflowVersion: .*{nearest}"):
        manifests.load(NODE.replace("2.10", version).replace("v3-8", type))


def test_a_pulumi_node_loads_with_its_variables_and_configuration():
    with pytest.warns(tpukit.TpukitWarning, match="Skipped google-native:storage/v1:Bucket data"):
        assert manifests.load(PULUMI) == [LEGACY]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("cidrBlock", "cidrBlok", r":18: resources.legacy.properties.cidrBlok: .*'cidrBlock'"),
        ("${shape}", "${data.url}", r"acceleratorType: The placeholder \$\{data.url\}"),
        ("v3-${size}", "${shape}", "placeholder"),
        ("${shape}", "{fn::readFile: type.txt}", "takes one value"),
        ("    properties:", "    options: {provider: x}\n    properties:", "options.provider"),
    ],
)
def test_what_a_pulumi_program_would_have_to_evaluate_is_refused(old, new, words):
    with pytest.raises(ManifestError, match=words):
        manifests.load(edited(PULUMI, old, new))


def test_a_pulumi_node_that_is_retained_is_abandoned(sim):
    kept = PULUMI + "    options:\n      retainOnDelete: true\n"
    manifests.apply(kept)
    assert [step.action for step in manifests.delete(kept)] == ["abandon"]
    assert len(sim.nodes()) == 1


def test_fields_of_gkes_beta_api_become_their_successors(sim):
    beta = """\
    sandboxConfig: {sandboxType: gvisor}
    workloadMetadataConfig: {nodeMetadata: GKE_METADATA_SERVER}
    ephemeralStorageConfig: {localSsdCount: 2}
"""
    config = sent(POOL + beta)["body"]["nodePool"]["config"]
    assert config["sandboxConfig"] == {"type": "GVISOR"}
    assert config["workloadMetadataConfig"] == {"mode": "GKE_METADATA"}
    assert config["ephemeralStorageLocalSsdConfig"] == {"localSsdCount": 2}
    with pytest.raises(ManifestError, match="Another field sets this"):
        manifests.load(POOL + beta.replace("{nodeMetadata", "{mode: GCE_METADATA, nodeMetadata"))
