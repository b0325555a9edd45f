"""The report of `make test-live`, which holds no secret and no name of an account."""

import contextlib
import getpass
import ipaddress
import os
import platform
import re
import socket
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote

from tpukit._model.masking import Mask, without_tokens

PACKAGES = ("tpukit", "google-cloud-tpu", "google-cloud-compute", "google-auth", "asyncssh")
SECRET_VARIABLE = re.compile(r"(?i)token|secret|password|credential|key|proxy|_ssh_|index")
# These find what belongs to other projects and people too. The first group of each stays.
PATTERNS = {
    r"(?:(?<![\w.-])[\w.-]+:)?(\b(?:ssh|ecdsa)-[\w@.-]+ )AAAA\S+(?: \S+)?": "<key>",
    r"(?<![\w.+:-])()[\w.+:-]+@[\w.-]+": "<account>",
    r"(\b(?:user|serviceAccount|group|domain|principal(?:Set)?):)[^\s'\",]+": "<account>",
    r"(\bprojects/|\bproject(?:_?[iI]d)?=)[\w.:-]+": "<project>",
    r"(?i)(\bproject(?:_?id)?['\"]?:? )(?:['\"][\w.:-]+|[\w.:]*[\d-][\w.:-]*)": "<project>",
    r"(\bgs://|/b/|\bbuckets/)[\w.-]+": "<bucket>",
    r"(/home/|/Users/|\\+Users\\+)[^/\\\s'\"]+": "<login>",
    r"(?<![\w-])()\d{9,}\b|(?<=[a-z][_-])\d{9,}\b": "<number>",
    # What pytest or pandas has shortened can be the start or the end of a name.
    r"(?<![\w.-])()(?:[\w-]+\.\.\.[\w.-]*|\.\.\.[\w-][\w.-]*)": "<shortened>",
}
ADDRESSES = (
    r"(?<!\d)\d{1,3}(?:\.\d{1,3}){3}(?!\d)",
    r"(?i)(?<!\w)[\da-f]*(?::[\da-f]*){2,7}(?!\w)",
)


def _plain(name):
    """Google writes ada@example.org as ada_example_org too, in logins and in labels."""
    return "_" + re.sub(r"[\W_]+", "_", name.lower()).strip("_") + "_"


def _address(found):
    for text in (found[0], found[0].removesuffix(":"), found[0].removeprefix(":")):
        with contextlib.suppress(ValueError):
            address = ipaddress.ip_address(text)
            return found[0] if address.is_loopback or address.is_unspecified else "<address>"
    return found[0]


class Redactor:
    """Replaces the names that it is told of, and whatever looks like a secret or an account."""

    def __init__(self):
        self._names = {}
        self._secrets = [value for key, value in os.environ.items() if SECRET_VARIABLE.search(key)]
        self._folders = {
            str(Path(__file__).parents[2]): "<checkout>",
            sys.prefix: "<python>",
            sys.base_prefix: "<python>",
            tempfile.gettempdir() + os.sep: "<temp>/",
            str(Path.home()): "<home>",
        }
        self.hide("<login>", getpass.getuser(), Path.home().name)
        self.hide("<machine>", socket.gethostname().partition(".")[0])

    def hide(self, label, *names):
        self._names |= {_plain(name): label for name in names if name and _plain(name) != "__"}

    def hide_secret(self, value):
        self._secrets += [value] if isinstance(value, str) else []

    def __call__(self, text):
        mask = Mask(self._secrets)
        text = mask(unquote(mask(text)))
        for folder in sorted(self._folders, key=len, reverse=True):
            text = text.replace(folder, self._folders[folder]) if len(folder) > 2 else text
        # In a repr, the "n" of a line break would join the next word.
        text = text.replace("\\n", "\\n ")
        for pattern, label in PATTERNS.items():
            text = re.sub(pattern, rf"\1{label}", text)
        for pattern in ADDRESSES:
            text = re.sub(pattern, _address, text)
        return re.sub(
            r"(?<![<\w])\w[\w.-]*|(?<=<)\w[\w.-]*+(?!>)", self._word, without_tokens(text)
        )

    def _word(self, found):
        plain = _plain(found[0])
        return next((label for name, label in self._names.items() if name in plain), found[0])


class Report:
    """A pytest plugin that notes each test's outcome, and its failures."""

    def __init__(self, facts):
        self.facts = facts
        self.notes = []
        self._outcomes = {}
        self._failures = []

    def pytest_collection_finish(self, session):
        self._outcomes = {item.nodeid: ("not run", 0) for item in session.items}

    def pytest_runtest_logreport(self, report):
        outcome, seconds = self._outcomes[report.nodeid]
        if outcome != "failed":
            is_decided = report.when == "call" or not report.passed
            outcome = report.outcome if is_decided else outcome.replace("not run", "interrupted")
        self._outcomes[report.nodeid] = outcome, seconds + report.duration
        if report.failed:
            self._failures += ["", f"## {report.head_line} ({report.when})", report.longreprtext]

    def text(self):
        lines = ["# The report of make test-live", ""]
        lines += [f"{key}: {value}" for key, value in self.facts.items()]
        lines += [f"Python: {platform.python_version()} on {sys.platform}, {platform.machine()}"]
        lines += [f"{each}: {metadata.version(each)}" for each in PACKAGES]
        lines += ["", "## Tests"]
        lines += [
            f"{outcome:<11} {seconds:5.0f} s  {test.partition('::')[2]}"
            for test, (outcome, seconds) in self._outcomes.items()
        ]
        return "\n".join([*lines, "", "## Clean-up", *self.notes, *self._failures, ""])
