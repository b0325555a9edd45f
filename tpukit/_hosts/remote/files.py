"""Lists, reads and writes trees of files. Both ends of a transfer use it.

An entry is ``[name, size, modified, mode]``, with a size of -1 for a folder. Its name is relative
to the tree's root, and empty for the root itself.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

CHUNK = 1 << 18
FOLDER = -1
# The exit code when a file was removed or cut short after it had been listed.
CHANGED = 75


class FileChanged(OSError):
    """A file was removed or cut short after it had been listed."""


def scan(root: Path, skips: Callable[[str, bool], bool]) -> tuple[list[Any], list[str], list[str]]:
    """A tree's entries (parents first), the links and devices left out, and unreadable names."""
    entries: list[Any] = []
    left_out, unreadable = [], []
    # Paths are plain text here: with pathlib, a large tree takes several times as long.
    inside = os.path.join(os.path.realpath(root), "")
    todo: list[tuple[str, str, tuple[str, ...]]] = [("", os.fspath(root), ())]
    while todo:
        name, path, above = todo.pop()
        try:
            info = _lstat(path)
            is_plain = info is not None and stat.S_ISREG(info.st_mode)
            if name and skips(name, not is_plain and os.path.isdir(path)):
                continue
            if info is None or not is_plain:
                real = os.path.join(os.path.realpath(path), "")
                is_broken = os.path.islink(path) and not os.path.exists(path)
                if (name and not real.startswith(inside)) or real in above or is_broken:
                    left_out.append(name)
                    continue
                info, above = os.stat(path), (*above, real)
            if stat.S_ISDIR(info.st_mode):
                children = sorted(os.listdir(path), reverse=True)
                entries.append([name, FOLDER, 0, 0])
                start, folder = f"{name}/" if name else "", os.path.join(path, "")
                todo += [(start + each, folder + each, above) for each in children]
            elif not stat.S_ISREG(info.st_mode):
                left_out.append(name)
            elif not os.access(path, os.R_OK) and os.path.exists(path):
                unreadable.append(name)
            else:
                entries.append([name, info.st_size, info.st_mtime_ns, info.st_mode & 0o777])
        except (FileNotFoundError, NotADirectoryError):
            pass  # An editor or a training run has removed it meanwhile.
        except PermissionError:
            unreadable.append(name)
    return entries, left_out, unreadable


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def path_of(root: Path, name: str) -> str:
    """The same as ``root / name``, at a tenth of the cost."""
    return f"{root}/{name}" if name else str(root)


def is_current(root: Path, entry: Any) -> bool:
    """Whether the tree has that entry already, going by size and time as rsync does."""
    name, size, modified, mode = entry
    try:
        info = os.stat(path_of(root, name))
    except OSError:
        return False
    if size == FOLDER:
        return stat.S_ISDIR(info.st_mode)
    # Microseconds, because file systems differ in what they keep below that.
    found = info.st_size, info.st_mtime_ns // 1000, info.st_mode & 0o100
    return found == (size, modified // 1000, mode & 0o100)


def chunks(root: Path, entry: Any) -> Iterator[bytes]:
    """A file's content, exactly as many bytes as its entry says."""
    name, left = entry[:2]
    if left > 0:
        with contextlib.suppress(FileNotFoundError), open(path_of(root, name), "rb") as file:
            while left and (data := file.read(min(left, CHUNK))):
                left -= len(data)
                yield data
    if left > 0:
        raise FileChanged(0, "It changed while it was being copied", str(root / name))


@contextlib.contextmanager
def writing(root: Path, entry: Any) -> Iterator[IO[bytes]]:
    """Write a file atomically: it appears only once it is complete."""
    name, _, modified, mode = entry
    path = path_of(root, name)
    folder = os.path.dirname(path) or "."
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=folder, prefix=".tpukit-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        os.chmod(draft, mode & 0o777)
        os.utime(draft, ns=(modified, modified))
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def listing(path: str) -> dict[str, Any] | None:
    """List a path for a download, or return None if it does not exist."""
    root = Path(path).expanduser()
    if not root.exists():
        return None
    entries, left_out, unreadable = scan(root, lambda name, is_folder: False)
    return {
        "root": str(root.absolute()),
        "entries": entries,
        "left_out": left_out,
        "unreadable": unreadable,
    }


def send(path: str, entries: list[Any]) -> None:
    try:
        for entry in entries:
            sys.stdout.buffer.writelines(chunks(Path(path).expanduser(), entry))
    except FileChanged as error:
        print(f"{error.filename} changed while it was being copied.", file=sys.stderr)
        sys.exit(CHANGED)
    sys.stdout.buffer.flush()
