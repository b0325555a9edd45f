"""VMs without TPUs."""

import logging
import pickle
import traceback

import pytest

import tpukit
from tests.compute.scenes import RAW_KEY, changes, gce, vm
from tests.emulator.gce import metadata, properties
from tests.scenes import A, B, eventually
from tpukit import ConflictError, InvalidSpecError, TpukitWarning


def encrypted():
    return vm().fields(disks=[{"source": "data", "diskEncryptionKey": {"rawKey": RAW_KEY}}])


def test_the_short_verbs_reach_google(sim):
    spec = (
        vm("n1-standard-8")
        .disk("data", read_only=True)
        .local_ssds(2)
        .image("ubuntu-os-cloud/ubuntu-2404-lts-amd64")
        .boot_disk(100, "pd-ssd")
        .network("lab", "lab-east", external_ips=False)
        .spot()
        .accelerators("nvidia-tesla-t4", 2)
        .service_account("loader@example.org")
        .startup_script("echo hi")
        .tags("data")
    )
    with spec as instance:
        made = instance.fields
        assert (instance.state, instance.machine_type) == ("RUNNING", "n1-standard-8")
        assert (instance.external_ip, instance.tags) == (None, ["data"])
        assert instance.metadata["startup-script"] == "echo hi"
        assert instance.self_link.endswith(f"/zones/{A}/instances/{instance.name}")
        assert tpukit.fleet().empty
        assert list(tpukit.fleet("instance").tier) == ["spot"]
    assert [disk["type"] for disk in made["disks"]] == ["PERSISTENT"] * 2 + ["SCRATCH"] * 2
    assert (made["disks"][0]["diskSizeGb"], made["disks"][1]["mode"]) == ("100", "READ_ONLY")
    assert made["networkInterfaces"][0]["subnetwork"].endswith("us-east5/subnetworks/lab-east")
    assert made["guestAccelerators"][0]["acceleratorCount"] == 2
    assert made["serviceAccounts"][0]["scopes"][0].endswith("/cloud-platform")
    image = changes(sim, "/instances")[0].body["disks"][0]["initializeParams"]["sourceImage"]
    assert image == "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64"
    assert sim.resources() == []


def test_a_spec_is_a_value_whatever_the_order_of_its_verbs():
    one = vm().local_ssds().disk("d").image("a/b").metadata(x="1").metadata(a="2").spot()
    other = vm().metadata(a="2", x="1").image("a/b").disk("d").local_ssds()
    other = other.fields(scheduling={"provisioning_model": "SPOT"})
    assert len({one, other, pickle.loads(pickle.dumps(one))}) == 1
    assert vm().spot().fields(scheduling={"provisioningModel": None}) == vm()


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: tpukit.instance("big"), "not a machine type"),
        (lambda: tpukit.instance("ct6e-standard-4t"), "has TPUs"),
        (lambda: tpukit.instance("v6e-8"), "has TPUs"),
        (lambda: vm().fields(canIpForwrd=True), "Did you mean 'canIpForward'"),
        (lambda: vm().fields(canIpForward="yes"), "True or False"),
        (lambda: vm().fields(disks=[{"mode": "RW"}]), r"disks\[0\].mode must be one of"),
        (lambda: vm().fields(disks={"boot": True}), "must be a list"),
        (lambda: vm().fields(labels={"a": "b"}), r"with labels\(\)"),
        (lambda: vm().boot_disk(1), "from 10"),
        (lambda: vm().reserved(3), "handle or name"),
        (lambda: vm().spot().reserved("r").create(), "cannot consume"),
        (lambda: vm().spot().fields(scheduling={"automaticRestart": True}).create(), "cannot have"),
        (lambda: tpukit.instance("e2-small").create(), "needs a zone"),
    ],
)
def test_bad_input_is_refused_with_nothing_sent(sim, build, words):
    with pytest.raises(InvalidSpecError, match=words):
        build()
    assert changes(sim) == []


