"""What the TPU service remembers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tpukit._catalog.accelerators import Accelerator
from tpukit._emulator.hosts.group import HostGroup
from tpukit._emulator.maintenance import Maintenance
from tpukit._emulator.status import ApiError, Json
from tpukit._emulator.timeline import Event
from tpukit._emulator.tpu.shapes import Shape
from tpukit._emulator.world import NodeHistory


class Name(NamedTuple):
    """A resource's full name."""

    project: str
    zone: str
    collection: str
    id: str

    def __str__(self) -> str:
        return f"projects/{self.project}/locations/{self.zone}/{self.collection}/{self.id}"


@dataclass(eq=False)
class Operation:
    """A long-running operation. `result` is a message's name and its fields."""

    name: Name
    target: Name
    verb: str
    version: str
    created: float
    ended: float | None = None
    error: ApiError | None = None
    result: tuple[str, Json] | None = None


@dataclass
class Change:
    """The operation under way on a node, and the event that ends it."""

    end: Event
    operation: Operation


@dataclass(eq=False)
class Node:
    """A node. `fields` is its JSON, with what any API version has."""

    name: Name
    shape: Shape
    fields: Json = field(repr=False)
    history: NodeHistory
    request: QueuedRequest | None
    hosts: HostGroup = field(init=False)
    change: Change | None = None
    expiry: Event | None = None
    maintenance: Maintenance | None = None

    @property
    def state(self) -> str:
        return str(self.fields["state"])


@dataclass(frozen=True)
class Order:
    """One node that a create asks for, checked and not yet made."""

    name: Name
    shape: Shape
    fields: Json = field(repr=False)


@dataclass(frozen=True)
class Reservation:
    """It holds as many chips as `accelerator` has."""

    name: Name
    accelerator: Accelerator
    start: float


@dataclass(eq=False)
class QueuedRequest:
    """A queued resource."""

    name: Name
    fields: Json = field(repr=False)
    orders: list[Order]
    version: str
    not_before: float
    failure: ApiError | None
    nodes: list[Node] = field(default_factory=list)

    @property
    def state(self) -> str:
        return str(self.fields["state"]["state"])
