"""Copies files and folders to and from the hosts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from tpukit._hosts import loop, scripts
from tpukit._hosts.connections import ALL_THAT_HAS_COME, Link
from tpukit._hosts.ignores import Ignores, local_ignores
from tpukit._hosts.remote import files
from tpukit._model.results import Transfer, byte_size, worker_ranges
from tpukit._render.output import Console, Progress
from tpukit.errors import InvalidSpecError, NotFoundError, RemoteError, TpukitError


@contextlib.contextmanager
def _local_errors() -> Iterator[None]:
    try:
        yield
    except TpukitError:
        raise
    except OSError as error:
        raise TpukitError(
            f"{error.filename or 'A file'} cannot be copied: {error.strerror}."
        ) from error


def local_entries(local: Path, console: Console | None = None) -> list[Any]:
    """What an upload of that path would take."""
    if not local.exists():
        raise NotFoundError(f"There is no {local} to upload.")
    ignores = local_ignores(local)
    with _local_errors():
        entries, left_out = files.scan(
            local, lambda name, is_folder: name.endswith("__pycache__") or ignores(name, is_folder)
        )
    if not entries:
        raise InvalidSpecError(f"{local} is neither a file nor a folder.")
    if console:
        _note_left_out(console, left_out)
    return entries


def _note_left_out(console: Console, names: Sequence[str]) -> None:
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        console.note(f"Left out, as special files or links that lead outside: {names[:3]}{more}")


async def upload(
    links: Sequence[Link],
    local: Path,
    entries: list[Any],
    remote: str,
    console: Console,
    *,
    mirror: bool = False,
) -> Transfer:
    """Copy entries of a local tree. With `mirror`, Python files that it lacks are removed."""
    progress = console.progress(f"Uploading {local.name}")

    async def to(link: Link) -> Transfer:
        plan = await scripts.ask(
            link, "files.lacking", path=remote, base_name=local.name, entries=entries, mirror=mirror
        )
        wanted = [entries[index] for index in plan["wanted"]]
        transfer = _tally(entries, wanted, progress)
        if wanted:
            arguments = {"path": plan["root"], "entries": wanted}
            async with scripts.calling(link, "files.receive", arguments) as process:
                for entry in wanted:
                    for data in files.chunks(local, entry):
                        await process.send(data)
                        progress.done += len(data)
                await scripts.answer(process)
        return transfer

    return await _on_each(links, to, progress)


async def download(links: Sequence[Link], remote: str, local: Path, console: Console) -> Transfer:
    """Copy from one host to `local`, or from several to a folder in it for each."""
    listings = await loop.together(
        scripts.ask(each, "files.listing", path=remote) for each in links
    )
    found = {link: each for link, each in zip(links, listings, strict=True) if each}
    if not found:
        where = worker_ranges(link.worker for link in links)
        raise NotFoundError(f"There is no {remote} on worker {where} of {links[0].pool.name}.")
    _note_left_out(console, sorted({name for each in found.values() for name in each["left_out"]}))
    plans = {}
    for link, listing in found.items():
        entries = _not_ignored(listing)
        root = local / f"worker-{link.worker}" if len(links) > 1 else local
        if entries and entries[0][1] != files.FOLDER and (len(links) > 1 or root.is_dir()):
            root /= PurePosixPath(remote).name
        for name, *_ in entries:
            check_inside(local, root, name, link.worker)
        plans[link] = root, entries
    progress = console.progress(f"Downloading {remote}")

    async def take(link: Link) -> Transfer:
        root, entries = plans[link]
        wanted = [entry for entry in entries if not files.is_current(root, entry)]
        transfer = _tally(entries, wanted, progress)
        if wanted:
            await _receive(link, remote, root, wanted, progress)
        return transfer

    return await _on_each(list(found), take, progress)


async def _receive(
    link: Link, remote: str, root: Path, entries: list[Any], progress: Progress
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


def _not_ignored(listing: dict[str, Any]) -> list[Any]:
    ignores = Ignores(lambda name: listing["rules"].get(name, ""))
    skipped, kept = set(), []
    for entry in listing["entries"]:
        name, is_folder = entry[0], entry[1] == files.FOLDER
        if name and (name.rpartition("/")[0] in skipped or ignores(name, is_folder)):
            skipped.add(name)
        else:
            kept.append(entry)
    return kept


def _tally(entries: list[Any], wanted: list[Any], progress: Progress) -> Transfer:
    sizes = [entry[1] for entry in wanted if entry[1] != files.FOLDER]
    progress.total += sum(sizes)
    every = sum(entry[1] != files.FOLDER for entry in entries)
    return Transfer(len(sizes), every - len(sizes), sum(sizes))


async def _on_each(
    links: Sequence[Link], copy: Callable[[Link], Awaitable[Transfer]], progress: Progress
) -> Transfer:
    with _local_errors():
        parts = await loop.together(scripts.despite_drops(partial(copy, each)) for each in links)
    progress.total = 0
    return Transfer(
        sum(each.copied for each in parts),
        sum(each.unchanged for each in parts),
        sum(each.size for each in parts),
    )


def summary(verb: str, what: object, transfer: Transfer) -> str:
    """One line on what was done."""
    return (
        f"{verb} {what}: {transfer.copied} copied ({byte_size(transfer.size)}), "
        f"{transfer.unchanged} unchanged."
    )
