"""Specs and stagings that the Compute Engine tests share."""

from datetime import UTC, datetime, timedelta

import requests

import tpukit
from tests.scenes import A

RAW_KEY = "SGVsbG8gZnJvbSBhIHRlc3Qga2V5IG9mIDMyIGJ5dGU="


def one_host(zone=A):
    return tpukit.tpu("v6e-4").via("compute").zones(zone)


def four_hosts(zone=A):
    return tpukit.tpu("v6e-16").via("compute").zones(zone)


def vm(machine_type="n2-standard-2"):
    return tpukit.instance(machine_type).zones(A)


def places(count=2, machine_type="n2-standard-2"):
    return tpukit.reservation(machine_type, count).zones(A)


def booking(cloud, start_day=10, days=2, type="v6e-16"):
    start = datetime.fromtimestamp(cloud.clock.now(), UTC).date() + timedelta(days=start_day)
    return tpukit.reservation(type).name("march").zones(A).window(start, start + timedelta(days))


def gce(cloud, method, path, body=None):
    """A call as another tool would make it."""
    url = f"{cloud.endpoint}/compute/v1/projects/{cloud.project}/{path}"
    headers = {"Authorization": f"Bearer {cloud.token}"}
    reply = requests.request(method, url, json=body, headers=headers, timeout=30)
    reply.raise_for_status()
    return reply.json()


def changes(cloud, ending=""):
    return [call for call in cloud.calls if call.method != "GET" and call.path.endswith(ending)]


def kinds(cloud):
    return sorted(each["kind"].removeprefix("compute#") for each in cloud.resources())
