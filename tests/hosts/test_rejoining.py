"""Work under supervision, which outlasts outages and is ended before a retry."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.hosts.sshd import Spec, eventually, set_timeouts
from tpukit.errors import PreemptedError, RemoteError, WaitTimeoutError

UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
def box(connect, source):
    box = connect(source, Spec().ssh(timeout=0.1))
    box._hosts.rejoins = True
    return box


def once_up(server, action):
    threading.Thread(target=lambda: eventually((server.home / "up").exists) and action()).start()


def outage(source, server):
    server.stop()
    asked = len(source.authorized)
    (server.home / "go").touch()
    eventually(lambda: len(source.authorized) > asked + 2)
    server.start()


def leftovers(server):
    return list(server.home.glob(".tpukit/jobs/run-*"))


def test_a_command_runs_once_and_loses_no_output_across_a_long_outage(box, source, servers):
    once_up(servers[0], lambda: outage(source, servers[0]))
    command = f"seq 200000; echo a >&2; echo x >> up; {UNTIL_GO}; cat up; echo b >/dev/stderr"
    (result,) = box.workers(0).run(f"{command}; exit 3", check=False, stream=False)
    assert result.stdout.split() == [*map(str, range(1, 200001)), "x"]
    assert (result.stderr, result.exit_code) == ("a\nb\n", 3)
    assert (box.jobs(), leftovers(servers[0])) == ([], [])


def test_a_call_outlasts_a_long_outage(box, source, servers):
    def work():
        Path("up").touch()
        while not Path("go").exists():
            time.sleep(0.05)
        return "done"

    once_up(servers[0], lambda: outage(source, servers[0]))
    assert box.workers(0).call(work) == ["done"]


def test_a_loss_that_the_cloud_confirms_ends_the_wait(box, source, servers):
    def preempt():
        servers[0].stop()
        source.lost = PreemptedError("taken back")

    once_up(servers[0], preempt)
    with pytest.raises(PreemptedError):
        box.workers(0).run("touch up; sleep 600")


def test_a_command_lost_to_a_restart_raises_and_is_stopped_on_the_others(box, servers):
    def restart():
        servers[0].stop()
        for process in servers[0].processes():
            with contextlib.suppress(psutil.NoSuchProcess):  # One ends with its connection.
                process.suspend()
        servers[0].close()
        servers[0].start()

    once_up(servers[0], restart)
    with pytest.raises(RemoteError, match="worker 0 of box was lost") as caught:
        box.run("echo x >> count; touch up; sleep 600", check=False)
    assert caught.value.exit_code is None
    assert (servers[0].home / "count").read_text() == "x\n"
    eventually(lambda: not servers[1].processes())


def test_hosts_that_wait_for_a_failed_one_are_stopped(box):
    set_timeouts(box, command_grace=0.2)
    with pytest.raises(RemoteError, match="stopped on worker 0") as caught:
        box.run("[ $TPUKIT_WORKER = 1 ] && exit 7; sleep 600")
    assert [each.exit_code for each in caught.value.results] == [130, 7]


def test_a_timeout_kills_even_a_command_that_ignores_interrupts(box, servers):
    with pytest.raises(WaitTimeoutError):
        box.run("trap '' INT TERM; sleep 600 & wait", timeout=0.5)
    eventually(lambda: not any(each.processes() or leftovers(each) for each in servers))


def test_ctrl_c_reaches_the_command(box, servers):
    once_up(servers[0], lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        box.workers(0).run(f"trap 'touch interrupted; exit' INT; touch up; {UNTIL_GO}")
    assert (servers[0].home / "interrupted").exists()


def test_a_child_left_in_the_background_does_not_hang_the_command(box):
    assert box.run("sleep 600 & echo started")[0].stdout == "started\n"


def test_ending_work_leaves_nothing_running_and_no_job_to_report(box, servers, capsys):
    def cut_off():
        servers[0].stop()
        os.kill(os.getpid(), signal.SIGINT)

    set_timeouts(box, discard_answer=0.1)
    box.submit("sleep 600")
    box.workers(1).call(int)
    once_up(servers[0], cut_off)
    with pytest.raises(KeyboardInterrupt):
        box.workers(0).run("touch up; sleep 600")
    servers[0].start()
    box._close_hosts()
    box._end_work()
    eventually(lambda: not any(each.processes() or leftovers(each) for each in servers))
    capsys.readouterr()
    box._await_jobs()
    assert capsys.readouterr().err == ""


def test_ending_work_opens_no_connection_if_there_was_none(box, source):
    box._end_work()
    assert not source.authorized