def test_it_stops_changes_its_machine_type_and_starts(sim):
    sim.delay(update=20)
    instance = vm().local_ssds().create()
    with pytest.raises(ConflictError, match=r"stop\(\) first"):
        instance.update(machine_type="n2-standard-8", labels={"a": "b"})
    assert "a" not in instance.refresh().labels
    assert instance.stop().state == "TERMINATED"
    assert tpukit.reap().empty
    instance.update(machine_type="n2-standard-8").start()
    assert (instance.state, instance.machine_type) == ("RUNNING", "n2-standard-8")


def test_labels_and_metadata_keep_what_another_writer_added_and_outlast_a_stale_fingerprint(sim):
    instance = vm().labels(old="1").metadata(old="1").create()
    sim.session().attach(instance.name, kind="instance").update(
        labels={"theirs": "2"}, metadata={"theirs": "2"}
    )
    sim.fail(412, "Supplied fingerprint does not match", path="/set(Labels|Metadata)$", times=2)
    instance.update(labels={"old": None, "new": "3"}, metadata={"old": None, "new": "3"})
    for values in (instance.labels, instance.metadata):
        assert [values.get(key) for key in ("old", "theirs", "new")] == [None, "2", "3"]
    assert all(call.body["labelFingerprint"] for call in changes(sim, "/setLabels"))
    assert all(call.body["fingerprint"] for call in changes(sim, "/setMetadata"))


def test_the_same_cell_attaches_applies_what_can_change_and_names_what_cannot(sim):
    spec = vm().name("data").image("a/b").disk("d").service_account("a@example.org").ttl("1h")
    first = spec.create()
    again = spec.labels(a="b").metadata(c="d").tags("e").create()
    assert (again.instance_id, again.expires_at) == (first.instance_id, first.expires_at)
    assert (again.labels["a"], again.metadata["c"], again.tags) == ("b", "d", ["e"])
    with pytest.raises(ConflictError, match=r"canIpForward is .*, not True"):
        spec.fields(canIpForward=True).create()
    with pytest.raises(ConflictError, match=r"boot disk has \d+ GB, not 500"):
        spec.boot_disk(500).create()
    with pytest.raises(ConflictError, match=r"machineType.*stop it first"):
        spec.fields(machineType="n2-standard-4").create()


def test_deletion_protection_is_refused_with_a_block_or_a_ttl_and_otherwise_respected(sim):
    spec = vm().deletion_protection()
    with pytest.raises(InvalidSpecError, match="Deletion protection"), spec:
        pass
    with pytest.raises(InvalidSpecError, match="Deletion protection"):
        spec.ttl("1h").create()
    assert changes(sim) == []
    instance = spec.create()
    with pytest.raises(InvalidSpecError, match="Deletion protection"), instance:
        pass
    with pytest.raises(ConflictError, match="deletion protection"):
        instance.delete(force=True)
    assert instance.protection is None
    instance.update(deletion_protection=False).delete()
    with vm() as scoped, pytest.raises(InvalidSpecError, match="Deletion protection"):
        scoped.update(deletion_protection=True)
    assert sim.resources() == []


def test_a_stop_does_not_lengthen_googles_deadline(sim):
    instance = vm().ttl("1h").create()
    sim.clock.advance(1800)
    with pytest.warns(TpukitWarning, match="nothing enforces its ttl"):
        assert instance.stop().protection is None
    assert instance.extend("10m").start().protection == "google"
    sim.clock.advance(2300)
    assert sim.resources()
    sim.clock.advance(200)
    assert sim.resources() == []


def test_where_google_has_no_deadline_it_says_that_only_reap_enforces_the_ttl(sim):
    with pytest.warns(TpukitWarning, match="Only reap"):
        instance = vm().fields(scheduling={"preemptible": True}).ttl("1h").create()
    assert instance.protection is None
    sim.clock.advance(3700)
    assert list(tpukit.reap(dry_run=False).name) == [instance.name]
    assert sim.resources() == []


