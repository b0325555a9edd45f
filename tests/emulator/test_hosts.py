"""Hosts as machines: isolation, boots, metadata, JAX, and leaving nothing behind."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import asyncssh
import psutil
import pytest

from tests import outside
from tests.emulator.wire import (
    PUBLIC_KEY,
    USER,
    Api,
    error_of,
    eventually,
    is_alive,
    on_host,
    run,
    run_on_all,
)
from tpukit._emulator import EmulatedCloud

DETACH = """
import subprocess
quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
print(subprocess.Popen(["sleep", "600"], start_new_session=True, **quiet).pid)
"""
READ_METADATA = """
import http.client, os, sys
connection = http.client.HTTPConnection(os.environ["GCE_METADATA_HOST"])
headers = {"Metadata-Flavor": sys.argv[2]}
connection.request("GET", "/computeMetadata/v1/" + sys.argv[1], headers=headers)
reply = connection.getresponse()
print(reply.read().decode() if reply.status == 200 else reply.status, end="")
"""
GATHER = """
import json, jax, psutil
jax.distributed.initialize()
from jax.experimental import multihost_utils
ranks = multihost_utils.process_allgather(jax.process_index()).tolist()
sockets = psutil.Process().net_connections()
addresses = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
print(json.dumps([jax.device_count(), ranks, sorted(addresses)]))
"""


def python(code, *arguments):
    return shlex.join(["python", "-c", code, *arguments])


def metadata(guest, path, flavor="Google"):
    return run(guest, python(READ_METADATA, path, flavor)).stdout


def detached(guest):
    return psutil.Process(int(run(guest, python(DETACH)).stdout))


def test_each_host_has_its_own_home_tmpdir_and_python(cloud, api):
    guests = api.create_with_key("a", "v6e-16")
    outputs = run_on_all(guests, "pwd; echo $HOME $TMPDIR $TPUKIT_HOST_PYTHON; command -v python")
    paths = [output.split() for output in outputs]
    for worker, (start, home, _, announced, found) in enumerate(paths):
        assert start == home == str(cloud.host_folder("a", worker))
        assert announced == found
    assert len({path for each in paths for path in each}) == 12
    assert all(Path(path).is_relative_to(cloud.folder) for each in paths for path in each)


def test_pip_installs_on_one_host_only_and_local_packages_are_seen(api, tmp_path):
    wheel = tmp_path / "only_here-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("only_here.py", "")
        about = "Metadata-Version: 2.1\nName: only-here\nVersion: 1\n"
        archive.writestr("only_here-1.dist-info/METADATA", about)
        archive.writestr("only_here-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("only_here-1.dist-info/RECORD", "")
    first, second, *_ = api.create_with_key("a", "v6e-16")
    run(first, f"pip install --no-index --disable-pip-version-check {shlex.quote(str(wheel))}")
    run(first, python("import only_here, psutil, tpukit"))
    assert "ModuleNotFoundError" in run(second, python("import only_here"), check=False).stderr
    here = subprocess.run([sys.executable, "-c", "import only_here"], capture_output=True)
    assert b"ModuleNotFoundError" in here.stderr


def test_commands_inherit_settings_but_no_secrets(api, monkeypatch):
    for name in ("HF_TOKEN", "TPUKIT_TOKEN", "PIP_TARGET", "PYTHONPATH", "PIP_RETRIES"):
        monkeypatch.setenv(name, "inherited")
    lines = run(api.create_with_key()[0], "env").stdout.splitlines()
    assert [line for line in lines if "inherited" in line] == ["PIP_RETRIES=inherited"]


def test_bare_hosts_have_no_python_environment(cloud, api):
    earlier = api.create_with_key("earlier")[0]
    cloud.bare_hosts()
    command = 'printf %s "$TPUKIT_HOST_PYTHON$VIRTUAL_ENV"'
    assert run(api.create_with_key()[0], command).stdout == ""
    assert run(earlier, command).stdout != ""


@pytest.mark.parametrize(
    ("ending", "keeps_files"),
    [
        pytest.param(lambda api: api.ok("DELETE", "nodes/a"), False, id="delete"),
        pytest.param(lambda api: api.ok("POST", "nodes/a:stop"), True, id="stop"),
        pytest.param(lambda api: api.cloud.preempt("a"), False, id="preempt"),
        pytest.param(lambda api: api.cloud.reboot("a"), True, id="reboot"),
        pytest.param(lambda api: api.cloud.stop(), False, id="emulator-stops"),
    ],
)
def test_a_detached_process_outlives_ssh_but_not_its_host(cloud, api, ending, keeps_files):
    process = detached(api.create_with_key()[0])
    home = cloud.host_folder("a")
    cloud.disconnect("a")
    assert is_alive(process)
    ending(api)
    assert not is_alive(process)
    assert home.exists() == keeps_files


def test_ending_one_node_spares_other_nodes_and_local_processes(cloud, api):
    doomed, spared = (detached(api.create_with_key(name)[0]) for name in "ab")
    with subprocess.Popen(["sleep", "600"], cwd=cloud.host_folder("a")) as local:
        cloud.preempt("a")
        alive = [is_alive(each) for each in (doomed, spared, psutil.Process(local.pid))]
        local.kill()
    assert alive == [False, True, True]


@pytest.mark.parametrize(("event", "survives"), [("disconnect", True), ("preempt", False)])
def test_a_running_command_sees_its_connection_drop(cloud, api, event, survives):
    async def work(connection):
        # With its environment cleared, only its parentage shows whose process it is.
        command = await connection.create_process("exec env -i sh -c 'echo $$; exec sleep 600'")
        process = psutil.Process(int(await command.stdout.readline()))
        await asyncio.to_thread(getattr(cloud, event), "a")
        await connection.wait_closed()
        return command.returncode, is_alive(process)

    assert on_host(api.create_with_key()[0], work) == (None, survives)


def test_hosts_are_down_during_maintenance_and_come_back_the_same(cloud, api, clock):
    guest = api.create_with_key()[0]
    run(guest, "touch kept")
    cloud.maintenance("a", duration=60)
    api.state()
    with pytest.raises((asyncssh.ConnectionLost, ConnectionError)):
        run(guest, "true")
    clock.advance(60)
    api.state()
    assert run(guest, "ls").stdout == "kept\n"


def test_the_startup_script_runs_on_every_host_at_every_boot(cloud, api):
    script = "#!/usr/bin/env python3\nimport os\nprint(os.environ['TPU_WORKER_ID'], os.getcwd())"
    api.create("a", "v6e-16", metadata={"startup-script": script})
    homes = [cloud.host_folder("a", worker) for worker in range(4)]

    def logs_have(lines):
        logs = [(home / "startup-script.log").read_text() for home in homes]
        return all(log.count("\n") == lines for log in logs) and logs

    eventually(lambda: logs_have(1))
    cloud.reboot("a")
    assert eventually(lambda: logs_have(2)) == [f"{n} {home}\n" * 2 for n, home in enumerate(homes)]


def test_a_startup_script_starts_with_no_request_coming(cloud, api, clock, tmp_path):
    cloud.delay(create=100)
    proof = tmp_path / "proof"
    api.create(metadata={"startup-script": f"touch {shlex.quote(str(proof))}"})
    assert not proof.exists()
    clock.advance(100)
    assert eventually(proof.exists)


def test_startup_scripts_can_be_turned_off():
    with EmulatedCloud(startup_scripts=False) as cloud:
        Api(cloud).create(metadata={"startup-script": "echo ran"})
        assert list(cloud.host_folder("a").iterdir()) == []


def test_the_metadata_server_describes_its_own_host(api):
    guest = api.create_with_key("a", "v6e-16", {"deadline": "1"})[2]
    api.ok(
        "PATCH",
        "nodes/a",
        {"metadata": {"ssh-keys": f"{USER}:{PUBLIC_KEY}", "deadline": "2"}},
        updateMask="metadata",
    )
    attributes = ("deadline", "agent-worker-number", "accelerator-type", "instance-id", "absent")
    values = [metadata(guest, f"instance/attributes/{key}") for key in attributes]
    assert values == ["2", "2", "v6e-16", "a", "404"]
    assert metadata(guest, "instance/zone").endswith("/zones/us-east5-a")
    assert metadata(guest, "project/project-id") == "emulated-project"
    assert metadata(guest, "project/project-id", flavor="") == "403"


def test_a_hosts_token_serves_only_its_own_node_and_request(cloud, api):
    api.create("other")
    api.queue(of={"metadata": {"ssh-keys": f"{USER}:{PUBLIC_KEY}"}})
    token = metadata(api.guests("q-node")[0], "instance/service-accounts/default/token")
    host = Api(cloud, token=json.loads(token)["access_token"])
    assert host.state("q-node") == "READY"
    assert host.poll(host.ok("PATCH", "nodes/q-node", {}, updateMask="tags"))["done"]
    refused = [host.send("DELETE", "nodes/other"), host.send("GET", "nodes"), host.try_create("c")]
    assert [reply.status_code for reply in refused] == [403] * 3
    cloud.deny_service_account("q")
    assert "'tpu.nodes.delete' denied" in error_of(host.send("DELETE", "nodes/q-node"))[2]
    cloud.heal()
    host.ok("DELETE", "queuedResources/q", force="true")
    assert cloud.queued_resources() == []
    assert host.status("nodes/other") == 401


@pytest.mark.parametrize(
    ("accelerator_type", "slices", "devices", "hosts"),
    [("v6e-16", None, 16, 4), ("v6e-4", 2, 8, 2)],
)
def test_a_bare_jax_initialize_sees_every_device_over_loopback(
    api, accelerator_type, slices, devices, hosts
):
    keys = {"metadata": {"ssh-keys": f"{USER}:{PUBLIC_KEY}"}}
    api.queue("q", accelerator_type, slices=slices, of=keys)
    guests = [
        guest for name in (["q-0", "q-1"] if slices else ["q-node"]) for guest in api.guests(name)
    ]
    results = [json.loads(out.splitlines()[-1]) for out in run_on_all(guests, python(GATHER))]
    assert results == [[devices, list(range(hosts)), ["127.0.0.1"]]] * hosts


OWNER = """
import os, sys
from tests.emulator.test_hosts import detached
from tests.emulator.wire import Api
from tpukit._emulator import EmulatedCloud

cloud = EmulatedCloud().start()
process = detached(Api(cloud).create_with_key()[0])
if (child := os.fork()) == 0:
    cloud.stop()
    sys.stdin.read()
    os._exit(0)
print(process.pid, child, cloud.folder, flush=True)
sys.stdin.read()
"""


def test_a_killed_emulator_leaves_nothing_even_while_its_forked_child_lives():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=outside.ROOT, **pipes) as owner:
        pid, child, folder = owner.stdout.readline().split(maxsplit=2)
        process, folder = psutil.Process(int(pid)), Path(folder.strip())
        assert is_alive(process)
        assert folder.exists()
        os.kill(owner.pid, signal.SIGKILL)
        eventually(lambda: not folder.exists())
        assert not is_alive(process)
        assert is_alive(psutil.Process(int(child)))
