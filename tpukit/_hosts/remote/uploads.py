"""A host's end of an upload: it says which files it lacks, and writes them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
import sys
import time
import zlib
from pathlib import Path
from typing import IO, Any

from . import files, spread


class _UploadRecord:
    """The files that uploads of one local folder wrote to a folder. Only these may be removed."""

    def __init__(self, root: Path, base_name: str) -> None:
        key = hashlib.sha256(os.fsencode(f"{os.path.realpath(root)}\0{base_name}")).hexdigest()
        self._root = root
        self._path = Path.home() / ".tpukit" / "uploads" / f"{key[:32]}.json"
        self.stamps: dict[str, list[int]] = {}
        with contextlib.suppress(OSError, ValueError):
            self.stamps = json.loads(self._path.read_text())

    def _stamp(self, name: str) -> list[int]:
        try:
            info = os.lstat(files.path_of(self._root, name))
        except OSError:
            return []
        return [files.FOLDER] if stat.S_ISDIR(info.st_mode) else [info.st_size, info.st_mtime_ns]

    def add(self, name: str) -> None:
        if name:
            self.stamps[name] = self._stamp(name)

    def is_as_sent(self, name: str) -> bool:
        """Whether the file is unchanged since its upload. A changed file belongs to the host."""
        return self.stamps.get(name) == self._stamp(name)

    def remove(self, name: str) -> bool:
        """Remove a file that is as it was sent, or an empty folder. True for a file."""
        path, is_ours = self._root / name, self.is_as_sent(name)
        is_file = self.stamps.pop(name, None) != [files.FOLDER]
        if is_ours and is_file:
            path.unlink()
            _drop_caches(str(path))
        elif is_ours:
            for folder in (path / "__pycache__", path):
                with contextlib.suppress(OSError):
                    folder.rmdir()
        return is_ours and is_file

    def save(self) -> None:
        # The home disk may be full while the upload goes to another disk.
        with contextlib.suppress(OSError):
            if self.stamps or self._path.exists():
                with files.writing(self._path, ["", 0, time.time_ns(), 0o600]) as file:
                    file.write(json.dumps(self.stamps).encode())


def receive(path: str, base_name: str, mirror: bool, keep_newer: bool, delete: bool) -> int:
    """Bring a tree up to date, and give the number of files removed.

    The first stream lists the tree. The second has the files that this host lacks, and perhaps
    some that only other hosts lack. A set of entries is written as a "1" or "0" for each.
    """
    with spread.receiving() as stream:
        entries = json.loads(zlib.decompress(stream.read()))
    root = _root(path, base_name, entries[0][1] == files.FOLDER)
    kinds = {entry[0]: entry[1] == files.FOLDER for entry in entries}
    if mirror and root.is_dir():
        for module in root.rglob("*.py"):
            if module.relative_to(root).as_posix() not in kinds:
                module.unlink()
    sent = _UploadRecord(root, base_name)
    wanted = "".join(
        "0" if files.is_current(root, e) or (keep_newer and _is_newer(root, e, sent)) else "1"
        for e in entries
    )
    stamps = sent.stamps.items() if delete else ()
    stale = [name for name, stamp in stamps if kinds.get(name) != (stamp == [files.FOLDER])]
    spread.say([wanted, stale])
    if "1" not in wanted and not stale:
        return 0
    problems, removed = [], 0
    try:
        for name in sorted(set(stale) - set(spread.hear()), reverse=True):
            try:
                removed += sent.remove(name)
            except OSError as error:
                problems.append(f"{root / name} cannot be removed: {error.strerror}.")
        if "1" in wanted:
            with spread.receiving() as stream:
                problems += _write(root, entries, wanted, stream, sent)
    finally:
        sent.save()
    if problems:
        sys.exit(problems[0])
    return removed


def _root(path: str, base_name: str, is_folder: bool) -> Path:
    root = Path(path).expanduser().absolute()
    if path.endswith("/") or (root.is_dir() and not is_folder):
        root /= base_name
    if root.exists() and root.is_dir() != is_folder:
        sys.exit(f"{root} is a {'file' if is_folder else 'folder'}, and was left as it is.")
    return root


def _is_newer(root: Path, entry: Any, sent: _UploadRecord) -> bool:
    """Whether the host has written that file since its last change on the client."""
    name, size, modified, _ = entry
    path = files.path_of(root, name)
    if size == files.FOLDER or not os.path.isfile(path) or sent.is_as_sent(name):
        return False
    if name in sent.stamps:  # Then the two machines' clocks need not agree.
        return sent.stamps[name] == [size, modified]
    return bool(os.stat(path).st_mtime_ns > modified)


def _write(
    root: Path, entries: list[Any], wanted: str, stream: IO[bytes], sent: _UploadRecord
) -> list[str]:
    """Write the wanted entries of a stream, and give the problems as sentences."""
    problems = []
    coming = _read(stream, len(entries)).decode()
    for index, entry in enumerate(entries):
        name, left = entry[0], max(entry[1], 0) if coming[index] == "1" else 0
        try:
            if wanted[index] == "1" and entry[1] == files.FOLDER:
                (root / name).mkdir(parents=True, exist_ok=True)
                sent.add(name)
            elif wanted[index] == "1":
                with files.writing(root, entry) as file:
                    while left:
                        data = _read(stream, min(left, files.CHUNK))
                        left -= len(data)
                        file.write(data)
                _drop_caches(files.path_of(root, name))
                sent.add(name)
        except OSError as error:
            problems.append(f"{root / name} cannot be written: {error.strerror}.")
        while left:
            left -= len(_read(stream, min(left, files.CHUNK)))
    return problems


def _drop_caches(module: str) -> None:
    """Remove a module's .pyc files.

    Python reuses one if the source has the same size and second, as after a quick edit.
    """
    folder, _, name = module.rpartition("/")
    if name.endswith(".py") and os.path.isdir(caches := f"{folder}/__pycache__"):
        for cache in Path(caches).glob("*.pyc"):
            if cache.name.partition(".")[0] == name[:-3]:
                # One that `sudo python` wrote belongs to root.
                with contextlib.suppress(OSError):
                    cache.unlink()


def _read(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    return data if len(data) == size else sys.exit("The upload was cut short.")
