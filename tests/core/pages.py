"""The README and the pages under docs/, as the tests of the manual read them."""

import re
import textwrap
from typing import NamedTuple

from tests.outside import ROOT

DOCS = ROOT / "docs"
PAGES = {"README": ROOT / "README.md"} | {
    path.relative_to(DOCS).with_suffix("").as_posix(): path for path in sorted(DOCS.rglob("*.md"))
}
_FENCED = re.compile(r"^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    code: str
    line: int


def text_of(page):
    return PAGES[page].read_text("utf-8")


def blocks_of(page):
    text = text_of(page)
    return [
        Block(found[2], textwrap.dedent(found[3]), text.count("\n", 0, found.start(3)) + 1)
        for found in _FENCED.finditer(text)
    ]


def sections_of(text):
    """The prose under each heading, up to the next one."""
    _, *parts = re.split(r"(?m)^#+ (.*)$", _FENCED.sub("", text))
    return dict(zip(parts[::2], parts[1::2], strict=True))
