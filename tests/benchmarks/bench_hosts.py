"""The hosts layer beside its peers, over a laptop's network."""

import contextlib
import io
import json
import os
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import psutil

import tpukit
from tests.benchmarks.reporting import against
from tests.benchmarks.server import emulator
from tests.link import slow_link

GIGABYTE = f"python -c \"[print('x' * 999) for _ in range({10**6})]\""
CONTROLLER_PORTS = ("registration", "control", "mux", "task", "iopub", "notification", "broadcast")


def medians(rounds, *rivals):
    """Taken in turns, so that a busy spell on the machine slows each alike."""
    times = [[] for _ in rivals]
    for _ in range(rounds + 1):
        for rival, taken in zip(rivals, times, strict=True):
            start = time.perf_counter()
            rival()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def fan_out(folder, network):
    with tpukit.tpu("v6e-256").ttl("1h").name("wide") as tpu:
        config = Path(folder, "config")
        config.write_text(tpu.ssh_config())

        def openssh():
            commands = [["ssh", "-n", "-F", config, f"wide-{n}", "true"] for n in range(64)]
            assert not any(each.wait() for each in list(map(subprocess.Popen, commands)))

        ours, theirs = medians(21, lambda: tpu.run("true"), openssh)
    detail = f"{ours:.2f} s and {theirs:.2f} s."
    what = f'Speed-up of a warm run("true") on 64 hosts, {network}'
    against(what, theirs / ours, 5, detail, or_more=True)


@contextlib.contextmanager
def px_client(folder, link):
    """The link lies between the client and its controller, which is beside the engines."""
    import ipyparallel

    cluster = ipyparallel.Cluster(n=4, profile_dir=folder, cluster_id="", log_level=40)
    with cluster, contextlib.ExitStack() as stack:
        found = json.loads(Path(folder, "security", "ipcontroller-client.json").read_text())
        ports = {
            name: stack.enter_context(link.forwarding(found[name])) for name in CONTROLLER_PORTS
        }
        client = ipyparallel.Client(found | ports)
        stack.callback(client.close)
        yield client


def cells(folder, link):
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(
        ipython_dir=folder, config=Config(HistoryManager={"enabled": False})
    )
    shell.run_line_magic("load_ext", "tpukit")
    with tpukit.tpu("v6e-16").ttl("1h") as shell.user_ns["tpu"], px_client(folder, link) as client:
        client[:].activate()
        with contextlib.redirect_stdout(io.StringIO()):
            ours, theirs = medians(
                50,
                lambda: shell.run_cell_magic("tpu", "", "x = 1"),
                lambda: shell.run_cell_magic("px", "--block", "x = 1"),
            )
    detail = f"{ours * 1000:.0f} ms and {theirs * 1000:.0f} ms."
    against("Warm %%tpu on 4 hosts, beside %%px", ours / theirs, 1.5, detail)


def growth(work):
    """The peak, in MB."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample():
        while not done.wait(0.02):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            work()
    finally:
        done.set()
        sampler.join()
    return (max(samples) - samples[0]) / 1e6


def floods():
    def flood():
        for _ in range(10**5):
            print("x" * 9999)

    with tpukit.tpu("v6e-4").ttl("1h").env(PYTHONUNBUFFERED="") as tpu:
        tpu.call(int)
        for name, work in {
            "run": lambda: tpu.run(GIGABYTE),
            "call": lambda: tpu.call(flood),
        }.items():
            against(f"Growth as a host prints 1 GB in {name}", growth(work), 100, unit=" MB")


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TPUKIT_HOME=folder),
        emulator(),
    ):
        with slow_link() as link:
            floods()
            cells(folder, link)
            fan_out(folder, "over a laptop's network")
        fan_out(folder, "with hosts on loopback")
        time.sleep(5)  # The guard retires once it has seen its ledger empty.


if __name__ == "__main__":
    main()
