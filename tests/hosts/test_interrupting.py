"""An interrupt or a failure ends one call, and costs a host its state only if it is stuck."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tpukit
from tests.hosts.sshd import Handle, eventually, set_timeouts
from tests.hosts.test_call import once_started, servers, shell, worker  # noqa: F401
from tpukit._hosts.python import zmtp
from tpukit.errors import RemoteError

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def _hurry(box, servers):
    set_timeouts(box, call_grace=2)  # A host that takes longer to react counts as stuck.
    for server in servers:
        for name in ("go", "save"):
            (server.home / name).unlink(missing_ok=True)


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def until_go():
    Path("started").touch()
    while not Path("go").exists():
        time.sleep(0.02)
    return "done"


def go(servers):
    for server in servers:
        (server.home / "go").touch()


def await_notice(text):
    """Needs `capsys`, and leaves the notice there."""
    eventually(lambda: text in sys.stderr.getvalue())


def save_slowly():
    while not Path("save").exists():
        time.sleep(0.02)
    time.sleep(1)


def interrupt_and_let_save(servers):
    ctrl_c()
    await_notice("has caught the interrupt")
    for server in servers:
        (server.home / "save").touch()


def test_a_host_whose_reply_is_slow_to_arrive_keeps_its_state(box, monkeypatch):
    def work():
        if worker() == 1:
            raise NameError("params")
        return b"large result"

    async def slowly(socket):
        frames = await receive(socket)
        if any(b"large result" in frame for frame in frames):
            await asyncio.sleep(4)
        return frames

    receive = zmtp.Socket.receive
    monkeypatch.setattr(zmtp.Socket, "receive", slowly)
    before = box.call(os.getpid)
    with pytest.raises(RemoteError, match="NameError") as caught:
        box.call(work)
    assert (caught.value.hint, box.call(os.getpid)) == (None, before)


@pytest.mark.usefixtures("capsys")
def test_ctrl_c_on_a_queued_call_withdraws_it_and_spares_the_running_one(
    box, source, servers, tmp_path
):
    elsewhere = Handle(source, tmp_path)
    before = box.call(os.getpid)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(elsewhere.call, until_go)
        set_timeouts(box, busy_notice=0.5)
        once_started(servers, lambda: (await_notice("busy with an earlier call"), ctrl_c()))
        try:
            eventually(lambda: all("running" in activity(server) for server in servers))
            with pytest.raises(KeyboardInterrupt):
                box.call(lambda: setattr(sys, "ran_anyway", True))
        finally:
            go(servers)
        assert first.result() == ["done"] * 2
    elsewhere._close_hosts()
    assert box.call(lambda: (os.getpid(), hasattr(sys, "ran_anyway"))) == [
        (each, False) for each in before
    ]


def activity(server):
    return (server.home / ".tpukit/engine/activity").read_text()


def test_code_that_catches_the_interrupt_has_time_to_save(box, servers, capsys):
    def train():
        try:
            until_go()
        except KeyboardInterrupt:
            save_slowly()
            sys.saved = True

    once_started(servers, lambda: interrupt_and_let_save(servers))
    with pytest.raises(KeyboardInterrupt):
        box.call(train)
    assert "has caught the interrupt" in capsys.readouterr().err
    assert box.call(lambda: sys.saved) == [True] * 2


def test_a_host_may_finish_saving_while_another_is_stuck(box, servers, capsys):
    def train():
        if worker() == 1:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            until_go()
        except KeyboardInterrupt:
            save_slowly()
            sys.checkpoint = True

    once_started(servers, lambda: interrupt_and_let_save(servers))
    with pytest.raises(KeyboardInterrupt):
        box.call(train)
    assert "restarted on worker 1," in capsys.readouterr().err
    assert box.call(lambda: hasattr(sys, "checkpoint")) == [True, False]


def test_a_second_ctrl_c_restarts_python_and_the_next_call_says_so(box, servers, capsys):
    def stubborn():
        while True:
            try:
                until_go()
            except KeyboardInterrupt:
                time.sleep(600)

    before = box.call(os.getpid)
    once_started(servers, lambda: (ctrl_c(), await_notice("Interrupt again"), ctrl_c()))
    with pytest.raises(KeyboardInterrupt):
        box.call(stubborn)
    assert not set(box.call(os.getpid)) & set(before)
    assert "its state was lost" in capsys.readouterr().err


def test_restart_python_ends_a_call_in_flight_and_the_handle_goes_on(box, servers):
    once_started(servers, box.restart_python)
    with pytest.raises(RemoteError, match="SIGKILL"):
        box.call(until_go)
    assert box.call(worker) == [0, 1]


def test_an_interrupted_cell_does_not_go_on_at_the_next_await(shell, servers):
    cell = (
        "import asyncio\nn = 0\nopen('started', 'w')\nwhile True: await asyncio.sleep(.01); n += 1"
    )
    once_started(servers, lambda: (time.sleep(0.2), ctrl_c()))
    with pytest.raises(KeyboardInterrupt):
        shell.run_cell_magic("tpu", "", cell)
    shell.run_cell_magic("tpu", "--fetch more", "m = n\nawait asyncio.sleep(.2)\nmore = n - m")
    assert shell.user_ns["more"] == [0, 0]


def test_calls_from_several_kernels_reach_all_hosts_in_one_order(cloud, capsys):
    code = """
