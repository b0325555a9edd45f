"""SSH through Identity-Aware Proxy, on a cloud whose hosts answer no other way."""

import contextlib
import itertools
import logging
import os
import random
import re
import shlex
import socket
import subprocess
import sys
import threading
import time
import traceback

import aiohttp
import google.auth.credentials
import pytest
import requests

import tpukit
from tests import outside
from tests.emulator.test_evidence import only_through
from tests.hosts import https_proxy, iap_relay
from tests.hosts.network import ADDRESS, Network
from tests.hosts.sshd import Source, eventually, set_timeouts
from tests.scenes import A, B, small

MB = 1 << 20
FROM_IAP = {
    "name": "iap",
    "sourceRanges": ["35.235.240.0/20"],
    "allowed": [{"IPProtocol": "tcp", "ports": ["22"]}],
}


@pytest.fixture
def cloud(cloud):
    cloud.block_direct_ssh()
    return cloud


@pytest.fixture
def tpu(cloud):
    return small().name("box").spot().ttl("1h").ssh(iap=True).create()


def variables(cloud):
    """For a new process on the same machine, with the same ledger and keys."""
    return os.environ | cloud.environment() | {"TPUKIT_HOME": str(cloud.folder / "tpukit")}


def command(cloud, *words, **more):
    words = [sys.executable, "-m", "tpukit", *words]
    return subprocess.run(words, env=variables(cloud) | more, capture_output=True, text=True)


