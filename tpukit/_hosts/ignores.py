"""The .gitignore rules of a tree."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec


class Ignores:
    """Says which names to skip, given a way to read a .gitignore by its relative name."""

    def __init__(self, read: Callable[[str], str], prefix: str = "") -> None:
        self._prefix = prefix
        self._rules = functools.cache(
            lambda folder: GitIgnoreSpec.from_lines(read(str(folder / ".gitignore")).splitlines())
        )

    def __call__(self, name: str, is_folder: bool) -> bool:
        path = PurePosixPath(self._prefix, name)
        # The nearest file that has an opinion decides, as in git.
        for folder in path.parents:
            relative = f"{path.relative_to(folder)}{'/' if is_folder else ''}"
            verdict = self._rules(folder).check_file(relative).include
            if verdict is not None:
                return verdict
        return False


def local_ignores(root: Path) -> Ignores:
    """The rules inside a folder, and those above it in its repository."""
    root = root.resolve()
    top = next((each for each in (root, *root.parents) if (each / ".git").exists()), root)
    prefix = root.relative_to(top)
    above = Ignores(_reader(top))
    # Whoever names an ignored folder, such as data/, wants what is in it.
    if any(above(each.as_posix(), True) for each in (prefix, *prefix.parents) if each.name):
        return Ignores(_reader(root))
    return Ignores(_reader(top), prefix.as_posix())


def _reader(top: Path) -> Callable[[str], str]:
    return lambda name: (top / name).read_text(errors="replace") if (top / name).is_file() else ""
