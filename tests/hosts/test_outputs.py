"""outputs() to a local folder."""

import contextlib
import os
import subprocess
import sys

import pytest

import tpukit
from tests.scenes import A, colleague, eventually, everything, press_ctrl_c, small
from tpukit._hosts import copiers
from tpukit._kinds._shared import output_copier, output_keeper

ALLOW_SSH = {"name": "ssh", "sourceRanges": ["0.0.0.0/0"], "allowed": [{"IPProtocol": "tcp"}]}
TWO_HOSTS = "v5p-16"
EVENTS = "events.out.tfevents.17.host.0"
WRITER = """
import os, time
half, log = open("out/model.bin", "wb"), open("out/train.log", "w")
half.write(b"first half, "); half.flush()
log.write("one\\ntw"); log.flush()
events = open("out/events.out.tfevents.17.host.0", "wb"); events.write(b"step"); events.flush()
open("out/started", "w").close()
while not os.path.exists("go"):
    time.sleep(0.02)
half.write(b"second half"); half.close()
log.write("o\\n"); log.flush()
never = open("out/open.db", "wb"); never.write(b"unfinished"); never.flush()
os.close(os.open("out/done", os.O_CREAT))  # A file that is open for writing would be partial.
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def frequent_rounds(monkeypatch):
    monkeypatch.setattr(output_copier, "_LONGEST_PAUSE", 0.5)


def close_the_laptop(tpu):
    tpu._resource.context.outputs.close()
    tpu._resource.hosts.close()


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_each_host_and_attempt_has_its_own_folder_and_nothing_goes_back(cloud, tmp_path):
    (tmp_path / "train.sh").write_text('echo "$1 $TPU_WORKER_ID" >out/result')
    spec = tpukit.tpu(TWO_HOSTS).zones(A).name("box").workdir(".", install=False).outputs("out")
    with spec as tpu:
        tpu.run("sh train.sh first")
    with pytest.raises(tpukit.RemoteError, match="code 7"), spec as tpu:
        tpu.run("sh train.sh second && test ! -e box/*/worker-0 && exit 7")
    found = [tree(each) for each in sorted((tmp_path / "box").iterdir())]
    results = [{k: v for k, v in each.items() if k.startswith("worker")} for each in found]
    assert results == [
        {f"worker-{n}/result": f"{word} {n}\n".encode() for n in range(2)}
        for word in ("first", "second")
    ]


@pytest.mark.usefixtures("frequent_rounds")
def test_files_appear_whole_as_they_grow_and_a_local_file_is_never_lost(cloud, tmp_path, capsys):
    tpu = small().name("box").outputs("out", to="results").create()
    home = cloud.host_folder("box", 0)
    (attempt,) = (tmp_path / "results").iterdir()
    copy = attempt / "worker-0"
    odd = ["-rf", "a b\n$(c)", "ünï/çode", os.fsdecode(b"\xff")]
    for name in odd:
        (home / "out" / name).parent.mkdir(exist_ok=True)
        (home / "out" / name).write_bytes(os.fsencode(name))
    (home / "out" / "key").symlink_to(home / ".tpukit")
    os.mkfifo(home / "out" / "pipe")
    tpu.submit([sys.executable, "-c", WRITER])
    # Files arrive one by one, so the test waits for each that it looks at.
    for name in [*odd, "started", "train.log", EVENTS]:
        eventually((copy / name).exists)
    eventually(lambda: (copy / "train.log").read_bytes() == b"one\n")
    eventually(lambda: (copy / EVENTS).read_bytes() == b"step")
    assert not (copy / "model.bin").exists()
    untouched = (copy / "ünï/çode").stat().st_ino
    (copy / "done").write_text("my notes")
    (home / "go").touch()
    eventually((home / "out" / "done").exists)
    tpu.delete()
    assert tree(copy) == {name: os.fsencode(name) for name in odd} | {
        "model.bin": b"first half, second half",
        "train.log": b"one\ntwo\n",
        "open.db.partial": b"unfinished",
        EVENTS: b"step",
        "started": b"",
        "done": b"",
        "done.~1~": b"my notes",
    }
    assert (copy / "ünï/çode").stat().st_ino == untouched
    said = capsys.readouterr().err
    assert "'key', 'pipe'" in said
    assert f"The outputs of box are in {attempt}." in said


def test_a_failed_copy_is_reported_and_writes_nothing_outside(cloud, tmp_path):
    tpu = small().outputs("out", to="results").create()
    (attempt,) = (tmp_path / "results").iterdir()
    for folder in (tmp_path / "elsewhere", attempt / "worker-0" / "step"):
        folder.mkdir(parents=True)
    (attempt / "worker-0" / "step" / "a").symlink_to(tmp_path / "elsewhere")
    tpu.run("cd out; mkdir -p step/a; touch step/a/file step/commit_success.txt; echo 22 >b")
    with pytest.warns(tpukit.TpukitWarning, match="last copy .* failed.*a/file' would be written"):
        tpu.delete()
    assert (attempt / "worker-0" / "b").read_text() == "22\n"
    assert not everything(cloud)
    assert not tree(tmp_path / "elsewhere")
    assert not (attempt / "worker-0" / "step" / "commit_success.txt").exists()


def test_a_long_copy_holds_up_no_small_file_and_a_delete_only_by_the_limit(
    cloud, tmp_path, monkeypatch
):
    monkeypatch.setattr(output_keeper, "LAST_COPY_SECONDS", 0)
    monkeypatch.setattr(copiers, "_CATCH_UP_SECONDS", 0.1)
    tpu = small().name("box").outputs("out").create()
    out = cloud.host_folder("box", 0) / "out"
    with open(out / "huge", "wb") as sparse:
        sparse.truncate(1 << 36)
    eventually(lambda: list(tmp_path.glob("box/*/worker-0/.tpukit-*")))
    (out / "result.json").write_text("{}")
    eventually(lambda: list(tmp_path.glob("box/*/worker-0/result.json")), seconds=20)
    with pytest.warns(tpukit.TpukitWarning, match="last copy from box failed. It had not ended"):
        tpu.delete()
    assert not everything(cloud)
    eventually(lambda: [e.name for e in tmp_path.glob("box/*/worker-0/*")] == ["result.json"])


def test_hosts_that_cannot_be_reached_delay_a_delete_briefly_and_ctrl_c_leaves_nothing(
    cloud, monkeypatch
):
    cloud.add_bucket("lab", "us-east5")
    monkeypatch.setattr(output_keeper, "_LOGS_ONLY_SECONDS", 0)
    monkeypatch.setattr(output_copier, "_SSH_SECONDS", 2)
    specs = [small().bucket("lab"), small().outputs("out"), small().outputs("out")]
    only_logs, with_outputs, interrupted = (spec.ssh(iap=True).create() for spec in specs)
    cloud.firewall(clear=True)
    for tpu in (only_logs, with_outputs, interrupted):
        cloud.disconnect(tpu.name)
    with pytest.warns(tpukit.TpukitWarning, match="last copy .* It had not ended after"):
        only_logs.delete()
    with pytest.warns(tpukit.TpukitWarning, match="last copy .* does not answer"):
        with_outputs.delete()
    with monkeypatch.context() as impatient:
        impatient.setattr(output_keeper, "_SLOW_SECONDS", 0)
        impatient.setattr(output_keeper, "say", lambda notice: press_ctrl_c())
        with pytest.raises(KeyboardInterrupt, match="guard keeps trying"):
            interrupted.delete()
    cloud.firewall(ALLOW_SSH)
    eventually(lambda: not everything(cloud))


@pytest.mark.usefixtures("frequent_rounds")
def test_a_stop_copies_and_a_preemption_is_reported(cloud, tmp_path):
    tpu = small().name("box").outputs("out").create()
    tpu.run("echo 1 >out/before")
    tpu.stop()
    assert [path.read_text() for path in tmp_path.glob("box/*/worker-0/before")] == ["1\n"]
    tpu.start()
    tpu.run("echo 2 >out/after")
    eventually(lambda: list(tmp_path.glob("box/*/worker-0/after")))
    tpu.delete()
    tpu = small().name("lost").spot().outputs("out").create()
    cloud.preempt("lost")
    with pytest.warns(tpukit.TpukitWarning, match="lost has ended. This machine made no last copy"):
        tpu.delete()


def test_other_processes_and_machines_make_the_last_copy(cloud, tmp_path):
    killed = """if True:
        import os, tpukit, tpukit._cli
        words = "up v6e-4 --name far --outputs out".split()
        tpukit._cli.app(words, standalone_mode=False)
        with tpukit.tpu("v6e-4").name("killed").outputs("out") as tpu:
            tpu.run("printf killed >out/result")
            os.chdir("other")
            os.kill(os.getpid(), 9)
    """
    (other := tmp_path / "other").mkdir()
    env = os.environ | cloud.environment()
    assert subprocess.run([sys.executable, "-c", killed], env=env, timeout=200).returncode == -9
    (cloud.host_folder("far", 0) / "out" / "result").write_text("far")
    # The emulator's sessions have their own ledger, like another machine.
    with contextlib.chdir(other):
        colleague(cloud).attach("far").delete(force=True)
    eventually(lambda: not everything(cloud))
    found = {path.parents[2]: path.read_text() for path in tmp_path.rglob("worker-0/result")}
    assert found == {other / "far": "far", tmp_path / "killed": "killed"}
