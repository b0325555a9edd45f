"""Hosts made of Debian's real sshd on loopback, and a handle on them that needs no cloud."""

import contextlib
import dataclasses
import getpass
import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from tests import outside
from tests.hosts import iap_relay
from tpukit._hosts.lazy_hosts import LazyHosts
from tpukit._kinds._shared.host_methods import HostMethods
from tpukit._kinds.instance.description import InstanceDescription
from tpukit._kinds.instance.spec import InstanceSpec
from tpukit._model.hosts import Host, Login
from tpukit._model.software import Software

OFFLINE = ("NO_GCE_CHECK", "TPU_SKIP_MDS_QUERY", "JAX_PLATFORMS", "GCE_METADATA_IP")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def set_timeouts(handle, **changes):
    """Change fields of the handle's `Timeouts`, and return the handle."""
    state = handle._hosts.host_state
    state.timeouts = dataclasses.replace(state.timeouts, **changes)
    return handle


class Sshd:
    """One server, with a HOME of its own."""

    def __init__(self, folder, **variables):
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir(parents=True)
        (folder / "tmp").mkdir()
        self.authorized_keys = folder / "authorized_keys"
        self.authorized_keys.touch()
        self.mark = uuid.uuid4().hex
        self.variables = {
            "HOME": self.home,
            "TMPDIR": folder / "tmp",
            "TEST_HOST": self.mark,
            "TPUKIT_HOST_PYTHON": sys.executable,
            **{name: os.environ[name] for name in OFFLINE if name in os.environ},
            **variables,
        }
        self.port = free_port()
        self.new_host_key()
        self.start()

    def new_host_key(self):
        for old in self.folder.glob("host_key*"):
            old.unlink()
        key = self.folder / "host_key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        self.host_key = " ".join(key.with_suffix(".pub").read_text().split()[:2])

    def start(self):
        if os.geteuid() == 0:
            # sshd insists on this folder, which its service would have made.
            Path("/run/sshd").mkdir(exist_ok=True)
        variables = " ".join(f'"{k}={v}"' for k, v in self.variables.items() if v is not None)
        (self.folder / "config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {self.folder}/host_key\n"
            f"AuthorizedKeysFile {self.authorized_keys}\nSetEnv {variables}\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPermitUserRC no\nMaxStartups 200\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        )
        log = self.folder / "log"
        log.write_text("")
        command = [outside.program("sshd"), "-D", "-f", self.folder / "config", "-E", log]
        self.server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        eventually(lambda: "listening" in log.read_text() or self.server.poll() is not None)
        assert self.server.poll() is None, log.read_text()

    def sessions(self):
        """The server's processes for open connections."""
        found = []
        for process in psutil.Process(self.server.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name().startswith("sshd"):
                    found.append(process)
        return found

    def processes(self):
        """All that was started through this server, daemons included."""
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TEST_HOST") == self.mark
        ]

    def sleeps(self):
        """The seconds of each `sleep`. It asks no process twice, since one may have ended."""
        commands = [each.info["cmdline"] or [""] for each in self.processes()]
        return sorted(float(words[1]) for words in commands if words[0] == "sleep")

    def disconnect(self):
        kill(self.sessions())

    def stop(self):
        """Stop answering, and leave what runs on the host alone."""
        if self.server.poll() is None:
            sessions = self.sessions()
            self.server.kill()
            self.server.wait()
            kill(sessions)

    def close(self):
        self.stop()
        while processes := self.processes():
            kill(processes)


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


class Source:
    """A HostSource over such servers."""

    def __init__(self, servers, slices=1):
        self.servers = servers
        self.slices = slices
        self.node_id = "1001"
        self.ip_address = self.external_ip = "127.0.0.1"
        self.reports_keys = True
        self.installs_key = True
        self.lost = None
        self.authorized = []

    def hosts(self):
        size = len(self.servers) // self.slices
        return [
            Host(worker, worker // size, self.node_id, self.ip_address, self.external_ip, 8470)
            for worker in range(len(self.servers))
        ]

    def authorize(self, public_key):
        self.authorized.append(public_key)
        logins = []
        for host, server in zip(self.hosts(), self.servers, strict=True):
            if self.installs_key and public_key not in server.authorized_keys.read_text():
                with server.authorized_keys.open("a") as file:
                    file.write(public_key + "\n")
            keys = (server.host_key,) if self.reports_keys else ()
            logins.append(Login(host, getpass.getuser(), server.port, keys, iap_relay.target(host)))
        return logins

    def loss(self):
        return self.lost


def Spec(software=None):
    return InstanceSpec(InstanceDescription(software=software or Software()))


class Handle(HostMethods):
    _hosts = None

    def __init__(self, source, home, spec=None, accelerator=None, topology=None, runtime=None):
        software, platform = (spec or Spec())._software, (accelerator, topology, runtime)
        self._hosts = hosts = LazyHosts(source, "box", home, software, platform)
        self._close_hosts, self._await_jobs = hosts.close, hosts.await_jobs
        self._end_work = hosts.end_work

    def _prepare_hosts(self):
        self._hosts.open().prepare()
