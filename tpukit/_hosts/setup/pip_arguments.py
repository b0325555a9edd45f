"""Reads what people write after ``pip install``, or on a line of a requirements file."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from tpukit._locks import delaying_forks
from tpukit.errors import InvalidSpecError

ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")

# A final "=" marks an option that takes a value.
_PLACES = """--requirement= --constraint= --editable= --group= --find-links= --index-url=
    --extra-index-url= --no-index --trusted-host="""
_FOR_BOTH = """--upgrade --pre --no-deps --force-reinstall --no-build-isolation --no-cache-dir
    --no-binary= --only-binary= --require-hashes --config-settings= --cache-dir= --cert="""
_FOR_PIP = """--upgrade-strategy= --ignore-installed --ignore-requires-python --prefer-binary
    --use-deprecated= --use-feature= --proxy= --client-cert= --check-build-dependencies
    --global-option= --uploaded-prior-to="""
_FOR_UV = """--prerelease= --index-strategy= --torch-backend= --exclude-newer= --resolution=
    --reinstall --reinstall-package= --upgrade-package= --no-cache --no-sources --no-build --refresh
    --compile-bytecode --link-mode= --offline --no-build-isolation-package= --keyring-provider=
    --allow-insecure-host= --index= --native-tls --system-certs --strict"""
_WITHOUT_EFFECT = """--quiet --verbose --user --system --break-system-packages --progress-bar=
    --disable-pip-version-check --no-warn-script-location --no-warn-conflicts --no-input --no-color
    --root-user-action= --use-pep517 --compile --no-compile --no-clean --isolated --timeout=
    --retries= --exists-action= --src= --require-virtualenv --no-progress"""
_ELSEWHERE = """--target --prefix --root --python --platform --python-version --implementation
    --abi --dry-run --report"""
_ALIASES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-f": "--find-links",
    "-i": "--index-url",
    "-U": "--upgrade",
    "-I": "--ignore-installed",
    "-C": "--config-settings",
    "-q": "--quiet",
    "-v": "--verbose",
    "-t": "--target",
    "--requirements": "--requirement",
    "--constraints": "--constraint",
    "--default-index": "--index-url",
    "--default-timeout": "--timeout",
    "--no-dependencies": "--no-deps",
}
_GROUPS = {"place": _PLACES, "both": _FOR_BOTH, "pip": _FOR_PIP, "uv": _FOR_UV, "": _WITHOUT_EFFECT}
_WITH_VALUE = {word[:-1] for each in _GROUPS.values() for word in each.split() if word[-1] == "="}
_TAKES_PATH = ("--requirement", "--constraint", "--editable", "--find-links")
_BUILD_OPTIONS = ("--config-settings", "--global-option")
INSTALLER_OF = {word.rstrip("="): key for key, each in _GROUPS.items() for word in each.split()}
"""For each option, which installer knows it: "pip", "uv", "both", or "" if it is left out."""

_COMMAND = re.compile(r"^[!%]?(uv\s+|python[\d.]*\s+-m\s+)?pip[\d.]*\s+install\s+")
_COMMENT = re.compile(r"(^|\s)#.*")
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+@")
_NAME = r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*"
_BOUND = r"(?:[<>=!]=|[<>])[0-9]+(?:\.[0-9]+)*"
_PLAIN_REQUIREMENT = re.compile(rf"{_NAME}(?:\[{_NAME}(?:,{_NAME})*\])?(?:{_BOUND}(?:,{_BOUND})*)?")
_PACKAGE_PATH = re.compile(
    r"(?:[\w.-]+\s*(?P<named>\[[^\]]*\])?\s*@\s*(?=file:|[./~]))?"
    r"(?P<path>.+?)(?P<extras>\[[^\]]*\])?\s*(?P<marker>;.*)?"
)


def shown(text: str) -> str:
    """The text with passwords and tokens in its URLs masked."""
    return _LOGIN_IN_URL.sub("***@", text)


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank or a comment, with its number. A backslash joins lines."""
    start, joined = 0, ""
    for number, line in enumerate([*text.removeprefix("\ufeff").splitlines(), ""], 1):
        start, line = start or number, _COMMENT.sub("", line).rstrip()
        joined += line.removesuffix("\\")
        if not line.endswith("\\"):
            if joined.strip():
                yield start, joined.strip()
            start, joined = 0, ""


def is_requirement(text: str) -> bool:
    """Whether it is one requirement in the standard form, such as ``jax[tpu] >= 0.6``."""
    if _PLAIN_REQUIREMENT.fullmatch(text):  # Most are, and packaging is slow to import.
        return True
    with delaying_forks():
        from packaging.requirements import InvalidRequirement, Requirement

    try:
        Requirement(text)
    except InvalidRequirement:
        return False
    return True


