"""The `filter` parameter of Compute Engine's lists, as far as comparisons joined by AND."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from tpukit._emulator.compute import errors
from tpukit._emulator.status import Json

_TERM = re.compile(
    r"""\s*(?:AND\s+)?(?P<open>\()?\s*(?P<field>[\w.-]+)\s*(?P<sign>!=|=|:|\s(?:eq|ne)\s)\s*
    (?:"(?P<double>[^"]*)"|'(?P<single>[^']*)'|(?P<bare>[^\s()"']+))\s*(?(open)\))\s*""",
    re.VERBOSE,
)
Test = Callable[[Json], bool]


def read_filter(text: str) -> Test:
    tests, position = [], 0
    try:
        while position < len(text):
            term = _TERM.match(text, position)
            if term is None:
                raise re.error(text)
            value = term["double"] or term["single"] or term["bare"] or ""
            tests.append(_comparison(term["field"], term["sign"].strip(), value))
            position = term.end()
    except re.error:
        raise errors.bad_field("filter", text, "Invalid list filter expression.") from None
    return lambda fields: all(test(fields) for test in tests)


def _comparison(field: str, sign: str, value: str) -> Test:
    if sign in ("eq", "ne"):
        pattern = re.compile(value)
    else:
        pattern = re.compile(".*" if (sign, value) == (":", "*") else re.escape(value), re.DOTALL)

    def test(fields: Json) -> bool:
        found: Any = fields
        for part in field.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        text = str(found).lower() if isinstance(found, bool) else str(found)
        return (found is not None and bool(pattern.fullmatch(text))) != (sign in ("!=", "ne"))

    return test
