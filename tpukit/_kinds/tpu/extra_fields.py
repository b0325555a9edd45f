"""A TPU's ``fields()``: the settings of Google's node or VM that have no spec method."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tpukit._kinds._shared.vm_fields import UNREPORTED, boot_disk_of
from tpukit._kinds._shared.vm_table import INSTANCE
from tpukit._model.fields import Fields, Json, Table, checked, differing
from tpukit._model.spelling import nearest
from tpukit.errors import InvalidSpecError

_NETWORK = {"canIpForward": bool, "queueCount": int}
_NODE: Table = {
    "bootDiskConfig": {"customerEncryptionKey": {"kmsKeyName": str}},
    "networkConfig": _NETWORK,
    "networkConfigs": [{**_NETWORK, "network": str, "subnetwork": str, "enableExternalIps": bool}],
    "shieldedInstanceConfig": {"enableSecureBoot": bool},
}
_TABLES = {"tpu-api": _NODE, "compute": INSTANCE}
_BOTH: Table = _NODE | INSTANCE
_APIS = {"tpu-api": "the TPU API", "compute": "Compute Engine"}

_TIER = "spot(), reserved() or flex_start()"
# The method that sets each of these fields. tpukit's checks and prices rely on those methods.
_METHODS = {
    **{name: f"{name}()" for name in ("name", "description", "labels", "metadata", "tags")},
    **dict.fromkeys(("acceleratorType", "machineType", "guestAccelerators"), "tpu(type)"),
    **dict.fromkeys(("serviceAccount", "serviceAccounts"), "service_account()"),
    **dict.fromkeys(("schedulingConfig", "reservationAffinity"), _TIER),
    **dict.fromkeys(("scheduling.provisioningModel", "scheduling.preemptible"), _TIER),
    **dict.fromkeys(("scheduling.maxRunDuration", "scheduling.terminationTime"), "ttl()"),
    "scheduling.instanceTerminationAction": "ttl()",
    "acceleratorConfig": "topology()",
    "cidrBlock": "network()",
    "dataDisks": "disk()",
    "runtimeVersion": "runtime()",
    "zone": "zones()",
    **{
        f"{interface}.{name}": "network()"
        for interface in ("networkConfig", "networkConfigs", "networkInterfaces")
        for name in ("network", "subnetwork", "enableExternalIps", "accessConfigs")
    },
}
# These would stop tpukit from deleting the TPU, or from knowing what it has created.
_REFUSED = ("deletionProtection", "sourceInstanceTemplate", "sourceMachineImage", "status")
# tpukit writes the first item of these lists. The user's first item is merged into it.
_MERGED_LISTS = ("disks", "networkConfigs", "networkInterfaces")
_LIKELY_A_TYPO = 0.9
_KEY_VERSION = re.compile(r"/cryptoKeyVersions/[0-9]+")


def read(tree: Mapping[str, Any], keywords: Mapping[str, Any]) -> Json:
    """Check the arguments of ``fields()``. Only `tree` may have names that tpukit does not know."""
    given = {**tree, **keywords}
    verbs = {_folded(path): verb for path, verb in _METHODS.items()}
    for path in _paths(given):
        if verb := verbs.get(_folded(path)):
            raise InvalidSpecError(f"Set {path} with {verb}, not with fields().")
    fields: Json = checked(given, _accepting_new(_BOTH, tree))
    for name in _REFUSED:
        if fields.get(name):
            raise InvalidSpecError(f"A TPU cannot have {name}.")
    return fields


def problems(fields: Fields, route: str) -> Iterator[str]:
    """The fields that belong to the other route, or that do not go together."""
    new = unknown(fields)
    if foreign := [path for path in _missing(fields, _TABLES[route]) if path not in new]:
        yield f"This TPU is created through {_APIS[route]}, which has no field {foreign[0]}."
    disks = fields.get("disks", ())
    if disks and (len(disks) > 1 or not disks[0].get("boot") or "source" in disks[0]):
        yield "fields(disks=...) takes only a new boot disk, with boot=True. Use disk() for others."
    if "networkConfig" in fields and "networkConfigs" in fields:
        yield "Give networkConfig or networkConfigs, not both."


def unknown(fields: Fields) -> list[str]:
    """The paths that neither route is known to have."""
    return list(_missing(fields, _BOTH))


def added_to(body: Mapping[str, Any], fields: Fields) -> Fields:
    """A create call's JSON with the user's fields in it."""
    own, more = Fields(body), dict(fields)
    if "networkConfigs" in fields:  # Google takes either form, and not both.
        own = own.merged({"networkConfig": None, "networkConfigs": [own["networkConfig"]]})
    for name in _MERGED_LISTS:
        if name in fields:
            first, *others = fields[name] or [Fields()]
            more[name] = [own[name][0].merged(first), *own[name][1:], *others]
    return own.merged(more)


def differences(fields: Fields, machine: Json) -> Iterator[tuple[str, Any, Any]]:
    """Where a node or VM lacks those fields, as the path, its value and the wanted one."""
    has = _without_key_versions(machine)
    yield from differing(fields, has, set(UNREPORTED) - {"kmsKeyName"})
    # Of how a boot disk was made, a VM reports only the size. Someone may have grown it since.
    size, disk = "initializeParams.diskSizeGb", boot_disk_of(has) or Fields()
    wanted = (boot_disk_of(fields) or Fields()).at(size)
    actual = disk.get("diskSizeGb") or disk.at(size)
    if wanted and actual and int(actual) < int(wanted):
        yield f"disks[0].{size}", int(actual), int(wanted)


def read_back(machine: Json) -> Json:
    """The fields that protect a node or VM, for the export of a TPU whose spec is not known."""
    has = _without_key_versions(machine)
    key = (boot_disk_of(has) or Fields()).at("diskEncryptionKey.kmsKeyName")
    node_key = has.at("bootDiskConfig.customerEncryptionKey.kmsKeyName")
    found = {
        "bootDiskConfig": {"customerEncryptionKey": {"kmsKeyName": node_key}},
        "disks": key and [{"boot": True, "diskEncryptionKey": {"kmsKeyName": key}}],
        "shieldedInstanceConfig": {
            "enableSecureBoot": has.at("shieldedInstanceConfig.enableSecureBoot") or None
        },
    }
    return Fields().merged(found).json()


def _without_key_versions(machine: Json) -> Fields:
    """Google reports an encryption key by the version of it that is in use."""
    return Fields(json.loads(_KEY_VERSION.sub("", json.dumps(machine))))


def _folded(name: str) -> str:
    return name.replace("_", "").lower()


def _paths(tree: Any, prefix: str = "") -> Iterator[str]:
    """The dotted path of each field. Of a list, only the first item counts."""
    if isinstance(tree, list | tuple) and tree:
        tree = tree[0]
    for key, value in tree.items() if isinstance(tree, Mapping) else ():
        yield f"{prefix}{key}"
        yield from _paths(value, f"{prefix}{key}.")


def _missing(tree: Any, table: Table, prefix: str = "") -> Iterator[str]:
    """The path of each field that the table does not have."""
    if isinstance(table, list):
        for item in tree:
            yield from _missing(item, table[0], prefix)
    elif isinstance(table, dict) and "*" not in table:
        for key, value in tree.items():
            if key in table:
                yield from _missing(value, table[key], f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}"


def _accepting_new(table: Table, tree: Any) -> Table:
    """The table plus each new name in `tree` that is in Google's style and is no likely typo."""
    if isinstance(table, list) and isinstance(tree, list | tuple):
        return [functools.reduce(_accepting_new, tree, table[0])]
    if not (isinstance(table, dict) and "*" not in table and isinstance(tree, Mapping)):
        return table
    names, wider = {_folded(name): name for name in table}, dict(table)
    for key in (key for key in tree if isinstance(key, str)):
        if known := names.get(_folded(key)):
            wider[known] = _accepting_new(table[known], tree[key])
        elif re.fullmatch(r"[a-z][A-Za-z0-9]*", key) and not nearest(
            _folded(key), names, cutoff=_LIKELY_A_TYPO
        ):
            wider[key] = object
    return wider
