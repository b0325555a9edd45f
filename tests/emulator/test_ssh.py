"""What an SSH client can do on a host."""

import asyncio
import os
import signal
import subprocess

import asyncssh
import pytest

from tests import outside
from tests.emulator.wire import KEY, PUBLIC_KEY, USER, on_host, run, run_on_all

OTHER_KEY = asyncssh.generate_private_key("ssh-ed25519")
OTHER_PUBLIC_KEY = OTHER_KEY.export_public_key().decode().strip()


@pytest.fixture
def guest(api):
    return api.create_with_key()[0]


def admitted(guest, **login):
    try:
        return on_host(guest, lambda connection: connection.run("true"), **login).exit_status == 0
    except asyncssh.PermissionDenied:
        return False


def test_a_command_has_input_two_outputs_and_an_exit_code(guest):
    result = run(guest, "cat; echo err >&2; exit 7", input="in", check=False)
    assert (result.stdout, result.stderr, result.exit_status) == ("in", "err\n", 7)


def test_megabytes_of_binary_data_pass_both_ways_unchanged(guest):
    data = os.urandom(6_000_000)
    assert run(guest, "cat", input=data, encoding=None).stdout == data


def test_a_command_that_ignores_a_large_input_still_ends(guest):
    assert run(guest, "echo done", input=b"x" * 6_000_000, encoding=None).stdout == b"done\n"


def test_a_writer_waits_while_the_client_does_not_read(cloud, guest):
    async def work(connection):
        command = "head -c 40000000 /dev/zero; touch written"
        process = await connection.create_process(command, encoding=None)
        await process.stdout.readexactly(1)
        await connection.run("sleep 0.5")
        early = (cloud.host_folder("a") / "written").exists()
        return early, len((await process.wait()).stdout)

    assert on_host(guest, work) == (False, 39_999_999)


@pytest.mark.parametrize("emulator_ignores_it", [False, True])
def test_a_signal_reaches_the_command_and_is_reported(guest, emulator_ignores_it):
    async def work(connection):
        process = await connection.create_process("echo up; exec sleep 600")
        await process.stdout.readline()
        process.send_signal("INT")
        return (await process.wait()).exit_signal[0]

    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_IGN if emulator_ignores_it else before)
    try:
        assert on_host(guest, work) == "INT"
    finally:
        signal.signal(signal.SIGINT, before)


def test_an_interactive_shell_has_a_terminal_that_resizes_and_interrupts(guest):
    async def work(connection):
        shell = await connection.create_process(term_type="xterm", term_size=(91, 33))
        shell.stdin.write("stty size\n")
        await shell.stdout.readuntil("33 91")
        shell.change_terminal_size(120, 40)
        shell.stdin.write("stty size; sh -c 'echo $((6*7))up; exec sleep 600'\n")
        await shell.stdout.readuntil("40 120")
        await shell.stdout.readuntil("42up")
        shell.stdin.write("\x03")
        shell.stdin.write("exit 5\n")
        return (await shell.wait()).exit_status

    assert on_host(guest, work) == 5


def test_sftp_paths_are_relative_to_home(cloud, guest):
    async def work(connection):
        async with connection.start_sftp_client() as sftp:
            await sftp.makedirs("data/deep")
            async with sftp.open("data/deep/x", "wb") as file:
                await file.write(b"\0\xff")
            await sftp.symlink("deep/x", "data/link")
            return await sftp.realpath("."), await sftp.readlink("data/link")

    home = cloud.host_folder("a")
    assert on_host(guest, work) == (str(home), "deep/x")
    assert (home / "data/link").read_bytes() == b"\0\xff"


async def _shout(reader, writer):
    writer.write((await reader.readline()).upper())
    writer.close()


async def _ask(opening):
    reader, writer = await opening
    writer.write(b"hello\n")
    answer = await reader.readline()
    writer.close()
    return answer


