"""What the hosts' watchdogs report of idleness, and whether they can enforce an idle timeout."""

from __future__ import annotations

import math
from collections.abc import Callable

from tpukit._cloud.connection import Connection, Json
from tpukit._kinds._shared.vm_fields import SCRIPT
from tpukit._kinds.tpu import startup
from tpukit._kinds.tpu.idle_watchdog import STALE_SECONDS, parse_report
from tpukit._kinds.tpu.snapshot import TpuSnapshot
from tpukit._kinds.tpu.ttl_checks import (
    BOOT_SECONDS,
    SERVICES,
    SILENCE_SECONDS,
    WatchdogEvidence,
    grant_command,
    ready_by,
)
from tpukit._lifecycle.driver import Driver
from tpukit._model.idleness import Idleness
from tpukit._model.rules import lets_host_delete
from tpukit._model.snapshots import Phase, Snapshot
from tpukit._overlap import overlap
from tpukit.errors import AuthenticationError, CloudError, TpukitError

_PARALLEL_READS = 8
_ACCOUNT_SECONDS = 600


class IdleEvidence(WatchdogEvidence):
    """The ttl's evidence, and each host's report on its use."""

    def __init__(self, connection: Connection, drivers: Callable[[str], Driver]) -> None:
        super().__init__(connection, drivers)
        self._idleness: dict[str, tuple[float, Idleness]] = {}
        self._up_since: dict[str, float] = {}

    def idleness(self, snapshot: Snapshot, max_age: float = math.inf) -> Idleness:
        uid, now = snapshot.uid, self._clock.monotonic()
        if not snapshot.idle_timeout or snapshot.ref.driver not in SERVICES:
            return Idleness()
        if snapshot.phase is not Phase.READY or snapshot.under_maintenance:
            if max_age == math.inf:
                return Idleness()
            self._idleness.pop(uid, None)
            self._up_since.pop(uid, None)
            self._down_at[uid] = self._clock.now()
            is_coming = snapshot.phase in (Phase.WAITING, Phase.PROVISIONING)
            return Idleness(problem=self._refusal(snapshot, []) if is_coming else None)
        self._up_since.setdefault(uid, self._clock.now())
        read_at, known = self._idleness.get(uid, (-math.inf, Idleness()))
        if max_age < math.inf and now - read_at >= max_age:
            try:
                known = self._judge(TpuSnapshot.of(snapshot))
            except (CloudError, AuthenticationError):
                known = Idleness(problem=known.problem)
            self._idleness[uid] = now, known
        elif now - read_at > STALE_SECONDS:
            return Idleness(problem=known.problem)
        return known

    def _judge(self, snapshot: TpuSnapshot) -> Idleness:
        settings = self._driver(snapshot).settings(snapshot)
        scopes = settings.get("serviceAccount", {}).get("scope", ())
        script = settings.get("metadata", {}).get(SCRIPT, "")
        if not (startup.has_watchdog(script) and lets_host_delete(scopes)):
            return Idleness(problem="It lacks the cloud-platform scope or tpukit's startup script.")
        reports, now = self._reports(snapshot), self._clock.now()
        problem = self._refusal(snapshot, reports) or self._host_problem(snapshot, reports)
        fresh = [each for each in reports if each and now - each["time"] < STALE_SECONDS]
        for worker, report in enumerate(reports):
            if report in fresh and report["since"] is None:
                return Idleness(use=f"on worker {worker}, {report.get('use')}", problem=problem)
        if not reports or len(fresh) < len(reports):
            return Idleness(problem=problem)
        return Idleness(since=min(max(each["since"] for each in fresh), now), problem=problem)

    def _refusal(self, snapshot: Snapshot, reports: list[Json]) -> str | None:
        verdicts = {
            each["may_delete"] is True for each in reports if each.get("may_delete") is not None
        }
        if verdicts == {True}:
            return None
        self._check_roles(snapshot, _ACCOUNT_SECONDS)
        account, service = self._account(snapshot), SERVICES[snapshot.ref.driver]
        fix = f"To grant the role: {grant_command(self._connection.project, account, service)}"
        if verdicts:
            return f"Google does not let {account or 'its account'} delete it. {fix}"
        _, finding = self._accounts.get((account, service), (0, None))
        if finding and finding.status == "warning":
            return f"{account} has no role that is known to allow deleting it. {fix}"
        return None

    def _host_problem(self, snapshot: Snapshot, reports: list[Json]) -> str | None:
        now, uid = self._clock.now(), snapshot.uid
        is_booting = now < self._down_at.get(uid, -math.inf) + BOOT_SECONDS
        first_due = min(ready_by(snapshot), self._up_since.get(uid, now)) + BOOT_SECONDS
        for worker, report in enumerate(reports):
            if report.get("trouble"):
                return f"The watchdog of worker {worker} keeps failing: {report['trouble']}"
            if not is_booting and now > (report["time"] + SILENCE_SECONDS if report else first_due):
                return (
                    f"The watchdog of worker {worker} is silent, so that host counts as busy. The "
                    "host may be down, or guest attributes may be forbidden."
                )
        return None

    def _reports(self, snapshot: TpuSnapshot) -> list[Json]:
        """One for each host, in the order of the workers. Empty where a host has written none."""
        names = [vm["name"] for vm in snapshot.raw.get("vms", ())] or snapshot.nodes

        def read(name: str) -> list[Json]:
            try:
                return self._guest_attributes(snapshot, name)
            except (CloudError, AuthenticationError):
                raise
            except TpukitError:  # There are no guest attributes yet, or they are forbidden.
                return [{}]

        answers = overlap(self._clock, read, names or [snapshot.ref.name], _PARALLEL_READS)
        entries = [entry for found in answers for entry in found]
        entries += [{}] * (len(snapshot.hosts) - len(entries))
        items = [each.get("queryValue", {}).get("items", ()) for each in entries]
        return [parse_report(each, snapshot.uid) or {} for each in items]
