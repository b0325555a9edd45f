"""Finds the folders that hold runs, from a machine that may never have seen them.

A launch notes its folder in three places: on its own machine, in the driver VM's description, and
as an empty object at the top of the bucket, which is found by listing the project's buckets.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from tpukit._cloud import storage
from tpukit._cloud.refusals import ACCESS_ERRORS
from tpukit._core.backend import Backend
from tpukit._core.fleet import gather
from tpukit._model import labels
from tpukit._model.buckets import OWN_FOLDER, StoragePath
from tpukit._model.notices import warn
from tpukit._overlap import Call, overlap
from tpukit._runs.launched import records
from tpukit._runs.launched.records import Record
from tpukit.errors import AuthenticationError, CloudError, NotFoundError, TpukitError

A = TypeVar("A")
T = TypeVar("T")

DESCRIPTION = "tpukit's driver of a run in "
_INDEX = f"{OWN_FOLDER}/run-folders"
_MARK = "has-runs"
_CLOSED = (*ACCESS_ERRORS, NotFoundError)


def publish(backend: Backend, folder: StoragePath) -> None:
    remember(backend, folder)
    mark = StoragePath(folder.bucket, _INDEX) / folder.path / _MARK
    try:
        if not storage.find(backend.connection, mark):
            storage.write(backend.connection, mark, b"")
    except ACCESS_ERRORS:
        warn(
            f"You may not write {mark}. On another machine, call runs(bucket={str(folder)!r}) "
            "once, so that it finds this run after the end."
        )


def remember(backend: Backend, folder: StoragePath) -> None:
    with contextlib.suppress(OSError):
        (notes := _notes(backend)).mkdir(parents=True, exist_ok=True)
        note = notes / _digest(str(folder))
        if not (note.exists() and note.stat().st_size):
            note.write_text(str(folder), encoding="utf-8")


def find(
    backend: Backend, given: StoragePath | None = None, name: str | None = None
) -> list[tuple[StoragePath, Record]]:
    """The project's runs, oldest first: those in the `given` folder, or all that can be found."""
    connection = backend.connection

    def urls_in(folder: StoragePath) -> list[tuple[StoragePath, StoragePath]]:
        if name:
            return [(folder, records.record_url(folder, name))]
        with contextlib.suppress(*(() if given else _CLOSED)):
            return [
                (folder, e.url) for e in storage.objects(connection, records.records_in(folder))
            ]
        return []

    def read(place: tuple[StoragePath, StoragePath]) -> list[tuple[StoragePath, Record] | str]:
        try:
            found = records.load(connection, place[1])
        except (AuthenticationError, CloudError):
            raise
        except TpukitError as error:
            return [] if isinstance(error, _CLOSED) and not given else [str(error)]
        return [(place[0], found[0])] if found and found[0].project == backend.project else []

    if given:
        below = [e for e in _indexed(backend, given.bucket) if f"{e}/".startswith(f"{given}/")]
    folders = dict.fromkeys([given, *below] if given else _folders(backend))
    runs = []
    for each in _together(backend, read, _together(backend, urls_in, folders)):
        if isinstance(each, str):
            warn(each)
        else:
            runs.append(each)
    for folder in {folder for folder, _ in runs}:
        remember(backend, folder)
    return sorted(runs, key=lambda each: each[1].launched)


def _folders(backend: Backend) -> list[StoragePath]:
    texts, names = [], []
    with contextlib.suppress(OSError):
        texts += [each.read_text(encoding="utf-8") for each in _notes(backend).iterdir()]

    def of_driver_vms() -> None:
        with contextlib.suppress(*_CLOSED):
            vms, _ = gather(backend.context.poller.survey(["instance"]))
            described = (vm.raw.get("description", "") for vm in vms if labels.RUN in vm.labels)
            texts.extend(each.removeprefix(DESCRIPTION) for each in described)

    listing = Call(backend.clock, of_driver_vms).begin()
    with contextlib.suppress(*_CLOSED):
        names = storage.bucket_names(backend.connection)
    folders = _together(backend, lambda bucket: _indexed(backend, bucket), names)
    listing.result()
    for text in texts:
        with contextlib.suppress(ValueError):
            folders.append(StoragePath.parse(text))
    return folders


def _indexed(backend: Backend, bucket: str) -> list[StoragePath]:
    try:
        marks = list(storage.objects(backend.connection, StoragePath(bucket, _INDEX)))
    except (AuthenticationError, CloudError):
        raise
    except TpukitError:  # Such as a colleague's bucket, or one whose reader must pay.
        return []
    paths = (each.url.path.removeprefix(_INDEX).removesuffix(_MARK) for each in marks)
    return [StoragePath(bucket, each.strip("/")) for each in paths]


def _together(backend: Backend, function: Callable[[A], list[T]], items: Iterable[A]) -> list[T]:
    return [each for found in overlap(backend.clock, function, items) for each in found]


def _notes(backend: Backend) -> Path:
    return backend.home / "runs" / _digest(f"{backend.target.endpoint} {backend.project}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
