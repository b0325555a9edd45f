"""An upload to a slice leaves this machine once, and survives what may go wrong between hosts."""

import asyncio
import contextlib
import os
import socket
import ssl
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tpukit
from tests.hosts.sshd import Source, eventually, set_timeouts
from tests.link import slow_link
from tpukit._hosts.files import spread
from tpukit._hosts.remote import files
from tpukit._render.output import Console
from tpukit.errors import PreemptedError, RemoteError

SIZE = 2_000_000
# Runs tpukit's code on a host with something of Python's replaced first.
PYTHON = """#!{python} -IS
import os, socket, sys
if "utf8" not in sys.argv:
    os.execv({environment!r}, [{environment!r}, *sys.argv[1:]])
{change}
code, sys.argv = sys.argv[-2], sys.argv[-2:]
exec(code)
"""
FIREWALL = """
def drop(address, timeout):
    open(sys.argv[-1] + "/tries", "a").write("x")
    __import__('time').sleep(timeout)
    raise socket.timeout
socket.create_connection = drop
"""
BREAKS_MIDWAY = """
import ssl
def send(self, data, sent=[], real=ssl.SSLSocket.sendall):
    sent.append(len(data))
    real(self, data if len(sent) < 6 else data[:1000])
    if len(sent) == 6:
        raise ConnectionResetError
ssl.SSLSocket.sendall = send
"""
# As when packets are lost: the client gives up long before sshd does.
MISSES_THE_DROP = """
def linger(reason=None, real=sys.exit):
    if "cut short" in str(reason):
        __import__('time').sleep(45)
        open(sys.argv[-1] + "/noticed", "w")
    real(reason)
sys.exit = linger
"""
FULL_DISK = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
"""
IMPATIENT = """
import ssl
def shorten(self, seconds, real=socket.socket.settimeout):
    if seconds == 30:
        self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    real(self, 0.3 if seconds == 30 else seconds)
ssl.SSLSocket.settimeout = shorten
"""
STALLS = """
import ssl
def stall(self, mode, real=socket.socket.makefile):
    file = real(self, mode)
    class Late:
        __enter__, __exit__ = lambda self: self, lambda *_: file.close()
        def read(self, size, pauses=[2]):
            __import__('time').sleep(pauses.pop() if pauses else 0)
            return file.read(size)
    return Late()
