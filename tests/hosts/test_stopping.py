"""Work that is stopped leaves no process, and other work is left alone."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from tests.hosts.sshd import eventually, set_timeouts
from tpukit._hosts.commands import stopping
from tpukit._hosts.remote import stopping as on_host
from tpukit._kinds._shared.host_methods import run_cell
from tpukit.errors import RemoteError, WaitTimeoutError

# Each ignores gentle signals. They are in a session of their own, orphaned, and without variables.
STRAYS = """
trap '' INT TERM
setsid sleep 601 &
(setsid sleep 602 &)
(env -i TEST_HOST=$TEST_HOST setsid sleep 603 &) >/dev/null 2>&1
trap - INT TERM
"""


@pytest.fixture(params=["plain", "supervised"])
def host(request, box):
    box._hosts.rejoins = request.param == "supervised"
    return box.workers(0)


def test_ctrl_c_ends_strays_and_spares_other_work(host, servers):
    def interrupt():
        eventually(lambda: len(servers[0].sleeps()) == 6)
        os.kill(os.getpid(), signal.SIGINT)

    host.run("(setsid sleep 700 &) >/dev/null 2>&1")
    host.submit("sleep 701")
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        host.run(f"{STRAYS} sleep 600")
    assert servers[0].sleeps() == [700, 701]


def test_a_timeout_also_clears_hosts_where_the_command_had_ended(box, servers):
    box.run("true")
    with pytest.raises(WaitTimeoutError, match="and was stopped"):
        box.run(f"{STRAYS} touch up; [ $TPUKIT_WORKER = 0 ] || sleep 600", timeout=3)
    assert all((server.home / "up").exists() for server in servers)
    assert [server.sleeps() for server in servers] == [[], []]


def test_cancel_ends_strays_also_where_the_job_has_failed(box, servers):
    job = box.submit(f"{STRAYS} [ $TPUKIT_WORKER = 0 ] && exit 3; sleep 600")
    eventually(lambda: job.status == "failed" and len(servers[1].sleeps()) == 4)
    eventually(lambda: servers[0].sleeps() == [601, 602, 603])
    job.cancel()
    assert [server.sleeps() for server in servers] == [[], []]
    assert [(each.status, each.exit_code) for each in job.results] == [
        ("failed", 3),
        ("cancelled", 143),
    ]
    eventually(lambda: not any(server.processes() for server in servers))


def start_and_hang(script):
    subprocess.run(["bash", "-c", script])
    time.sleep(600)


def test_ctrl_c_in_a_call_ends_its_strays_and_restart_python_all_the_rest(box, servers):
    def interrupt():
        eventually(lambda: [len(server.sleeps()) for server in servers] == [5, 5])
        os.kill(os.getpid(), signal.SIGINT)

    pids = box.call(os.getpid)
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        box.call(lambda: (os.system("(setsid sleep 700 &)"), 1 / 0))
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        box.call(start_and_hang, f"{STRAYS} sleep 600")
    assert [server.sleeps() for server in servers] == [[700], [700]]
    assert box.call(os.getpid) == pids
    box.restart_python()
    assert [server.sleeps() for server in servers] == [[], []]


def test_a_python_that_dies_takes_its_strays_along(box, servers):
    with pytest.raises(RemoteError, match="died"):
        box.workers(0).call(lambda: (subprocess.run(["bash", "-c", STRAYS]), os._exit(1)))
    assert servers[0].sleeps() == []


def test_a_job_shows_at_once_that_it_has_died_on_one_host(box):
    job = box.submit("[ $TPUKIT_WORKER = 1 ] && exit 3; sleep 600")
    eventually(lambda: job.results[1].exit_code == 3)
    assert [each.status for each in job.results] == ["running", "failed"]
    assert job.status == "failed"
    assert "failed with code 3 on worker 1, running on worker 0" in repr(job)
    job.cancel()


def test_a_launchers_worker_gets_one_signal_and_time_to_save(box, servers):
    (servers[0].home / "launch.py").write_text(
        "import os, signal, time\n"
        # Each holds the signal back until it is ready for it.
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "if worker := os.fork():\n"
        "    signal.signal(signal.SIGTERM, lambda *_: os.kill(worker, signal.SIGTERM))\n"
        "    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])\n"
        "    os.wait()\n"
        "else:\n"
        "    os.setsid()\n"
        "    signal.signal(signal.SIGTERM, lambda *_: print('told'))\n"
        "    print('ready'); signal.sigwait([signal.SIGTERM]); print('told')\n"
        "    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])\n"
        "    time.sleep(0.5); print('saved')\n"
    )
    job = box.workers(0).submit(["python", "launch.py"])
    eventually(job.logs)
    job.cancel()
    assert job.logs() == "[0] ready\n[0] told\n[0] saved\n"


def test_a_job_whose_processes_carry_no_mark_is_cancelled(box, servers):
    """As the first release started them: a lock that is held, and the id of a session."""
    job = box.workers(0).submit("true")
    job.wait()
    (folder,) = servers[0].home.glob(".tpukit/jobs/*/")
    (folder / "exit").unlink()
    script = "exec 9>alive; flock 9; echo $$ >pid; setsid sleep 601 & sleep 600"
    variables = {"TEST_HOST": servers[0].mark, "PATH": os.defpath}
    old = subprocess.Popen(
        ["bash", "-c", script], cwd=folder, env=variables, start_new_session=True
    )
    eventually(lambda: servers[0].sleeps() == [600, 601])
    (found,) = box.jobs()
    assert found.status == "running"
    found.cancel()
    assert (found.status, servers[0].sleeps()) == ("cancelled", [])
    old.wait()


def test_a_host_that_cannot_be_told_is_named(box, servers, capsys):
    def interrupt():
        eventually(lambda: servers[0].sleeps())
        # Its connection stays open, and no new command starts on it.
        for session in servers[0].sessions():
            session.suspend()
        os.kill(os.getpid(), signal.SIGINT)

    set_timeouts(box, stop_answer=0.5)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        box.workers(0).run("sleep 600", stream=False)
    assert "Worker 0 did not answer, so it may still run there." in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("variables", [{}, {"XDG_SESSION_ID": "1", "EMULATED_TPU_HOST": "x"}])
def test_on_the_users_own_machine_a_survivor_is_named_and_sudo_is_not_tried(monkeypatch, variables):
    def refuse(pid, number):
        raise PermissionError

    mark = stopping.new_mark()
    child = subprocess.Popen(["sleep", "60"], env={on_host.VARIABLE: mark}, start_new_session=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        patch.setattr(os, "kill", refuse)
        patch.setattr(subprocess, "run", lambda words, **_: pytest.fail(f"It ran {words}"))
        survivors = on_host.end(mark)
    child.kill()
    child.wait()
    assert [each.split()[1] for each in survivors] == [str(child.pid)]


def interrupt_once(condition):
    def watch():
        eventually(condition)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch).start()


@pytest.mark.parametrize("kind", ["Pool", "ProcessPoolExecutor"])
@pytest.mark.parametrize("is_older", [False, True])
def test_ctrl_c_ends_a_pool_at_work_and_spares_an_earlier_cells_server(
    box, servers, capsys, kind, is_older
):
    host = box.workers(0)
    imports = "from multiprocessing import *; from concurrent.futures import *; import subprocess"
    run_cell(host, f"{imports}; server = subprocess.Popen(['sleep', '700'])", {}, [])
    start = f"pool = {kind}(2); list(pool.map(abs, [1, 2]))"
    if is_older:
        run_cell(host, start, {}, [])
    work = "list(pool.map(subprocess.call, [['sleep', '600']] * 50))"
    interrupt_once(lambda: servers[0].sleeps() == [600, 600, 700])
    with pytest.raises(KeyboardInterrupt):
        run_cell(host, work if is_older else f"{start}; {work}", {}, [])
    assert host.call(lambda: len(multiprocessing.active_children())) == [0]
    assert servers[0].sleeps() == [700]
    assert "stopped" not in capsys.readouterr().err


def test_a_daemon_that_took_the_works_variables_is_spared(box, servers):
    host = box.workers(0)
    host.run("mkfifo asked")
    host.submit("sleep 700 & read -r mark < asked; TPUKIT_COMMAND=$mark sleep 601; wait")
    eventually(lambda: servers[0].sleeps() == [700])
    job = host.submit("echo $TPUKIT_COMMAND > asked; sleep 600")
    eventually(lambda: servers[0].sleeps() == [600, 601, 700])
    job.cancel()
    assert servers[0].sleeps() == [700]
