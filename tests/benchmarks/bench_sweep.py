"""How much of their time a sweep's TPUs spend inside tasks, over a laptop's network."""

import os
import tempfile
import time
from collections import defaultdict
from unittest import mock

import tpukit
from tests.benchmarks.reporting import against
from tests.link import slow_link
from tests.trips import LATENCY

TPUS, TASKS, SECONDS = 3, 15, 10


def sweep():
    def task(seconds):
        """Timed by the host's own clock."""
        began = time.time()
        time.sleep(seconds)
        return os.environ["HOME"], began, time.time()

    spec = tpukit.tpu("v6e-4").zones("us-east5-a").spot().ttl("1h")
    table = tpukit.sweep(spec, task, [{"seconds": SECONDS}] * TASKS, tpus=TPUS)
    by_tpu = defaultdict(list)
    for tpu, began, ended in table.result:
        by_tpu[tpu].append((began, ended))
    busy = sum(ended - began for _, began, ended in table.result)
    held = sum(max(spans)[1] - min(spans)[0] for spans in by_tpu.values())
    gap = (held - busy) / (TASKS - len(by_tpu))
    detail = f"{TASKS} tasks of {SECONDS} s on {len(by_tpu)} TPUs, {gap:.2f} s between two tasks."
    what = "Time in tasks, from a TPU's first to its last"
    against(what, 100 * busy / held, 90, detail, unit="%", or_more=True)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TPUKIT_HOME=folder),
        tpukit.emulator.Emulator() as cloud,
        slow_link(),
    ):
        cloud.latency(LATENCY)
        sweep()
        time.sleep(5)  # The guard retires once it has seen its ledger empty.


if __name__ == "__main__":
    main()
