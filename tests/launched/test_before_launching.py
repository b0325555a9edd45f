"""What `launch` refuses with nothing created, and what can be read with only a bucket."""

import io
import json
import shutil
import tarfile
from dataclasses import replace

import pytest

import tpukit
from tests.hosts.wheels import write_files
from tests.scenes import colleague, everything, small
from tpukit._cloud import storage
from tpukit._core.software_checks import require_usable
from tpukit._core.spec import description_of
from tpukit._model.buckets import StoragePath
from tpukit._model.masking import Mask
from tpukit._model.software import FROZEN_FILES, Software, Workdir
from tpukit._runs.freezing import frozen_at
from tpukit._runs.launched import archive, driver_spec

ACCOUNT = "trainer@emulated-project.iam.gserviceaccount.com"
# As version 1 was first written, with a field from a later release.
RECORD = """{"version": 1, "id": "1f2e", "name": "old", "project": "emulated-project",
"owner": "ada@example.org", "command": "python train.py", "type": "v6e-4 spot", "launched": 3600,
"deadline": 90000, "seen": 10800, "zones": ["us-east5-a"], "driver_zone": "us-east5-a",
"driver_per_hour": 0.023, "is_launched": true, "holder": "9a", "starts": 1, "preemptions": 0,
"failures": 0, "outcome": "failed", "reason": "It failed.", "exit_code": 3, "ended": 10800,
"later": 1, "attempts": [{"number": 1, "tpu": "77", "zone": "us-east5-a", "type": "v6e-4 spot",
"started": 7300, "billed_from": 7200, "per_hour": 5.0, "logs": "gs://lab/ada/old/a", "outputs":
"gs://lab/ada/old/a", "ended": 10800, "outcome": "failed", "exit_code": 3}]}"""


@pytest.fixture
def lab(sim):
    sim.add_bucket("lab", "us-east5")
    return sim


def spec():
    return small().ttl("1h").bucket("lab/ada")


def put(cloud, files):
    for path, text in files.items():
        storage.write(cloud.session()._backend.connection, StoragePath("lab", path), text.encode())


def test_a_run_that_cannot_work_is_refused_with_the_reason(lab, tmp_path):
    for wrong, command, reason in [
        (small().ttl("1h"), "true", "needs a bucket"),
        (small().bucket("lab"), "true", "needs a ttl"),
        (spec().ttl("120d"), "true", "ttl is at most"),
        (spec().outputs("out", to=tmp_path), "true", "this machine"),
        (spec().name("a" * 57), "true", "at most 56"),
        (spec().zones("europe-west4-a"), "true", "egress"),
        (spec().modules(tmp_path), print, "A command is text"),
        (tpukit.instance("e2-small"), "true", "takes a TPU spec"),
    ]:
        with pytest.raises(tpukit.InvalidSpecError, match=reason):
            tpukit.launch(wrong, command)
    lab.add_bucket("lab", "us-east5", your_role="roles/storage.objectViewer")
    with pytest.raises(tpukit.PermissionDeniedError, match="gs://lab/ada"):
        tpukit.launch(spec(), "true")
    assert lab.history() == []


def test_a_run_does_not_take_over_a_tpu_of_its_name(lab):
    small().name("mine").create()
    with pytest.raises(tpukit.ConflictError, match="tpukit down mine"):
        tpukit.launch(spec(), "true", name="mine")
    assert len(everything(lab)) == 1


def test_missing_roles_are_named_with_the_commands_that_grant_them(lab):
    member = f"serviceAccount:{ACCOUNT}"
    lab.iam_policy({"roles/tpu.admin": [member]})
    to_project = f"projects add-iam-policy-binding {lab.project} --member={member} --role=roles/"

    def refusal():
        with pytest.raises(tpukit.PermissionDeniedError) as raised:
            tpukit.launch(spec().service_account(ACCOUNT), "true")
        return str(raised.value)

    text = refusal()
    assert f"gcloud {to_project}compute.instanceAdmin.v1" in text
    assert f"gs://lab --member={member} --role=roles/storage.objectUser" in text
    assert f"{ACCOUNT} --member={member} --role=roles/iam.serviceAccountUser" in text
    assert "tpu.admin" not in text
    lab.add_bucket("lab", "us-east5", roles={"roles/storage.objectAdmin": [member]})
    assert "gs://lab" not in refusal()
    assert lab.history() == []


