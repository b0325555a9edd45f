"""SSH within the limits of real servers, and of the client's own process."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tpukit
from tests.hosts.sshd import Source, eventually
from tests.scenes import small


def script(code, cloud):
    """What a user's script prints, in a process of its own."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | cloud.environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_sixty_commands_at_once_outnumber_sshds_sessions(connect, start_sshd):
    server = start_sshd()
    box = connect(Source([server]))

    def meet(folder):
        command = f"mkdir -p {folder}; touch {folder}/$$; "
        command += f"until [ $(ls {folder} | wc -l) = 60 ]; do sleep 0.5; done"
        return box.run(command, stream=False, timeout=120)[0].exit_code

    with ThreadPoolExecutor(60) as threads:
        for folder in ("first", "second"):
            assert list(threads.map(meet, [folder] * 60)) == [0] * 60
    assert (server.folder / "log").read_text().count("Accepted publickey") < 12


def test_a_key_that_is_slow_to_arrive_is_refused_too_seldom_for_a_ban(connect, start_sshd):
    server = start_sshd()
    source = Source([server])
    source.installs_key = False

    def arrive():
        eventually(lambda: source.authorized)
        time.sleep(3)
        server.authorized_keys.write_text(source.authorized[0])

    threading.Thread(target=arrive).start()
    connect(source).run("true")
    assert 1 <= (server.folder / "log").read_text().count("authenticating user") <= 2


def test_the_limit_on_open_files_is_raised_for_all_handles_together(cloud):
    for name in "ab":
        tpukit.tpu("v6e-16").name(name).create()
    said = script(
        """
        import resource, tpukit
        files = resource.RLIMIT_NOFILE
        resource.setrlimit(files, (256, resource.getrlimit(files)[1]))
        handles = [tpukit.attach(name) for name in "ab"]
        for handle in handles:
            handle.workers(0).run("true")
            print(resource.getrlimit(files)[0] - 256)
        """,
        cloud,
    )
    one, both = map(int, said.split())
    assert both == 2 * one > 0


def test_running_out_of_open_files_says_so(cloud):
    cloud.bare_hosts()
    tpukit.tpu("v6e-256").zones("us-east5-b").name("big").create()
    said = script(
        """
        import resource, tpukit
        tpu = tpukit.attach("big", "us-east5-b")
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        try:
            tpu.run("true")
        except tpukit.TpukitError as error:
            print(error)
        """,
        cloud,
    )
    assert "too many open files to connect to 64 hosts" in said
    assert "ulimit -n" in said


def test_under_uvloop_a_quiet_host_is_not_called_silent(cloud):
    small().name("a").create()
    said = script(
        """
        import asyncio, tpukit, uvloop
        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
        tpukit.attach("a").run("sleep 1; echo done")
        """,
        cloud,
    )
    assert "done" in said
    assert "No answer" not in said


def test_commands_work_after_nest_asyncio(cloud):
    """It is on Python 3.14 that they did not, where .ci/run also runs this."""
    small().name("a").create()
    said = script(
        """
        import nest_asyncio, tpukit
        nest_asyncio.apply()
        print(tpukit.attach("a").run("echo $((6 * 7))", timeout=60, stream=False)[0].stdout)
        """,
        cloud,
    )
    assert "42" in said


def test_os_login_keys_expire_and_are_renewed_by_the_next_connection(sim):
    sim.project_metadata({"enable-oslogin": "TRUE"})
    small().name("a").create().run("true")
    (imported,) = [call for call in sim.calls if "importSshPublicKey" in call.path]
    days = (int(imported.body["expirationTimeUsec"]) / 1e6 - sim.clock.now()) / 86400
    assert days == pytest.approx(7, abs=0.01)
    sim.clock.advance(8 * 86400)
    assert tpukit.attach("a").run("echo in")[0].stdout == "in\n"


def test_a_full_os_login_profile_says_how_to_make_room(sim):
    sim.project_metadata({"enable-oslogin": "TRUE"})
    sim.fail(400, "Login profile size exceeds 32 KiB.", path="importSshPublicKey", times=None)
    with small() as tpu, pytest.raises(tpukit.TpukitError, match="os-login ssh-keys remove"):
        tpu.run("true")
