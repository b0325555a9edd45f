"""Scripted and random trouble between a client and the services."""

from __future__ import annotations

import random
import re
from dataclasses import dataclass

from tpukit._emulator.rest import Request
from tpukit._emulator.status import ApiError


@dataclass(frozen=True)
class LostReply:
    """The request takes effect, `appear_after` seconds late, and its caller never hears."""

    appear_after: float = 0


Fault = ApiError | LostReply


@dataclass(eq=False)
class Rule:
    """A fault for the next `times` matching requests, or for all of them if that is None."""

    fault: Fault
    method: str | None
    path: re.Pattern[str]
    times: int | None

    def matches(self, request: Request) -> bool:
        return self.method in (None, request.method) and bool(self.path.search(request.path))


@dataclass
class Chaos:
    """The share of requests that meets each kind of fault."""

    dice: random.Random
    errors: float
    rate_limits: float
    lost_replies: float

    def draw(self) -> Fault | None:
        roll = self.dice.random()
        if roll < self.errors:
            return ApiError.from_http(self.dice.choice((500, 503)))
        if roll < self.errors + self.rate_limits:
            return ApiError.from_http(429)
        return LostReply() if roll < self.errors + self.rate_limits + self.lost_replies else None


class Faults:
    """Decides what befalls each request. Rules come before chaos, oldest first."""

    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self.chaos: Chaos | None = None

    def take(self, request: Request) -> Fault | None:
        for rule in self.rules:
            if rule.times != 0 and rule.matches(request):
                if rule.times is not None:
                    rule.times -= 1
                return rule.fault
        return self.chaos.draw() if self.chaos else None

    def clear(self) -> None:
        self.rules.clear()
        self.chaos = None
