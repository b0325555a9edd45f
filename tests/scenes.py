"""Ways to stage what happens around a caller: colleagues, other tools, and events in mid-wait."""

import os
import time
from unittest import mock

import requests

import tpukit

A, B, C = "us-east5-a", "us-east5-b", "us-east1-d"


def small(zone=A):
    return tpukit.tpu("v6e-4").zones(zone)


def colleague(cloud, user="colleague"):
    """A session of another account on the same cloud."""
    session = cloud.session()
    with mock.patch.dict(os.environ, LOGNAME=user):
        session.doctor()
    return session


def api(cloud, method, path, body=None, zone=A):
    """A call as another tool would make it."""
    url = f"{cloud.endpoint}/v2/projects/{cloud.project}/locations/{zone}/{path}"
    headers = {"Authorization": f"Bearer {cloud.token}"}
    reply = requests.request(method, url, json=body, headers=headers, timeout=30)
    reply.raise_for_status()
    return reply.json()


def foreign_node(cloud, name, zone=A, **fields):
    body = {"acceleratorType": "v6e-4", "runtimeVersion": "v2-alpha-tpuv6e", **fields}
    api(cloud, "POST", f"nodes?nodeId={name}", body, zone)


def names(resources):
    return sorted(each["name"].rpartition("/")[2] for each in resources)


def zones(resources):
    return sorted(each["name"].split("/")[3] for each in resources)


def everything(cloud):
    return cloud.nodes() + cloud.queued_resources() + cloud.resources()


def remains(cloud):
    """Everything but reservations, which are the scene and not the caller's."""
    return [each for each in everything(cloud) if each.get("kind") != "compute#reservation"]


def creates(cloud):
    posts = [call for call in cloud.calls if call.method == "POST"]
    return [call for call in posts if call.path.endswith(("/nodes", "/queuedResources"))]


def after(sim, seconds, action):
    """Do it in the waiting caller's own thread, once that much simulated time has passed."""
    clock, due, sleep = sim.clock, [sim.clock.now() + seconds], sim.clock.sleep

    def sleep_then_act(duration):
        sleep(duration)
        if due and clock.now() >= due[0]:
            due.clear()
            action()

    clock.sleep = sleep_then_act


def press_ctrl_c():
    raise KeyboardInterrupt


def eventually(condition, sim=None, seconds=120):
    """Wait for a background thread or another process; with `sim`, its time passes meanwhile."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        if sim:
            sim.clock.advance(2)
        time.sleep(0.02)
    return result
