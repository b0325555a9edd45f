"""How soon after its owner's death the guard's first delete arrives, with 150 ms on every reply."""

import random
import statistics
import tempfile
import time
from pathlib import Path

import tpukit
from tests.benchmarks.reporting import against
from tests.scenes import eventually
from tests.teardown.owners import Owners, kill_group
from tests.trips import LATENCY

ROUNDS = 12


def one_death(cloud, owners, pause):
    owner = owners.script("with small:\n    print()\n    time.sleep(600)")
    owner.stdout.readline()
    time.sleep(pause)
    died = time.time()
    kill_group(owner)
    eventually(lambda: not cloud.nodes() and not owners.guards())
    return next(c.time for c in cloud.calls if c.method == "DELETE" and c.time > died) - died


def main():
    chance = random.Random(0)
    with (
        tempfile.TemporaryDirectory() as home,
        tpukit.emulator.Emulator() as cloud,
        Owners(cloud, Path(home)) as owners,
    ):
        cloud.latency(LATENCY)
        delays = [one_death(cloud, owners, chance.uniform(0, 2)) for _ in range(ROUNDS)]
    detail = f"Median {statistics.median(delays):.2f} s."
    against(f"SIGKILL to the first delete, slowest of {ROUNDS}", max(delays), 3, detail, " s")
