"""Runs on a TPU's hosts at every boot: worker 0 deletes the TPU when its ttl runs out.

It is sent as text in the startup script, and must work with a bare Python 3.8.
Arguments: the TPU's unique id, its first node's URL, and its queued request's URL if it has one.
On Compute Engine the URLs are of its zone's instances, and of the group or instance to delete.
"""

from __future__ import annotations

import json
import math
import os
import sys
import time
import urllib.error
import urllib.request
from typing import Any

LONGEST_SLEEP = 60
RETRY_SLEEP = 5
# The client writes the deadline when it sees READY, and may go on to extend it. Writing only
# after this long keeps the two from overwriting each other.
CLIENTS_HEAD_START = 30

opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def log(message: str) -> None:
    print(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), message, flush=True)


def fetch(method: str, url: str, headers: dict[str, str], body: Any = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    with opener.open(
        urllib.request.Request(url, data, headers, method=method), timeout=30
    ) as reply:
        return str(reply.read().decode())


def metadata(path: str) -> str:
    host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    return fetch("GET", f"http://{host}/computeMetadata/v1/{path}", {"Metadata-Flavor": "Google"})


def api(method: str, url: str, body: Any = None) -> Any:
    token = json.loads(metadata("instance/service-accounts/default/token"))["access_token"]
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    return json.loads(fetch(method, url, headers, body))


def first_ready(uid: str) -> float:
    """Kept on disk, so that a reboot does not restart the count if the label cannot be written."""
    path = os.path.expanduser(f"~/.tpukit-ready-{uid}")
    try:
        return os.path.getmtime(path)
    except FileNotFoundError:
        with open(path, "w"):
            return time.time()


def check(uid: str, node_url: str, request_url: str | None) -> float | None:
    """Do what is due. Returns how long to sleep, or None when there is nothing left to do."""
    if metadata("instance/attributes/agent-worker-number").strip() != "0":
        return None
    node = api("GET", node_url)
    labels = node.get("labels", {})
    if labels.get("tpukit-id") != uid:
        log("The TPU no longer carries its tpukit-id label, so it is left alone.")
        return LONGEST_SLEEP
    if "tpukit-expires" in labels:
        expires = float(labels["tpukit-expires"])
    elif node.get("state") != "READY" or (
        request_url and api("GET", request_url)["state"]["state"] != "ACTIVE"
    ):
        return RETRY_SLEEP
    else:
        ready = first_ready(uid)
        expires = math.ceil(ready + float(labels["tpukit-ttl"]))
        if ready + CLIENTS_HEAD_START <= time.time() < expires:
            marked = {**labels, "tpukit-expires": str(expires)}
            api("PATCH", f"{node_url}?updateMask=labels", {"labels": marked})
        elif time.time() < expires:
            return min(expires - time.time(), CLIENTS_HEAD_START)
    if time.time() < expires:
        return min(expires - time.time(), LONGEST_SLEEP)
    log("The ttl has run out: deleting the TPU.")
    api("DELETE", f"{request_url}?force=true" if request_url else node_url)
    return LONGEST_SLEEP  # If the delete fails late, this host is still here to send it again.


def check_vm(uid: str, instances_url: str, whole_url: str | None) -> float | None:
    """`check`, on Compute Engine. Each VM has the labels, and the client derives the same start."""
    try:
        if metadata("instance/attributes/agent-worker-number").strip() != "0":
            return None
    except urllib.error.HTTPError as error:
        if error.code != 404:  # Without numbers, every host keeps watch.
            raise
    vm = api("GET", f"{instances_url}/{metadata('instance/name').strip()}")
    labels = vm.get("labels", {})
    if labels.get("tpukit-id") != uid:
        log("The TPU no longer carries its tpukit-id label, so it is left alone.")
        return LONGEST_SLEEP
    expires = float(labels.get("tpukit-expires") or first_ready(uid) + float(labels["tpukit-ttl"]))
    if time.time() < expires:
        return min(expires - time.time(), LONGEST_SLEEP)
    log("The ttl has run out: deleting the TPU.")
    api("DELETE", str(whole_url))
    return LONGEST_SLEEP


def main(uid: str, node_url: str, request_url: str | None = None) -> None:
    if os.fork():
        return
    os.setsid()
    pause: float | None = 0
    while pause is not None:
        time.sleep(max(pause, 0))
        try:
            pause = (check_vm if node_url.endswith("/instances") else check)(
                uid, node_url, request_url
            )
        except Exception as error:
            log(f"Will try again: {error}")
            denied = isinstance(error, urllib.error.HTTPError) and error.code == 403
            pause = LONGEST_SLEEP if denied else RETRY_SLEEP


if __name__ == "__main__":
    main(*sys.argv[1:])