def test_a_stored_run_is_read_from_its_bucket_alone(lab, tmp_path):
    logs, newer = "ada/old/a/logs/attempt-1.5c/worker-0", json.dumps({"version": 2})
    files = {f"{logs}.000000.log": "one\ntw", f"{logs}.000001.log": "o\n"}
    files |= {"ada/old/a/worker-0/loss": "0.5", "ada/old/a/worker-0/../../../escaped": "!"}
    put(lab, files | {"ada/.tpukit/runs/old.json": RECORD, "ada/.tpukit/runs/new.json": newer})
    with pytest.raises(tpukit.NotFoundError, match="bucket=URL"):
        tpukit.attach("old", kind="run")
    with pytest.warns(tpukit.TpukitWarning, match="newer tpukit"):
        (row,) = tpukit.runs(bucket="lab/ada").itertuples()
    assert (row.name, row.status, row.tpu_cost, row.driver_cost) == ("old", "failed", 5.0, 0.046)

    run = tpukit.attach("old", kind="run")
    assert run.logs(lines=1).splitlines()[1:] == [
        "[0] two",
        "tpukit: Run 'old' has failed. It failed.",
    ]
    with pytest.raises(tpukit.RemoteError) as raised:
        run.wait()
    assert raised.value.exit_code == 3
    with pytest.warns(tpukit.TpukitWarning, match="escaped is left out"):
        folder = run.download(tmp_path / "here")
    got = {str(e.relative_to(folder)): e.read_text() for e in tmp_path.rglob("*") if e.is_file()}
    assert got.pop(".tpukit-run")
    assert got == {"attempt-1/worker-0.log": "one\ntwo\n", "attempt-1/worker-0/loss": "0.5"}
    with pytest.raises(tpukit.ConflictError, match="belongs to ada@"):
        colleague(lab).attach("old", kind="run").cancel()


def test_a_download_repeats_into_its_folder_and_spares_another_runs(lab, tmp_path):
    def download(record, loss):
        put(lab, {"ada/.tpukit/runs/old.json": record, "ada/old/a/worker-0/loss": loss})
        tpukit.runs(bucket="lab/ada")
        return tpukit.attach("old", kind="run").download(tmp_path)

    loss, later = tmp_path / "attempt-1/worker-0/loss", json.dumps(json.loads(RECORD) | {"id": "2"})
    download(RECORD, "0.7")
    download(RECORD, "0.5")
    with pytest.raises(tpukit.ConflictError, match="another run"):
        download(later, "0.1")
    assert loss.read_text() == "0.5"
    shutil.rmtree(tmp_path / "attempt-1")  # As `rm -r *` does, which leaves hidden files.
    download(later, "0.1")
    assert loss.read_text() == "0.1"


def test_the_stored_code_has_no_secret(tmp_path):
    files = {"r.txt": "-i https://me:pw@host/simple\n", "a.py": "KEY = 'sesame'", ".env": "A=b"}
    files |= {"k": "-----BEGIN PRIVATE KEY-----"}
    write_files(tmp_path / "home/p", files)
    content = archive.pack(tmp_path, [f"home/p/{each}" for each in files], Mask(["sesame"]))
    with tarfile.open(fileobj=io.BytesIO(content)) as packed:
        got = {each.name: packed.extractfile(each).read().decode() for each in packed}
    assert got == {
        "p/r.txt": "-i https://***@host/simple\n",
        "p/a.py": "KEY = '***'",
        "left-out.txt": "p/.env\np/k\n",
    }


def test_an_install_without_a_checkout_gives_the_driver_the_same_needs(tmp_path, monkeypatch):
    def needs():
        return {each.partition(";")[0].partition(">")[0].split("<")[0] for each in listed()}

    listed = driver_spec._requirements
    of_checkout = needs()
    monkeypatch.setattr(driver_spec, "_PACKAGE", tmp_path / "site-packages" / "tpukit")
    assert "asyncssh" in needs() <= of_checkout


def test_the_driver_finds_the_copies_of_paths_of_windows(tmp_path):
    copies = {"C/Ada L/lm/train.py": "", "C/Ada L/r.txt": "six", "nas/share/util.py": ""}
    write_files(tmp_path / FROZEN_FILES, copies)
    software = Software(
        pip=("-r", r"C:\Ada L\r.txt", "jax"),
        pip_folder=r"C:\Ada L",
        workdir=Workdir(r"C:\Ada L\lm"),
        modules=(r"\\nas\share\util.py",),
    )
    given = replace(description_of(small()), software=software)
    with pytest.raises(tpukit.InvalidSpecError, match="does not exist"):
        require_usable(frozen_at(given, tmp_path))
    sent = frozen_at(driver_spec.tpu_for_driver(given, "1f2e", "us-east5-a"), tmp_path)
    require_usable(sent)
    assert sent.software.workdir.name == "lm"
