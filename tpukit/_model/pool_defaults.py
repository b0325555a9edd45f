"""What GKE puts in a pool unasked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tpukit._model import rules

_TAINTS = (
    "google.com/tpu",
    "nvidia.com/gpu",
    "sandbox.gke.io/runtime",
    "kubernetes.io/arch",
    "node.kubernetes.io/os",
    "cloud.google.com/gke-queued",
)
SCOPES = rules.scopes(
    [
        *("devstorage.read_only", "logging.write", "monitoring"),
        *("service.management.readonly", "servicecontrol", "trace.append"),
    ]
)


def is_googles_taint(taint: Mapping[str, Any]) -> bool:
    return taint.get("key") in _TAINTS
