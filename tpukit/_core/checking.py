"""``doctor()`` and ``spec.check()``. They create nothing, and return problems as findings."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from tpukit._core import buckets, planning, registry, software_checks
from tpukit._core.backend import Backend
from tpukit._core.fleet import gather, quick_survey
from tpukit._core.quotas import quota_findings
from tpukit._lifecycle.poller import SLOW
from tpukit._lifecycle.process import ephemeral_environment
from tpukit._lifecycle.reaping import find_leftovers
from tpukit._lifecycle.ttls import unenforced
from tpukit._model import labels
from tpukit._model.descriptions import Description
from tpukit._model.findings import Finding, Findings, Status, finding_from
from tpukit._model.snapshots import DEAD, Phase, Snapshot
from tpukit._overlap import Call, overlap
from tpukit.errors import AuthenticationError, CloudError, TpukitError

_UNENFORCED_FIX = (
    "Delete it yourself. If it is yours and running, attach() gives its ttl to a guard."
)


def check_session(backend: Backend) -> Findings:
    kind = registry.kind(registry.DEFAULT_KIND)
    driver = next(iter(kind.essential))
    findings, snapshots, silent = _check_access(backend, kind.name, driver, quick=True)
    try:
        backend.profile  # noqa: B018
        findings.append(Finding("profile", "passed", "Its settings are valid."))
    except TpukitError as error:
        findings.append(finding_from("profile", "failed", error))
    if place := ephemeral_environment():
        detail = f"In {place}, tpukit's guard can die together with your process."
        findings.append(Finding("guard", "warning", detail, "Give every spec a ttl."))
    checks = [_dead_and_leftovers(backend, snapshots, silent, None)]
    if snapshots:
        checks += [_ttls(backend, snapshots), _idle_timeouts(backend, snapshots)]
    findings += _together(backend, checks)
    return Findings(findings)


def _together(backend: Backend, checks: Sequence[Iterable[Finding]]) -> list[Finding]:
    """Run generators of findings at the same time."""
    return [each for found in overlap(backend.clock, list, checks) for each in found]


def _ttls(backend: Backend, snapshots: Sequence[Snapshot]) -> Iterator[Finding]:
    context = backend.context
    ready = [s for s in snapshots if s.phase is Phase.READY and context.watchdogs.applies_to(s)]
    # The roles matter only if a watchdog has not reported. To learn that first costs a round trip.
    for_roles = functools.partial(context.watchdogs.check_account, max_age=SLOW)
    Call(backend.clock, lambda: overlap(backend.clock, for_roles, ready)).begin()
    for ref, found in unenforced(context, snapshots).items():
        if found.guarded:
            detail, fix = "Only this machine's guard enforces", "Keep this machine on and online."
        else:
            detail, fix = "Nothing enforces", _UNENFORCED_FIX
        yield Finding("ttl", "warning", f"{detail} the ttl of {ref}. {found.reason}", fix)


def _idle_timeouts(backend: Backend, snapshots: Sequence[Snapshot]) -> Iterator[Finding]:
    watchdogs, limited = backend.context.watchdogs, [s for s in snapshots if s.idle_timeout]
    reports = overlap(backend.clock, lambda each: watchdogs.idleness(each, max_age=0), limited)
    for snapshot, report in zip(limited, reports, strict=True):
        if problem := report.problem:
            detail = f"Nothing enforces the idle timeout of {snapshot.ref}. {problem}"
            yield Finding("idle timeout", "warning", detail, "Delete it yourself when it is idle.")


def check_spec(backend: Backend, description: Description) -> Findings:
    findings, snapshots, silent = _check_access(backend, description.kind, description.driver)
    try:
        choices = planning.choose(backend, description, ask_google=snapshots is not None)
        waves = planning.plan(backend, choices, {labels.OWNER: ""})
    except TpukitError as error:
        return Findings([*findings, finding_from("spec", "failed", error)])
    findings.append(Finding("spec", "passed", "It is valid, and within your profile."))
    findings += [each for choice, _ in choices for each in software_checks.findings(choice)]
    orders = [order for wave in waves for order in wave]
    if snapshots is None:
        return Findings([*findings, _unchecked("type, runtime, network, quota and ttl")])
    findings += buckets.findings(waves)
    orders = [order for order in orders if not buckets.is_far(order)] or orders
    checks = [backend.context.drivers(order.ref.driver).findings(order) for order in orders]
    checks.append(_dead_and_leftovers(backend, snapshots, silent, [o.ref.zone for o in orders]))
    checks.append(quota_findings(backend, choices, snapshots, silent))
    findings += _together(backend, checks)
    return Findings(dict.fromkeys(findings))


def _check_access(
    backend: Backend, kind: str, driver: str, *, quick: bool = False
) -> tuple[list[Finding], Sequence[Snapshot] | None, Sequence[str]]:
    """Check identity, project and API in turn. The snapshots are None unless all three pass."""
    findings: list[Finding] = []
    steps = ["identity", "project", "API"]
    try:
        account = backend.connection.account
        findings.append(Finding("identity", "passed", f"You are {account}."))
        findings.append(Finding("project", "passed", f"It is {backend.project}."))
        drivers, poller = registry.drivers(kind), backend.context.poller
        survey = quick_survey(backend, drivers) if quick else poller.survey(drivers)
        if isinstance(refusal := survey.get(driver), TpukitError):
            raise refusal
        snapshots, silent = gather(survey)
    except TpukitError as error:
        # Only Google's answer shows whether a token is good.
        if isinstance(error, AuthenticationError | CloudError):
            findings.clear()
        status: Status = "unknown" if isinstance(error, CloudError) else "failed"
        failure = finding_from(steps[len(findings)], status, error)
        return [*findings, failure, *map(_unchecked, steps[len(findings) + 1 :])], None, ()
    findings.append(Finding("API", "passed", "It is enabled, and you may list what is there."))
    if silent:
        findings.append(Finding("zones", "unknown", f"{', '.join(silent)} did not answer."))
    return findings, snapshots, silent


def _dead_and_leftovers(
    backend: Backend,
    snapshots: Sequence[Snapshot] | None,
    silent: Sequence[str],
    zones: Sequence[str] | None,
) -> Iterator[Finding]:
    if snapshots is None:
        yield _unchecked("dead requests and leftovers")
        return
    dead = [s for s in snapshots if s.phase in DEAD and (zones is None or s.ref.zone in zones)]
    if dead:
        names = ", ".join(
            f"{s.ref} ({s.state}, {backend.owner_of(s) or 'owner unknown'})" for s in dead
        )
        fix = "`tpukit reap` removes yours; `tpukit down NAME` removes any."
        yield Finding("dead requests", "warning", f"These still hold quota: {names}.", fix)
    elif unseen := [zone for zone in silent if zones is None or zone in zones]:
        yield Finding("dead requests", "unknown", f"{', '.join(unseen)} did not answer.")
    else:
        yield Finding("dead requests", "passed", "None holds quota.")
    try:
        backend.context.ledger.require_writable()
        leftovers = find_leftovers(backend.context, snapshots, backend.owner_label)
    except TpukitError as error:
        yield finding_from("ledger", "failed", error)
        return
    yield Finding("ledger", "passed", f"{backend.context.ledger.path} is sound.")
    if billing := [each for each in leftovers if each.snapshot.phase not in DEAD]:
        names = ", ".join(f"{each.snapshot.ref} ({each.reason})" for each in billing)
        detail = f"These may be billing: {names}."
        yield Finding("leftovers", "warning", detail, "Run `tpukit reap`.")


def _unchecked(check: str) -> Finding:
    return Finding(check, "unknown", "Not checked, because of the failure above.")
