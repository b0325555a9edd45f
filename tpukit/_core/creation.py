"""Creating a resource from a spec, or attaching to the caller's own resource of that name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from tpukit._core import (
    buckets,
    defaults,
    name_conflicts,
    planning,
    registry,
    reruns,
    software_checks,
)
from tpukit._core.backend import Backend
from tpukit._core.handle import Handle, handle_on
from tpukit._core.name_lookups import Look
from tpukit._core.resource import Resource
from tpukit._core.zone_choice import choose_zones
from tpukit._lifecycle.acquisition import Acquisition, Found
from tpukit._lifecycle.claims import FoundLateError
from tpukit._lifecycle.process import Process, ephemeral_environment
from tpukit._lifecycle.timeout import Timeout
from tpukit._model import labels
from tpukit._model.descriptions import Description
from tpukit._model.notices import warn
from tpukit._model.orders import Order, Waves
from tpukit._model.snapshots import Ref
from tpukit._overlap import Call, OutOfTimeError, seconds_left
from tpukit._render.progress import say


@dataclass(frozen=True)
class RetryContext:
    """What a supervisor carries over from one TPU to the next.

    Attributes:
        name: The description's name, or a unique generated one.
        expires: The deadline that the first TPU set.
        check: Raises once the resource is no longer wanted.
        said: The notices that need not be repeated.
        avoided: Where an earlier request may still hold the name. Other zones are asked instead.
    """

    name: str | None = None
    expires: float | None = None
    check: Callable[[], None] = lambda: None
    said: set[str] = field(default_factory=set)
    avoided: Collection[Ref] = ()


def create(
    backend: Backend,
    description: Description,
    *,
    scoped: bool = False,
    wait: bool = True,
    timeout: float | None = None,
    prepare: bool = True,
    retry: RetryContext | None = None,
) -> Handle:
    """Create the resource, and return its handle.

    Args:
        scoped: The resource is deleted when this process ends. The caller must enter the handle.
        prepare: If False, the hosts' set-up is left to the handle's next `wait`.
    """
    retry = retry or RetryContext()
    defaults.require_running(backend)
    if leaves_emulator := defaults.leaves_emulator(backend):
        bills = "" if backend.target.endpoint else " on Google Cloud, where it bills"
        say(f"This is not the emulator: the {description.title} goes to {backend.place}{bills}.")
    limit, seen_in = Timeout(backend.clock, timeout), set[str]()
    while True:
        with limit.over(f"Planning the {description.title}"):
            resource = _plan(backend, description, scoped, wait, timeout, retry, seen_in)
        if leaves_emulator:  # Only now, so that a create that follows a failed login says it again.
            defaults.note_left_emulator()
        try:
            resource.begin(scoped=scoped, wait=wait, timeout=limit, prepare=prepare)
            break
        except FoundLateError as late:
            say(f"{late.message} tpukit withdraws what it asked for meanwhile.")
            seen_in.add(late.zone)
    if not resource.created:
        with limit.over(f"The update of {resource.snapshot.ref}"):
            resource.reconcile()
    return handle_on(resource)


def _plan(
    backend: Backend,
    description: Description,
    scoped: bool,
    wait: bool,
    timeout: float | None,
    retry: RetryContext,
    seen_in: Collection[str],
) -> Resource:
    """Choose the zones and settle the name. No create is sent yet."""
    if backend.profile.grant_ends:
        backend.connection.require_time()
    choices = planning.choose(backend, description, ask_google=True)
    for choice, _ in choices:
        software_checks.require_usable(choice)
    context = backend.context
    if not scoped and (zone := name_conflicts.zone_of_own(backend, description, choices)):
        choices = planning.choose(backend, replace(description, zones=(zone,)), ask_google=True)
    zone_choice = choose_zones(backend, choices)
    choices = zone_choice.choices
    _warn_of_risks(backend, choices, scoped)
    if backend.profile.grant_ends and not choices[0][0].ttl:
        say(f"With no ttl, nothing deletes it when the grant ends on {backend.profile.grant_ends}.")
    marks = {labels.OWNER: backend.owner_label}
    ask_time = backend.connection.require_time if timeout else context.clock.sync
    asking = Call[object](context.clock, ask_time).begin()
    context.drivers(choices[0][0].driver)  # Its first import takes longer than that round trip.
    asking.result()
    marks |= {labels.PROCESS: str(Process.current())} if scoped else {}
    until = _valid_until(backend, choices, timeout, retry.expires)
    waves = planning.plan(backend, choices, marks, until, name=retry.name, expires=retry.expires)
    found: Found = []
    late: list[Look] = []
    if description.name:
        found, late = name_conflicts.find_existing(backend, waves, scoped, seen_in)
    if found and (race := found[0][1].labels.get(labels.RACE)):
        waves, found = _in_race(waves, found, {labels.RACE: race})
    # A forked child can continue a create that nobody waited for, so that create needs a claim too.
    is_shared = description.name or not (wait or retry.name)
    claim = name_conflicts.claim_for(backend, waves, scoped, late) if is_shared else None
    waves = buckets.narrowed(waves, [order for order, _ in found], retry.said)
    waves = zone_choice.narrowed(waves, found)
    if retry.avoided:
        others = ([order for order in wave if order.ref not in retry.avoided] for wave in waves)
        waves = list(filter(None, others)) or waves
    if not seconds_left():  # A read that was cut short may have hidden a resource of that name.
        raise OutOfTimeError("Nothing was created.")
    acquisition = Acquisition(
        context, waves, scoped=scoped, found=found, check=retry.check, claim=claim
    )
    resource = registry.kind(description.kind).resource.value(
        backend,
        acquisition.tracker,
        acquisition=acquisition,
        description=choices[0][0],
        created=not found,
    )
    if claim:
        claim.on_join = lambda: setattr(resource, "created", False)
    if not (scoped or description.name):
        reruns.note_unnamed(resource)
    return resource


def _valid_until(
    backend: Backend, choices: planning.Choices, timeout: float | None, expires: float | None
) -> float | None:
    """When a queued request expires: at the timeout, or once its ttl would outlast the grant."""
    limits = [backend.clock.now() + timeout] if timeout else []
    if (end := backend.profile.grant_end) is not None and expires is None:
        limits.append(end - max(choice.ttl or 0 for choice, _ in choices))
    return min(limits, default=None)


def _warn_of_risks(backend: Backend, choices: planning.Choices, scoped: bool) -> None:
    for risk in dict.fromkeys(risk for choice, _ in choices for risk in choice.warnings()):
        warn(risk)
    endless = [(c, zones) for c, zones in choices if not c.ttl and c.tier != "flex-start"]
    if any(choice.races and len(zones) > 1 for choice, zones in endless):
        warn(
            "This races several zones with no ttl. If this machine sleeps, nothing withdraws the "
            "other requests, and every one that is granted bills. Add ttl(...)."
        )
    if endless and scoped and backend.detached and (place := ephemeral_environment()):
        warn(
            f"In {place}, tpukit's guard can die together with this process, which would leave "
            f"the {choices[0][0].title} billing. Add ttl(...)."
        )


def _in_race(waves: Waves, found: Found, mark: Mapping[str, str]) -> tuple[Waves, Found]:
    """The same plan, labelled as part of the race that is already running."""

    def joined(order: Order) -> Order:
        return replace(order, marks={**order.marks, **mark})

    rejoined = [(order and joined(order), snapshot) for order, snapshot in found]
    return [[joined(order) for order in wave] for wave in waves], rejoined