def test_an_encryption_key_is_sent_and_never_shown_logged_or_stored(sim, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "google")
    instance = encrypted().create().stop().start()
    for verb in ("/instances", "/startWithEncryptionKey"):
        assert RAW_KEY in str(changes(sim, verb)[0].body)
    sim.fail(400, f"Invalid value for field 'rawKey': '{RAW_KEY}'", method="POST")
    errors = []
    for fail in (encrypted().create, lambda: vm().fields(instanceEncryptionKey=RAW_KEY)):
        with pytest.raises(InvalidSpecError) as caught:
            fail()
        errors += [caught.value, str(caught.value), caught.value.__cause__]
    records = [vars(record) for record in caplog.records if record.name != "aiohttp.access"]
    shown = [encrypted(), encrypted().requests(), encrypted()._repr_html_(), instance.fields]
    assert RAW_KEY not in repr([shown, errors, records])
    stored = [path.read_bytes() for path in (sim.folder / "tpukit").rglob("*") if path.is_file()]
    assert stored
    assert not any(RAW_KEY.encode() in content for content in stored)


def test_a_beta_field_goes_through_the_beta_api(sim):
    vm().fields(scheduling={"maintenanceInterval": "PERIODIC"}).create()
    (call,) = changes(sim, "/instances")
    assert call.path.startswith("/compute/beta/")
    assert call.body["scheduling"] == {"maintenanceInterval": "PERIODIC"}


def test_it_can_be_created_stopped(sim):
    assert vm().fields(status="TERMINATED").create().state == "TERMINATED"


def test_a_stockout_fails_over(sim):
    sim.stockout(A)
    assert vm().zones(A, B).create().zone == B


def test_check_finds_a_missing_network(sim):
    assert vm().ttl("1h").check().ok
    assert [f.check for f in vm().network("absent").check() if f.status == "failed"] == ["network"]


def test_a_template_keeps_its_metadata_and_the_key_is_let_in_on_first_use(cloud):
    machine = properties("n2-standard-4", metadata=metadata({"from": "template"}))
    gce(cloud, "POST", "global/instanceTemplates", {"name": "t", "properties": machine})
    with vm().fields(sourceInstanceTemplate="t", machineType=None) as instance:
        assert instance.run("echo hi", stream=False)[0].stdout == "hi\n"
        assert (instance.machine_type, instance.metadata["from"]) == ("n2-standard-4", "template")


def test_files_outlast_a_stop_and_commands_run_again_after_a_start(cloud):
    with vm().startup_script("echo boot >> boots") as instance:
        boots = cloud.host_folder(instance.name) / "boots"
        eventually(boots.exists)
        instance.run("echo kept > file")
        with pytest.raises(ConflictError, match="TERMINATED"):
            instance.stop().run("true")
        assert instance.start().run("cat file", stream=False)[0].stdout == "kept\n"


def test_a_spot_vm_that_google_deletes_counts_as_preempted_and_one_that_we_delete_does_not(sim):
    taken, deleted = (vm().spot().ttl("1h").create() for _ in range(2))
    sim.preempt(taken.name)
    sim.session().attach(deleted.name, kind="instance").delete()
    assert (taken.refresh().state, deleted.refresh().state) == ("PREEMPTED", "DELETED")


def test_the_same_cell_cannot_protect_what_a_ttl_or_a_block_is_to_delete(sim):
    timed = vm().name("timed").ttl("1h").create()
    with vm().name("scoped") as scoped:
        for instance in (timed, scoped):
            with pytest.raises(ConflictError, match="deletionProtection"):
                vm().name(instance.name).deletion_protection().create()
            assert not instance.refresh().deletion_protection


def test_a_block_goes_by_the_protection_that_the_instance_has_now(sim):
    protected = vm().deletion_protection(False).create().update(deletion_protection=True)
    with pytest.raises(InvalidSpecError, match="Deletion protection"), protected:
        pass
    with vm().deletion_protection().create().update(deletion_protection=False) as freed:
        pass
    assert (protected.refresh().state, freed.state) == ("RUNNING", "DELETED")


