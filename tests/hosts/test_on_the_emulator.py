import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import tpukit
from tests.hosts.sshd import eventually
from tpukit._cli.ssh import ssh


def once_up(cloud, action):
    marker = cloud.host_folder("box", 0) / "up"
    threading.Thread(target=lambda: eventually(marker.exists) and action("box")).start()


def linger():
    Path("up").touch()
    time.sleep(600)


@pytest.mark.parametrize(
    "work",
    [
        lambda tpu: tpu.run("touch up; sleep 600"),
        lambda tpu: tpu.call(linger),
        lambda tpu: tpu.submit("touch up; sleep 600").wait(),
    ],
    ids=["run", "call", "job"],
)
def test_work_in_flight_raises_when_the_tpu_is_preempted(cloud, work):
    tpu = tpukit.tpu("v6e-4").name("box").spot().ttl("1h").create()
    once_up(cloud, cloud.preempt)
    with pytest.raises(tpukit.PreemptedError):
        work(tpu)
    tpu.delete()


def test_a_reboot_ends_a_call_and_the_next_one_works(cloud):
    with tpukit.tpu("v6e-4").name("box") as tpu:
        once_up(cloud, cloud.reboot)
        with pytest.raises(tpukit.RemoteError, match="state was lost"):
            tpu.call(linger)
        assert tpu.call(lambda: 1) == [1]


def test_a_block_waits_for_its_job_across_a_disconnect(cloud, tmp_path):
    with tpukit.tpu("v6e-4").name("box") as tpu:
        tpu.submit(f"touch up; sleep 1; touch {tmp_path}/finished")
        once_up(cloud, cloud.disconnect)
    assert (tmp_path / "finished").exists()


def test_attaching_from_another_machine_adds_a_key_and_drops_nothing(cloud, tmp_path):
    with tpukit.tpu("v6e-4").name("box").metadata(team="vision"):
        before = cloud.nodes()[0]["metadata"]
        other = {**cloud.environment(), "TPUKIT_HOME": str(tmp_path)}
        code = "import tpukit; tpukit.attach('box').run('echo in')"
        assert (
            subprocess.check_output([sys.executable, "-c", code], env=os.environ | other)
            == b"[0] in\n"
        )
        after = cloud.nodes()[0]["metadata"]
    old_keys, new_keys = (each.pop("ssh-keys").splitlines() for each in (before, after))
    assert set(old_keys) < set(new_keys)
    assert after == before


def test_os_login_lets_tpukit_in(cloud):
    cloud.project_metadata({"enable-oslogin": "TRUE"})
    with tpukit.tpu("v6e-4") as tpu:
        assert tpu.run("echo in")[0].stdout == "in\n"
    assert any("importSshPublicKey" in call.path for call in cloud.calls)


def test_a_secret_reaches_the_host_and_neither_the_cloud_nor_the_disk(cloud, home):
    spec = tpukit.tpu("v6e-4").secrets(WANDB_API_KEY="hunter22")
    with spec as tpu:
        assert tpu.run("printenv WANDB_API_KEY")[0].stdout == "hunter22\n"
        texts = [repr(spec), repr(tpu), json.dumps(spec.requests()), repr(list(cloud.calls))]
        stored = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    assert not any("hunter22" in text for text in texts)
    assert not any(b"hunter22" in data for data in stored)


@pytest.mark.needs("ssh")
def test_the_ssh_command_runs_on_one_worker_and_passes_on_its_code(cloud):
    app = typer.Typer()
    app.command()(ssh)
    with tpukit.tpu("v6e-16").name("box"):
        done = CliRunner().invoke(app, ["box", "--worker", "2", "--", "touch here; exit 5"])
        assert done.exit_code == 5
        assert [n for n in range(4) if (cloud.host_folder("box", n) / "here").exists()] == [2]
        assert "Host box-3\n" in CliRunner().invoke(app, ["box", "--config"]).output
