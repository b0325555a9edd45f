"""Reads a run's logs and files from its bucket."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tpukit._cloud import storage
from tpukit._cloud.connection import Connection
from tpukit._model.buckets import StoragePath
from tpukit._model.notices import warn
from tpukit._runs.launched.records import Attempt, Record, RecordFile
from tpukit.errors import ConflictError, TpukitError

# In a folder of downloads: the id of the run that they are from.
_RUN_MARK = ".tpukit-run"


class AttemptLog:
    """The log of one attempt on each host. Each `read` goes on where the last one ended."""

    def __init__(self, connection: Connection, attempt: Attempt) -> None:
        self._connection = connection
        self._attempt = attempt
        self._offsets: dict[int, int] = {}
        self._decoders: dict[int, codecs.IncrementalDecoder] = {}

    def read(self, most: int | None = None) -> Iterator[tuple[int, str]]:
        """Pairs of a worker and its new text. With `most`, only that many bytes from the end."""
        for worker, parts in sorted(self._parts().items()):
            skipped = max(sum(each.size for each in parts) - most, 0) if most else 0
            begin, offset = max(self._offsets.get(worker, 0), skipped), 0
            decoder = self._decoders.setdefault(
                worker, codecs.getincrementaldecoder("utf-8")("replace")
            )
            for each in parts:
                if data := storage.read(
                    self._connection, each.url, max(begin - offset, 0), each.size
                ):
                    self._offsets[worker] = offset + each.size
                    yield worker, decoder.decode(data)
                offset += each.size

    def _parts(self) -> dict[int, list[storage.StoredObject]]:
        parts: dict[int, list[storage.StoredObject]] = {}
        for worker, each in log_parts(self._connection, self._attempt):
            parts.setdefault(worker, []).append(each)
        return parts


def log_parts(
    connection: Connection, attempt: Attempt
) -> Iterator[tuple[int, storage.StoredObject]]:
    for each in storage.objects(connection, StoragePath.parse(attempt.logs) / "logs"):
        job, _, file = each.url.path.rpartition("/logs/")[2].partition("/worker-")
        worker = file.partition(".")[0]
        if job.startswith(f"{attempt.job}.") and worker.isdecimal() and file.endswith(".log"):
            yield int(worker), each


def download(file: RecordFile, record: Record, local: Path) -> None:
    """The layout is that of `Run.download`."""
    connection = file.connection
    try:
        _claim(local, record)
        _copy(connection, file.files, local, "")
        # Attempts on one TPU share their outputs, which go to the last of them.
        last_on = {each.tpu: each for each in record.attempts}
        for attempt in record.attempts:
            (folder := local / attempt.job).mkdir(exist_ok=True)
            if attempt.outputs and last_on[attempt.tpu] is attempt:
                _copy(connection, StoragePath.parse(attempt.outputs), folder, "worker-")
            begun = set()
            for worker, text in AttemptLog(connection, attempt).read():
                with (folder / f"worker-{worker}.log").open("ab" if worker in begun else "wb") as f:
                    f.write(text.encode())
                begun.add(worker)
    except OSError as error:
        raise TpukitError(f"The run's files cannot go to {local}: {error}.") from error


def _claim(local: Path, record: Record) -> None:
    """Two runs' files have the same names, so one folder would mix or replace them."""
    mark, has_results = local / _RUN_MARK, any(local.glob("attempt-*"))
    if has_results and mark.exists() and mark.read_bytes() != record.id.encode():
        raise ConflictError(
            f"{local} has the files of another run, so nothing was downloaded.",
            hint="Give each run its own folder, or empty this one.",
        )
    local.mkdir(parents=True, exist_ok=True)
    mark.write_bytes(record.id.encode())


def _copy(connection: Connection, folder: StoragePath, local: Path, prefix: str) -> None:
    for each in storage.objects(connection, folder):
        name = each.url.path[len(folder.path) + 1 :]
        if not name.startswith(prefix) or name.endswith("/"):
            continue
        target = local.joinpath(*PurePosixPath(name).parts)
        if ".." in target.parts[len(local.parts) :] or not target.is_relative_to(local):
            warn(f"{each.url} is left out: its name leads outside {local}.")
        else:
            storage.download(connection, each, target)
