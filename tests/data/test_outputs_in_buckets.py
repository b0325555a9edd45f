"""outputs() and job logs, which the hosts copy to a bucket by themselves."""

import json
import os
import sys
import time

import pytest
from google.cloud import storage
from google.oauth2.credentials import Credentials

import tpukit
from tests.hosts.test_outputs import EVENTS, TWO_HOSTS, WRITER, close_the_laptop
from tests.scenes import A, C, creates, eventually, everything, small
from tpukit._kinds._shared import output_copier


@pytest.fixture(autouse=True)
def bucket(cloud, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cloud.add_bucket("lab", "us-east5")


def stored(cloud, folder):
    """What Google's client finds in the one attempt below that folder."""
    options = {"api_endpoint": cloud.endpoint}
    client = storage.Client(cloud.project, Credentials(cloud.token), client_options=options)
    blobs = client.list_blobs("lab", prefix=f"{folder}/")
    return {each.name[len(folder) + 1 :].partition("/")[2]: each for each in blobs}


def slowly(condition):
    """A look at the bucket is costly, and would take the processor from the hosts."""
    eventually(lambda: condition() or time.sleep(0.3))


def contents(cloud, folder, start="worker"):
    found = {name: each for name, each in stored(cloud, folder).items() if name.startswith(start)}
    # By name, since a growing file may have a new generation by now.
    return {name: each.bucket.blob(each.name).download_as_bytes() for name, each in found.items()}


def test_a_host_copies_whole_files_once_and_streams_large_ones(cloud, tmp_path):
    cloud.fail(503, path="/upload/")
    cloud.lose_reply(method="DELETE", path="write-test")
    cloud.lose_reply(method="PUT", path="/upload/")
    tpu = small().name("box").bucket("gs://lab/ada").outputs("out").create()
    home, large = cloud.host_folder("box", 0), os.urandom(1 << 20) * 17
    for name, content in {'a "b?#\nü': b"odd", os.fsdecode(b"\xff"): b"", "large": large}.items():
        (home / "out" / name).write_bytes(content)
    (draft := home / "out" / "7.orbax-checkpoint-tmp").mkdir()
    for name in ("commit_success.txt", "weights"):
        (draft / name).write_text(name)
    draft.rename(home / "out" / "7")
    tpu.submit([sys.executable, "-c", WRITER])
    close_the_laptop(tpu)
    wanted = {"worker-0/started", "worker-0/train.log", "worker-0/large", f"worker-0/{EVENTS}"}
    slowly(lambda: wanted <= stored(cloud, "ada/box").keys())
    # A log is copied while it grows, so its first copy may be empty.
    log = "worker-0/train.log"
    slowly(lambda: contents(cloud, "ada/box", log) == {log: b"one\n"})
    early = stored(cloud, "ada/box")
    assert "worker-0/model.bin" not in early
    (home / "go").touch()
    eventually((home / "out" / "done").exists)
    tpu.delete()
    assert contents(cloud, "ada/box") == {
        'worker-0/a "b?#%0Aü': b"odd",
        "worker-0/%FF": b"",
        "worker-0/large": large,
        "worker-0/7/commit_success.txt": b"commit_success.txt",
        "worker-0/7/weights": b"weights",
        "worker-0/model.bin": b"first half, second half",
        "worker-0/train.log": b"one\ntwo\n",
        "worker-0/open.db.partial": b"unfinished",
        f"worker-0/{EVENTS}": b"step",
        "worker-0/started": b"",
        "worker-0/done": b"",
    }
    order = {name: each.generation for name, each in stored(cloud, "ada/box").items()}
    assert order["worker-0/7/commit_success.txt"] > order["worker-0/7/weights"]
    assert order["worker-0/large"] == early["worker-0/large"].generation
    assert {call.method for call in cloud.calls if call.fault} == {"POST", "DELETE", "PUT"}
    assert not list(tmp_path.iterdir())


def test_a_jobs_log_answers_after_a_preemption_without_its_secrets(cloud, capsys):
    spec = tpukit.tpu(TWO_HOSTS).zones(A).name("box").spot().bucket("lab").secrets(KEY="hunter22")
    tpu = spec.create()
    coloured = r"printf 'hu\e[1mnt\e['; sleep 0.3; printf '0m\e[Ker22\n'"
    command = f"seq 200000; echo $KEY $TPU_WORKER_ID; {coloured}; sleep 600 # hunter22"
    job = tpu.submit(command, name="fit")
    # Unlike the emulator's sessions, this has a ledger of its own, and so never saw the spec.
    elsewhere = tpukit.Session(cloud.project, cloud.token, cloud.endpoint).attach("box")
    short = elsewhere.workers(1).submit("echo begun; sleep 600")
    (same,) = (each for each in elsewhere.jobs() if each == job)

    def copied():
        ends = [each[-5:] for each in contents(cloud, "box", "logs").values()]
        return ends.count(b"\n***\n") == 2 and b"egun\n" in ends

    slowly(copied)
    cloud.preempt("box")
    expected = [f"[{n}] {line}" for n in range(2) for line in ("200000", f"*** {n}", "***")]
    assert job.logs(lines=3).splitlines() == same.logs(lines=3).splitlines() == expected
    with pytest.raises(tpukit.PreemptedError):
        short.logs(follow=True)
    assert "[1] begun" in capsys.readouterr().out
    tpu.delete()
    assert len(job.logs(lines=50_000).splitlines()) == 100_000
    logs = {n.partition("/worker")[2]: e for n, e in contents(cloud, "box", "logs/fit").items()}
    assert logs["-1.000000.log"][:4] + logs["-1.000001.log"][-4:] == b"1\n2\n***\n"
    assert json.loads(logs["-1.json"])["name"] == "fit"
    assert not any(b"hunter22" in each for each in logs.values())


def test_a_bucket_that_refuses_is_reported_at_the_start_and_at_the_end(cloud, capsys, monkeypatch):
    monkeypatch.setattr(output_copier, "_LONGEST_PAUSE", 0.5)
    with pytest.raises(tpukit.NotFoundError, match="gs://typo does not exist"):
        small().outputs("out", to="gs://typo").create()
    assert not creates(cloud)
    far = small(C).outputs("out", to="gs://lab").check()
    assert any("us-east1-d pay egress fees to copy" in each.detail for each in far)
    spec = small().outputs("out", to="gs://lab/results")
    tpu = spec.create()
    cloud.iam_policy({})
    tpu.submit("echo 1 >out/result")  # The end of a job wakes the host's copier.
    eventually(lambda: "failed, and is tried again" in capsys.readouterr().err)
    with pytest.warns(tpukit.TpukitWarning, match="last copy .* needs roles/storage.objectUser"):
        tpu.delete()
    with pytest.raises(tpukit.RemoteError, match=f"{tpu.service_account} needs roles/storage"):
        spec.create()
    assert not everything(cloud)


@pytest.mark.filterwarnings("ignore:.*has been idle")
def test_an_idle_timeout_waits_for_last_copies_and_a_failed_one_is_reported_later(
    cloud, tmp_path, monkeypatch
):
    """Only a last copy takes a draft. A local one needs a client, which must not count as use."""
    monkeypatch.setattr(output_copier, "_LONGEST_PAUSE", 2)
    away, sliced = cloud.session(), "echo $TPU_WORKER_ID >out/draft.tmp"
    plans = [
        (away.tpu(TWO_HOSTS).outputs("out", "gs://lab/results"), sliced),
        (away.tpu("v6e-4").name("box").outputs("out", "gs://lab/bad"), "touch out/{'\n',%0A}"),
        (tpukit.tpu("v6e-4").outputs("out", "results"), sliced),
    ]
    tpus = []
    for spec, command in plans:
        tpus.append(spec.zones(A).idle_timeout("8s").create())
        tpus[-1].run(command)
    close_the_laptop(tpus[0])
    eventually(lambda: not everything(cloud))
    assert contents(cloud, "results") == {f"worker-{n}/draft.tmp": b"%d\n" % n for n in range(2)}
    assert [each.read_text() for each in tmp_path.glob("results/*/worker-0/draft.tmp")] == ["0\n"]
    with pytest.warns(tpukit.TpukitWarning, match="box has ended.*would replace '%0A'") as told:
        tpukit.reap(dry_run=False)
    assert sum("has ended" in str(each.message) for each in told) == 1
