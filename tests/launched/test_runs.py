"""Launched runs, each with a real driver process on an emulated VM."""

import json
import os
import signal
import subprocess
import sys
import tarfile
import time
from datetime import datetime

import pytest

import tpukit
from tests.core.pages import blocks_of
from tests.hosts.wheels import write_files
from tests.scenes import A, eventually, everything, names, small
from tpukit._cloud import storage
from tpukit._model.buckets import StoragePath

pytestmark = pytest.mark.timeout(600)

BUCKET = "lab-us-east5"
SECRET, VALUE, LOGIN = "open-sesame", "a-value-of-env", "index-password"
KEY_IN_ENV, TOKEN_IN_URL, IGNORED = "a-key-of-wandb", "Ab3dEf6hIj9kLm2n", "an-ignored-line"
DRIVER = "driver@emulated-project.iam.gserviceaccount.com"
# Fits a line, with a checkpoint at each step. At steps 10 and 20 it waits for a file of that name.
TRAIN = """
import json, os, pathlib, time, urllib.request as web
gates, server = pathlib.Path(os.environ["GATES"]), os.environ.get("STORAGE_EMULATOR_HOST")
state, bucket = {"step": 0, "w": 0.0}, "b/lab-us-east5/o"
if server:
    try:
        state = json.load(web.urlopen(f"{server}/download/storage/v1/{bucket}/saved?alt=media"))
    except OSError:
        pass
    with (gates / "starts").open("a") as starts:
        print(state["step"], os.environ["KEY"], file=starts)
    print("from step", state["step"], "with", os.environ["KEY"], os.environ["WANDB_API_KEY"])
while state["step"] < 30:
    while server and state["step"] in (10, 20) and not (gates / str(state["step"])).exists():
        (gates / f"at-{state['step']}").touch()
        time.sleep(0.05)
    x = state["step"] % 7 / 7
    state = {"step": state["step"] + 1, "w": state["w"] - 0.1 * (state["w"] - 3) * x * x}
    if server:
        url = f"{server}/upload/storage/v1/{bucket}?uploadType=media&name=saved"
        web.urlopen(web.Request(url, json.dumps(state).encode(), {"Content-Type": "text/plain"}))
pathlib.Path("out").mkdir(exist_ok=True)
pathlib.Path("out/loss").write_text(repr((state["w"] - 3) ** 2))
"""


@pytest.fixture
def lab(cloud):
    """The driver's account has just the roles that the docs ask for."""
    members = [f"serviceAccount:{DRIVER}"]
    cloud.add_bucket(BUCKET, "us-east5", roles={"roles/storage.objectUser": members})
    roles = ("tpu.admin", "compute.instanceAdmin.v1", "iam.serviceAccountUser")
    cloud.iam_policy({f"roles/{each}": members for each in roles})
    return cloud


def spec():
    return small().spot().ttl("1h").bucket(f"{BUCKET}/ada").service_account(DRIVER)


def python(cloud, program, folder):
    variables = os.environ | cloud.environment()
    return subprocess.Popen([sys.executable, "-c", program], cwd=folder, env=variables)


def drivers_folder(cloud, name):
    return next(cloud.host_folder(f"{name}-driver").glob(".tpukit/run-*"))


def stored(cloud):
    connection = cloud.session()._backend.connection
    listed = storage.objects(connection, StoragePath(BUCKET))
    return {each.url.path: storage.read(connection, each.url) for each in listed}


