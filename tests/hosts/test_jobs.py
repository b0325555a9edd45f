import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.hosts.sshd import Spec, eventually, kill, set_timeouts
from tpukit.errors import (
    ConflictError,
    InvalidSpecError,
    PreemptedError,
    RemoteError,
    WaitTimeoutError,
)

UNTIL_GO = "echo begun; until [ -e go ]; do sleep 0.05; done; echo done $TPUKIT_WORKER"


def go(servers):
    for server in servers:
        (server.home / "go").touch()


def test_a_job_outlives_its_handle_and_a_new_one_finds_it(box, connect, source, servers):
    job = box.submit(UNTIL_GO, name="train")
    box._close_hosts()
    (found,) = connect(source).jobs()
    assert (found, found.name, found.status) == (job, "train", "running")
    go(servers)
    assert [each.stdout for each in found.wait()] == ["begun\ndone 0\n", "begun\ndone 1\n"]
    assert job.status == "succeeded"
    assert job.logs(lines=1) == "[0] done 0\n[1] done 1\n"


def test_a_running_name_gets_no_second_writer(box, connect, source, servers):
    def submit(handle):
        try:
            return handle.submit(f"echo x >> count; {UNTIL_GO}", name="train")
        except ConflictError:
            return None

    with ThreadPoolExecutor(3) as threads:
        (job,) = filter(None, threads.map(submit, [connect(source) for _ in range(3)]))
    go(servers)
    job.wait()
    assert [each.stdout for each in box.submit("cat count", name="train").wait()] == ["x\n"] * 2


def test_waiting_rides_out_an_outage_longer_than_the_ssh_timeout(connect, source, servers):
    job = connect(source, Spec().ssh(timeout=0.1)).submit(UNTIL_GO)
    servers[0].stop()

    def come_back():
        asked = len(source.authorized)
        eventually(lambda: len(source.authorized) > asked + 2)
        go(servers)
        servers[0].start()

    threading.Thread(target=come_back).start()
    assert [each.exit_code for each in job.wait()] == [0, 0]


def test_waiting_raises_a_loss_that_the_cloud_confirms(box, source, servers):
    job = box.submit(UNTIL_GO)
    source.lost = PreemptedError("taken back")
    servers[1].close()
    with pytest.raises(PreemptedError):
        job.wait()


def test_following_shows_each_line_once_across_a_drop(box, servers, capsys):
    job = box.submit(UNTIL_GO)

    def is_followed():
        # The job's own processes come and go, so asking one again could raise.
        return any("-I" in (each.info["cmdline"] or ()) for each in servers[0].processes())

    def drop():
        eventually(is_followed)
        servers[0].disconnect()
        go(servers)

    threading.Timer(0.5, drop).start()
    job.logs(follow=True)
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["[0] begun", "[0] done 0", "[1] begun", "[1] done 1"]


def test_a_timeout_leaves_the_job_running_and_cancel_ends_all_of_it(box, servers):
    job = box.submit("sleep 600 & sleep 600")
    with pytest.raises(WaitTimeoutError):
        job.wait(0.2)
    assert job.status == "running"
    job.cancel()
    assert job.status == "cancelled"
    assert not servers[0].sleeps()
    with pytest.raises(RemoteError, match="was cancelled"):
        job.wait()


def test_one_hosts_failure_is_raised_while_the_others_hang(box):
    set_timeouts(box, command_grace=0.1)
    job = box.submit("[ $TPUKIT_WORKER = 1 ] && { echo nan; exit 4; }; sleep 600")
    with pytest.raises(RemoteError, match=r"(?s)code 4 on worker 1.*nan.*still runs on worker 0"):
        job.wait()


def test_a_job_that_a_restart_ended_is_lost(box, servers):
    job = box.workers(0).submit("sleep 600")
    eventually(lambda: 600 in servers[0].sleeps())
    servers[0].stop()
    kill(sorted(servers[0].processes(), key=lambda each: each.info["cmdline"] == ["sleep", "600"]))
    servers[0].start()
    eventually(lambda: job.status == "lost")
    with pytest.raises(RemoteError, match="was lost"):
        job.wait()


def test_leaving_a_block_waits_only_for_its_own_jobs_and_shows_a_failure(
    box, connect, source, servers, capsys
):
    connect(source).submit("sleep 600")
    box.submit("sleep 0.3; touch finished; echo broke; exit 1")
    box._await_jobs()
    assert all((server.home / "finished").exists() for server in servers)
    assert "[1] broke" in capsys.readouterr().err


def test_a_job_gets_secrets_without_their_being_stored(connect, source, servers):
    job = connect(source, Spec().secrets(KEY="hunter22")).submit("echo ${#KEY} '<b>'")
    assert job.wait()[0].stdout == "8 <b>\n"
    files = [path for path in servers[0].home.rglob("*") if path.is_file()]
    assert not any("hunter22" in path.read_text() for path in files)
    assert "&lt;b&gt;" in job._repr_html_()


def test_a_secret_that_a_job_prints_stays_out_of_its_log(connect, source, servers):
    box = connect(source, Spec().secrets(KEY="hunter22"))
    box.submit("printf ${KEY:0:3}; sleep 0.1; echo ${KEY:3}; printf hun").wait()
    (log,) = servers[0].home.glob(".tpukit/jobs/*/log")
    assert log.read_text() == "***\nhun"


def test_writing_to_dev_stderr_does_not_empty_the_log(box):
    assert box.submit("echo a; echo b > /dev/stderr").wait()[0].stdout == "a\nb\n"


def test_what_keeps_a_job_is_not_taken_for_a_stray_python(box):
    assert "python" not in box.submit("cat /proc/$PPID/comm").wait()[0].stdout


@pytest.mark.parametrize("name", ["", "../up", "a\nb", 3])
def test_a_bad_name_starts_nothing(box, source, name):
    with pytest.raises(InvalidSpecError):
        box.submit("true", name=name)
    assert not source.authorized
