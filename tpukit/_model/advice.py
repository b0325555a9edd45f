"""A plain sentence on what to do, for each state, health value and symptom."""

from __future__ import annotations

_STATES = {
    "CREATING": "Google is creating it; wait() returns when it is ready.",
    "ACCEPTED": "The request is in Google's queue; wait() returns when it is ready.",
    "WAITING_FOR_RESOURCES": "The request is in Google's queue; more zones shorten the wait.",
    "PROVISIONING": "Google is setting it up, and refuses a delete until that is over.",
    "READY": "It is ready, and billing until you delete it.",
    "RESTARTING": "It is restarting; start your program again once it is ready.",
    "REIMAGING": "Its disks are being rewritten; copy your files again once it is ready.",
    "REPAIRING": "Google is repairing it; wait, or delete it and create another.",
    "STOPPING": "It is stopping; start() works once it has stopped.",
    "STOPPED": "It is stopped; start() it again or delete() it.",
    "STARTING": "It is starting; wait() returns when it is ready.",
    "PREEMPTED": (
        "Google took it back for good; unless its run replaces it, delete it and create another."
    ),
    "TERMINATED": "It is off: start() an instance again; delete a TPU and create another.",
    "PENDING": "It is in Google's queue; wait() returns when it is ready.",
    "STAGING": "It is booting; wait() returns when it is ready.",
    "RUNNING": "It is running, and billing until you stop or delete it.",
    "UPDATING": "It is being changed; wait() returns when it is ready.",
    "INVALID": "Google cannot hold this capacity; delete it and create another.",
    "PENDING_APPROVAL": "Google is reviewing the booking; refresh() shows its answer.",
    "APPROVED": "The booking stands; the capacity comes at its start time.",
    "PROCURING": "The booking stands; the capacity comes at its start time.",
    "FULFILLED": "The capacity has been delivered; consume it with reserved(name).",
    "DECLINED": "Google declined the booking; try other dates or another zone, under a new name.",
    "EXPIRED": "Its time is over; there is nothing to do.",
    "FAILED": "The request failed and still holds quota; delete it.",
    "SUSPENDING": "Its machines are being removed; delete the request once that is over.",
    "SUSPENDED": "Its machines are gone but the request still holds quota; delete it.",
    "HIDING": "Google is hiding it; check the project's billing and standing.",
    "HIDDEN": "Google has hidden it; check the project's billing and standing.",
    "UNHIDING": "Google is restoring it; wait() returns when it is ready.",
    "UNKNOWN": "A repair failed; delete it and create another.",
    "DELETING": "It is being deleted; there is nothing to do.",
    "DELETED": "It is gone; there is nothing to do.",
}
HEALTHY = "Google's checks find nothing wrong."
_HEALTH = {
    "ACTIVE_DEGRADED": "Links between its chips are degraded; expect slower collectives.",
    "TIMEOUT": "It does not answer Google's checks; probe() the hosts, and replace it if it lasts.",
    "UNHEALTHY_TENSORFLOW": "The ML runtime on the hosts is unhealthy; restart your program.",
    "UNHEALTHY_MAINTENANCE": "Google is moving it; resume from a checkpoint once it is healthy.",
}
_SYMPTOMS = {
    "LOW_MEMORY": "The host is short of RAM; prefetch less data or use fewer loader workers.",
    "OUT_OF_MEMORY": "The runtime ran out of host memory; hold less in RAM and restart it.",
    "EXECUTE_TIMED_OUT": "A step timed out; check that every host runs the same program.",
    "MESH_BUILD_FAIL": "The chips cannot find their neighbours; recreate the TPU if it recurs.",
    "HBM_OUT_OF_MEMORY": "The chips ran out of memory; use a smaller batch or shard the model.",
    "PROJECT_ABUSE": "Google flagged the project for abuse; contact Google Cloud support.",
}
_TERMS = {
    "ACCEPTED": "Google has the request.",
    "WAITING_FOR_RESOURCES": "It waits in Google's queue until the zone has free chips.",
    "PROVISIONING": "Google has granted it, and is setting it up.",
    "WITHDRAWN": "Another zone was first, so tpukit took this request back.",
    "PREEMPTED": "Google has taken the machines back.",
    "SUSPENDING": "Google is removing the request's machines.",
    "SUSPENDED": "The machines are gone, and only the request is left.",
    "double grant": "Two zones granted it at once, so tpukit deletes this one.",
}
_UNKNOWN = "tpukit does not know {}; see Google's Cloud TPU documentation."


def for_symptom(symptom: str) -> str:
    return _SYMPTOMS.get(symptom) or _UNKNOWN.format(symptom)


def for_status(state: str, health: str | None = None) -> str:
    if state == "READY" and health not in (None, "HEALTHY"):
        return _HEALTH.get(str(health)) or _UNKNOWN.format(health)
    return _STATES.get(state) or _UNKNOWN.format(state)


def meaning_of(term: str) -> str | None:
    """What a word in a line of progress means. None if it needs no explanation."""
    return _TERMS.get(term)