def test_a_run_survives_its_launcher_a_preemption_and_a_reboot(lab, tmp_path, monkeypatch, capsys):
    project = write_files(tmp_path / "project", {"train.py": TRAIN, ".gitignore": "mine.txt"})
    index = f"--extra-index-url http://127.0.0.1:9/{TOKEN_IN_URL}/simple # {IGNORED}"
    write_files(project, {"mine.txt": index, "notes.txt": f"{SECRET} {KEY_IN_ENV} {TOKEN_IN_URL}"})
    (unbroken := tmp_path / "unbroken").mkdir()
    subprocess.run([sys.executable, "-c", TRAIN], cwd=unbroken, env={"GATES": ""}, check=True)
    codes = [each.code for each in blocks_of("guides/long-runs") if each.language == "python"]
    start, follow = (code for code in codes if "pretrain" in code)
    more = f".secrets(KEY={SECRET!r}).env(GATES={str(tmp_path)!r}, OTHER={VALUE!r})"
    more += f".env(WANDB_API_KEY={KEY_IN_ENV!r}).service_account({DRIVER!r})"
    more += f".pip('-r mine.txt --extra-index-url http://me:{LOGIN}@127.0.0.1:9/simple')"
    start = start.replace('"v6e-4")', f'"v6e-4"){more}')
    launcher = python(lab, f"import os, tpukit\n{start}\nos.kill(os.getpid(), 9)", project)
    assert launcher.wait() == -signal.SIGKILL
    (project / "train.py").write_text("half-edited (")

    eventually((tmp_path / "at-10").exists)
    assert tpukit.reap().empty
    assert lab.token.encode() not in (drivers_folder(lab, "pretrain") / "plan.pickle").read_bytes()
    launchers_home = (os.environ | lab.environment())["TPUKIT_HOME"]
    # The rest happens on another machine.
    monkeypatch.setenv("TPUKIT_HOME", str(tmp_path / "elsewhere"))
    other = tpukit.Session(lab.project, lab.token, lab.endpoint)
    run = other.attach("pretrain", kind="run")
    assert run.status == "running"
    assert set(other.fleet().owner) == set(other.fleet("instance").owner) == {other.runs().owner[0]}
    assert other.attach("pretrain").run("echo in", stream=False)[0].stdout == "in\n"
    with pytest.raises(tpukit.ConflictError, match="still going on"):
        other.launch(spec(), "true", name="pretrain")
    with pytest.raises(tpukit.WaitTimeoutError):
        run.wait(0)

    lab.preempt("pretrain", zone=run.attempts.zone[0])
    (tmp_path / "10").touch()
    eventually((tmp_path / "at-20").exists)
    log = drivers_folder(lab, "pretrain") / "driver.log"
    lab.reboot("pretrain-driver")
    eventually(lambda: "has rejoined attempt-2" in log.read_text())
    (tmp_path / "20").touch()
    eventually(lambda: not everything(lab))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TPUKIT_HOME", str(tmp_path / "never-saw-it"))
    follow = follow.removeprefix("import tpukit\n")
    exec(follow, {"tpukit": tpukit.Session(lab.project, lab.token, lab.endpoint)})
    shown = capsys.readouterr().out
    assert "[0] from step 10 with ***" in shown
    assert list(run.attempts.outcome) == ["preempted", "succeeded"]
    assert (tmp_path / "starts").read_text() == f"0 {SECRET}\n10 {SECRET}\n"
    loss = (tmp_path / "results/attempt-2/worker-0/loss").read_text()
    assert loss == (unbroken / "out/loss").read_text()
    with tarfile.open(tmp_path / "results/code.tar.gz") as code:
        texts = {each.name: code.extractfile(each).read().decode() for each in code}
    assert texts.keys() == {f"project/{each}" for each in ("train.py", "notes.txt", ".gitignore")}
    assert (texts["project/train.py"], texts["project/notes.txt"]) == (TRAIN, "*** *** ***")
    seen = repr([stored(lab), [(call.body, call.query) for call in lab.calls]])
    hidden = SECRET, VALUE, LOGIN, KEY_IN_ENV, TOKEN_IN_URL, lab.token
    assert [each for each in hidden if each in seen] == []
    monkeypatch.setenv("TPUKIT_HOME", launchers_home)
    history = tpukit.Session(lab.project, lab.token, lab.endpoint).history()
    granted = history[(history.name == "pretrain") & (history.outcome != "lost race")]
    assert (granted.cost > 0).all()
    assert list(granted.outcome) == ["preempted", "deleted"]
    (vm,) = history[history.name == "pretrain-driver"].itertuples()
    assert (vm.outcome, vm.reason, vm.cost > 0) == ("deleted", "Its run ended.", True)
    other._backend.close()


def test_a_launcher_that_is_killed_early_leaves_nothing(lab, tmp_path):
    described = f"tpukit.tpu('v6e-4').ttl('1h').bucket('{BUCKET}').service_account({DRIVER!r})"
    launcher = python(lab, f"import tpukit\ntpukit.launch({described}, 'true', name='r')", tmp_path)
    try:
        eventually(lambda: any(lab.folder.glob("*/home/.tpukit/run-*")))
    finally:
        launcher.kill()
        launcher.wait()
    eventually(lambda: not everything(lab))
    assert [each for each in lab.history() if each.chips] == []
    assert "waiting" not in list(tpukit.runs().status)


