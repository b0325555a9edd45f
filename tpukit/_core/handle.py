"""The public members that every handle has, and the data for a handle's card."""

from __future__ import annotations

import contextlib
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from tpukit._core import exporting
from tpukit._core.registry import Kind, Lazy
from tpukit._core.resource import Resource
from tpukit._lifecycle import expiry
from tpukit._lifecycle.timeout import Timeout
from tpukit._locks import delaying_forks
from tpukit._model.durations import Duration, moment, parse_lifetime, parse_timeout
from tpukit._model.events import Condition, Progress
from tpukit._model.snapshots import Snapshot
from tpukit._model.spelling import SuggestsMembers
from tpukit.errors import TpukitError

if TYPE_CHECKING:
    from tpukit._render.resource_card import CardData
    from tpukit._render.views import View
    from tpukit._widgets.card import Card

# In place of `Self`, for the reason that `_core/spec.py` gives.
H = TypeVar("H", bound="Handle")

_WATCHDOG_REPORT_MAX_AGE = 5
_CARD: Lazy[type[Card]] = Lazy("tpukit._widgets", "card:Card")


def view_of(kind: Kind) -> View:
    with delaying_forks():
        from tpukit._render.views import View

    return kind.view.value if kind.view else View(f"{kind.name.replace('_', ' ').capitalize()}s")


def card_data(resource: Resource, now: float | None = None) -> CardData:
    """Gather what a resource's card shows. This never calls Google."""
    with delaying_forks():
        from tpukit._render.resource_card import CardData

    snapshot, tracker, context = resource.snapshot, resource.tracker, resource.context
    now = context.clock.now() if now is None else now
    standings = dict(resource.acquisition.standings) if resource.acquisition else {}
    if snapshot.ref in standings and not tracker.choosing:  # The race is over, and says no more.
        standings[snapshot.ref] = Progress(snapshot.ref, snapshot.state)
    return CardData(
        view=view_of(resource.kind),
        snapshot=snapshot,
        place=resource.backend.place,
        now=now,
        seen_at=tracker.seen_at,
        owner=resource.backend.owner_of(snapshot),
        deadline=expiry.deadline_of(context, snapshot),
        protection=resource.known_protection,
        cost=resource.cost_until(now),
        history=list(tracker.history),
        standings=list(standings.values()) if len(standings) > 1 else [],
        idleness=context.watchdogs.idleness(snapshot),
    )


class Handle(SuggestsMembers):
    """One resource. Its fields are as Google last reported them: `refresh` asks again."""

    def __init__(self, resource: Resource) -> None:
        self._resource = resource

    def __repr__(self) -> str:
        snapshot = self._snapshot
        status = ", ".join(filter(None, (snapshot.type, snapshot.state, snapshot.health)))
        return f"<{type(self).__name__} {snapshot.ref}: {status}>"

    @property
    def name(self) -> str:
        """The resource's name."""
        return self._snapshot.ref.name

    @property
    def project(self) -> str:
        """The id of the project that holds the resource."""
        return self._resource.context.project

    @property
    def zone(self) -> str:
        """The zone that holds the resource."""
        return self._snapshot.ref.zone

    @property
    def owner(self) -> str | None:
        """The account that created the resource. None if tpukit did not create it."""
        return self._resource.backend.owner_of(self._snapshot)

    @property
    def state(self) -> str:
        """The state that Google reports, or "DELETED"."""
        return self._snapshot.state

    @property
    def conditions(self) -> list[Condition]:
        """A Kubernetes-style Ready condition."""
        return [self._resource.tracker.condition]

    @property
    def expires_at(self) -> datetime | None:
        """When the resource will be deleted. None without a ttl, and until it is first ready."""
        deadline = expiry.deadline_of(self._resource.context, self._snapshot)
        return None if deadline is None else moment(deadline)

    @property
    def protection(self) -> str | None:
        """What deletes the resource if you do not.

        "google" and "worker-0" enforce the ttl even if this machine is off. "guard" needs this
        machine. None means that it stays until it is deleted, reaped or ended by an idle timeout.
        Reading this asks Google whether worker 0 can still enforce the ttl. If not, the guard
        takes over.
        """
        resource, watchdogs = self._resource, self._resource.context.watchdogs
        if resource.has_watchdog and watchdogs.age(resource.snapshot) > _WATCHDOG_REPORT_MAX_AGE:
            with contextlib.suppress(TpukitError):
                resource.context.poller.refresh(resource.snapshot.ref)
                resource.review_ttl()
        return resource.known_protection

    @property
    def manifest_status(self) -> dict[str, Any]:
        """The ``status`` that Config Connector would show for it."""
        return exporting.status(self._resource)

    def refresh(self: H) -> H:
        """Read the resource's current state from Google.

        Raises:
            TpukitError: Google refused the call, or could not be reached.
        """
        self._resource.refresh()
        return self

    def wait(self: H, timeout: Duration | None = None) -> H:
        """Wait until the resource is ready and its hosts are set up.

        An interrupt or a timeout does not cancel the resource. After a timeout, the set-up goes on.

        Args:
            timeout: How long to wait, such as "30m". By default there is no limit.

        Raises:
            WaitTimeoutError: The timeout passed first.
            TpukitError: The resource failed, was preempted or was deleted.
        """
        self._resource.wait(Timeout(self._resource.context.clock, parse_timeout(timeout)))
        return self

    def extend(self: H, duration: Duration) -> H:
        """Postpone the resource's deletion by `duration`.

        Args:
            duration: Such as "2h", or a timedelta. A bare number means seconds.

        Raises:
            InvalidSpecError: It is not a positive duration, or it passes the end of your grant.
            ConflictError: The resource has no deadline that can be moved.

        Example:
            tpu.extend("2h")
        """
        resource, seconds = self._resource, parse_lifetime(duration, "The extension")
        snapshot = resource.existing()
        expiry.extend(resource.context, snapshot, seconds, resource.backend.profile.grant_end)
        return self

    def delete(self, force: bool = False) -> None:
        """Delete the resource and confirm that it is gone.

        Args:
            force: Delete it even if another person owns it.

        Raises:
            ConflictError: Another person owns it, or Google does not let it be deleted now.
            TeardownError: The delete could not be confirmed, so the resource may still bill.
        """
        self._resource.delete(force)

    def to_manifest(self) -> str:
        """The resource as Config Connector YAML, without secrets or values that Google assigned.

        Raises:
            TpukitError: The resource is gone, or a manifest cannot describe it.
        """
        return exporting.live_manifest(self._resource)

    def watch(self) -> Card:
        """A live notebook card with the resource's state, hosts, symptoms, timeline and actions."""
        return _CARD.value.showing(self)

    def __enter__(self: H) -> H:
        self._resource.enter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._resource.exit(error)

    def _repr_html_(self) -> str:
        with delaying_forks():
            from tpukit._render.resource_card import card_html

        return str(card_html(card_data(self._resource)))

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        with delaying_forks():
            from tpukit._render.resource_card import card_text

        return {"text/plain": card_text(card_data(self._resource))}

    def _where_to_find(self, name: str) -> str | None:
        if not hasattr(self._resource.kind.spec.value, name):
            return None
        return f"{name}() belongs to the spec: use it before create() or `with`."

    @property
    def _snapshot(self) -> Snapshot:
        return self._resource.snapshot


def handle_on(resource: Resource) -> Handle:
    return resource.kind.handle.value(resource)


def resource_of(handle: Handle) -> Resource:
    """For tpukit's own code. A public member would become part of the API for good."""
    return handle._resource  # noqa: SLF001
