"""An upload through tpukit's IAP client, and the same through gcloud's, on one relay."""

import contextlib
import io
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import tpukit
from tests import outside
from tests.benchmarks.bench_hosts import medians
from tests.benchmarks.reporting import against
from tests.benchmarks.server import emulator
from tests.link import slow_link

ZONE = "us-east5-a"


def uploads(folder, network, megabytes, rounds):
    data = Path(folder, "data")
    data.write_bytes(os.urandom(megabytes << 20))
    endpoint = os.environ["TPUKIT_ENDPOINT"]
    os.environ.update(
        CLOUDSDK_CONFIG=str(Path(folder, "gcloud")),
        CLOUDSDK_AUTH_ACCESS_TOKEN=os.environ["TPUKIT_TOKEN"],
        CLOUDSDK_CORE_PROJECT=os.environ["GOOGLE_CLOUD_PROJECT"],
        CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE=f"{endpoint}/compute/v1/",
    )
    # On this Python, which has NumPy as Google advises. Without it, gcloud is far slower.
    program = Path(outside.program("gcloud")).resolve().parents[1] / "lib" / "gcloud.py"
    gcloud = [sys.executable, str(program), "compute", "start-iap-tunnel", "theirs", "22"]
    gcloud += [f"--zone={ZONE}", "--listen-on-stdin", "--verbosity=warning"]
    gcloud.append(f"--iap-tunnel-url-override={endpoint.replace('http', 'ws')}")
    spec = tpukit.Session().instance("n2-standard-2").zones(ZONE).ttl("1h")

    def upload(machine):
        with contextlib.redirect_stderr(io.StringIO()):
            machine.upload(data)
        machine.run(f"[ $(wc -c <data) = {megabytes << 20} ] && rm data")

    with (
        spec.ssh(iap=True) as native,
        spec.name("theirs").ssh(proxy_command=shlex.join(gcloud)) as proxied,
    ):
        ours, theirs = medians(rounds, lambda: upload(native), lambda: upload(proxied))
    detail = f"{megabytes} MB at {megabytes / ours:.1f} MB/s and {megabytes / theirs:.1f} MB/s."
    what = f"Upload speed through IAP, beside gcloud, {network}"
    against(what, theirs / ours, 0.7, detail, or_more=True)


@contextlib.contextmanager
def relay_behind_link():
    """The relay shares the emulator's port, so the requests to Google cross the link too."""
    port = urlsplit(os.environ["TPUKIT_ENDPOINT"]).port
    with (
        slow_link() as link,
        link.forwarding(port) as near,
        mock.patch.dict(os.environ, TPUKIT_ENDPOINT=f"http://127.0.0.1:{near}"),
    ):
        yield


def main():
    for network, route, megabytes, rounds in [
        ("over a laptop's network", relay_behind_link, 8, 3),
        ("with the relay on loopback", contextlib.nullcontext, 64, 5),
    ]:
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, TPUKIT_HOME=folder),
            emulator(),
            route(),
        ):
            uploads(folder, network, megabytes, rounds)
            time.sleep(5)  # The guard retires once it has seen its ledger empty.


if __name__ == "__main__":
    main()
