"""What Compute Engine remembers about VMs and groups, beside their JSON."""

from __future__ import annotations

from dataclasses import dataclass, field

from tpukit._emulator.compute.capacity import Claim
from tpukit._emulator.compute.machine_types import MachineType
from tpukit._emulator.compute.paths import Path
from tpukit._emulator.compute.store import Resource
from tpukit._emulator.hosts.group import HostGroup
from tpukit._emulator.hosts.machine import Cluster
from tpukit._emulator.maintenance import Maintenance
from tpukit._emulator.status import ApiError, Json
from tpukit._emulator.timeline import Event
from tpukit._emulator.world import NodeHistory


@dataclass(eq=False)
class Unit:
    """The VMs that are granted and recorded together: a lone one, or those of a slice.

    `parts` are the group, template and policy of a slice.
    """

    claim: Claim
    history: NodeHistory
    parts: tuple[Path, ...] = ()
    vms: list[Vm] = field(default_factory=list)
    cluster: Cluster = field(init=False)

    def __post_init__(self) -> None:
        self.cluster = Cluster(self.claim.vms)


@dataclass(eq=False)
class Vm:
    """`plans` are the events to come, which a shutdown cancels. `disks` were made with it."""

    resource: Resource
    machine: MachineType
    unit: Unit
    hosts: HostGroup = field(init=False)
    disks: dict[str, Json] = field(default_factory=dict)
    operation: Resource | None = None
    plans: list[Event] = field(default_factory=list)
    maintenance: Maintenance | None = None

    @property
    def path(self) -> Path:
        return self.resource.path

    @property
    def fields(self) -> Json:
        return self.resource.fields

    @property
    def status(self) -> str:
        return str(self.fields["status"])

    @property
    def is_being_deleted(self) -> bool:
        return bool(self.operation and self.operation.fields["operationType"] == "delete")

    def metadata(self) -> dict[str, str]:
        return {e["key"]: e.get("value", "") for e in self.fields["metadata"].get("items", ())}


@dataclass(eq=False)
class Group:
    """A bulk group. `wanted` names the VMs that it is waiting for, and `obstacle` says why.

    `pending` are the instances that stand for them meanwhile, which have no machine yet.
    """

    resource: Resource
    template: Resource
    policy: Path | None
    topology: str | None
    machine: MachineType
    wanted: list[str] = field(default_factory=list)
    pending: dict[str, Resource] = field(default_factory=dict)
    unit: Unit | None = None
    obstacle: tuple[ApiError, float] | None = None
    has_failed: bool = False
    deletion: Resource | None = None
    plan: Event | None = None

    @property
    def path(self) -> Path:
        return self.resource.path

    @property
    def vms(self) -> list[Vm]:
        return list(self.unit.vms) if self.unit else []

    @property
    def parts(self) -> tuple[Path, ...]:
        return (self.path, self.template.path, *([self.policy] if self.policy else []))