@contextlib.contextmanager
def dropping(cloud, *codes):
    """Interrupts the latest tunnel after each megabyte that it carries."""
    done, before = threading.Event(), len(cloud.tunnels())

    def drop():
        last, turns = 0, itertools.cycle(codes)
        while not done.wait(0.002):
            for tunnel in cloud.tunnels()[max(before - 1, 0) :][-1:]:
                if abs(tunnel.uploaded + tunnel.downloaded - last) > MB:
                    last = tunnel.uploaded + tunnel.downloaded
                    cloud.drop_tunnels(next(turns))

    thread = threading.Thread(target=drop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Renewable(google.auth.credentials.Credentials):
    account = "me@example.org"

    def __init__(self, next_token):
        super().__init__()
        self.next_token, self.renewals = next_token, 0

    def refresh(self, request):
        self.token = self.next_token
        self.renewals += 1


@pytest.mark.parametrize(
    ("spec", "hosts"),
    [
        (tpukit.tpu("v6e-16").zones(A).slices(2), 8),
        (tpukit.tpu("v6e-16").zones(A).via("compute"), 4),
        (tpukit.instance("n2-standard-2").zones(A), 1),
    ],
    ids=["tpu-api", "compute", "instance"],
)
def test_each_host_has_its_own_tunnel(cloud, spec, hosts):
    machine = spec.name("box").ttl("1h").ssh(iap=True).create()
    homes = [each.stdout.strip() for each in machine.run("echo $HOME")]
    assert homes == [str(cloud.host_folder("box", worker)) for worker in range(hosts)]
    assert len({each.instance for each in cloud.tunnels()}) == len(cloud.tunnels()) == hosts


def test_a_race_is_set_up_wherever_it_is_won_and_its_tunnels_end_with_it(cloud):
    cloud.stockout(A)
    race = tpukit.tpu("v6e-4").zones(A, B).queued().ttl("1h")
    with small(A).ttl("1h").ssh(iap=True).setup("touch ready").or_else(race) as tpu:
        assert tpu.run("ls ready")[0].stdout == "ready\n"
        assert {each.zone for each in cloud.tunnels()} == {B}
    eventually(lambda: not any(each.is_open for each in cloud.tunnels()))


def test_transfers_lose_and_repeat_no_byte_across_drops_and_renewals(cloud, tpu, tmp_path, caplog):
    caplog.set_level(logging.INFO, "asyncssh")
    caplog.set_level(logging.DEBUG)
    credentials = Renewable(cloud.token)
    tpu = tpukit.Session(cloud.project, credentials, cloud.endpoint).attach("box")
    data = random.Random(1).randbytes(12 * MB)
    (tmp_path / "data").write_bytes(data)
    with pytest.MonkeyPatch.context() as patch, dropping(cloud, None, 4004, 4000):
        patch.setenv("TPUKIT_SSH_IAP", "1")
        tpu.upload(tmp_path / "data")
        tpu.download("data", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == data
    # SSH would have failed at a wrong byte, and opened a second tunnel.
    (tunnel,) = cloud.tunnels()
    assert tunnel.resumptions >= 3
    assert credentials.renewals > 1
    assert "reconnect" in caplog.text
    assert cloud.token not in caplog.text

    tpu.run("true")  # A tunnel that is still resuming from the last drop would miss the next.
    credentials.next_token = "revoked"
    cloud.drop_tunnels(4004)
    eventually(lambda: credentials.token == "revoked")
    with pytest.raises(tpukit.TpukitError):
        tpu.run("true")
    with pytest.raises(tpukit.AuthenticationError, match="gcloud auth"):
        tpu.run("true")


def test_a_command_outlasts_an_outage_of_the_relay_but_not_a_preemption(cloud, tpu):
    home = cloud.host_folder("box")

    def script():
        eventually((home / "first").exists)
        cloud.refuse_tunnels(503, times=3)
        cloud.drop_tunnels()
        eventually(lambda: cloud.tunnels()[0].resumptions)
        (home / "go").touch()
        eventually((home / "second").exists)
        cloud.refuse_tunnels(503)
        cloud.drop_tunnels()
        cloud.preempt("box")

    threading.Thread(target=script, daemon=True).start()
    assert tpu.run("touch first; until [ -e go ]; do sleep .05; done; echo a")[0].stdout == "a\n"
    assert len(cloud.tunnels()) == 1
    set_timeouts(tpu, silence=0.5, keepalive=600)  # So the cloud's word must end the wait.
    with pytest.raises(tpukit.PreemptedError):
        tpu.run("touch second; sleep 600")


def test_the_variable_overrides_the_route_that_attach_remembers(cloud, tpu, monkeypatch):
    cloud.heal()
    assert "iap-tunnel" in cloud.session().attach("box").ssh_config()
    monkeypatch.setenv("TPUKIT_SSH_IAP", "0")
    assert "iap-tunnel" not in cloud.session().attach("box").ssh_config()
    assert "iap-tunnel" in tpu.ssh_config()


def test_a_booting_host_is_waited_for_and_a_lost_session_is_replaced(cloud, tpu):
    cloud.refuse_tunnels(4047, times=1)
    cloud.refuse_tunnels(4003, times=1)
    assert tpu.run("echo a")[0].stdout == "a\n"
    cloud.drop_tunnels(4001)
    eventually(lambda: not cloud.tunnels()[0].is_open)
    assert tpu.run("echo b")[0].stdout == "b\n"


def test_a_refusal_is_not_tried_again(cloud, tpu, monkeypatch):
    opened, connect = [], aiohttp.ClientSession.ws_connect

    async def noting(*args, **options):
        opened.append(await connect(*args, **options))
        return opened[-1]

    monkeypatch.setattr(aiohttp.ClientSession, "ws_connect", noting)
    for code in (4033, 403):
        cloud.refuse_tunnels(code, times=1)
        with pytest.raises(tpukit.PermissionDeniedError, match="tunnelResource") as caught:
            tpu.run("true")
        assert cloud.token not in "".join(traceback.format_exception(caught.value))
    cloud.refuse_tunnels(401, times=2)
    with pytest.raises(tpukit.AuthenticationError, match="TPUKIT_TOKEN"):
        tpu.run("true")
    # aiohttp prints "Unclosed connection" for one that is left to the garbage collector.
    assert [each.closed for each in opened] == [True]


def test_each_failure_names_its_remedy(cloud):
    tpu = small().ttl("1h").ssh(iap=True, timeout=0.01).create()
    remedies = {4047: "tpukit ls", 4001: "Connect again", 4010: "restarting", 4008: "Upgrade"}
    for code, remedy in (remedies | {4999: "Try again", 502: "WebSockets"}).items():
        cloud.refuse_tunnels(code)
        with pytest.raises(tpukit.RemoteError, match=f"(?s)through IAP.*{code}.*{remedy}"):
            tpu.run("true")
        cloud.heal()
    cloud.firewall(FROM_IAP | {"targetTags": ["other"]}, clear=True)
    with pytest.raises(tpukit.RemoteError, match=r"(?s)4003.*35\.235\.240\.0/20"):
        tpu.run("true")
    cloud.fail(403, path="getGuestAttributes", times=None)
    with pytest.raises(tpukit.RemoteError, match="disableGuestAttributesAccess"):
        tpu.run("true")
    cloud.heal()
    cloud.firewall(FROM_IAP)
    assert tpu.run("echo in")[0].stdout == "in\n"


def test_a_hosts_own_token_needs_the_role(cloud, tpu, monkeypatch):
    url = "http://$GCE_METADATA_HOST/computeMetadata/v1/instance/service-accounts/default/token"
    url = tpu.run(f"echo {url}")[0].stdout.strip()
    token = requests.get(url, headers={"Metadata-Flavor": "Google"}).json()["access_token"]
    words = ["iap-tunnel", cloud.tunnels()[0].instance, "80", f"--zone={A}"]
    assert "iap.tunnelResourceAccessor" in command(cloud, *words, TPUKIT_TOKEN=token).stderr
    account = cloud.nodes()[0]["serviceAccount"]["email"]
    cloud.iam_policy({"roles/iap.tunnelResourceAccessor": [f"serviceAccount:{account}"]})
    with subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE) as quiet:
        words = [sys.executable, "-m", "tpukit", *words]
        env = variables(cloud) | {"TPUKIT_TOKEN": token}
        done = subprocess.run(words, env=env, stdin=quiet.stdout, capture_output=True, text=True)
        quiet.kill()
    assert (done.returncode, "4003" in done.stderr) == (1, True)


def test_a_host_without_an_external_address_falls_back_to_iap(cloud, capsys):
    private = small().ttl("1h").network(external_ips=False)
    with pytest.raises(tpukit.RemoteError, match=r"ssh\(iap=True\)"):
        private.ssh(iap=False, timeout=0.01).create().run("true")
    with pytest.raises(tpukit.RemoteError, match=r"ssh\(iap=True\)"):
        small().ttl("1h").ssh(timeout=0.01).create().run("true")
    assert cloud.tunnels() == []
    assert "iap-tunnel" in private.create().ssh_config()

    cloud.refuse_tunnels()
    refused = private.ssh(timeout=0.01).create()
    with pytest.raises(tpukit.RemoteError, match=r"(?s)or through IAP.*tunnelResourceAccessor"):
        refused.run("true")
    with pytest.raises(tpukit.RemoteError):
        set_timeouts(refused, waiting_notice=0).run("true")
    assert re.search("Waiting for SSH.*tunnelResourceAccessor", capsys.readouterr().err)
    # From inside the network, IAP's refusal must not end the wait for a host that is booting.
    # IAP goes on refusing: after `heal`, a try that was under way could get through it.
    threading.Timer(0.5, setattr, [cloud._world, "blocks_direct_ssh", False]).start()
    assert "iap-tunnel" not in set_timeouts(private.create(), internal_answer=60).ssh_config()


def test_an_internal_address_that_is_silent_or_another_machines_is_given_up(
    connect, start_sshd, monkeypatch
):
    server = start_sshd()
    source = Source([server])
    source.ip_address, source.external_ip = ADDRESS, None
    with iap_relay.running() as relay, contextlib.closing(Network(server.port)) as network:
        monkeypatch.setenv(iap_relay.VARIABLE, relay.endpoint)
        target = iap_relay.target(Source([server]).hosts()[0])
        monkeypatch.setattr(iap_relay, "target", lambda host: target)
        network._port = start_sshd().port
        assert connect(source).run("echo $HOME")[0].stdout == f"{server.home}\n"
        network.stall()
        box = set_timeouts(connect(source), internal_answer=0.2, connect_attempt=600)
        assert box.run("echo $HOME")[0].stdout == f"{server.home}\n"
        assert len(relay.tunnels) == 2


@pytest.mark.needs("ssh", "scp")
def test_the_command_line_and_openssh_go_through_iap_from_new_processes(cloud, tmp_path):
    assert command(cloud, "up", "v6e-4", "--name=box", "--ttl=1h", "--iap").returncode == 0
    done = command(cloud, "ssh", "box", "--", "echo in")
    assert (done.stdout, done.stderr, done.returncode) == ("in\n", "", 0)
    config = tpukit.attach("box").ssh_config()
    assert cloud.token not in config
    (tmp_path / "config").write_text(config)
    (tmp_path / "random.py").write_text("raise SystemExit('this must not shadow a module')")
    words = [outside.program("scp"), "-F", "config", "random.py", "box:copy"]
    subprocess.run(words, env=variables(cloud), cwd=tmp_path, check=True)
    assert (cloud.host_folder("box") / "copy").read_text().startswith("raise")


def test_a_tunnel_takes_only_what_the_other_end_reads(tmp_path):
    with (
        iap_relay.running() as relay,
        socket.create_server(("127.0.0.1", 0)) as listener,
        (tmp_path / "data").open("wb+") as data,
    ):
        data.truncate(1 << 30)
        words = [sys.executable, "-m", "tpukit", "iap-tunnel", f"--endpoint={relay.endpoint}"]
        words += ["--project=test-project", f"--zone={A}", "127.0.0.1"]
        words.append(str(listener.getsockname()[1]))
        with subprocess.Popen(words, stdin=data, stdout=subprocess.PIPE) as client:
            try:
                listener.settimeout(60)
                with listener.accept()[0] as host:
                    for _ in range(512):
                        host.recv(65536, socket.MSG_WAITALL)
                        time.sleep(0.001)
                    assert 32 * MB < os.lseek(data.fileno(), 0, os.SEEK_CUR) < 64 * MB
                    host.settimeout(1)
                    with pytest.raises(TimeoutError):
                        [host.sendall(bytes(MB)) for _ in range(64)]
            finally:
                client.kill()


def test_the_proxy_and_the_authority_of_the_api_calls_are_used(cloud, tpu, tmp_path, monkeypatch):
    for name in ("https_proxy", "no_proxy", "NO_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority.pem"))
    monkeypatch.setenv("TPUKIT_SSH_IAP", "1")
    with https_proxy.proxy_to(cloud, tmp_path / "authority.pem") as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        session = tpukit.Session(cloud.project, cloud.token, f"https://{https_proxy.NAME}")
        assert session.attach("box").run("echo far")[0].stdout == "far\n"
        words = ["iap-tunnel", "vm", "22", f"--zone={A}", f"--endpoint=https://{https_proxy.NAME}"]
        said = command(cloud, *words, HTTPS_PROXY=proxy.replace("me:", "you:")).stderr
    assert "socks5 proxy" in command(cloud, *words, HTTPS_PROXY="socks5://127.0.0.1:9").stderr
    assert "Your proxy refused" in said
    assert https_proxy.PASSWORD not in said


