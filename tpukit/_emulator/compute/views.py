"""Resources as each version of Compute Engine's API shows them."""

from __future__ import annotations

import copy
from typing import Any

from tpukit._emulator.compute.paths import LINKS
from tpukit._emulator.status import Json

_USERS_TEXT = {"metadata", "description", "labels"}
_ONLY_IN_BETA = {"maintenanceInterval"}


def shown(fields: Json, version: str = "v1") -> Json:
    """A fresh copy as that version of the API has it. What users wrote is left as it is."""
    only_in_beta = _ONLY_IN_BETA
    if fields.get("kind") == "compute#reservation":  # A booking has this field in v1 too.
        only_in_beta = {*_ONLY_IN_BETA, "reservationMode"}
    return {
        key: copy.deepcopy(value) if key in _USERS_TEXT else _shown(value, version)
        for key, value in fields.items()
        if value is not None and (version == "beta" or key not in only_in_beta)
    }


def _shown(value: Any, version: str) -> Any:
    if isinstance(value, list):
        return [_shown(each, version) for each in value]
    if isinstance(value, dict):
        return shown(value, version)
    if isinstance(value, str) and value.startswith(LINKS):
        return value.replace("/v1/", f"/{version}/", 1)
    return value
