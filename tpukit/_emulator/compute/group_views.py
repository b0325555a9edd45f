"""A managed instance group as the API shows it."""

from __future__ import annotations

from tpukit._emulator.compute import errors
from tpukit._emulator.compute.paths import Path
from tpukit._emulator.compute.records import Group
from tpukit._emulator.ids import fingerprint
from tpukit._emulator.status import Json
from tpukit._emulator.times import timestamp

_ACTIONS = """
    none creating creatingWithoutRetries verifying recreating deleting abandoning restarting
    refreshing suspending resuming stopping starting"""
_TOPOLOGY_STATES = {
    "RUNNING": "ACTIVE",
    "STAGING": "ACTIVATING",
    "REPAIRING": "REACTIVATING",
    "STOPPING": "DEACTIVATING",
}


def group_defaults(path: Path, template: str) -> Json:
    """What every group has, a node pool's too."""
    return {
        "baseInstanceName": path.name,
        "instanceTemplate": template,
        "instanceGroup": path._replace(collection="instanceGroups").link,
        "fingerprint": fingerprint(str(path)),
        "listManagedInstancesResults": "PAGELESS",
        "standbyPolicy": {"mode": "MANUAL"},
        "targetStoppedSize": 0,
        "targetSuspendedSize": 0,
    }


def sized(template: str, actions: list[str]) -> Json:
    """The fields that follow from the current action on each VM."""
    return {
        "targetSize": len(actions),
        "versions": [{"instanceTemplate": template, "targetSize": {"calculated": len(actions)}}],
        "currentActions": {each: actions.count(each.upper()) for each in _ACTIONS.split()},
        "status": {
            "isStable": set(actions) <= {"NONE"},
            "allInstancesConfig": {"effective": True},
            "versionTarget": {"isReached": True},
            "stateful": {"hasStatefulConfig": False, "perInstanceConfigs": {"allEffective": True}},
        },
    }


def managed_instances(group: Group) -> list[Json]:
    version = {"version": {"instanceTemplate": group.template.path.link}}
    attempt = {"errors": errors.error_list(group.obstacle[0])} if group.obstacle else None
    awaited = [
        {
            "name": name,
            "instance": group.path._replace(collection="instances", name=name).link,
            "id": group.pending[name].fields["id"] if group.pending else None,
            "instanceStatus": "PENDING" if group.pending else None,
            "currentAction": "CREATING",
            "lastAttempt": attempt,
        }
        for name in group.wanted
    ]
    present = [
        {
            "name": vm.path.name,
            "instance": vm.path.link,
            "id": vm.fields["id"],
            "instanceStatus": vm.status,
            "currentAction": {"STAGING": "CREATING", "STOPPING": "DELETING"}.get(vm.status, "NONE"),
        }
        for vm in group.vms
    ]
    return [each | version for each in (*awaited, *present)]


def refresh(group: Group) -> None:
    actions = [each["currentAction"] for each in managed_instances(group)]
    fields = sized(group.template.path.link, actions)
    status, problem = fields["status"], None
    if group.obstacle:
        error, time = group.obstacle
        problem = {"error": errors.error_list(error), "timestamp": timestamp(time)}
    in_progress = "CREATING" in actions and not group.has_failed
    status["bulkInstanceOperation"] = {"inProgress": in_progress, "lastProgressCheck": problem}
    if group.topology and (group.vms or group.has_failed):
        states = {_TOPOLOGY_STATES.get(vm.status, "INCOMPLETE") for vm in group.vms} or {"FAILED"}
        state = states.pop() if len(states) == 1 else "INCOMPLETE"
        applied = {"acceleratorTopology": group.topology, "state": state, "stateDetails": problem}
        status["appliedAcceleratorTopologies"] = [applied]
    group.resource.fields.update(fields)
