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
from tests import outside
from tests.emulator.test_evidence import only_through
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


@pytest.mark.needs("gcloud")
def test_a_tpu_that_gcloud_made_lets_tpukit_in_and_keeps_its_metadata(cloud):
    theirs = "alice:ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIA alice"
    words = [outside.program("gcloud"), "compute", "tpus", "tpu-vm", "create", "made", "--quiet"]
    words += ["--zone=us-east5-a", "--accelerator-type=v6e-16", "--version=v2-alpha-tpuv6e"]
    words += [f"--metadata=team=vision,startup-script=true,ssh-keys={theirs}"]
    subprocess.run(words, env=only_through(cloud), check=True, capture_output=True)
    before = cloud.nodes()[0]
    assert [each.stdout for each in tpukit.attach("made").run("echo in")] == ["in\n"] * 4
    after = cloud.nodes()[0]
    old_key, _ = after["metadata"].pop("ssh-keys").splitlines()
    assert old_key == theirs
    assert after["metadata"] == {"team": "vision", "startup-script": "true"}
    assert after.get("labels") == before.get("labels")


def test_a_wide_slice_is_reached_despite_a_low_limit_on_open_files(cloud):
    code = """
import resource, tpukit
tpu = tpukit.attach("box")
resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
print(len(tpu.run("true", timeout=60)))
"""
    with tpukit.tpu("v6e-128").name("box"):
        variables = os.environ | cloud.environment()
        assert subprocess.check_output([sys.executable, "-c", code], env=variables) == b"32\n"


@pytest.mark.needs("ssh")
def test_input_that_a_command_does_not_read_is_not_taken_without_bound(cloud, tmp_path):
    slow = "import os, time\nfor _ in range(200): os.read(0, 65536); time.sleep(0.005)"
    with tpukit.tpu("v6e-4").name("box") as tpu:
        (tmp_path / "config").write_text(tpu.ssh_config())
        words = [
            "ssh",
            "-F",
            tmp_path / "config",
            "box",
            f"python -c '{slow}'; touch read; sleep 600",
        ]
        with (tmp_path / "data").open("wb+") as data:
            data.truncate(1 << 30)
            with subprocess.Popen(words, stdin=data) as client:
                eventually((cloud.host_folder("box", 0) / "read").exists)
                client.kill()
            assert os.lseek(data.fileno(), 0, os.SEEK_CUR) < 200 * 65536 + (16 << 20)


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


def test_the_ssh_command_takes_a_kind_and_a_project(cloud):
    app = typer.Typer()
    app.command()(ssh)
    with tpukit.instance("n2-standard-2").zones("us-east5-a").name("vm") as instance:
        words = ["vm", "--config", "--kind", "instance", "--project"]
        assert "Host vm-0 vm\n" in CliRunner().invoke(app, [*words, instance.project]).output
        elsewhere = CliRunner().invoke(app, [*words, "another-project"])
        assert isinstance(elsewhere.exception, tpukit.TpukitError)


def test_a_cancelled_job_gets_one_signal_on_each_host(cloud):
    script = "trap 'echo told' TERM; echo ready; for _ in $(seq 600); do sleep 0.1; done"
    with tpukit.tpu("v6e-16") as tpu:
        job = tpu.submit(script)
        eventually(lambda: job.logs().count("ready") == 4)
        job.cancel()
        assert job.logs().count("told") == 4
