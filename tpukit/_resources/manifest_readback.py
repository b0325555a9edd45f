"""The description that would create a live resource again."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tpukit._catalog.accelerators import parse_accelerator
from tpukit._cloud.compute import ComputeApi
from tpukit._formats import reports
from tpukit._formats.kinds import WRITTEN
from tpukit._formats.mapping import Json
from tpukit._kinds import ssh_keys, startup
from tpukit._kinds.pool import PoolKind
from tpukit._kinds.pool_bodies import policy_name
from tpukit._model import labels
from tpukit._model.descriptions import Description
from tpukit._model.durations import format_duration
from tpukit._model.fields import Fields, differing
from tpukit._model.instance_fields import CLOUD_PLATFORM, metadata_of, short
from tpukit._model.pool import PoolSnapshot
from tpukit._model.snapshots import ReservationSnapshot, Snapshot, TpuSnapshot
from tpukit.errors import PermissionDeniedError

if TYPE_CHECKING:
    from tpukit._resources.handle import Handle

_SCRIPT = "startup-script"
_GROUPS_METADATA = ("created-by", "instance-template")
_TIER_FLAGS = {"flex-start": "flexStart"}
# Google never reports these as they were given, and they cannot have changed since.
_AS_ASKED = (
    *("disks", "networkInterfaces", "params", "sourceInstanceTemplate", "tensorflow", "via"),
    *("keepOnError", "pip", "setup", "env"),
)


def described(handle: Handle, snapshot: Snapshot) -> Description:
    """Google's report, in the words of the handle's own spec wherever that still holds."""
    form, asked = WRITTEN[handle._kind.family], handle._granted
    reported = {
        "name": handle.name,
        "zones": [handle.zone],
        "description": snapshot.description or None,
        "labels": users_labels(snapshot) or None,
        "ttl": snapshot.ttl and format_duration(snapshot.ttl, parts=4),
    }
    state = Fields(reported | _own_state(handle, snapshot)).json()
    if type(asked) is Description:
        return form.described(state)
    for key in _AS_ASKED if handle._created else ():
        state.pop(key, None)
    for key, value in form.state_of(asked).items():
        defaulted = key not in state and key in snapshot.raw
        if key in _AS_ASKED or (defaulted and not differing(value, snapshot.raw[key])):
            state[key] = value
    if "tensorflow" in state:
        state.pop("runtimeVersion", None)
    return replace(form.described(state), software=asked.software, origin=asked.origin)


def users_labels(snapshot: Snapshot) -> dict[str, str]:
    own = labels.users_own(snapshot.labels)
    return {key: value for key, value in own.items() if not key.startswith("goog-")}


def machine_settings(handle: Handle, snapshot: TpuSnapshot) -> Json:
    """What a TPU's snapshot does not say, in the TPU API's names by either route."""
    kind: Any = handle._context.kinds(snapshot.ref.kind)
    json: Json = kind.asked_json(snapshot)
    if snapshot.ref.kind in ("node", "queued"):
        network = json.get("networkConfig") or (json.get("networkConfigs") or [{}])[0]
        return json | {"networkConfig": network, "reservation": snapshot.raw.get("reservationName")}
    interface: Json = next(iter(json.get("networkInterfaces", ())), {})
    account: Json = next(iter(json.get("serviceAccounts", ())), {})
    return {
        "metadata": metadata_of(json),
        "tags": json.get("tags", {}).get("items", []),
        "networkConfig": interface | {"enableExternalIps": "accessConfigs" in interface},
        "serviceAccount": {"scope": account.get("scopes", [])},
        "dataDisks": [
            {"sourceDisk": disk["source"], "mode": disk.get("mode", "READ_WRITE")}
            for disk in json.get("disks", ())
            if "source" in disk and not disk.get("boot")
        ],
        "reservation": next(iter(json.get("reservationAffinity", {}).get("values", ())), None),
    }


def boot_disk(handle: Handle, snapshot: Snapshot) -> Json | None:
    """A VM's boot disk itself, where the caller may read it."""
    boot: Json = next((each for each in snapshot.raw.get("disks", ()) if each.get("boot")), {})
    with contextlib.suppress(PermissionDeniedError):
        return ComputeApi(handle._backend.connection).read(boot["source"]) if boot else None
    return None


