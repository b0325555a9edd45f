"""Whether a TPU's watchdog will delete it, judged by its evidence and by its account's roles."""

from __future__ import annotations

import contextlib
import json
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tpukit._cloud import project
from tpukit._cloud.connection import Connection, Json
from tpukit._kinds._shared.vm_fields import SCRIPT
from tpukit._kinds.tpu import startup
from tpukit._kinds.tpu.driver import TpuDriver
from tpukit._kinds.tpu.snapshot import TpuSnapshot
from tpukit._lifecycle.context import WatchdogStatus
from tpukit._lifecycle.driver import Driver
from tpukit._locks import new_lock
from tpukit._model.durations import format_moment, moment
from tpukit._model.findings import Finding
from tpukit._model.rules import lets_host_delete
from tpukit._model.snapshots import Phase, Snapshot
from tpukit.errors import AuthenticationError, CloudError, TpukitError

SERVICES = {"node": "tpu", "queued": "tpu", "vm": "compute", "slice": "compute"}
# The watchdog writes evidence every minute, but a boot can take several minutes.
SILENCE_SECONDS = 300
BOOT_SECONDS = 600
_LONGEST_PROVISIONING = 3600
_ACCOUNT_SECONDS = 60
# The roles that allow the delete, by service, the narrowest first.
_DELETE_ROLES = {
    "tpu": ("roles/tpu.admin",),
    "compute": (
        "roles/compute.instanceAdmin.v1",
        "roles/compute.instanceAdmin",
        "roles/compute.admin",
    ),
}


@dataclass(frozen=True)
class _Reading:
    """A watchdog's latest evidence, as read at the time `asked`."""

    asked: float
    written: float | None = None
    may_delete: bool | None = None


class WatchdogEvidence:
    """Remembers what `refresh` learns, so that `status` makes no call."""

    def __init__(self, connection: Connection, drivers: Callable[[str], Driver]) -> None:
        self._connection = connection
        self._clock = connection.clock
        self._drivers = drivers
        self._looked_at: dict[str, float] = {}
        self._down_at: dict[str, float] = {}
        self._stopped: set[str] = set()
        self._readings: dict[str, _Reading] = {}
        self._accounts: dict[tuple[str, str], tuple[float, Finding]] = {}
        self._default_account = ""
        self._asking = new_lock()

    def applies_to(self, snapshot: Snapshot) -> bool:
        is_tpu = snapshot.ref.driver in SERVICES
        return is_tpu and bool(snapshot.ttl) and snapshot.enforcer != "google"

    def age(self, snapshot: Snapshot) -> float:
        return self._clock.monotonic() - self._looked_at.get(snapshot.uid, -math.inf)

    def refresh(self, snapshot: Snapshot) -> None:
        self._looked_at[snapshot.uid] = self._clock.monotonic()
        is_up = snapshot.phase is Phase.READY and not snapshot.under_maintenance
        if not is_up or snapshot.uid in self._stopped:  # It may have been started only just now.
            self._down_at[snapshot.uid] = self._clock.now()
        self._stopped.discard(snapshot.uid)
        if snapshot.phase is Phase.STOPPED:
            self._stopped.add(snapshot.uid)
        if is_up and snapshot.enforcer and self._leaves_evidence(snapshot):
            with contextlib.suppress(CloudError, AuthenticationError):
                self._readings[snapshot.uid] = self._read(snapshot)
        reading = self._readings.get(snapshot.uid)
        if reading is None or reading.may_delete is None:
            self.check_account(snapshot, _ACCOUNT_SECONDS)

    def check_account(self, snapshot: Snapshot, max_age: float) -> None:
        if snapshot.enforcer == "worker-0":
            self._check_roles(snapshot, max_age)

    def _check_roles(self, snapshot: Snapshot, max_age: float) -> None:
        # The TPUs of a fleet are checked at once, and share one answer.
        with (
            contextlib.suppress(TpukitError),
            self._asking if max_age else contextlib.nullcontext(),
        ):
            if not self._account(snapshot):
                self._default_account = project.default_service_account(
                    self._connection, retry=False
                )
            key = account, service = self._account(snapshot), SERVICES[snapshot.ref.driver]
            known, now = self._accounts.get(key), self._clock.monotonic()
            if account and (known is None or now - known[0] >= max_age):
                finding = ttl_finding(self._connection, account, (), service, retry=False)
                self._accounts[key] = now, finding

    def status(self, snapshot: Snapshot) -> WatchdogStatus:
        ready = snapshot.phase is Phase.READY
        if not self.applies_to(snapshot) or not (ready or snapshot.enforcer):
            return WatchdogStatus()
        if not snapshot.enforcer:
            lacking = "It lacks the cloud-platform scope, or tpukit's startup script or labels."
            return WatchdogStatus(lacking)
        account, service = self._account(snapshot), SERVICES[snapshot.ref.driver]
        reading = self._readings.get(snapshot.uid) if ready else None
        if reading and (silence := self._silence(snapshot, reading)):
            return WatchdogStatus(silence)
        fix = f"To grant the role: {grant_command(self._connection.project, account, service)}"
        if reading and reading.may_delete is False:
            who = account or "its account"
            return WatchdogStatus(f"Google does not let {who} delete it. {fix}")
        _, finding = self._accounts.get((account, service), (0, None))
        by_roles = finding.status if finding else None
        permitted = bool(reading and reading.may_delete) or by_roles == "passed"
        if by_roles == "warning" and not permitted:
            problem = f"{account} has no role that is known to allow deleting it."
            return WatchdogStatus(f"{problem} {fix}")
        if not ready:
            return WatchdogStatus(runs=permitted, permitted=permitted)
        # The snapshot was fresh at the last refresh. The ttl may have been extended since.
        if self._clock.now() - self.age(snapshot) > (snapshot.expires or math.inf) + BOOT_SECONDS:
            return WatchdogStatus("It has outlived its ttl.")
        runs = bool(reading and reading.written) or not self._leaves_evidence(snapshot)
        return WatchdogStatus(runs=runs, permitted=permitted)

    def _silence(self, snapshot: Snapshot, reading: _Reading) -> str | None:
        """If the evidence is overdue, a sentence that says so."""
        if reading.asked < self._down_at.get(snapshot.uid, -math.inf) + BOOT_SECONDS:
            return None
        if reading.written is None:
            if reading.asked < ready_by(snapshot) + BOOT_SECONDS:
                return None
            return (
                "Worker 0 has given no sign of its watchdog. It may have no route to Google's "
                "API, or guest attributes may be forbidden."
            )
        if reading.asked < reading.written + SILENCE_SECONDS:
            return None
        since = format_moment(moment(reading.written))
        return f"Worker 0's watchdog has been silent since {since}."

    def _account(self, snapshot: Snapshot) -> str:
        named = TpuSnapshot.of(snapshot).service_account
        return named if named and named != "default" else self._default_account

    def _driver(self, snapshot: Snapshot) -> TpuDriver:
        return TpuDriver.of(self._drivers(snapshot.ref.driver))

    def _leaves_evidence(self, snapshot: Snapshot) -> bool:
        settings = self._driver(snapshot).settings(snapshot)
        return startup.leaves_evidence(settings.get("metadata", {}).get(SCRIPT, ""))

    def _read(self, snapshot: Snapshot) -> _Reading:
        try:
            items = self._attributes(snapshot).get("queryValue", {}).get("items", ())
        except (CloudError, AuthenticationError):
            raise
        except TpukitError:  # There are no guest attributes yet, or they are forbidden.
            items = ()
        # Any process on the host can write there.
        with contextlib.suppress(ValueError, TypeError, KeyError):
            evidence = json.loads({item["key"]: item.get("value") for item in items}["ttl"])
            if evidence["id"] == snapshot.uid and evidence["time"] > 0:
                return _Reading(self._clock.now(), evidence["time"], evidence["may_delete"])
        return _Reading(self._clock.now())

    def _attributes(self, snapshot: Snapshot) -> Json:
        """Worker 0's guest attributes."""
        name = self._driver(snapshot).asked_json(snapshot)["name"].rpartition("/")[2]
        return next(iter(self._guest_attributes(snapshot, name, workerIds=["0"])), {})

    def _guest_attributes(self, snapshot: Snapshot, name: str, **only: list[str]) -> list[Json]:
        """Those of a VM, or of a node's hosts. There is no retry: the next refresh comes soon."""
        connection, zone = self._connection, snapshot.ref.zone
        action, query = f"read the guest attributes of {snapshot.ref}", {"queryPath": "tpukit/"}
        if SERVICES[snapshot.ref.driver] == "compute":
            place = f"/compute/v1/projects/{connection.project}/zones/{zone}"
            path = f"{place}/instances/{name}/getGuestAttributes"
            return [connection.rest("compute", action, "GET", path, query=query, retry=False)]
        path = f"/v2/projects/{connection.project}/locations/{zone}/nodes/{name}:getGuestAttributes"
        reply = connection.rest("tpu", action, "POST", path, body=query | only, retry=False)
        return list(reply.get("guestAttributes", ()))