def split(line: str) -> list[str]:
    """The words of a line. A requirement or a path is one word, even with spaces and no quotes."""
    line = _COMMAND.sub("", line)
    if is_requirement(line) or _is_one_path(line):
        return [line]
    option, _, rest = line.partition(" ")
    if _ALIASES.get(option, option) in _TAKES_PATH and _is_one_path(rest.strip()):
        return [option, rest.strip()]
    if re.fullmatch(r"\S+\s*;.*['\"]\)*", line):  # A path or a URL, with a marker.
        return [line]
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if os.sep == "\\":
        lexer.escape = ""
    words: list[str] = []
    try:
        for word in lexer:
            last = words[-1] if words else ""
            continues = re.search(r"[<>=,@]$", last) or re.match(r"[<>=!@]|~=", word)
            if words and continues and not last.startswith("-"):
                words[-1] += f" {word}"
            else:
                words.append(word)
    except ValueError:
        raise InvalidSpecError(f"{shown(line)!r} has a quote that is never closed.") from None
    return words


def of_file_line(line: str) -> list[str]:
    """The words of a requirements file's line. After a package, pip heeds only build options."""
    if line.startswith("-"):
        return split(line)
    package, *rest = re.split(r"\s+(?=--?[A-Za-z])", line, maxsplit=1)
    options = parse(split(rest[0]) if rest else ())
    return [package, *(f"{name}={value}" for name, value in options if name in _BUILD_OPTIONS)]


def _is_one_path(text: str) -> bool:
    found = _PACKAGE_PATH.fullmatch(text)
    return bool(found and os.path.exists(os.path.expanduser(found["path"])))


def parse(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each option's long name with its value, or an empty name with a package."""
    todo = list(words)
    while todo:
        word = todo.pop(0)
        if not word.startswith("-"):
            yield "", word
            continue
        if word.startswith("--"):
            name, _, value = word.partition("=")
        else:
            name, value = word[:2], word[2:]
        option = _known(_ALIASES.get(name, name))
        if option in _WITH_VALUE and not value:
            if not todo or todo[0].startswith("-") or not todo[0]:
                raise InvalidSpecError(f"pip's option {name} needs a value after it.")
            value = todo.pop(0)
        elif option not in _WITH_VALUE and value:
            if word.startswith("--"):
                raise InvalidSpecError(f"pip's option {name} takes no value.")
            todo.insert(0, f"-{value}")  # As in -qU.
            value = ""
        yield option, value


def _known(option: str) -> str:
    if option in _ELSEWHERE.split():
        raise InvalidSpecError(
            f"With {option}, pip would not install into the hosts' environment.",
            hint="Leave it out, or run the whole command with setup('pip install ...').",
        )
    if option not in INSTALLER_OF:
        with delaying_forks():
            import difflib

        close = difflib.get_close_matches(option, INSTALLER_OF, n=1, cutoff=0.8)
        raise InvalidSpecError(
            f"{option} is not an option of pip install that tpukit knows.",
            hint=f"Did you mean {close[0]}?" if close else "Run it with setup('pip install ...').",
        )
    return option


def local_path(text: str) -> str | None:
    """The path that an option's value names, unless it is the URL of something elsewhere."""
    if text.startswith("file:"):
        from urllib.request import url2pathname

        return url2pathname(urlsplit(text).path)
    return None if "://" in text else os.path.expanduser(text)


def local_package(word: str, *, editable: bool = False) -> tuple[str, str] | None:
    """The path of a package that is given by its path, and the extras and marker that follow."""
    if os.path.isabs(word) and os.path.exists(word):
        return word, ""
    found = _PACKAGE_PATH.fullmatch(word)
    if not found or (path := local_path(found["path"])) is None:
        return None
    # As for pip, a bare word is a package's name even if a folder here has that name.
    if editable or path.startswith(".") or "/" in path or os.sep in path or path.endswith(ARCHIVES):
        marker = f" {found['marker']}" if found["marker"] else ""
        return path, (found["extras"] or found["named"] or "") + marker
    return None


def check_package(word: str) -> None:
    """Refuse a word that is neither a requirement nor a URL."""
    if re.fullmatch(r"(?i)[\w.-]*(requirements?|reqs|constraints)[\w.-]*\.(txt|in)", word):
        raise InvalidSpecError(
            f"pip would look for a package called {word}.", hint=f"For the file, write -r {word}."
        )
    if is_requirement(word) or re.match(r"[a-z+]+://\S+(\s*;.*)?$", word):
        return
    hint = "Write it as in 'jax[tpu]>=0.6'. Beside other packages, quote one that has a marker."
    if re.fullmatch(r"[\w.-]+=[^=].*", word):
        hint = "pip pins a version with ==. A list that conda exported is not for pip."
    raise InvalidSpecError(f"{shown(word)!r} is not a requirement.", hint=hint)


def anchored(words: Iterable[str]) -> Iterator[str]:
    """Validate pip's arguments, and make their paths absolute."""
    short = {long: each for each, long in _ALIASES.items() if len(each) == 2}
    for option, value in parse(words):
        if option in ("", "--editable"):
            if package := local_package(value, editable=bool(option)):
                value = os.path.abspath(package[0]) + package[1]
            else:
                check_package(value)
        elif option in _TAKES_PATH and (path := local_path(value)):
            value = os.path.abspath(path)
        elif option == "--group":
            file, _, group = value.rpartition(":")
            value = f"{os.path.abspath(os.path.expanduser(file or 'pyproject.toml'))}:{group}"
        yield from filter(None, (short.get(option, option), value))