def test_a_dead_driver_shows_and_cancel_frees_the_name(lab, tmp_path, capsys):
    lab.stockout(A)
    dead = tpukit.launch(spec().queued(), "true", name="r")
    assert "$5.61 an hour, and the driver VM (e2-small) about $0.02" in capsys.readouterr().err
    (request,) = eventually(lab.queued_resources)
    (vm,) = lab.resources("instances")
    assert vm["zone"].endswith("us-east5-b")  # The TPU's zone has no room for it either.
    expiry = datetime.fromisoformat(request["queueingPolicy"]["validUntilTime"])
    assert abs((expiry - tpukit.runs().expires_at[0]).total_seconds()) <= 1
    assert vm["scheduling"]["maxRunDuration"]["seconds"] == "7200"
    assert vm["scheduling"]["instanceTerminationAction"] == "DELETE"

    log = drivers_folder(lab, "r") / "driver.log"
    eventually(lambda: "WAITING_FOR_RESOURCES" in log.read_text())
    lab.reboot("r-driver")
    eventually(lambda: log.read_text().count("WAITING_FOR_RESOURCES") > 1)
    assert (dead.status, lab.queued_resources()[0]["createTime"]) == (
        "waiting",
        request["createTime"],
    )
    tpukit.attach("r-driver", kind="instance").delete()
    assert (dead.status, "tpukit cancel r" in dead.detail) == ("failed", True)
    assert list(tpukit.reap().reason) == ["the driver VM of its run is gone"]
    dead.cancel()
    assert (dead.status, dead.detail, everything(lab)) == ("failed", "Its driver VM died.", [])

    lab.restock()
    once = f"[ -e once ] || {{ touch once; exit 3; }}; echo again; touch {tmp_path}/on; sleep 600"
    run = tpukit.launch(spec().via("compute"), once, name="r", max_failures=1)
    eventually((tmp_path / "on").exists)
    run.cancel()
    assert (run.status, dead.status, everything(lab)) == ("cancelled", "failed", [])
    assert list(run.attempts.outcome) == ["failed", "cancelled"]
    assert run.attempts.exit_code[0] == 3
    run.logs(follow=True)
    assert "[0] again" in capsys.readouterr().out


def test_a_driver_that_is_replaced_lets_go_and_a_failure_ends_the_run(lab, tmp_path):
    command = f"echo >>{tmp_path}/starts; until [ -e {tmp_path}/go ]; do sleep 0.1; done; exit 4"
    run = tpukit.launch(spec(), command, name="r")
    eventually((tmp_path / "starts").exists)
    log, path = drivers_folder(lab, "r") / "driver.log", "ada/.tpukit/runs/r.json"

    def edit(**changes):
        content = json.dumps(json.loads(stored(lab)[path]) | changes).encode()
        storage.write(lab.session()._backend.connection, StoragePath(BUCKET, path), content)

    edit(holder="another")
    eventually(lambda: "Another driver has taken over" in log.read_text())

    # Its VM is up, and nothing there writes any more.
    edit(seen=time.time() - 200)
    assert (run.status, "has been silent since" in run.detail) == ("running", True)
    edit(seen=time.time() - 1000)
    assert (run.status, "tpukit cancel r" in run.detail) == ("failed", True)
    with pytest.raises(tpukit.ConflictError, match="tpukit cancel r"):
        tpukit.launch(spec(), "true", name="r")
    edit(seen=time.time())

    (tmp_path / "go").touch()
    assert names(lab.nodes()) == ["r"]
    lab.reboot("r-driver")
    with pytest.raises(tpukit.RemoteError, match="has failed") as raised:
        run.wait(300)
    assert (raised.value.exit_code, (tmp_path / "starts").read_text()) == (4, "\n")
    eventually(lambda: not everything(lab))


def test_a_failed_set_up_shows_its_output_and_gives_advice_that_holds_for_a_run(lab):
    with pytest.raises(tpukit.RemoteError, match=r"(?s)boom.*A launched run deletes") as raised:
        tpukit.launch(spec().setup("echo bo''om; exit 9"), "true").wait(300)
    assert "does not delete it" not in str(raised.value)
    eventually(lambda: not everything(lab))


def test_a_driver_without_its_roles_is_deleted_before_any_tpu(lab, monkeypatch):
    monkeypatch.setenv("TPUKIT_CHECK_ROLES", "0")
    lab.iam_policy({"roles/compute.instanceAdmin.v1": [f"serviceAccount:{DRIVER}"]})
    with pytest.raises(tpukit.RemoteError, match=r"(?s)no TPU was requested.*tpu\.\w+\.list"):
        tpukit.launch(spec(), "true")
    assert (everything(lab), [each for each in lab.history() if each.chips]) == ([], [])
