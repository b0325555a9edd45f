"""From READY to a project's first step on 4 system hosts, beside a script of real gcloud."""

import contextlib
import io
import os
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import tpukit
from tests import outside
from tests.benchmarks.first_project import COMMAND, edit, write_project
from tests.benchmarks.reporting import against
from tests.emulator.test_evidence import only_through
from tests.link import slow_link
from tests.system.cloud import SystemCloud, SystemHost

HOSTS, ZONE, EDITS = 4, "us-east5-a", 5
INSTALL = "pip install --quiet --editable ."
# All hosts have one address here. gcloud names the worker in an option, which gives the port.
_WITH_PORT = """\
#!/bin/bash
ports=({ports})
[[ "$*" =~ HostKeyAlias=tpu\\.[0-9]+-([0-9]+) ]] || exit 1
exec {program} -F /dev/null -o {proxy} -o Port="${{ports[BASH_REMATCH[1]]}}" "$@"
"""


class BootedHost(SystemHost):
    """A host whose sshd answers before its TPU is READY, so that no side waits for the boot."""

    def boot(self, hostname, variables):
        super().boot(hostname, variables)
        deadline = time.monotonic() + 120
        while True:
            try:
                socket.create_connection(("127.0.0.1", self.ssh_port)).close()
                break
            except ConnectionRefusedError:
                assert time.monotonic() < deadline, "A system host did not boot."
                time.sleep(0.05)
        self.booted_at = time.perf_counter()


def new_hosts(cloud):
    """The list that the next TPU's hosts will join."""
    hosts = []

    def make():
        hosts.append(BootedHost("tpu", "4g", cloud.index))
        return hosts[-1]

    cloud.custom_hosts(make)
    return hosts


def with_tpukit(cloud, project):
    """The seconds to the first step, and to the first step after an edit."""
    hosts = new_hosts(cloud)

    def step(tpu, line, start):
        said = [each.stdout.strip() for each in tpu.run(COMMAND, stream=False)]
        assert said == [line] * HOSTS, said
        return time.perf_counter() - start

    line = edit(project, 0)
    with tpukit.tpu("v6e-16").zones(ZONE).ttl("1h").python("3.10").workdir(project) as tpu:
        first = step(tpu, line, hosts[-1].booted_at)
        time.sleep(8)  # Nobody edits at once, and the hosts start their sampler meanwhile.
        later = [step(tpu, edit(project, n + 1), time.perf_counter()) for n in range(EDITS)]
    return first, statistics.median(later)


def with_gcloud(cloud, link, project):
    """The same two times, and the time after an edit if the script leaves out pip."""
    hosts, home = new_hosts(cloud), project.parent
    key = home / ".ssh" / "google_compute_engine"
    key.parent.mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    variables = only_through(cloud) | {"HOME": str(home), "CLOUDSDK_CONFIG": str(home / "gcloud")}
    variables["PATH"] = f"{home}{os.pathsep}{variables['PATH']}"

    def gcloud(*words):
        words = [outside.program("gcloud"), "compute", "tpus", "tpu-vm", *words, f"--zone={ZONE}"]
        done = subprocess.run(words, env=variables, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def script(version, *commands):
        line, start = edit(project, version), time.perf_counter()
        gcloud("scp", "--recurse", "--worker=all", project, "tpukit@theirs:")
        command = " && ".join([f"cd {project.name}", *commands, COMMAND.replace(" ", "3 ", 1)])
        said = gcloud("ssh", "--worker=all", "tpukit@theirs", f"--command={command}")
        assert said.count(line) == HOSTS, said
        return time.perf_counter() - start

    # A regular user's gcloud has run before, and has no key to add.
    gcloud("list")
    keys = {"ssh-keys": f"tpukit:{key.with_suffix('.pub').read_text().strip()}"}
    with tpukit.tpu("v6e-16").zones(ZONE).name("theirs").metadata(keys):
        ports = " ".join(str(each.ssh_port) for each in hosts)
        proxy = shlex.quote(f"ProxyCommand={link.proxy_command}")
        for name in ("ssh", "scp"):
            program = shlex.quote(outside.program(name))
            (home / name).write_text(_WITH_PORT.format(ports=ports, program=program, proxy=proxy))
            (home / name).chmod(0o755)
        return script(0, INSTALL), script(1, INSTALL), script(2)


def compare():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TPUKIT_HOME=f"{folder}/tpukit"),
        contextlib.redirect_stderr(io.StringIO()),
        SystemCloud() as cloud,
        slow_link() as link,
    ):
        cloud.latency(0.15)
        project = write_project(Path(folder, "lab"))
        first, edited = with_tpukit(cloud, project)
        their_first, their_edited, without_pip = with_gcloud(cloud, link, project)
    what = f"From READY to a first step on {HOSTS} system hosts, beside gcloud's scp and pip"
    against(what, first / their_first, 0.5, f"{first:.1f} s and {their_first:.1f} s.")
    detail = f"{edited:.2f} s and {their_edited:.1f} s, or {without_pip:.1f} s without pip."
    against("The same after an edit", edited / their_edited, 0.1, detail)


def main():
    needs = {
        "root": os.geteuid() == 0,
        "the system host that .ci/system-host builds": (outside.SYSTEM_HOST / "ready").exists(),
        **{name: outside.program(name) for name in ("gcloud", "ssh", "unshare", "ip")},
    }
    if missing := [what for what, is_there in needs.items() if not is_there]:
        print(f"Skipped: this needs {', '.join(missing)}.")
    elif [name for _, name in socket.if_nameindex()] == ["lo"]:
        compare()
    else:
        # System hosts share this process's network, so it must have only loopback.
        script = f'{shlex.quote(outside.program("ip"))} link set lo up && exec "$@"'
        again = ["unshare", "--net", "sh", "-c", script, "sh", sys.executable, *sys.orig_argv[1:]]
        sys.exit(subprocess.run(again).returncode)


if __name__ == "__main__":
    main()