@pytest.mark.needs("gcloud", "ssh")
def test_gcloud_carries_data_through_the_relay_and_resumes(cloud, tpu, tmp_path):
    (tmp_path / "config").write_text(tpu.ssh_config())
    gcloud = [outside.program("gcloud"), "compute", "start-iap-tunnel", cloud.tunnels()[0].instance]
    gcloud += ["22", f"--zone={A}", "--listen-on-stdin"]
    gcloud.append(f"--iap-tunnel-url-override={cloud.endpoint.replace('http', 'ws')}")
    words = ["ssh", "-F", tmp_path / "config", "-o", f"ProxyCommand={shlex.join(gcloud)}"]
    data, pipe = random.Random(2).randbytes(2 * MB), subprocess.PIPE
    # One direction at a time: gcloud can block on its own queue when both are busy.
    words += ["box", "cat >copy; cat copy"]
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, env=only_through(cloud)) as ssh:
        try:
            ssh.stdin.write(data[:MB])
            ssh.stdin.flush()
            eventually(lambda: cloud.tunnels()[-1].uploaded > MB)
            cloud.drop_tunnels(4004)
            assert ssh.communicate(data[MB:], timeout=120)[0] == data
        finally:
            ssh.terminate()
    assert ssh.returncode == 0
    _, theirs = cloud.tunnels()
    assert (theirs.port, theirs.resumptions) == (22, 1)
