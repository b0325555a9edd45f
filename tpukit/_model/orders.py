"""One create call, with everything decided."""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tpukit._model import labels
from tpukit._model.descriptions import Description
from tpukit._model.snapshots import Ref
from tpukit.errors import TpukitError


def unique_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Order:
    """A description bound to a name and a zone.

    Attributes:
        marks: tpukit's labels that do not come from the description: owner, process, race.
        public_key: The SSH key that the hosts accept.
        valid_until: When a queued request expires.
        deadline: The end of a supervised run, after which the request must not be granted.
    """

    ref: Ref
    description: Description
    marks: Mapping[str, str]
    public_key: str
    valid_until: float | None = None
    uid: str = field(default_factory=unique_id)
    deadline: float | None = None

    @property
    def labels(self) -> dict[str, str]:
        limits = {
            labels.TTL: self.description.ttl,
            labels.IDLE_TIMEOUT: self.description.idle_timeout,
        }
        lifetime = {key: str(math.ceil(seconds)) for key, seconds in limits.items() if seconds}
        software = self.description.software
        copies = {labels.OUTPUTS: "1"} if software.outputs or software.buckets else {}
        marks = {**self.marks, **lifetime, **copies, labels.ID: self.uid}
        return {**dict(self.description.labels), **marks}

    @property
    def request_id(self) -> str:
        """Lets Google recognise a repeat of this call."""
        return str(uuid.UUID(self.uid))

    def again(self) -> Order:
        """A copy with a new uid, so that its resource cannot be mistaken for the last one."""
        return replace(self, uid=unique_id())


@dataclass(frozen=True)
class Outcome:
    """The status of one of Google's long-running operations."""

    done: bool
    error: TpukitError | None = None


Waves = Sequence[Sequence[Order]]
"""The orders of one wave are sent together; the next wave follows when they have all failed."""


@dataclass(frozen=True)
class Race:
    """A plan whose candidates carry one race label, for a guard to finish."""

    id: str | None
    waves: Waves
