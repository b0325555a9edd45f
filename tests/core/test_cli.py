import json
import os
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

import tpukit
from tests.scenes import A, B, colleague, foreign_node, names, small
from tpukit._cli import app, demo

TPUKIT = [sys.executable, "-m", "tpukit"]


def shell(*words, **variables):
    command = [*TPUKIT, *map(str, words)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def call(*words):
    """In this process, where the emulator is the default cloud."""
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_the_demo_trains_reports_and_leaves_nothing_running(tmp_path):
    started, done = time.time(), shell("demo", TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert "CREATING" in done.stderr
    assert "READY, HEALTHY" in done.stdout
    assert done.stdout.count("on 4 of 16 devices") == 4
    assert float(done.stdout.partition("Held-out accuracy: ")[2].partition("%")[0]) > 90
    assert done.stdout.endswith("TPUs left running: 0\n")
    recent = [
        p
        for p in psutil.process_iter(["cwd", "create_time"])
        if p.info["create_time"] > started - 2
    ]
    assert not [p for p in recent if str(p.info["cwd"]).startswith(str(tmp_path))]


def test_hosts_train_on_disjoint_shards_to_the_parameters_of_one_process(cloud, tmp_path):
    with tpukit.tpu("v6e-16") as tpu:
        tpu.upload(demo.TRAINING)
        tpu.run(["python", demo.TRAINING.name])
        hosts = [json.loads(each.stdout) for each in tpu.run("cat result.json", stream=False)]
    subprocess.run([sys.executable, "-P", demo.TRAINING, "--alone"], cwd=tmp_path, check=True)
    alone = json.loads((tmp_path / "result.json").read_text())
    assert [len(host["rows"]) for host in hosts] == [360] * 4
    assert sorted(row for host in hosts for row in host["rows"]) == sorted(set(alone["rows"]))
    for host in hosts:
        for name, value in alone["parameters"].items():
            np.testing.assert_allclose(host["parameters"][name], value, atol=1e-4)


def test_run_gives_a_bare_jax_script_all_devices_its_arguments_and_its_exit_code(tmp_path):
    script = tmp_path / "my train.py"
    script.write_text(
        "import os, sys, jax\njax.distributed.initialize()\n"
        "print(jax.device_count(), sys.argv[1:], len(os.environ['KEY']))\nsys.exit(7)"
    )
    done = shell(
        "run",
        "v6e-16",
        script,
        "--emulator",
        "--secret",
        "KEY",
        "--",
        "--lr",
        "$(a) b",
        KEY="hunter2",
    )
    assert done.returncode == 7, done.stderr
    assert done.stdout.count("16 ['--lr', '$(a) b'] 7") == 4
    assert "DELETED" in done.stderr


def test_without_the_emulator_run_needs_google_and_says_so_briefly(tmp_path):
    (tmp_path / "a.py").write_text("")
    done = shell("run", "v6e-16", tmp_path / "a.py")
    assert done.returncode == 1
    assert "gcloud auth application-default login" in done.stderr
    assert "Traceback" not in done.stderr


def test_run_creates_nothing_for_a_missing_script(cloud, tmp_path):
    assert call("run", "v6e-4", tmp_path / "missing.py").exit_code == 2
    assert cloud.calls == []


def test_up_ls_and_down_work_against_a_served_emulator():
    with subprocess.Popen([*TPUKIT, "emulator"], stdout=subprocess.PIPE, text=True) as server:
        try:
            lines = [shlex.split(server.stdout.readline()) for _ in range(3)]
            assert {line[0] for line in lines} == {"export"}
            variables = dict(line[1].split("=", 1) for line in lines)
            up = shell("up", "v5e-4", "--name", "n", "--spot", "--ttl", "2h", **variables)
            assert up.stdout == "n\n", up.stderr
            (row,) = json.loads(shell("ls", "--json", **variables).stdout)
            assert (row["name"], row["type"], row["tier"]) == ("n", "v5litepod-4", "spot")
            assert 7000 < row["time_left"] <= 7201
            assert shell("down", "n", **variables).returncode == 0
            assert shell("ls", "--json", **variables).stdout == "[]\n"
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


def test_down_deletes_nothing_if_one_name_is_at_fault(sim):
    small().name("mine").create()
    colleague(sim).tpu("v6e-4").zones(B).name("theirs").create()
    with pytest.raises(tpukit.NotFoundError, match="Nothing was deleted"):
        call("down", "mine", "typo")
    with pytest.raises(tpukit.ConflictError, match="--force"):
        call("down", "mine", "theirs")
    assert names(sim.nodes()) == ["mine", "theirs"]
    call("down", "mine", "theirs", "--force")
    assert sim.nodes() == []


def test_the_command_in_a_teardown_error_finishes_the_job(sim):
    with pytest.raises(tpukit.TeardownError) as caught, small():
        sim.fail(403, method="DELETE")
    (command,) = [line for line in str(caught.value).splitlines() if "tpukit down" in line]
    assert call(*shlex.split(command)[1:]).exit_code == 0
    assert sim.nodes() == []


def test_ls_shows_a_table_and_reap_deletes_only_with_yes(sim):
    foreign_node(sim, "theirs", A)
    small().name("old").ttl("1m").create()
    sim.clock.advance(100)
    assert call("ls").stdout.splitlines()[1].split()[:5] == ["old", "node", A, "v6e-4", "READY"]
    assert "its ttl has run out" in call("reap").stdout
    assert names(sim.nodes()) == ["old", "theirs"]
    call("reap", "--yes")
    assert names(sim.nodes()) == ["theirs"]


def test_doctor_exits_with_1_only_when_a_check_fails(sim):
    assert call("doctor").exit_code == 0
    sim.fail(401, times=None)
    failed = call("doctor")
    assert (failed.exit_code, failed.stdout.split()[:2]) == (1, ["failed", "identity:"])


def test_down_fails_when_it_cannot_confirm_the_delete(sim):
    sim.delay(create=3600)
    small().name("n").queued().create(wait=False)
    with pytest.raises(tpukit.TeardownError, match="PROVISIONING"):
        call("down", "n")


@pytest.mark.parametrize(
    ("platform", "text", "installs"),
    [("tpu", "import numpy as np, jax", True), ("cpu", "import jax", False), ("tpu", "1", False)],
)
def test_run_installs_jax_for_chips_that_lack_it(cloud, tmp_path, platform, text, installs):
    (tmp_path / "model.py").write_text(text)
    (tmp_path / "train.py").write_text("print('trained')")
    words = ["run", "v6e-4", str(tmp_path / "train.py"), "--upload", str(tmp_path / "model.py")]
    offline = ["--env", f"JAX_PLATFORMS={platform}", "--env", "PIP_NO_INDEX=1"]
    result = CliRunner().invoke(app, words + offline)
    assert ("libtpu" in str(result.exception), "trained" in result.output) == (
        installs,
        not installs,
    )


def test_every_documented_command_exists():
    for name in (
        "demo",
        "run",
        "up",
        "ls",
        "ssh",
        "down",
        "reap",
        "doctor",
        "plan",
        "apply",
        "emulator",
    ):
        assert call(name, "--help").exit_code == 0
