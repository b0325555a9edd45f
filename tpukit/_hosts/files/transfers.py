"""Copies files and folders to and from the hosts."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import dataclasses
import itertools
import os
import shlex
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from tpukit._hosts import loop
from tpukit._hosts.files.downloads import Downloads
from tpukit._hosts.files.ignores import CACHES, local_ignores
from tpukit._hosts.files.sending import Sender
from tpukit._hosts.remote import files
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import ALL_THAT_HAS_COME, Link
from tpukit._model.outputs import IGNORE_COPIES
from tpukit._model.results import Transfer, byte_size, worker_ranges
from tpukit._render.output import Console, TransferProgress
from tpukit._render.text import counted
from tpukit.errors import InvalidSpecError, NotFoundError, RemoteError, TpukitError

T = TypeVar("T")

# Gives shell code that enters the folder where relative paths start.
Enter = Callable[[Link], Awaitable[str]]

# An ignored folder may hold a whole data set, which would take minutes to count.
_MOST_COUNTED = 100_000
_LISTINGS = 5


class RewrittenEntry(list[Any]):
    """An entry that is uploaded with other content than the local file has."""

    def __init__(self, entry: list[Any], content: bytes) -> None:
        super().__init__([entry[0], len(content), *entry[2:]])
        self.content = content


def _content(local: Path, edited: dict[str, list[Any]], entry: list[Any]) -> Iterator[bytes]:
    """A file's bytes. If it has changed since it was listed, `edited` gets its new entry."""
    name, size, modified, mode = entry
    if isinstance(entry, RewrittenEntry):
        yield entry.content
    elif size != files.FOLDER:
        yield from files.chunks(local, entry)
        with contextlib.suppress(OSError):
            info = os.stat(files.path_of(local, name))
            if (info.st_size, info.st_mtime_ns) != (size, modified):
                edited[name] = [name, info.st_size, info.st_mtime_ns, mode]


async def _enter_home(link: Link) -> str:
    return "cd"


@contextlib.contextmanager
def _local_errors() -> Iterator[None]:
    try:
        yield
    except TpukitError:
        raise
    except OSError as error:
        name = error.filename or "A file"
        raise TpukitError(f"{name} cannot be copied: {error.strerror}.") from error


async def retry_on_change(copy: Callable[[], Awaitable[T]]) -> T:
    """Retry a copy if a file disappeared meanwhile, as editors' drafts and old checkpoints do."""
    for _ in range(_LISTINGS - 1):
        try:
            return await copy()
        except TpukitError as error:
            was_on_host = isinstance(error, RemoteError) and error.exit_code == files.CHANGED
            if not (was_on_host or isinstance(error.__cause__, files.FileChanged)):
                raise
    return await copy()


def local_entries(local: Path, console: Console | None = None, *, ignore: bool = True) -> list[Any]:
    """The entries that an upload of that path would send. The console names what is left out."""
    if not local.exists():
        raise NotFoundError(f"There is no {local} to upload.")
    ignored: list[str] = []

    def skips(name: str, is_folder: bool) -> bool:
        base_name = name.rpartition("/")[2]
        if base_name == ".git":
            return True
        is_ignored = ignores is not None and ignores(name, is_folder)
        if is_ignored and base_name != CACHES:
            ignored.append(f"{name}/" if is_folder else name)
        return is_ignored

    with _local_errors():
        note = console.note if console else None
        ignores = local_ignores(local, note) if ignore and local.is_dir() else None
        entries, left_out, unreadable = files.scan(local, skips)
        if unreadable:
            raise TpukitError(f"{local / unreadable[0]} cannot be copied: Permission denied.")
        if not entries:
            raise InvalidSpecError(f"{local} is neither a file nor a folder.")
        if console:
            _note_left_out(console, left_out)
            _note_ignored(console, local, ignored)
            if ignores:
                _note_utf16_gitignore(console, local, entries)
    return entries