import tpukit
tpukit.attach("box").workers(0).call(
    lambda: __import__("os").system("touch started; until [ -e go ]; do sleep 0.05; done")
)
"""

    def release():
        try:
            eventually(lambda: f"process {other.pid}," in capsys.readouterr().err, 20)
            early.append((folders[1] / "second").exists())
        finally:
            (folders[0] / "go").touch()

    with tpukit.tpu("v4-16").name("box") as tpu:
        set_timeouts(tpu, busy_notice=0.5)
        tpu.call(int)
        folders, early = [cloud.host_folder("box", n) for n in range(2)], []
        shared = cloud.environment() | {"TPUKIT_HOME": str(cloud.folder / "tpukit")}
        with subprocess.Popen([sys.executable, "-c", code], env=os.environ | shared) as other:
            eventually((folders[0] / "started").exists)
            threading.Thread(target=release).start()
            tpu.call(lambda: Path("second").touch())
    assert early == [False]


STUBBORN = """
import pathlib, time, tpukit
def stubborn():
    try:
        pathlib.Path("started").touch()
        time.sleep(100)
    except KeyboardInterrupt:
        pathlib.Path("caught").touch()
        time.sleep(100)
tpukit.attach("box").call(stubborn)
"""


@pytest.fixture
def script(cloud):
    """A TPU, and another process that is in a long call on it."""
    with tpukit.tpu("v6e-4").name("box") as tpu:
        tpu.call(int)
        shared = cloud.environment() | {"TPUKIT_HOME": str(cloud.folder / "tpukit")}
        with subprocess.Popen([sys.executable, "-c", STUBBORN], env=os.environ | shared) as other:
            try:
                eventually((cloud.host_folder("box", 0) / "started").exists)
                yield tpu, other
            finally:
                other.kill()


def test_a_script_that_ends_at_the_second_ctrl_c_still_restarts_python(cloud, script):
    _, other = script
    state = cloud.host_folder("box", 0) / ".tpukit/engine"
    other.send_signal(signal.SIGINT)
    eventually((cloud.host_folder("box", 0) / "caught").exists)
    other.send_signal(signal.SIGINT)
    other.wait(30)
    eventually((state / "exit").exists, 5)


def test_a_call_that_waits_behind_a_dead_callers_says_so(script, capsys):
    def restart():
        try:
            told.append(eventually(lambda: "busy with an earlier" in capsys.readouterr().err, 20))
        finally:
            tpu.restart_python()

    (tpu, other), told = script, []
    other.kill()
    other.wait()
    set_timeouts(tpu, busy_notice=0.5)
    with ThreadPoolExecutor() as pool:
        pool.submit(restart)
        with pytest.raises(RemoteError, match="died"):
            tpu.call(int)
    assert told
