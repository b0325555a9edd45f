"""Reading the chips of many hosts over a laptop's network, and what the sampler costs one host."""

import os
import tempfile
import time
from unittest import mock

import psutil

import tpukit
from tests.benchmarks.bench_hosts import medians
from tests.benchmarks.reporting import against
from tests.link import slow_link
from tests.scenes import eventually
from tests.trips import LATENCY

SAMPLED_SECONDS = 45


def samplers():
    every = psutil.process_iter(["name", "environ"])
    return [
        (each, each.info["environ"]["HOME"])
        for each in every
        if each.info["name"] == "tpukit-sampler" and each.info["environ"]
    ]


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TPUKIT_HOME=folder),
        tpukit.emulator.Emulator() as cloud,
        slow_link(),
        tpukit.tpu("v6e-256").ttl("1h") as tpu,
    ):
        cloud.latency(LATENCY)
        cloud.chips(tpu.name, duty_cycle=90, hbm_used=2**34)
        tpu.run("true")
        eventually(lambda: tpu.metrics().duty_cycle.tolist() == [90] * 256)
        homes = {str(cloud.host_folder(tpu.name, worker)) for worker in range(64)}
        eventually(lambda: homes <= {home for _, home in samplers()})
        sampler = next(each for each, home in samplers() if home in homes)

        started, before = time.monotonic(), sum(sampler.cpu_times()[:2])
        ours, theirs = medians(15, tpu.metrics, lambda: tpu.run("true"))
        detail = f"{ours:.2f} s and {theirs:.2f} s."
        against('metrics() on 64 warm hosts, beside run("true")', ours / theirs, 2, detail)
        time.sleep(max(started + SAMPLED_SECONDS - time.monotonic(), 0))
        share = (sum(sampler.cpu_times()[:2]) - before) / (time.monotonic() - started)
        against("The sampler's share of a core", 100 * share, 1, unit="%")
        against("The sampler's memory", sampler.memory_info().rss / 1e6, 30, unit=" MB")


if __name__ == "__main__":
    main()
