"""``make test-live PROJECT=... ZONE=...``: the contract on a real account, which costs money.

It is its own pytest plugin, in place of the conftest files, which keep tests on loopback.
"""

import contextlib
import os
import re
import secrets
import sys
import warnings
from pathlib import Path

import pytest

import tpukit

USAGE = "make test-live PROJECT=my-project ZONE=us-east5-a [TYPE=v6e-1] [VIA=compute] [CONFIRM=yes]"
TTL_MINUTES, LIKELY_MINUTES, TEST_MINUTES = 20, 5, 60


def smallest_in(zone, route):
    """The catalogue's type with the fewest chips there, the cheapest first."""
    offered = []
    for row in tpukit.accelerators().itertuples():
        if zone in row.zones and row.hosts == 1:
            spec = tpukit.tpu(row.type).via(route).zones(zone).spot()
            with contextlib.suppress(tpukit.InvalidSpecError):  # That route lacks the type.
                spec.requests()
                price = spec.estimate().per_hour
                offered.append((row.chips, price or float("inf"), row.type))
    if not offered:
        sys.exit(f"The catalogue has no single-host TPU for {route} in {zone}. Give a TYPE.")
    return min(offered)[2]


class Live:
    def __init__(self, zone, type, route):
        self.where = {"zone": zone, "type": type, "route": route}
        self.spec = tpukit.tpu(type).via(route).zones(zone).spot().ttl(f"{TTL_MINUTES}m")
        self.spec.requests()  # It refuses what cannot be sent.
        self.estimate = self.spec.estimate()

    def pytest_collection_modifyitems(self, items):
        if self.where["route"] != "tpu-api":
            items[:] = [item for item in items if "[tpu-api]" not in item.name]

    def pytest_collection_finish(self, session):
        count, price = len(session.items), self.estimate.per_hour
        place = os.environ.get("TPUKIT_ENDPOINT") or "Google Cloud"
        print(f"\n{count} spot TPUs, one at a time, in {os.environ['PROJECT']} at {place}.")
        print(self.estimate)
        if price is None:
            print(f"The cost is unknown: up to {count * TTL_MINUTES} minutes of that TPU.")
        else:
            likely, most = (count * price * each / 60 for each in (LIKELY_MINUTES, TTL_MINUTES))
            print(f"Likely ${likely:.2f} in all, or ${most:.2f} if each lasts until its ttl.")
        answer = os.environ.get("CONFIRM") or (sys.stdin.isatty() and input("Type yes to go on: "))
        if answer != "yes":
            pytest.exit("Nothing was created. Answer yes, or add CONFIRM=yes.", returncode=2)

    @pytest.fixture
    def zone(self):
        return self.where["zone"]

    @pytest.fixture
    def type(self):
        return self.where["type"]

    @pytest.fixture
    def route(self):
        return self.where["route"]

    @pytest.fixture
    def name(self):
        return f"tpukit-contract-{secrets.token_hex(5)}"

    @pytest.fixture
    def spot(self, name):
        yield self.spec.name(name)
        with contextlib.suppress(tpukit.NotFoundError):
            tpukit.attach(name, self.where["zone"]).delete()

    @pytest.fixture
    def left(self, name):
        def listed():
            with warnings.catch_warnings():  # A silent zone must not pass for an empty one.
                warnings.filterwarnings(
                    "error", f".*{re.escape(self.where['zone'])}.*did not answer"
                )
                return [each for each in tpukit.fleet().name if each.startswith(name)]

        return listed

    @pytest.fixture
    def hosts(self):
        return "30s", 15 * 60


def main(arguments):
    project, zone = os.environ.get("PROJECT"), os.environ.get("ZONE")
    if not (project and zone):
        sys.exit(f"This creates real TPUs, so it is off unless you name where:\n  {USAGE}")
    if set(zone) & set("*?"):
        sys.exit(f"ZONE is one zone, not a pattern such as {zone}.")
    route = os.environ.get("VIA") or "tpu-api"
    try:
        tpukit.configure(project=project)
        tpukit.tpu("v6e-1").zones(zone).via(route)  # It refuses what is misspelt.
        live = Live(zone, os.environ.get("TYPE") or smallest_in(zone, route), route)
    except tpukit.TpukitError as error:
        sys.exit(str(error))
    options = [
        "--noconftest",
        "-p",
        "no:xdist",
        "--capture=no",
        "--verbose",
        f"--timeout={TEST_MINUTES * 60}",
    ]
    options += [
        "--override-ini=filterwarnings=ignore::pytest.PytestAssertRewriteWarning",
        str(Path(__file__).with_name("test_promises.py")),
    ]
    return pytest.main([*options, *arguments], plugins=[live])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
