"""What tpukit costs before the first request, beside Google's bare client."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tpukit
from tests.benchmarks.peers import BARE_CLIENT
from tests.benchmarks.reporting import against
from tests.scenes import A, creates, eventually
from tests.teardown.owners import Owners
from tests.trips import LATENCY, round_trips

ROUNDS = 9
SPEC = "import tpukit; tpukit.tpu('v6e-16').spot().ttl('8h').pip('jax')"
OURS = "import tpukit\nwith tpukit.tpu('v6e-4'): pass"


def seconds_in(statement):
    program = (
        f"import time\nbegan = time.perf_counter()\n{statement}\nprint(time.perf_counter() - began)"
    )
    return float(subprocess.check_output([sys.executable, "-c", program]))


def first_create(cloud, owners, program):
    """The seconds until the create reaches the cloud, and the requests that came before it."""
    began = time.time()
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", program],
        env=owners.environment,
        check=True,
        capture_output=True,
    )
    eventually(lambda: not owners.guards())
    arrived = creates(cloud)[-1].time
    return arrived - began, [call for call in cloud.calls if began < call.time < arrived]


def compare(what, most, pairs):
    mine, peer = (statistics.median(column) for column in zip(*pairs, strict=True))
    detail = f"Medians of {len(pairs)}: {mine * 1000:.0f} ms and {peer * 1000:.0f} ms."
    against(what, mine / peer, most, detail)


def first_creates(network, latency):
    pairs, trips = [], []
    with (
        tempfile.TemporaryDirectory() as home,
        tpukit.emulator.Emulator() as cloud,
        Owners(cloud, Path(home)) as owners,
    ):
        cloud.latency(latency)
        for number in range(ROUNDS):
            ours, earlier = first_create(cloud, owners, OURS)
            bare = f"{BARE_CLIENT}create(client(), '{A}', 'n{number}')"
            pairs.append((ours, first_create(cloud, owners, bare)[0]))
            trips.append(round_trips(earlier))
    what = "Process start to the first create, with ledger and guard, beside the bare client"
    compare(f"{what}, {network}", 1.3, pairs)
    if latency:
        print(f"Round trips before the create: {statistics.median(trips)}.", flush=True)


def main():
    pairs = [(seconds_in(SPEC), seconds_in("import google.cloud.tpu_v2")) for _ in range(ROUNDS)]
    compare("Importing and building a spec, beside importing tpu_v2", 0.25, pairs)
    first_creates("with slow replies", LATENCY)
    first_creates("on loopback", 0)