def test_ports_forward_in_both_directions(guest):
    async def work(connection):
        async with await asyncio.start_server(_shout, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            back = await connection.forward_remote_port("127.0.0.1", 0, "127.0.0.1", port)
            return await _ask(connection.open_connection("127.0.0.1", back.get_port()))

    assert on_host(guest, work) == b"HELLO\n"


def test_unix_sockets_forward_in_both_directions(cloud, guest):
    near, far = str(cloud.folder / "near"), str(cloud.host_folder("a") / "far")

    async def work(connection):
        async with await asyncio.start_unix_server(_shout, near):
            await connection.forward_remote_path(far, near)
            return await _ask(connection.open_unix_connection(far))

    assert on_host(guest, work) == b"HELLO\n"


def test_forwarding_stays_on_loopback_and_in_the_emulators_folder(guest, tmp_path):
    async def work(connection):
        # 127.1 is not among the names that a host takes for loopback, yet leads nowhere else.
        with pytest.raises(asyncssh.ChannelOpenError, match="Connection refused"):
            await connection.open_connection("127.1", port)
        with pytest.raises(asyncssh.ChannelListenError):
            await connection.forward_remote_port("127.1", 0, "127.0.0.1", port)
        with pytest.raises(asyncssh.ChannelListenError):
            await connection.forward_remote_path(str(tmp_path / "s"), str(tmp_path / "t"))
        with pytest.raises(asyncssh.ChannelOpenError, match="Connection refused"):
            await connection.open_unix_connection(str(tmp_path / "s"))

    port = int(guest["ssh-port"])
    on_host(guest, work)
    assert list(tmp_path.iterdir()) == []


def test_only_the_key_in_the_metadata_logs_in_and_only_as_its_user(guest):
    assert admitted(guest)
    assert not admitted(guest, key=OTHER_KEY)
    assert not admitted(guest, user="bob")


def test_a_patch_of_the_metadata_replaces_the_keys(api, guest):
    metadata = {"ssh-keys": f"bob:{OTHER_PUBLIC_KEY} bob"}
    api.ok("PATCH", "nodes/a", {"metadata": metadata}, updateMask="metadata")
    assert admitted(guest, user="bob", key=OTHER_KEY)
    assert not admitted(guest)


def test_project_keys_count_unless_the_node_blocks_them(cloud, api, guest):
    cloud.project_metadata({"ssh-keys": f"{USER}:{OTHER_PUBLIC_KEY}"})
    blocking = api.create_with_key("b", metadata={"block-project-ssh-keys": "TRUE"})[0]
    assert admitted(guest, key=OTHER_KEY)
    assert not admitted(blocking, key=OTHER_KEY)


def test_a_key_with_an_expiry_stops_working(cloud, api, clock):
    terms = '{"userName":"ada@example.com","expireOn":"2027-01-16T00:00:00+0000"}'
    keys = {"ssh-keys": f"{USER}:{PUBLIC_KEY} google-ssh {terms}"}
    guest = api.create_with_key(metadata=keys)[0]
    assert admitted(guest)
    clock.advance(86400)
    assert not admitted(guest)


def test_os_login_admits_imported_keys_and_ignores_metadata(cloud, api, guest):
    cloud.project_metadata({"enable-oslogin": "TRUE"})
    path = "/v1/users/ada@example.com:importSshPublicKey"
    profile = api.ok("POST", path, {"key": OTHER_PUBLIC_KEY})["loginProfile"]
    assert admitted(guest, user=profile["posixAccounts"][0]["username"], key=OTHER_KEY)
    assert not admitted(guest)
    assert admitted(api.create_with_key("b", metadata={"enable-oslogin": "FALSE"})[0])


def test_64_hosts_each_answer_with_their_own_number(api):
    guests = api.create_with_key("big", "v6e-256")
    assert run_on_all(guests, "echo $TPU_WORKER_ID") == [f"{n}\n" for n in range(64)]
    assert len({guest["ssh-ed25519"] for guest in guests}) == 64


@pytest.mark.needs("ssh")
def test_openssh_runs_commands_with_and_without_a_terminal(cloud, guest, tmp_path):
    key, known = tmp_path / "key", tmp_path / "known"
    KEY.write_private_key(key)
    key.chmod(0o600)
    known.write_text(f"[127.0.0.1]:{guest['ssh-port']} ssh-ed25519 {guest['ssh-ed25519']}\n")
    options = [f"UserKnownHostsFile={known}", "BatchMode=yes", "IdentityAgent=none"]
    ssh = [outside.program("ssh"), "-F", os.devnull, "-i", key, "-p", guest["ssh-port"]]
    ssh += [f"-o{option}" for option in options]

    def through(*words, text=""):
        done = subprocess.run([*ssh, *words], input=text, capture_output=True, text=True)
        return done.returncode, done.stdout

    target, home = f"{USER}@127.0.0.1", cloud.host_folder("a")
    assert through(target, "cat; pwd; exit 3", text="x\n") == (3, f"x\n{home}\n")
    assert through("-tt", target, "test -t 0 && echo terminal") == (0, "terminal\n")