def _first_few(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def _note_left_out(console: Console, names: Sequence[str]) -> None:
    if names:
        console.note(f"Left out, as special files or links that lead outside: {_first_few(names)}")


def _holds_copied_outputs(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return (folder / ".gitignore").read_bytes() == IGNORE_COPIES
    return False


def _note_ignored(console: Console, local: Path, names: Sequence[str]) -> None:
    """Count the user's own files. Nobody expects caches or copied outputs on the hosts."""

    def name_of_each_file() -> Iterator[str]:
        for name in names:
            if _holds_copied_outputs((local / name).parent):
                continue
            if not name.endswith("/") or (local / name).is_symlink():
                yield name
                continue
            for folder, folders, inside in os.walk(local / name):
                if ".gitignore" in inside and _holds_copied_outputs(Path(folder)):
                    folders.clear()
                    continue
                folders[:] = [each for each in folders if each not in (".git", CACHES)]
                yield from itertools.repeat(name, len(inside))

    counts = Counter(itertools.islice(name_of_each_file(), _MOST_COUNTED))
    if count := counts.total():
        console.note(
            f"Left out {'at least ' if count == _MOST_COUNTED else ''}{counted(count, 'file')} "
            f"that git ignores: {_first_few([*counts])}. upload(..., ignore=False) sends them too."
        )


def _note_utf16_gitignore(console: Console, local: Path, entries: list[Any]) -> None:
    """Warn about a .gitignore in UTF-16, as PowerShell's ``>`` writes. git finds no rule in it."""
    for name, size, *_ in entries:
        is_rules = name.rpartition("/")[2] == ".gitignore" and size > 0
        if is_rules and (local / name).read_bytes().startswith(codecs.BOM_UTF16_LE):
            console.note(f"git cannot read {name!r}, which is UTF-16. Save it as UTF-8.")


async def upload(
    links: Sequence[Link],
    local: Path,
    entries: list[Any],
    remote: str,
    console: Console,
    *,
    enter: Enter = _enter_home,
    delete: bool = False,
    keep_newer: bool = False,
    mirror: bool = False,
) -> Transfer:
    """Copy entries of a local tree.

    Args:
        delete: Remove what an earlier upload of a folder of this name sent there and is gone
            here, unless the host has changed it.
        keep_newer: Leave a file that the host has written since its last change here.
        mirror: Remove every Python file that the tree lacks. Only for tpukit's own folders.
    """
    progress = console.progress(f"Uploading {local.name}")
    edited: dict[str, list[Any]] = {}
    rules = {"mirror": mirror, "keep_newer": keep_newer, "delete": delete}
    arguments = {"path": remote, "base_name": local.name, **rules}

    async def to(link: Link, sender: Sender) -> Transfer:
        prelude, opening = await enter(link), sender.opening(link)
        async with scripts.calling(link, "uploads.receive", arguments, prelude, opening) as process:
            transfer = _count_transfer(entries, await sender.serve(process))
            return dataclasses.replace(transfer, removed=await scripts.answer(process))

    async def to_all(listed: list[Any]) -> Transfer:
        progress.total = progress.done = 0
        sender = Sender(links, local, listed, partial(_content, local, edited), progress)
        return await _total((to(link, sender) for link in links), progress)

    done = await scripts.retry_on_drop(partial(to_all, entries))
    if edited:
        # The hosts have a mixture of two versions. Only once, since a log never stops changing.
        await scripts.retry_on_drop(partial(to_all, [edited.get(e[0], e) for e in entries]))
    return done


async def download(
    links: Sequence[Link],
    remote: str,
    local: Path,
    console: Console,
    *,
    enter: Enter = _enter_home,
    record: Downloads | None = None,
) -> Transfer:
    """Copy from one host to `local`, or from several to a folder in it for each."""

    async def look(link: Link) -> Any:
        return await scripts.ask(link, "files.listing", await enter(link), path=remote)

    listings = await loop.together(map(look, links))
    found = {link: each for link, each in zip(links, listings, strict=True) if each}
    if not found:
        where = worker_ranges(link.worker for link in links)
        raise NotFoundError(f"There is no {remote} on worker {where} of {links[0].pool.name}.")
    _note_left_out(console, sorted({name for each in found.values() for name in each["left_out"]}))
    plans = {}
    for link, listing in found.items():
        entries = listing["entries"]
        root = local / f"worker-{link.worker}" if len(links) > 1 else local
        if entries and entries[0][1] != files.FOLDER and (len(links) > 1 or root.is_dir()):
            root /= PurePosixPath(remote).name
        for name, *_ in entries:
            check_inside(local, root, name, link.worker)
        plans[link] = root, _without_existing_repositories(root, entries, console)
    progress = console.progress(f"Downloading {remote}")

    async def take(link: Link) -> Transfer:
        root, entries = plans[link]
        wanted = [entry for entry in entries if not files.is_current(root, entry)]
        transfer = _count_transfer(entries, wanted)
        progress.total += transfer.size
        if wanted:
            await _receive(link, found[link]["root"], root, wanted, progress)
        return transfer

    if record:
        trees = list(plans.values())
        if len(links) > 1:
            trees.insert(0, (local, [["", files.FOLDER, 0, 0]]))
        await asyncio.to_thread(record.expect, trees)
    done = await _total((scripts.retry_on_drop(partial(take, each)) for each in found), progress)
    for link, listing in found.items():
        if names := [name or remote for name in listing["unreadable"]]:
            raise RemoteError(
                f"{_first_few(names)} on {link} may not be read. All the rest was downloaded.",
                hint=f"If sudo wrote it, run: sudo chown -R $USER {shlex.quote(listing['root'])}",
                worker=link.worker,
            )
    return done


async def _receive(
    link: Link, remote: str, root: Path, entries: list[Any], progress: TransferProgress
) -> None:
    async with scripts.calling(link, "files.send", {"path": remote, "entries": entries}) as process:
        for entry in entries:
            name, left = entry[:2]
            if left == files.FOLDER:
                (root / name).mkdir(parents=True, exist_ok=True)
                continue
            with files.writing(root, entry) as file:
                while left:
                    data = await process.stdout.read(min(left, ALL_THAT_HAS_COME))
                    if not data:
                        await scripts.answer(process)
                        raise ConnectionResetError
                    file.write(data)
                    left -= len(data)
                    progress.done += len(data)
        await scripts.answer(process)


def check_inside(target: Path, root: Path, name: str, worker: int) -> None:
    """Refuse a name from a host that would land outside the target, by itself or by a link."""
    if not Path(os.path.realpath(root / name)).is_relative_to(os.path.realpath(target)):
        raise RemoteError(
            f"{name or root.name!r} from worker {worker} would be written outside {target}, so "
            "nothing was downloaded.",
            worker=worker,
        )


def _without_existing_repositories(root: Path, entries: list[Any], console: Console) -> list[Any]:
    """Leave out a host's .git if a local one exists, which would lose its branches and index."""
    taken = tuple(
        f"{name}/"
        for name, *_ in entries
        if name.rpartition("/")[2] == ".git" and (root / name).exists()
    )
    if taken:
        names = _first_few(taken)
        console.note(f"Left out, so as not to overwrite a repository in {root}: {names}")
    return [entry for entry in entries if not f"{entry[0]}/".startswith(taken)]


def _count_transfer(entries: list[Any], wanted: list[Any]) -> Transfer:
    sizes = [entry[1] for entry in wanted if entry[1] != files.FOLDER]
    every = sum(entry[1] != files.FOLDER for entry in entries)
    return Transfer(len(sizes), every - len(sizes), sum(sizes))


async def _total(
    copies: Iterable[Coroutine[Any, Any, Transfer]], progress: TransferProgress
) -> Transfer:
    with _local_errors():
        parts = await loop.together(copies)
    progress.total = 0
    return Transfer(
        sum(each.copied for each in parts),
        sum(each.unchanged for each in parts),
        sum(each.size for each in parts),
        sum(each.removed for each in parts),
    )


def summary(verb: str, what: object, transfer: Transfer) -> str:
    removed = f", {transfer.removed} removed" if transfer.removed else ""
    copied = f"{transfer.copied} copied ({byte_size(transfer.size)})"
    return f"{verb} {what}: {copied}, {transfer.unchanged} unchanged{removed}."
