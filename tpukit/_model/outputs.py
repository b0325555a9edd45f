"""What `outputs()` asks for, and the folders that one TPU's or instance's copies go to.

Every resource has a folder of its own, the attempt's, so that no other can overwrite its files::

    ATTEMPT/worker-N/...                         the outputs of that host
    ATTEMPT/logs/JOB.ID/worker-N.000000.log      a job's log, in parts; in a bucket only
    ATTEMPT/logs/JOB.ID/worker-N.json            the job's command, state and exit code
    ATTEMPT/status/worker-N.json                 the time and problems of the host's latest copy
"""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass, field
from datetime import datetime

from tpukit._model.buckets import Location, StoragePath
from tpukit.errors import InvalidSpecError

LAST_COPY_SECONDS = 300
"""The longest that a last copy delays a delete or a stop."""

IGNORE_COPIES = b"# Outputs that tpukit copied from the hosts.\n*\n"
"""The .gitignore of an attempt's folder that is inside the working folder."""


@dataclass(frozen=True)
class Outputs:
    """What `outputs()` asked for.

    Attributes:
        to: A ``gs://`` URL or an absolute local path.
        base: The local folder where the verb was called, for the default destination.
        location: Where the bucket of `to` is. Planning fills it in, if it can be read.
    """

    remote: str
    to: str | None = None
    base: str = field(default="", compare=False, repr=False)
    location: Location | None = field(default=None, compare=False, repr=False)

    @classmethod
    def parse(cls, remote: object, to: object) -> Outputs:
        folder = _path(remote, "The folder on the hosts")
        if _is_url(folder):
            raise InvalidSpecError(
                "outputs() first takes a folder on the hosts.",
                hint="Write it as outputs('out', to='gs://my-bucket/results').",
            )
        if "*" in folder:
            raise InvalidSpecError(
                f"outputs() takes a folder, and {folder!r} is a pattern.",
                hint="Write the results to a folder of their own, as in outputs('out').",
            )
        folder = posixpath.normpath(folder)
        if set(folder.removeprefix("~").split("/")) <= {"", ".", ".."}:
            raise InvalidSpecError(
                f"outputs({folder!r}) would copy the whole working or home folder.",
                hint="Write the results to a folder of their own, as in outputs('out').",
            )
        if to is None:
            return cls(folder, None, os.getcwd())
        if _is_url(text := _path(to, "The destination")):
            return cls(folder, str(StoragePath.parse(text)))
        return cls(folder, os.path.abspath(os.path.expanduser(text)))

    @property
    def url(self) -> StoragePath | None:
        return StoragePath.parse(self.to) if self.to and self.to.startswith("gs://") else None

    def folder(self, workdir: str) -> str:
        """`remote`, absolute or from ``~``. `workdir` is relative to home."""
        is_relative = not self.remote.startswith(("/", "~/"))
        return posixpath.join("~", workdir, self.remote) if is_relative else self.remote

    def __str__(self) -> str:
        return f"{self.remote} to {self.to}" if self.to else self.remote


@dataclass(frozen=True)
class CopyPlan:
    """What one resource's hosts copy. Each destination is the attempt's folder.

    Attributes:
        folder: The outputs' folder on the hosts, absolute or from ``~``.
        to: Where the hosts send it in a bucket.
        local: Where this machine puts it, if it does not go to a bucket.
        logs: Where the hosts send the logs of jobs in a bucket.
    """

    folder: str | None = None
    to: str | None = None
    local: str | None = None
    logs: str | None = None

    @property
    def destination(self) -> str:
        return self.local or self.to or self.logs or ""


def attempt_name(created: datetime | None, uid: str) -> str:
    """Names sort by time, and every process derives the same one."""
    return f"{created:%Y%m%d-%H%M%S}-{uid[:8]}" if created else uid[:8]


def plan_copies(
    outputs: Outputs | None, bucket: StoragePath | None, workdir: str, name: str, attempt: str
) -> CopyPlan | None:
    """`bucket` is the spec's bucket for the hosts' zone, and `workdir` is relative to home."""
    in_bucket = str(bucket / name / attempt) if bucket else None
    if outputs is None:
        return CopyPlan(logs=in_bucket) if in_bucket else None
    to = str(outputs.url / attempt) if outputs.url else None if outputs.to else in_bucket
    local = None if to else os.path.join(outputs.to or os.path.join(outputs.base, name), attempt)
    return CopyPlan(outputs.folder(workdir), to, local, in_bucket or to)


def _path(given: object, what: str) -> str:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InvalidSpecError(f"{what} is a path such as 'out', not {given!r}.")
    if text.strip().startswith("$"):
        raise InvalidSpecError(
            f"{what} cannot be {text!r}: outputs() does not fill in variables.",
            hint="Write the path itself. With a bucket() and no destination, outputs go there.",
        )
    return text.strip()


def _is_url(text: str) -> bool:
    """Also for pathlib's ``gs:/bucket``. One letter is a drive on Windows."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9]+:/", text))
