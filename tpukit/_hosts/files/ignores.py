"""Decides which files of a local folder are ignored. git decides, if it is installed."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from tpukit._model.software import FROZEN_FILES

# Takes a name relative to the folder, and whether it is a folder. Parents are asked first.
Ignores = Callable[[str, bool], bool]

CACHES = "__pycache__"
_INSIDE_FOLDER_GROUP = "ps_d"  # Private to pathspec. See docs/internals.md.
# A git hook exports these, and they would point git at another repository.
_GIT_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def local_ignores(folder: Path, note: Callable[[str], None] | None = None) -> Ignores:
    """The ignore rules for a folder.

    If the folder itself is ignored, such as data/, its files are kept: the user named it.
    """
    if FROZEN_FILES in folder.parts:  # The rules were applied when this copy was made.
        return lambda name, is_folder: False
    folder = folder.resolve()
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
    try:
        return _GitListing(folder, top, note)
    except (OSError, subprocess.CalledProcessError) as error:
        if top and note:
            said = os.fsdecode(getattr(error, "stderr", b"")).strip().partition("\n")[0]
            note(
                f"git cannot list the files of {top} ({said or 'it is not installed'}), so the "
                "ignore files alone decide, also for tracked files."
            )
    top = top or folder
    above = _IgnoreFiles(top, top)
    inner = folder.relative_to(top)
    is_ignored = any(above(each.as_posix(), True) for each in (inner, *inner.parents) if each.name)
    return _IgnoreFiles(folder if is_ignored else top, folder)


def _git(folder: Path, *words: str) -> list[str]:
    output = subprocess.run(
        # A repository's configuration could name any program as its monitor.
        ["git", "-c", "core.fsmonitor=", *words],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if name not in _GIT_LOCATIONS},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
    ).stdout
    return os.fsdecode(output).split("\0")[:-1]


def _is_ignored(folder: Path) -> bool:
    try:
        _git(folder.parent, "check-ignore", "--quiet", "--no-index", f"./{folder.name}")
    except subprocess.CalledProcessError as error:
        if error.returncode != 1:
            raise
        return False
    return True


@contextlib.contextmanager
def _as_repository(folder: Path) -> Iterator[list[str]]:
    """Options with which git takes a plain folder for a repository, and writes nothing in it."""
    with tempfile.TemporaryDirectory(prefix="tpukit-") as empty:
        _git(Path(empty), "init", "--bare", "--template=")
        yield [f"--git-dir={empty}", f"--work-tree={folder}", "-c", "core.excludesFile="]


def _key(name: str) -> str:
    """On macOS and Windows, git may spell a name differently from the disk."""
    return name if sys.platform == "linux" else unicodedata.normalize("NFC", name).casefold()


class _GitListing:
    """Ignores what git does not list. A submodule or nested repository decides for itself."""

    def __init__(self, folder: Path, top: Path | None, note: Callable[[str], None] | None) -> None:
        self._folder = folder
        self._inner = functools.cache(lambda name: local_ignores(folder / name, note))
        with contextlib.ExitStack() as stack:
            names, options = [], []
            if top is None or (top != folder and _is_ignored(folder)):
                names = _git(folder, "ls-files", "-z") if top else []
                options = stack.enter_context(_as_repository(folder))
            others = [*options, "ls-files", "-z", "--others", "--exclude-standard", "-x", CACHES]
            names += _git(folder, *others, "--cached")
            # git lists no empty folders, so these tell an ignored folder from an empty one.
            ignored = _git(folder, *others, "--ignored", "--directory")
        self._ignored = {_key(name.rstrip("/")) for name in ignored}
        self._listed = {_key(name.rstrip("/")) for name in names}
        self._parents: set[str] = set()
        for name in self._listed:
            while (name := name.rpartition("/")[0]) and name not in self._parents:
                self._parents.add(name)

    def __call__(self, name: str, is_folder: bool) -> bool:
        if _key(name) in self._listed or _key(name) in self._parents:
            return False
        parent = name
        while (parent := parent.rpartition("/")[0]) and _key(parent) not in self._parents:
            if _key(parent) in self._listed:
                # git does not look inside another repository, or through a link.
                return self._inner(parent)(name[len(parent) + 1 :], is_folder)
        if is_folder:
            return _key(name) in self._ignored
        path = self._folder / name  # git lists no special file, whatever its rules.
        return os.path.isfile(path) or os.path.islink(path) or not os.path.exists(path)


class _IgnoreFiles:
    """The ignore files from `top` down, for a machine without git."""

    def __init__(self, top: Path, folder: Path) -> None:
        self._top = top
        self._folder = folder
        self._rules = functools.cache(_read_rules)

    def __call__(self, name: str, is_folder: bool) -> bool:
        path = self._folder / name
        if path.name == CACHES:
            return True
        # The nearest ignore file with a matching line decides, and its last match wins.
        for folder in path.parents[: len(path.relative_to(self._top).parts)]:
            relative = path.relative_to(folder).as_posix()
            for pattern, only_folders in reversed(self._rules(folder)):
                found = pattern.match_file(relative) if is_folder or not only_folders else None
                # pathspec also matches paths inside a matching folder. Skip those matches, since
                # the folder has already been checked.
                if found and not found.match.groupdict().get(_INSIDE_FOLDER_GROUP):
                    return bool(pattern.include)
        return False


def _read_rules(folder: Path) -> list[tuple[Any, bool]]:
    rules = []
    for path in (folder / ".git/info/exclude", folder / ".gitignore"):
        if path.is_file():
            for line in path.read_text("utf-8-sig", "surrogateescape").split("\n"):
                only_folders = line.rstrip(" ").endswith("/")
                text = line.rstrip(" ")[:-1] if only_folders else line
                # git passes over a line that it cannot read.
                with contextlib.suppress(ValueError, re.error):
                    patterns = GitIgnoreSpec.from_lines([text]).patterns
                    rules += [(each, only_folders) for each in patterns]
    return rules
