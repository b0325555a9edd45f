"""The round trips of a named race in 12 zones, with 150 ms on every reply."""

import os
import statistics
import tempfile

import tpukit
from tests.benchmarks.reporting import against
from tests.trips import LATENCY, round_trips

ZONES = [f"us-west{number}-z" for number in range(11, 23)]
RUNS = 5


def race():
    """The session has the emulator's clock. An idle real one first asks Google for the time."""
    with tpukit.emulator.Emulator(startup_scripts=False) as cloud:
        for zone in ZONES:
            cloud.offer(zone, "v6e-4")
        cloud.stockout()
        cloud.latency(LATENCY)
        spec = cloud.session(progress=False).tpu("v6e-4").zones(*ZONES).name("train")
        tpu = spec.queued().ttl("1h").create(wait=False)
        assert len(cloud.queued_resources()) == len(ZONES)
        queued = max(c.time for c in cloud.calls if c.path.endswith("/queuedResources") and c.body)
        asking = round_trips(call for call in cloud.calls if call.time <= queued)

        cloud.restock(ZONES[-1])
        tpu.wait()
        assert [each["name"].split("/")[3] for each in cloud.queued_resources()] == ZONES[-1:]
        # From the first request for one loser until the last, which confirms a delete.
        losers = set(ZONES[:-1])
        own = [c.time for c in cloud.calls if c.time > queued and losers & set(c.path.split("/"))]
        withdrawing = round_trips(c for c in cloud.calls if min(own) <= c.time <= max(own))
        return asking, withdrawing


def main():
    with tempfile.TemporaryDirectory() as home:
        os.environ["TPUKIT_HOME"] = home
        race()  # Loads Google's clients.
        asking, withdrawing = zip(*(race() for _ in range(RUNS)), strict=True)
    for what, trips, target in (
        ("Until a named race is queued in all of 12 zones", asking, 5),
        ("Withdrawing its 11 losers", withdrawing, 4),
    ):
        detail = f"{min(trips)} to {max(trips)} in {RUNS} runs"
        against(what, statistics.median(trips), target, detail, unit=" round trips")
