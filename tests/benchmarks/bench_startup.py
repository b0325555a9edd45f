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

ROUNDS = 9


def seconds_in(statement):
    program = (
        f"import time\nbegan = time.perf_counter()\n{statement}\nprint(time.perf_counter() - began)"
    )
    return float(subprocess.check_output([sys.executable, "-c", program]))


def seconds_to_create(cloud, owners, program):
    began = time.time()
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", program],
        env=owners.environment,
        check=True,
        capture_output=True,
    )
    eventually(lambda: not owners.guards())
    return creates(cloud)[-1].time - began


def compare(what, most, ours, theirs):
    pairs = [(ours(round), theirs(round)) for round in range(ROUNDS)]
    mine, peer = (statistics.median(column) for column in zip(*pairs, strict=True))
    against(
        what,
        mine / peer,
        most,
        f"Medians of {ROUNDS}: {mine * 1000:.0f} ms and {peer * 1000:.0f} ms.",
    )


def main():
    compare(
        "Importing and building a spec, beside importing tpu_v2",
        0.25,
        lambda _: seconds_in("import tpukit; tpukit.tpu('v6e-16').spot().ttl('8h').pip('jax')"),
        lambda _: seconds_in("import google.cloud.tpu_v2"),
    )
    with (
        tempfile.TemporaryDirectory() as home,
        tpukit.emulator.Emulator() as cloud,
        Owners(cloud, Path(home)) as owners,
    ):
        compare(
            "Process start to the first create, with ledger and guard, beside the bare client",
            1.3,
            lambda _: seconds_to_create(
                cloud, owners, "import tpukit\nwith tpukit.tpu('v6e-4'): pass"
            ),
            lambda n: seconds_to_create(
                cloud, owners, f"{BARE_CLIENT}create(client(), '{A}', 'n{n}')"
            ),
        )
