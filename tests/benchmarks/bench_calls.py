"""What a call costs the client: memory, descriptors, threads, bytes and round trips."""

import ctypes
import fcntl
import gc
import os
import resource
import tempfile
import time
from itertools import pairwise
from unittest import mock

import numpy as np
import psutil

import tpukit
from tests.benchmarks.bench_hosts import growth, medians
from tests.benchmarks.reporting import against
from tests.benchmarks.server import emulator
from tests.link import slow_link
from tpukit._hosts.files import spread

MEGABYTES = 200
SIZE = MEGABYTES * 10**6
ROUND_TRIPS = 0.05, 0.45
HOSTS_GIGABYTES = 19
FAST_MEGABITS = 400
FAST = f"at {FAST_MEGABITS} Mbit/s"


def spec(shape):
    return tpukit.tpu(shape).ttl("1h")


def memory(what, make, send, megabytes=MEGABYTES):
    argument = make()
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # Memory that an earlier row has freed would hide this row's growth.
    grown = growth(lambda: send(argument))
    against(f"Growth for {megabytes} MB of {what}", grown / megabytes, 1.5, f"{grown:.0f} MB.")


def one_array():
    return np.ones(SIZE // 8)


def arguments():
    """Over a faster link, since each would take 80 s on a laptop's."""
    kinds = {
        "bytes": lambda: os.urandom(SIZE),
        "one array": one_array,
        "a strided array": lambda: np.ones(SIZE // 4)[::2],
        "a dict of 2,500 arrays": lambda: {n: np.ones(10_000) for n in range(2500)},
        "arrays of 1 kB in a list": lambda: [np.ones(125) for _ in range(SIZE // 1000)],
        "one str that is not ASCII, as UTF-8": lambda: "\N{CYRILLIC SMALL LETTER YA}" * (SIZE // 2),
    }
    with slow_link(megabits=FAST_MEGABITS):
        with spec("v6e-16") as tpu:
            tpu.call(int)
            for name, make in kinds.items():
                memory(f"{name}, on 4 hosts, {FAST}", make, lambda each: tpu.call(len, each))
        with tpukit.executor(spec("v6e-4"), tpus=1) as pool:
            pool.submit(int).result()
            what = f"one array, in a task, {FAST}"
            memory(what, one_array, lambda each: pool.submit(len, each).result())


def hosts_apart():
    """A quarter of 200 MB on a quarter of 64 hosts. SSH's buffers fill only on a slow link."""
    with (
        mock.patch.object(spread, "_pairs", return_value=[]),  # As behind a known firewall.
        slow_link(megabits=FAST_MEGABITS),
        spec("v6e-64") as tpu,
    ):
        tpu.call(int)
        what = f"one array, on 16 hosts that cannot reach each other, {FAST}"
        memory(what, lambda: np.random.rand(SIZE // 32), lambda e: tpu.call(len, e), 50)


def many_hosts():
    """Not over the link, whose proxy command would add its own pipes and threads to the count."""
    process, counts = psutil.Process(), {}
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with spec("v6e-256") as tpu:
        for hosts in (16, 64):
            assert tpu.workers(range(hosts)).call(int) == [0] * hosts
            counts[hosts] = process.num_fds(), process.num_threads()
        (few_files, few_threads), (files, threads) = counts.values()
        detail = f"{(files - few_files) / 48:.1f} for each further host."
        against("Descriptors after a call on 64 hosts", files, 1024, detail, unit="")
        detail = f"{threads} and {few_threads}."
        against("Threads on 64 hosts, beside 16", threads / few_threads, 1.0, detail)


class Turn:
    """An argument that makes the hosts unpickle the next ones in turns, until each closes it."""

    def __reduce__(self):
        def take(path):
            file = open(path, "w")  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_EX)
            return file

        return take, (os.path.join(os.environ["TPUKIT_HOME"], "turn"),)


def large_argument():
    """All 64 hosts hold the pickle in this machine's memory. There is no room for 64 arrays too."""

    def size(turn, array):
        turn.close()
        return array.nbytes

    def to_all(array):
        assert tpu.call(size, Turn(), array) == [SIZE] * 64

    process, has_room = psutil.Process(), psutil.virtual_memory().available > HOSTS_GIGABYTES * 1e9
    with slow_link(), spec("v6e-256") as tpu:
        tpu.call(int)
        counts = f"{process.num_fds()} descriptors and {process.num_threads()} threads"
        print(f"With a proxy command for each of 64 hosts: {counts}.", flush=True)
        memory("one array, on 1 host", one_array, lambda each: tpu.workers(0).call(len, each))
        if has_room:
            memory("one array, on 64 hosts", one_array, to_all)
        else:
            print(f"NOT MEASURED on 64 hosts, which need {HOSTS_GIGABYTES} GB of free memory.")


def waits(round_trip):
    """The seconds that each kind of work takes over a link."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    def task():
        began = time.time()
        time.sleep(2)
        return began, time.time()

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.extension_manager.load_extension("tpukit")
    with slow_link(round_trip) as link:
        with spec("v6e-16") as tpu:
            shell.user_ns["tpu"] = tpu
            work = {
                'a warm run("true")': lambda: tpu.run("true"),
                "a warm call": lambda: tpu.call(int),
                "a warm %%tpu cell": lambda: shell.run_cell_magic("tpu", "", "x = 1"),
            }
            seconds = dict(zip(work, medians(3, *work.values()), strict=True))
            if round_trip == ROUND_TRIPS[0]:
                before = link.up
                tpu.call(len, os.urandom(10**7))
                against("Bytes sent for 10 MB on 4 hosts", (link.up - before) / 10**7, 1.5)
        spans = tpukit.sweep(spec("v6e-4").spot(), task, [{}] * 4, tpus=1).result
    gaps = [second[0] - first[1] for first, second in pairwise(sorted(spans))]
    return seconds | {"the gap between two tasks": min(gaps)}


def round_trips():
    """Counted by how much longer the work takes on a slower link, which leaves out computing."""
    near, far = map(waits, ROUND_TRIPS)
    for (what, seconds), slower in zip(near.items(), far.values(), strict=True):
        count = (slower - seconds) / (ROUND_TRIPS[1] - ROUND_TRIPS[0])
        print(f"Round trips in {what}: {count:.1f}. It takes {seconds:.2f} s at 50 ms.", flush=True)


def main(parts=(arguments, hosts_apart, round_trips, many_hosts, large_argument)):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TPUKIT_HOME=folder, IPYTHONDIR=folder),
        emulator(),
    ):
        for part in parts:
            part()
        time.sleep(5)  # The guard retires once it has seen its ledger empty.


if __name__ == "__main__":
    main()