def _own_state(handle: Handle, snapshot: Snapshot) -> Json:
    project, kind = handle.project, handle._kind
    if isinstance(snapshot, TpuSnapshot):
        return _tpu_state(handle, snapshot)
    if isinstance(snapshot, ReservationSnapshot):
        return reports.reservation_state(snapshot, project)
    if isinstance(snapshot, PoolSnapshot) and isinstance(kind, PoolKind):
        state = Fields(reports.pool_state(snapshot, project, kind.sizes(snapshot)))
        if state.at("placementPolicy.policyName") == policy_name(snapshot.ref):
            state = state.merged({"placementPolicy": {"policyName": None}})
        return {"zones": None, **state}
    disk, made = boot_disk(handle, snapshot), None
    if disk and disk.get("name") == handle.name and "sourceImage" in disk:
        made = {
            "sourceImage": reports.local(disk["sourceImage"], project),
            "diskSizeGb": disk.get("sizeGb"),
            "diskType": short(disk.get("type")) or None,
        }
    metadata = users_metadata(handle, metadata_of(snapshot.raw))
    return reports.instance_state(snapshot, project, metadata, made)


def _tpu_state(handle: Handle, snapshot: TpuSnapshot) -> Json:
    def name(path: str | None) -> str | None:
        local = reports.local(path or "", handle.project)
        return None if local in ("", "default", "-") else local

    settings, accelerator = machine_settings(handle, snapshot), parse_accelerator(snapshot.type)
    generation, network = accelerator.generation, settings["networkConfig"]
    metadata = users_metadata(handle, settings.get("metadata", {}))
    account, scopes = snapshot.service_account, settings.get("serviceAccount", {}).get("scope", [])
    by_tpu_api, reservation = snapshot.ref.kind in ("node", "queued"), name(settings["reservation"])
    implies_queue = reservation or snapshot.slices > 1 or snapshot.tier == "flex-start"
    state = {
        "acceleratorType": snapshot.type,
        "topology": snapshot.topology != accelerator.topology and snapshot.topology,
        "runtimeVersion": snapshot.runtime_version != (generation and generation.runtime)
        and snapshot.runtime_version,
        "schedulingConfig": snapshot.tier != "on-demand"
        and {_TIER_FLAGS.get(snapshot.tier, snapshot.tier): True},
        "reservation": reservation,
        "queued": snapshot.ref.kind == "queued" and not implies_queue,
        "slices": snapshot.slices > 1 and snapshot.slices,
        "via": not by_tpu_api and generation and generation.api_type and "compute",
        # Unasked, Google reports the whole subnetwork's range.
        "cidrBlock": (snapshot.cidr_block or "").endswith("/29") and snapshot.cidr_block,
        "networkConfig": {
            "network": name(network.get("network")),
            "subnetwork": name(network.get("subnetwork")),
            "enableExternalIps": bool(network.get("enableExternalIps")),
        },
        "serviceAccount": account
        and not reports.is_default_account(account)
        and {"email": account, "scope": _users_scopes(scopes)},
        "dataDisks": [
            {**disk, "sourceDisk": name(disk.get("sourceDisk"))}
            for disk in settings.get("dataDisks", ())
        ],
        "startupScript": metadata.pop(_SCRIPT, None),
        "metadata": metadata,
        "tags": settings.get("tags"),
    }
    return {key: value for key, value in state.items() if value}


def _users_scopes(scopes: list[str]) -> list[str]:
    """None, where they are what a TPU gets unasked."""
    granted_unasked = scopes == [CLOUD_PLATFORM] or set(scopes) == reports.TPU_SCOPES
    return [] if granted_unasked else scopes


def users_metadata(handle: Handle, metadata: Mapping[str, str]) -> dict[str, str]:
    """Without the key, the setting and the watchdog that tpukit adds."""
    own = {key: value for key, value in metadata.items() if key not in _GROUPS_METADATA}
    keys = own.pop(ssh_keys.KEY, "").splitlines()
    if others := [line for line in keys if not line.startswith(f"{ssh_keys.USER}:")]:
        own[ssh_keys.KEY] = "\n".join(others)
    asked = metadata_of(getattr(handle._granted, "fields", {}))
    if labels.ID in handle._snapshot.labels and "enable-guest-attributes" not in asked:
        own.pop("enable-guest-attributes", None)
    if startup.has_watchdog(script := own.get(_SCRIPT, "")):
        del own[_SCRIPT]
        inner = re.search(r"""^cat >"\$script" <<'(\w+)'\n(.*)\n\1$""", script, re.M | re.S)
        endings = (inner[2], f"{inner[2]}\n") if inner else ()
        if users := [text for text in endings if startup.runs(script, text)]:
            own[_SCRIPT] = users[0]
    return own