ssl.SSLSocket.makefile = stall
"""


@pytest.fixture
def link(through_iap):
    if through_iap:
        pytest.skip("The link that counts bytes is a route of its own.")
    with slow_link(round_trip=0, megabits=400) as link:
        yield link


@pytest.fixture
def servers(start_sshd):
    return [start_sshd() for _ in range(3)]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").write_bytes(os.urandom(SIZE))
    return tmp_path / "data"


@pytest.fixture
def changed_host(start_sshd, tmp_path):
    def start(change):
        program = tmp_path / f"python-{zlib.crc32(change.encode())}"
        python = psutil.Process().exe()
        program.write_text(PYTHON.format(python=python, environment=sys.executable, change=change))
        program.chmod(0o755)
        return start_sshd(TPUKIT_HOST_PYTHON=program)

    return start


def copies_sent(link, handle, servers, data):
    before = link.up
    handle.upload(data)
    assert all((each.home / "data").read_bytes() == data.read_bytes() for each in servers)
    return (link.up - before) / SIZE


def helpers(servers):
    found = [process for server in servers for process in server.processes()]
    return [each for each in found if "utf8" in (each.info["cmdline"] or ())]


def leftovers(servers):
    folders = [each for server in servers for each in (server.home, server.folder / "tmp")]
    found = []
    for path in (path for folder in folders for path in folder.iterdir()):
        with contextlib.suppress(FileNotFoundError):  # A host may be removing its draft.
            if path.is_file() and path.stat().st_size:
                found.append(path.name)
    return found


def after(monkeypatch, sent, action):
    """Act once, while the upload has sent about that many bytes and waits."""
    blocks, pending = spread._blocks, [action]

    def counted(pieces, start):
        for block in blocks(pieces, start):
            if (start := start + len(block)) > sent and pending:
                pending.pop()()
            yield block

    monkeypatch.setattr(spread, "_blocks", counted)


def test_what_any_host_lacks_is_sent_once(link, box, servers, tmp_path):
    tree = tmp_path / "tree"
    tree.mkdir()
    contents = {"a": os.urandom(SIZE // 2), "b": b"", "c": os.urandom(SIZE // 2), "d": b"x" * SIZE}
    for name, content in contents.items():
        (tree / name).write_bytes(content)
    assert box.upload(tree).copied == 12
    assert SIZE < link.up < 1.1 * SIZE
    for server, names in zip(servers, ["a", "ac", "bc"], strict=True):
        for name in names:
            (server.home / "tree" / name).unlink()
    kept = (servers[0].home / "tree/c").stat().st_ino
    assert box.upload(tree).copied == 5
    assert link.up < 2.2 * SIZE
    assert (servers[0].home / "tree/c").stat().st_ino == kept
    for server in servers:
        assert {e.name: e.read_bytes() for e in (server.home / "tree").iterdir()} == contents
    assert not leftovers(servers)


def test_a_host_behind_a_firewall_gets_its_own_copy_and_is_not_asked_again(
    link, connect, start_sshd, changed_host, data
):
    servers = [start_sshd(), changed_host(FIREWALL), start_sshd()]
    box = set_timeouts(connect(Source(servers)), peer_connect=0.5)
    for _ in range(2):
        data.write_bytes(os.urandom(SIZE))
        assert 2 < copies_sent(link, box, servers, data) < 2.2
    assert (servers[1].home / "tries").read_text() == "x"


def test_a_host_that_loses_its_neighbour_gets_only_the_rest(
    link, connect, start_sshd, changed_host, data
):
    servers = [changed_host(BREAKS_MIDWAY), start_sshd(), start_sshd()]
    assert 1.3 < copies_sent(link, connect(Source(servers)), servers, data) < 1.7


@pytest.mark.parametrize("workers", [[1], [0, 1, 2]])
def test_an_upload_outlives_dropped_connections_and_still_spreads(
    link, box, servers, data, monkeypatch, workers
):
    after(monkeypatch, SIZE / 2, lambda: [servers[each].disconnect() for each in workers])
    assert copies_sent(link, box, servers, data) < 2.2
    eventually(lambda: leftovers(servers) == ["data"] * 3)


@pytest.mark.parametrize("is_call", [False, True])
def test_nobody_waits_for_a_neighbour_that_has_not_noticed_its_dropped_connection(
    connect, start_sshd, changed_host, data, monkeypatch, is_call
):
    servers = [changed_host(MISSES_THE_DROP), start_sshd()]
    box, noise = connect(Source(servers)), os.urandom(2 * SIZE)
    after(monkeypatch, SIZE / 2, servers[0].disconnect)
    if is_call:
        assert box.call(zlib.crc32, noise) == [zlib.crc32(noise)] * 2
    else:
        box.upload(data)
        assert (servers[1].home / "data").read_bytes() == data.read_bytes()
    assert not (servers[0].home / "noticed").exists()


def test_a_host_that_stops_reading_gets_the_rest_later(
    link, connect, start_sshd, changed_host, data
):
    servers = [changed_host(IMPATIENT), changed_host(STALLS), start_sshd()]
    assert 1.1 < copies_sent(link, connect(Source(servers)), servers, data) < 2.1


@pytest.mark.parametrize(("sent", "size"), [(1, SIZE + 100), (SIZE / 2, SIZE)])
def test_a_file_that_is_saved_while_it_is_sent_arrives_whole(
    box, servers, data, monkeypatch, sent, size
):
    after(monkeypatch, sent, lambda: data.write_bytes(os.urandom(size)))
    assert box.upload(data).copied == 3
    assert all((each.home / "data").read_bytes() == data.read_bytes() for each in servers)


def test_a_log_that_keeps_growing_is_sent(box, servers, data, monkeypatch):
    def chunks(root, entry, read=files.chunks):
        with data.open("ab") as log:
            log.write(b"more")
        return read(root, entry)

    monkeypatch.setattr(files, "chunks", chunks)
    box.upload(data)
    assert all((each.home / "data").read_bytes() == data.read_bytes()[:-4] for each in servers)


def test_a_host_that_dies_ends_the_upload(box, source, servers, data, monkeypatch):
    def die():
        source.lost = PreemptedError("It is gone.")
        servers[1].close()

    after(monkeypatch, SIZE / 2, die)
    with pytest.raises(PreemptedError):
        box.upload(data)
    eventually(lambda: not helpers(servers))
    assert set(leftovers(servers[::2])) <= {"data"}


def test_ctrl_c_leaves_no_process_and_no_part_of_a_file(box, servers, data, monkeypatch):
    halfway, ended, drain = threading.Event(), threading.Event(), Console.drain

    def pause():
        eventually(lambda: len(leftovers(servers)) == 3)
        halfway.set()
        ended.wait(60)

    def interrupt(console):
        if halfway.is_set():
            halfway.clear()
            raise KeyboardInterrupt
        return drain(console)

    after(monkeypatch, SIZE / 2, pause)
    monkeypatch.setattr(Console, "drain", interrupt)
    with pytest.raises(KeyboardInterrupt):
        box.upload(data)
    ended.set()
    eventually(lambda: not helpers(servers))
    assert not leftovers(servers)


def test_only_a_holder_of_the_key_is_served(link, box, servers, data, monkeypatch, tmp_path):
    (tmp_path / "other.pem").write_text(spread._new_key())
    say, silent, refused = spread.say, [], []

    async def call_first(process, value):
        if isinstance(value, list) and value:  # A neighbour's address.
            silent.append(socket.create_connection(tuple(value)))
            for has_key in (False, True):
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                if has_key:
                    context.load_cert_chain(tmp_path / "other.pem")
                with (
                    pytest.raises((ssl.SSLError, ConnectionError)),
                    context.wrap_socket(socket.create_connection(tuple(value))) as caller,
                ):
                    caller.recv(1)
                refused.append(value[0])
            listening = [c for e in helpers(servers) for c in e.net_connections()]
            assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        await say(process, value)

    monkeypatch.setattr(spread, "say", call_first)
    assert copies_sent(link, box, servers, data) < 1.1
    assert len(refused) == 4
    for each in silent:
        each.close()


def test_a_disk_that_fills_in_mid_chain_keeps_its_old_file(connect, start_sshd, changed_host, data):
    servers = [start_sshd(), changed_host(FULL_DISK), start_sshd()]
    for each in servers:
        (each.home / "data").write_bytes(b"old")
    with pytest.raises(RemoteError, match=r"worker 1.*cannot be written"):
        connect(Source(servers)).upload(data)
    eventually(lambda: not helpers(servers))
    assert leftovers(servers) == ["data"] * 3
    assert (servers[1].home / "data").read_bytes() == b"old"
    assert {(e.home / "data").read_bytes() for e in servers} <= {b"old", data.read_bytes()}


def test_a_host_that_cannot_write_is_named(box, servers, data):
    (servers[1].home / "inside").write_text("mine")
    with pytest.raises(RemoteError, match=r"worker 1.*cannot be written"):
        box.upload(data, "inside/data")
    assert (servers[1].home / "inside").read_text() == "mine"


def test_more_uploads_at_once_than_an_emulated_host_allows_on_a_connection(
    cloud, data, monkeypatch
):
    hear, all_have_begun, begun = spread.hear, asyncio.Event(), set()

    async def hear_together(process):
        begun.add(process)
        if len(begun) == 2 * 11:
            all_have_begun.set()
        await asyncio.wait_for(all_have_begun.wait(), 60)
        return await hear(process)

    monkeypatch.setattr(spread, "hear", hear_together)
    with tpukit.tpu("v4-16") as tpu, ThreadPoolExecutor(11) as threads:
        list(threads.map(lambda number: tpu.upload(data, f"copy-{number % 2}"), range(11)))
        tpu.run(f"cmp copy-0 {data} && cmp copy-1 {data}")
