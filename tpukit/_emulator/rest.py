"""What Google's REST services share: requests, routes and pages."""

from __future__ import annotations

import base64
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tpukit._emulator.status import Json, invalid

T = TypeVar("T")
_DEFAULT_PAGE = 100


@dataclass
class Request:
    """A request, with the variables of its route's path in `args` once it has been routed.

    `account` is the service account of the host that sent it, and None for the user.
    """

    method: str
    path: str
    query: dict[str, str]
    body: Any
    args: dict[str, str] = field(default_factory=dict)
    account: str | None = None

    def __getitem__(self, name: str) -> str:
        return self.args[name]

    @property
    def wants_integer_enums(self) -> bool:
        return "enum-encoding=int" in self.query.get("$alt", self.query.get("alt", ""))

    def flag(self, name: str) -> bool:
        value = self.query.get(name, "false").lower()
        if value not in ("true", "false"):
            raise invalid(f"Invalid value at '{name}' (TYPE_BOOL), \"{value}\"")
        return value == "true"


@dataclass(frozen=True)
class Route:
    """A method of an API. In `path`, ``{name}`` is one segment and ``{name=a|b}`` a choice."""

    method: str
    path: str
    handler: Callable[[Request], Json]
    query: tuple[str, ...] = ()
    public: bool = False

    def match(self, request: Request) -> dict[str, str] | None:
        if request.method != self.method:
            return None
        match = _compile(self.path).fullmatch(request.path)
        return match.groupdict() if match else None


@functools.cache
def _compile(path: str) -> re.Pattern[str]:
    # A project id can hold a colon (example.com:project); elsewhere one starts a custom verb.
    def variable(match: re.Match[str]) -> str:
        anything = "[^/]+" if match[1] == "project" else "[^/:]+"
        return f"(?P<{match[1]}>{match[2] or anything})"

    return re.compile(re.sub(r"\{(\w+)(?:=([^}]+))?\}", variable, path))


def page(
    request: Request,
    items: Mapping[str, T],
    largest: int,
    *,
    size_name: str = "pageSize",
    usual: int = _DEFAULT_PAGE,
) -> tuple[list[T], str]:
    """One page in key order, and the token of the next.

    The token holds the last key served, so a deletion between pages hides nothing.
    """
    try:
        size = int(request.query.get(size_name) or 0)
        after = base64.b64decode(request.query.get("pageToken", ""), b"-_", validate=True).decode()
    except ValueError:
        raise invalid("The page size or page token is invalid.") from None
    if size < 0:
        raise invalid("The page size must not be negative.")
    keys = sorted(key for key in items if key > after)
    served = keys[: min(size or usual, largest)]
    token = base64.urlsafe_b64encode(served[-1].encode()).decode() if served != keys else ""
    return [items[key] for key in served], token


def without_empty(fields: Json) -> Json:
    """Google leaves an empty list or text out of a reply."""
    return {name: value for name, value in fields.items() if value}


def camel_case(name: str) -> str:
    return re.sub(r"_([a-z0-9])", lambda match: match[1].upper(), name)
