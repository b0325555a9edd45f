"""Twelve creates at once, by tpukit, Google's client and gcloud, with 150 ms on every reply."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import tpukit
from tests import outside
from tests.benchmarks.peers import BARE_CLIENT
from tests.benchmarks.reporting import against
from tests.trips import LATENCY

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
wait_for = lambda zone: named(tpukit.tpu("v6e-4").zones(zone), zone).create()
""",
    "client": BARE_CLIENT
    + "shared = client()\nwait_for = lambda z: create(shared, z, 'n').result()\n",
}
GCLOUD = "compute tpus tpu-vm create n --accelerator-type=v6e-4 --version=v2-alpha-tpuv6e"


def main():
    if not (gcloud := outside.program("gcloud")):
        print("gcloud is not installed, so the delay is beside Google's client alone.")
    with ThreadPoolExecutor() as pool:  # Both mostly wait, so they can share the time.
        runs = {
            "12 creates of 20 to 120 s": pool.submit(measure, 120, "spec", gcloud),
            "12 named creates of 20 to 30 s": pool.submit(measure, 30, "spec.name(f'n-{zone}')"),
        }
    for what, run in runs.items():
        delays, reads = run.result()
        best = min(delay for name, delay in delays.items() if name != "tpukit")
        means = ", ".join(f"{name} {delay:.2f} s" for name, delay in delays.items())
        delay = delays["tpukit"] / delays["client"]
        against(f"Delay in noticing READY beside Google's client, {what}", delay, 0.1, means)
        if "gcloud" in delays:
            against("The same beside the quicker peer", delays["tpukit"] / best, 0.2)
        against(f"Reads for {what}", reads["tpukit"] / reads["client"], 0.6, str(reads))


def measure(longest, named, gcloud=None):
    """Each program's mean delay and number of reads."""
    naming = f"named = lambda spec, zone: {named}\n"
    with tempfile.TemporaryDirectory() as home, tpukit.emulator.Emulator() as cloud:
        for index, zone in enumerate(ZONES):
            cloud.offer(zone, "v6e-4")
            cloud.delay(create=20 + index * (longest - 20) / 11, zone=zone)
        cloud.latency(LATENCY)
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
            if gcloud
        ]
        peers = {
            name: subprocess.Popen(
                [sys.executable, "-c", naming + program + THREADS],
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
    reads = {
        name: sum(c.method == "GET" and f"/{name}/" in c.path for c in calls) for name in PROGRAMS
    }
    return delays, reads
