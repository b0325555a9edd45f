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


def scan(root: Path, skips: Callable[[str, bool], bool]) -> tuple[list[Any], list[str]]:
    """A tree's entries, parents first, and the names of links and devices that are left out."""
    entries, left_out = [], []
    inside = root.resolve()
    todo: list[tuple[str, tuple[Path, ...]]] = [("", ())]
    while todo:
        name, above = todo.pop()
        path = root / name
        if name and (path.name == ".git" or skips(name, path.is_dir())):
            continue
        real = Path(os.path.realpath(path))
        if (name and inside not in real.parents) or real in above or not path.exists():
            left_out.append(name)
            continue
        info = path.stat()
        if stat.S_ISDIR(info.st_mode):
            entries.append([name, FOLDER, 0, 0])
            children = sorted(os.listdir(path), reverse=True)
            todo += [(f"{name}/{each}" if name else each, (*above, real)) for each in children]
        elif stat.S_ISREG(info.st_mode):
            entries.append([name, info.st_size, info.st_mtime_ns, info.st_mode & 0o777])
        else:
            left_out.append(name)
    return entries, left_out


def is_current(root: Path, entry: Any) -> bool:
    """Whether the tree has that entry already, going by size and time as rsync does."""
    name, size, modified, mode = entry
    try:
        info = (root / name).stat()
    except OSError:
        return False
    if size == FOLDER:
        return stat.S_ISDIR(info.st_mode)
    # Microseconds, because file systems differ in what they keep below that.
    found = info.st_size, info.st_mtime_ns // 1000, info.st_mode & 0o100
    return found == (size, modified // 1000, mode & 0o100)


def chunks(root: Path, entry: Any) -> Iterator[bytes]:
    """Exactly as many of a file's bytes as its entry promised."""
    name, left = entry[:2]
    if left > 0:
        with open(root / name, "rb") as file:
            while left:
                data = file.read(min(left, CHUNK))
                if not data:
                    raise OSError(0, "It shrank while it was being copied", str(root / name))
                left -= len(data)
                yield data


@contextlib.contextmanager
def writing(root: Path, entry: Any) -> Iterator[IO[bytes]]:
    """A file that takes its place only once it is whole."""
    name, _, modified, mode = entry
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".tpukit-")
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
    """What a download could take, with the text of each .gitignore."""
    root = Path(path).expanduser()
    if not root.exists():
        return None
    entries, left_out = scan(root, lambda name, is_folder: False)
    rules = {
        name: (root / name).read_text(errors="replace")
        for name, size, _, _ in entries
        if os.path.basename(name) == ".gitignore" and size != FOLDER
    }
    return {"entries": entries, "left_out": left_out, "rules": rules}


def send(path: str, entries: list[Any]) -> None:
    for entry in entries:
        sys.stdout.buffer.writelines(chunks(Path(path).expanduser(), entry))
    sys.stdout.buffer.flush()


def lacking(path: str, base_name: str, entries: list[Any], mirror: bool) -> dict[str, Any]:
    """Where an upload goes, and which of its entries are not there yet."""
    root = Path(path).expanduser()
    is_folder = entries[0][1] == FOLDER
    if path.endswith("/") or (root.is_dir() and not is_folder):
        root /= base_name
    if root.exists() and root.is_dir() != is_folder:
        sys.exit(f"{root} is a {'file' if is_folder else 'folder'}, and was left as it is.")
    if mirror and root.is_dir():
        names = {entry[0] for entry in entries}
        for stale in root.rglob("*.py"):
            if stale.relative_to(root).as_posix() not in names:
                stale.unlink()
    wanted = [index for index, entry in enumerate(entries) if not is_current(root, entry)]
    return {"root": str(root), "wanted": wanted}


def receive(path: str, entries: list[Any]) -> None:
    root, problem = Path(path), None
    for entry in entries:
        left = max(entry[1], 0)
        try:
            if entry[1] == FOLDER:
                (root / entry[0]).mkdir(parents=True, exist_ok=True)
                continue
            with writing(root, entry) as file:
                while left:
                    data = _read(left)
                    left -= len(data)
                    file.write(data)
            if entry[0].endswith(".py") or root.suffix == ".py":
                # Python trusts a cache of the same size and second, which a quick edit can have.
                module = root / entry[0]
                for cache in module.parent.glob("__pycache__/*.pyc"):
                    if cache.name.partition(".")[0] == module.stem:
                        cache.unlink()
        except OSError as error:
            # Reading on lets the sender tell a full disk from a dropped connection.
            problem = problem or f"{root / entry[0]} cannot be written: {error.strerror}."
            while left:
                left -= len(_read(left))
    if problem:
        sys.exit(problem)


def _read(most: int) -> bytes:
    return sys.stdin.buffer.read(min(most, CHUNK)) or sys.exit("The upload was cut short.")
