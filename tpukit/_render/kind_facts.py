"""What is worth saying of each kind of resource, beyond what all kinds share."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tpukit._model.snapshots import Snapshot, TpuSnapshot

Facts = Iterator[tuple[str, str]]


@functools.singledispatch
def kind_facts(snapshot: Snapshot) -> Facts:
    yield "Type", snapshot.type
    yield "Tier", snapshot.tier


@kind_facts.register
def _tpu(snapshot: TpuSnapshot) -> Facts:
    slices = f"{snapshot.slices} x " if snapshot.slices > 1 else ""
    shape = f" ({snapshot.topology})" if snapshot.topology else ""
    yield "Type", f"{slices}{snapshot.type}{shape}"
    yield "Tier", snapshot.tier
    if snapshot.runtime_version:
        yield "Runtime", snapshot.runtime_version
