"""Firewall rules, which are reported and not enforced."""

from __future__ import annotations

import copy

from tpukit._emulator import arguments as check
from tpukit._emulator.compute.paths import PROJECT, Path
from tpukit._emulator.compute.reading import LISTING, listing
from tpukit._emulator.rest import Request, Route
from tpukit._emulator.status import Json
from tpukit._emulator.world import World
from tpukit.errors import InvalidSpecError

_EVERY_PORT = ["0-65535"]
_OF_DEFAULT_NETWORK: list[Json] = [
    {"name": "default-allow-ssh", "allowed": [{"IPProtocol": "tcp", "ports": ["22"]}]},
    {
        "name": "default-allow-internal",
        "sourceRanges": ["10.128.0.0/9"],
        "allowed": [
            {"IPProtocol": "tcp", "ports": _EVERY_PORT},
            {"IPProtocol": "udp", "ports": _EVERY_PORT},
            {"IPProtocol": "icmp"},
        ],
    },
]


def completed(rule: Json) -> Json:
    """A script's rule, with Google's defaults."""
    if not isinstance(rule, dict) or ("allowed" in rule) == ("denied" in rule):
        raise InvalidSpecError(f"A rule is a dict with either 'allowed' or 'denied', not {rule!r}.")
    check.name(rule.get("name", ""))
    usual: Json = {"direction": "INGRESS", "priority": 1000, "disabled": False}
    if rule.get("direction") == "EGRESS":
        usual["destinationRanges"] = ["0.0.0.0/0"]
    elif not rule.keys() & {"sourceTags", "sourceServiceAccounts"}:
        usual["sourceRanges"] = ["0.0.0.0/0"]
    return usual | copy.deepcopy(rule)


class FirewallService:
    """The rules are scripted once, and hold for every project."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._by_name: dict[str, Json] = {
            rule["name"]: completed(rule) | {"network": "default", "priority": 65534}
            for rule in _OF_DEFAULT_NETWORK
        }
        self.routes = [Route("GET", PROJECT + "/global/firewalls", self._list, LISTING)]

    def change(self, network: str, rules: dict[str, Json], *, clear: bool) -> None:
        if clear:
            self._by_name = {k: v for k, v in self._by_name.items() if v["network"] != network}
        self._by_name |= {name: rule | {"network": network} for name, rule in rules.items()}

    def _list(self, request: Request) -> Json:
        def link(collection: str, name: str) -> str:
            return Path(request["project"], "global", collection, name).link

        rules = {
            name: {
                **rule,
                "kind": "compute#firewall",
                "selfLink": link("firewalls", name),
                "network": link("networks", rule["network"]),
            }
            for name, rule in self._by_name.items()
        }
        return listing(self._world, request, "firewallList", rules)
