"""Twelve creates of 20 to 120 s at once, by tpukit, Google's client and gcloud, in real time."""

import json
import os
import statistics
import subprocess
import sys
import tempfile

import tpukit
from tests import outside
from tests.benchmarks.peers import BARE_CLIENT
from tests.benchmarks.reporting import against

ZONES = [f"us-west{number}-z" for number in range(11, 23)]
THREADS = f"""
import json, time
from concurrent.futures import ThreadPoolExecutor
def timed(zone):
    wait_for(zone)
    return zone, time.time()
with ThreadPoolExecutor(12) as pool:
    print(json.dumps(dict(pool.map(timed, {ZONES}))))
"""
PROGRAMS = {
    "tpukit": """
import tpukit, warnings
warnings.simplefilter("ignore")
tpukit.configure(progress=False)
wait_for = lambda zone: tpukit.tpu("v6e-4").zones(zone).create()
""",
    "client": BARE_CLIENT
    + "shared = client()\nwait_for = lambda z: create(shared, z, 'n').result()\n",
}
GCLOUD = "compute tpus tpu-vm create n --accelerator-type=v6e-4 --version=v2-alpha-tpuv6e"


def main():
    with tempfile.TemporaryDirectory() as home, tpukit.emulator.Emulator() as cloud:
        for index, zone in enumerate(ZONES):
            cloud.offer(zone, "v6e-4")
            cloud.delay(create=20 + index * 100 / 11, zone=zone)
        environment = (
            os.environ | cloud.environment() | {"TPUKIT_HOME": home, "CLOUDSDK_CONFIG": home}
        )
        gclouds = [
            subprocess.Popen(
                [gcloud, *GCLOUD.split(), f"--zone={zone}", "--project=gcloud"],
                env=environment,
                stderr=subprocess.DEVNULL,
            )
            for zone in ZONES
            if (gcloud := outside.program("gcloud"))
        ]
        peers = {
            name: subprocess.Popen(
                [sys.executable, "-c", program + THREADS],
                env=environment | {"GOOGLE_CLOUD_PROJECT": name},
                stdout=subprocess.PIPE,
            )
            for name, program in PROGRAMS.items()
        }
        knew = {name: json.loads(peer.communicate()[0]) for name, peer in peers.items()}
        assert {each.wait() for each in gclouds} <= {0}
        calls, ready = cloud.calls, {(n.project, n.zone): n.ready for n in cloud.history()}
    if gclouds:
        # In gcloud's favour: the moment that it is told, not the moment that it says so.
        told = [
            c
            for c in calls
            if "/gcloud/" in c.path and "/operations/" in c.path and c.reply.get("done")
        ]
        knew["gcloud"] = {call.path.split("/")[5]: call.time for call in reversed(told)}
    delays = {
        name: statistics.mean(t - ready[name, z] for z, t in times.items())
        for name, times in knew.items()
    }
    if not gclouds:
        print("gcloud is not installed, so the delay is beside Google's client alone.")
    best = min(delay for name, delay in delays.items() if name != "tpukit")
    means = ", ".join(f"{name} {delay:.2f} s" for name, delay in delays.items())
    against("Mean delay from READY until the caller knows", delays["tpukit"] / best, 0.2, means)
    reads = {
        name: sum(c.method == "GET" and f"/{name}/" in c.path for c in calls) for name in PROGRAMS
    }
    against("Reads for 12 creates at once", reads["tpukit"] / reads["client"], 0.6, str(reads))