def ready_by(snapshot: Snapshot) -> float:
    """The latest time at which the TPU became ready. An extension hides when the ttl began."""
    granted = TpuSnapshot.of(snapshot).granted_time
    began = (snapshot.expires or math.inf) - (snapshot.ttl or 0)
    if granted is None:
        return began
    return min(max(began, granted.timestamp()), granted.timestamp() + _LONGEST_PROVISIONING)


def ttl_finding(
    connection: Connection,
    account: str | None,
    scopes: Sequence[str],
    service: str,
    *,
    retry: bool = True,
    limit: str = "ttl",
) -> Finding:
    """Whether worker 0 will be allowed to delete its own TPU, at its ttl or its "idle timeout"."""
    if not lets_host_delete(scopes):
        detail = "Without the cloud-platform scope, the TPU cannot delete itself."
        return Finding(limit, "failed", detail, "Add that scope, or give service_account() none.")
    try:
        account = account or project.default_service_account(connection)
        roles = project.roles_of(connection, account, retry=retry)
    except TpukitError as error:
        detail = f"Whether the TPU's service account may delete it is unknown. {error.message}"
        fix = f"If not: {grant_command(connection.project, account, service)}"
        return Finding(limit, "unknown", detail, fix)
    if enough := roles & {"roles/owner", "roles/editor", *_DELETE_ROLES[service]}:
        return Finding(limit, "passed", f"{account} has {min(enough)}, so it can delete the TPU.")
    otherwise = "the ttl depends on this machine" if limit == "ttl" else "an idle TPU stays"
    detail = (
        f"{account} has no role on the project that is known to allow deleting a TPU. Unless a "
        f"custom or inherited role does, {otherwise}."
    )
    return Finding(limit, "warning", detail, grant_command(connection.project, account, service))


def grant_command(project_id: str, account: str | None, service: str) -> str:
    """The command that gives a service account the role that lets a TPU delete itself."""
    member, role = f"serviceAccount:{account or 'ACCOUNT'}", _DELETE_ROLES[service][0]
    options = shlex.join([project_id, f"--member={member}", f"--role={role}"])
    return f"gcloud projects add-iam-policy-binding {options}"
