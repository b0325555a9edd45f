"""The methods of an instance spec."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from tpukit._kinds._shared import vm_fields as write
from tpukit._kinds._shared.hardware_spec import FIELD_METHODS, HardwareSpec
from tpukit._kinds._shared.machine_spec import MachineSpec
from tpukit._kinds._shared.machine_types import plain_machine_type
from tpukit._kinds._shared.reserved import consumed
from tpukit._kinds._shared.vm_table import INSTANCE
from tpukit._kinds.instance.description import InstanceDescription
from tpukit._model import rules
from tpukit._model.fields import Fields
from tpukit.errors import InvalidSpecError

if TYPE_CHECKING:
    from tpukit._core.backend import Backend
    from tpukit._core.handle import Handle
    from tpukit._kinds.instance.handle import Instance

_LARGEST_DISK_GB = 65536


def instance_spec(machine_type: str, backend: Backend | None) -> InstanceSpec:
    fields = Fields({"machineType": plain_machine_type(machine_type)})
    return InstanceSpec(InstanceDescription(fields=fields), backend)


def protected_in_block() -> InvalidSpecError:
    return InvalidSpecError(
        "Deletion protection forbids the delete that ends a `with` block.",
        hint="Use create() without `with`, or leave the protection out.",
    )


class InstanceSpec(
    MachineSpec[InstanceDescription, "Instance"], HardwareSpec[InstanceDescription, "Instance"]
):
    """A VM to create: by default Debian 12 with an external IP, and no service account."""

    __slots__ = ()
    _table = INSTANCE
    _methods = FIELD_METHODS | {"labels": "labels"}

    def image(self, image: str) -> Self:
        """Choose the boot image.

        Args:
            image: "PROJECT/FAMILY", a path, or the name of one of the project's own images.

        Raises:
            InvalidSpecError: It is malformed.
        """
        path = rules.resource_path(image, "image")
        if family := re.fullmatch(r"(?!family/)([^/]+)/([^/]+)", path):
            path = f"projects/{family[1]}/global/images/family/{family[2]}"
        return self._with(fields=write.with_boot_disk(self._description.fields, sourceImage=path))

    def boot_disk(self, size_gb: int | None = None, type: str | None = None) -> Self:
        """Set the boot disk's size and type.

        Args:
            size_gb: From 10 to 65536.
            type: Such as "pd-ssd".

        Raises:
            InvalidSpecError: The size is out of range, or the type is malformed.
        """
        size = None if size_gb is None else rules.count(size_gb, "size_gb", 10, _LARGEST_DISK_GB)
        fields = write.with_boot_disk(
            self._description.fields,
            diskSizeGb=str(size) if size else None,
            diskType=None if type is None else rules.resource_path(type, "disk type"),
        )
        return self._with(fields=fields)

    def network(
        self, name: str | None = None, subnetwork: str | None = None, external_ips: bool = True
    ) -> Self:
        """The network. With no external IP, a VM needs Private Google Access, and NAT for pip.

        Args:
            name: The network's name or path. By default "default".
            subnetwork: The subnetwork's name or path.
            external_ips: Whether the VM gets an external address.

        Raises:
            InvalidSpecError: A name is malformed.
        """
        fields = write.with_network(
            self._description.fields,
            None if name is None else rules.resource_path(name, "network"),
            None if subnetwork is None else rules.resource_path(subnetwork, "subnetwork"),
            rules.flag(external_ips, "external_ips"),
        )
        return self._with(fields=fields)

    def spot(self) -> Self:
        """Cheaper capacity. Google can stop the VM at any time, or delete it if it has a ttl."""
        return self.fields(scheduling={"provisioningModel": "SPOT"})

    def reserved(self, name: Handle | str | None = None) -> Self:
        """Use a reservation, by handle or name. With none, use any that matches.

        Args:
            name: The reservation's handle, name or path.

        Raises:
            InvalidSpecError: It is not a reservation.
        """
        reserved = None if name is None else consumed(name)
        anyone = {"consumeReservationType": "ANY_RESERVATION", "key": None, "values": None}
        located = self._with(reservation_zone=reserved and reserved.zone)
        return located.fields(reservationAffinity=reserved.affinity() if reserved else anyone)

    def deletion_protection(self, on: bool = True) -> Self:
        """Make Google refuse to delete the VM. This rules out `with`, `ttl` and `keep_on_error`.

        Args:
            on: False turns the protection off again.

        Raises:
            InvalidSpecError: It is not True or False.
        """
        return self.fields(deletionProtection=rules.flag(on, "deletion_protection"))

    def __enter__(self) -> Instance:
        if self._description.fields.get("deletionProtection"):
            raise protected_in_block()
        return super().__enter__()

    def _with_hardware(self, **properties: Any) -> Self:
        return self.fields(properties)

    def _with_ssds(self, count: int, interface: str) -> Self:
        return self._with(fields=write.with_local_ssds(self._description.fields, count, interface))

    def _with_account(self, email: str, scopes: tuple[str, ...]) -> Self:
        fields = write.with_service_account(self._description.fields, email, scopes)
        return self._with(fields=fields)

    def _changes_for_disk(self, source: str, read_only: bool) -> dict[str, Any]:
        return {"fields": write.with_disk(self._description.fields, source, read_only)}

    def _with_metadata(self, added: rules.Pairs) -> Self:
        return self._with(fields=write.with_metadata(self._description.fields, added))

    def _with_tags(self, added: Sequence[str]) -> Self:
        return self._with(fields=write.with_tags(self._description.fields, added))

    def _with_script(self, script: str) -> Self:
        return self._with_metadata((("startup-script", script),))