def test_a_ttl_is_refused_beside_another_deadline_that_deletes(sim):
    own = {"maxRunDuration": {"seconds": 864000}, "instanceTerminationAction": "DELETE"}
    with pytest.raises(InvalidSpecError, match="Give a deadline once"):
        vm().fields(scheduling=own).ttl("1h").create()
    assert changes(sim) == []


def test_disks_made_with_it_go_with_it_unless_told_otherwise_and_attached_ones_stay(sim):
    new = {"initializeParams": {"diskSizeGb": 50}}
    disks = [{"boot": True, **new}, new, {"autoDelete": False, **new}, {"source": "data"}]
    made = vm().fields(disks=disks).create().fields["disks"]
    assert [disk["autoDelete"] for disk in made] == [True, True, False, False]


@pytest.mark.parametrize(
    ("spec", "policy"),
    [
        (vm(), None),
        (vm("g2-standard-4"), "TERMINATE"),
        (vm().fields(confidentialInstanceConfig={"enableConfidentialCompute": True}), "TERMINATE"),
    ],
)
def test_what_cannot_migrate_is_told_to_terminate_for_maintenance(sim, spec, policy):
    assert spec.requests()[0]["body"].get("scheduling", {}).get("onHostMaintenance") == policy


def test_an_arm_machine_gets_an_arm_image_and_an_own_family_gets_its_path(sim):
    def image(spec):
        return spec.requests()[0]["body"]["disks"][0]["initializeParams"]["sourceImage"]

    assert image(vm("c4a-standard-4")).endswith("/family/debian-12-arm64")
    assert image(vm().image("family/ours")) == f"projects/{sim.project}/global/images/family/ours"


def test_a_gke_node_is_not_reaped_for_the_labels_that_it_has_from_its_pool(sim):
    (call,) = vm().name("node").requests()
    call["body"]["labels"] |= {"tpukit-expires": "1", "goog-gke-node": ""}
    gce(sim, "POST", f"zones/{A}/instances", call["body"])
    assert tpukit.reap(dry_run=False).empty
    assert len(sim.resources("instances")) == 1


def test_a_start_keeps_the_beta_field_when_it_moves_the_deadline(sim):
    instance = vm().fields(scheduling={"maintenanceInterval": "PERIODIC"}).ttl("1h").create()
    with pytest.warns(TpukitWarning, match="nothing enforces"):
        instance.stop()
    instance.start()
    (call,) = changes(sim, "/setScheduling")
    assert call.path.startswith("/compute/beta/")
    assert call.body["maintenanceInterval"] == "PERIODIC"


def test_each_key_goes_to_its_own_disk_at_a_start(sim):
    other = RAW_KEY.swapcase()
    disks = [
        {"boot": True, "diskEncryptionKey": {"rawKey": other}},
        {"source": "data", "diskEncryptionKey": {"rawKey": RAW_KEY}},
    ]
    vm().name("v").fields(disks=disks).disk("plain").local_ssds().create().stop().start()
    sent = changes(sim, "/startWithEncryptionKey")[0].body["disks"]
    keys = {d["source"].rpartition("/")[2]: d["diskEncryptionKey"]["rawKey"] for d in sent}
    assert keys == {"v": other, "data": RAW_KEY}


def test_a_key_that_a_failed_operation_quotes_is_masked(sim):
    sim.fail_late(3, f"Invalid key '{RAW_KEY}'", times=None)
    with pytest.raises(tpukit.TpukitError, match="Invalid key") as caught:
        encrypted().create()
    assert RAW_KEY not in "".join(traceback.format_exception(caught.value))


def test_the_same_cell_starts_a_stopped_vm_with_its_keys(sim):
    spec = encrypted().name("locked")
    spec.create().stop()
    assert spec.create().state == "RUNNING"
    assert [call for call in sim.calls if call.path.endswith("/startWithEncryptionKey")]
