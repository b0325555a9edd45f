"""Submit, observe and delete, for each kind of resource."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from tpukit._locks import delaying_forks
from tpukit.errors import LedgerError

if TYPE_CHECKING:
    from tpukit._cloud.connection import Connection
    from tpukit._lifecycle.kind import Kind

# The ledger stores these names. Each module loads on first use, since Google's clients are slow to.
_KINDS = {
    "node": ("tpu_node", "NodeKind"),
    "queued": ("tpu_request", "RequestKind"),
    "slice": ("slice", "SliceKind"),
    "vm": ("compute_tpu", "TpuVmKind"),
    "instance": ("instance", "InstanceKind"),
    "reservation": ("reservation", "ReservationKind"),
    "booking": ("reservation", "BookingKind"),
    "tpu-reservation": ("reservation", "TpuApiReservationKind"),
    "pool": ("pool", "PoolKind"),
}


def load_kind(name: str, connection: Connection) -> Kind:
    if name not in _KINDS:
        raise LedgerError(f"The ledger holds a {name!r}, which needs a newer tpukit.")
    module, class_name = _KINDS[name]
    with delaying_forks():
        loaded = importlib.import_module(f"{__name__}.{module}")
    kind: Kind = getattr(loaded, class_name)(connection)
    return kind
