"""A host that goes silent is given up soon if it is dead, and waited for if the network is."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest

from tests.hosts.network import ADDRESS, Network
from tests.hosts.sshd import Spec, eventually, set_timeouts
from tpukit.errors import PreemptedError, RemoteError

LONG_ENOUGH_FOR_A_VERDICT = 2.5
QUICK = {"keepalive": 0.2, "silence": 0.6, "peer_probe": 0.6, "cloud_poll": 0.1}


@pytest.fixture
def networks(servers, source):
    source.external_ip = ADDRESS
    made = [Network(server.port) for server in servers]
    yield made
    for network in made:
        network.close()


@pytest.fixture
def box(connect, source, networks):
    """It would wait a day for a host, so only a verdict ends that."""
    return set_timeouts(connect(source, Spec().ssh(timeout=86400)), **QUICK)


def once_up(servers, action):
    def watch():
        eventually(lambda: all((server.home / "up").exists() for server in servers))
        action()

    threading.Thread(target=watch).start()


def until_go():
    with open("up", "a") as file:
        file.write("x")
    while not Path("go").exists():
        time.sleep(0.02)
    return Path("up").read_text()


def go(servers):
    for server in servers:
        (server.home / "go").touch()


def cut_power(server, network):
    eventually(lambda: (server.folder / "log").read_text().count("Accepted publickey") > 1)
    network.stall()
    server.close()


def test_a_dead_host_ends_a_call_and_the_others_keep_their_state(box, servers, networks):
    before = box.call(os.getpid)
    once_up(servers, lambda: cut_power(servers[1], networks[1]))
    with pytest.raises(RemoteError, match=r"(?s)lost with worker 1 .* nor worker 0 can") as caught:
        box.call(until_go)
    assert caught.value.worker == 1
    assert box.workers(0).call(os.getpid) == before[:1]
    servers[1].start()
    networks[1].resume()
    assert box.call(os.getpid)[0] == before[0]


def test_a_host_stuck_for_want_of_a_dead_one_is_restarted(box, servers, networks):
    def stuck():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        until_go()

    set_timeouts(box, call_grace=0.3)
    once_up(servers, lambda: cut_power(servers[1], networks[1]))
    with pytest.raises(RemoteError, match="restarted on worker 0, and its state was lost"):
        box.call(stuck)


def test_a_dead_host_is_blamed_for_what_the_others_raise(box, servers, networks):
    def collective():
        until_go()
        raise ConnectionResetError("by peer")

    set_timeouts(box, call_grace=0.01)
    once_up(servers, lambda: (cut_power(servers[1], networks[1]), go(servers)))
    with pytest.raises(RemoteError, match=r"(?s)lost with worker 1.*Python raised on worker 0"):
        box.call(collective)


def test_a_dead_host_ends_a_command_which_is_stopped_on_the_others(box, servers, networks):
    once_up(servers, lambda: cut_power(servers[1], networks[1]))
    with pytest.raises(RemoteError, match=r"reach worker 1 of box.*stopped on worker 0"):
        box.run("touch up; sleep 600")
    eventually(lambda: not servers[0].sleeps())


@pytest.mark.parametrize(
    "work", [lambda box: box.call(until_go), lambda b: b.run("touch up; sleep 600")]
)
def test_the_cloud_is_asked_long_before_the_connection_would_fail(
    box, source, servers, networks, work
):
    def preempt():
        for network in networks:
            network.stall()
        source.lost = PreemptedError("taken back")

    set_timeouts(box, keepalives_missed=10**6)
    once_up(servers, preempt)
    with pytest.raises(PreemptedError):
        work(box)


@pytest.mark.parametrize("cut_off", [[1], [0, 1]], ids=["one host", "all hosts"])
def test_living_hosts_are_waited_for(box, servers, networks, cut_off, capsys):
    def outage():
        for worker in cut_off:
            networks[worker].stall()
        time.sleep(LONG_ENOUGH_FOR_A_VERDICT)
        go(servers)
        for network in networks:
            network.resume()

    set_timeouts(box, waiting_notice=1)
    once_up(servers, outage)
    assert box.call(until_go) == ["x", "x"]
    assert "which may be the network" in capsys.readouterr().err


def test_hosts_that_never_reach_each_other_are_no_witnesses(box, source, servers, networks):
    def outage():
        networks[1].stall()
        time.sleep(LONG_ENOUGH_FOR_A_VERDICT)
        go(servers)
        networks[1].resume()

    source.ip_address = "127.0.0.3"
    once_up(servers, outage)
    assert box.call(until_go) == ["x", "x"]


def test_a_wait_for_a_host_that_is_down_is_told_and_not_blamed_on_a_firewall(
    connect, source, servers, capsys
):
    box = set_timeouts(connect(source, Spec().ssh(timeout=1)), waiting_notice=0.2, **QUICK)
    box.run("true")
    servers[1].stop()
    time.sleep(0.2)
    with pytest.raises(RemoteError, match="It answered earlier"):
        box.run("true")
    assert "Waiting for SSH on worker 1 of box" in capsys.readouterr().err


def test_under_supervision_only_the_cloud_is_a_witness(box, servers):
    def outage():
        servers[1].stop()
        time.sleep(LONG_ENOUGH_FOR_A_VERDICT)
        go(servers)
        servers[1].start()

    box.run("true")
    box._hosts.rejoins = True
    once_up(servers, outage)
    assert box.call(until_go) == ["x", "x"]


def test_a_call_that_the_network_swallows_runs_once_even_if_it_then_arrives(box, servers, networks):
    def count():
        with open("count", "a") as file:
            file.write("x")
        return Path("count").read_text()

    host = box.workers(0)
    host.call(int)
    networks[0].stall(new_connections=False)
    assert host.call(count) == ["x"]
    networks[0].resume()
    time.sleep(0.5)
    assert host.call(count) == ["xx"]


def test_a_large_result_outlasts_an_outage(box, servers, networks):
    def work():
        until_go()
        return bytes(80 << 20)

    once_up(servers[:1], lambda: (networks[0].stall(new_connections=False), go(servers)))
    assert box.workers(0).call(work) == [bytes(80 << 20)]
