"""A timeout holds while hosts are set up."""

import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tpukit
from tests.relay import relay
from tests.scenes import eventually, press_ctrl_c, remains, small
from tpukit._core.handle import resource_of


@pytest.fixture
def gated(tmp_path):
    """A spec whose set-up notes each start, and ends once the file `go` exists."""
    script = f"cd {shlex.quote(str(tmp_path))}; echo >>began; until [ -e go ]; do sleep 0.1; done"
    yield small().setup(script)
    (tmp_path / "go").touch()


def test_a_create_whose_set_up_outlasts_the_timeout_leaves_nothing(cloud, gated):
    with pytest.raises(tpukit.WaitTimeoutError, match=r"set-up of .* had not ended after 15s"):
        gated.create(timeout=15)
    eventually(lambda: not remains(cloud))


def test_short_waits_add_up_to_one_set_up(cloud, gated, tmp_path):
    tpu = gated.create(wait=False)
    for _ in range(3):
        with pytest.raises(tpukit.WaitTimeoutError):
            tpu.wait(0.1)
    eventually((tmp_path / "began").exists)
    (tmp_path / "go").touch()
    assert tpu.wait().run("echo up")[0].stdout == "up\n"
    assert (tmp_path / "began").read_text() == "\n"


def test_a_set_up_that_fails_between_two_waits_is_reported_by_the_second(cloud, tmp_path):
    go = shlex.quote(str(tmp_path / "go"))
    tpu = small().setup(f"until [ -e {go} ]; do sleep 0.1; done; exit 3").create(wait=False)
    with pytest.raises(tpukit.WaitTimeoutError):
        tpu.wait(2)
    (tmp_path / "go").touch()
    with pytest.raises(tpukit.RemoteError, match="code 3"):
        tpu.wait(60)


def test_ctrl_c_ends_a_set_up_that_a_timeout_had_left_running(cloud, gated, monkeypatch):
    tpu = gated.create(wait=False)
    eventually(lambda: tpu.refresh().state == "READY")
    with pytest.raises(tpukit.WaitTimeoutError, match="set-up"):
        tpu.wait(0.1)
    running = resource_of(tpu)._preparation._call
    monkeypatch.setattr("tpukit._core.preparation.wait_for", lambda *_: press_ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        tpu.wait(60)
    eventually(lambda: running.done)
    assert tpu.refresh().state == "READY"


def test_a_delete_ends_another_threads_wait_for_the_set_up(cloud, gated, tmp_path):
    tpu = gated.create(wait=False)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(tpu.wait, 600)
        eventually((tmp_path / "began").exists)
        tpu.delete()
        error = waiting.exception(60)
    assert isinstance(error, tpukit.TpukitError)
    assert "timeout" not in str(error)


def test_a_script_exits_although_its_request_for_the_hosts_keys_hangs(cloud):
    small().name("dev").create()
    healed, held = threading.Event(), []
    program = (
        "import tpukit\n"
        "try: tpukit.tpu('v6e-4').zones('us-east5-a').name('dev').setup('true').create(timeout=8)\n"
        "except tpukit.WaitTimeoutError as error: print(error)"
    )

    def hook(method, path):
        if "getGuestAttributes" in path:
            held.append(path)
            healed.wait(120)

    with relay(cloud) as proxy:
        proxy.hook = hook
        environment = os.environ | cloud.environment() | {"TPUKIT_ENDPOINT": proxy.url}
        try:
            said = subprocess.check_output([sys.executable, "-c", program], env=environment)
        finally:
            healed.set()
    assert b"had not ended after 8s" in said
    assert len(held) <= 1  # A second try would follow after 30 seconds.
