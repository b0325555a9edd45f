"""What `create` does when a resource already has the spec's name: attach, delete or refuse."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Sequence

from tpukit._core import attaching, name_lookups, registry
from tpukit._core.backend import Backend
from tpukit._core.fleet import gather
from tpukit._core.name_lookups import Look
from tpukit._core.planning import Choices
from tpukit._core.resource import resource_on
from tpukit._lifecycle.acquisition import Found
from tpukit._lifecycle.claims import NameClaim, is_being_assembled
from tpukit._lifecycle.ledger import DISMISSED, LEAVING, Mode, Row
from tpukit._lifecycle.teardown import finishing_command, tear_down
from tpukit._model.descriptions import Description
from tpukit._model.durations import format_moment, moment
from tpukit._model.orders import Order, Waves
from tpukit._model.snapshots import DEAD, Phase, Snapshot
from tpukit._overlap import deadline, seconds_left
from tpukit._render.progress import say
from tpukit.errors import CloudError, ConflictError, TpukitError

# Without zones to ask by name, only a listing can show a resource that another machine made.
_LISTING_SECONDS = 10


def zone_of_own(backend: Backend, description: Description, choices: Choices) -> str | None:
    """The zone of the caller's resource of that name, if the plan leaves that zone out.

    Editing a cell's zones must not quietly create a second resource, so this raises if the spec
    names other zones. In a manifest, the same name in another zone is another resource.
    """
    name, context = description.name, backend.context
    if not name or description.nested or description.origin.place:
        return None
    drivers = registry.drivers(description.kind)
    planned = {zone for _, zones in choices for zone in zones}
    rows = [row for row in context.ledger.rows() if not context.is_leaving(row)]
    known = {row.zone for row in rows if row.name == name and row.driver in drivers}
    if not description.zones:
        for driver in drivers:
            context.drivers(driver)  # Loading it is no part of the listing's time.
        seconds = min(_LISTING_SECONDS, seconds_left() / 2)
        with contextlib.suppress(CloudError), deadline(context.clock, seconds):
            listed, _ = gather(context.poller.survey(drivers))
            known |= {each.ref.zone for each in listed if each.ref.name == name}
    for zone in sorted(known - planned):
        found = name_lookups.look(backend, drivers, zone, name)
        if not found or not backend.owns(found) or found.phase in (*DEAD, Phase.DELETING):
            continue
        if context.is_leaving(context.row_for(found)):
            continue
        if description.zones:
            raise _settings_conflict(backend, found, ["its zone"])
        return zone
    return None


def find_existing(
    backend: Backend, waves: Waves, scoped: bool, seen_in: Collection[str]
) -> tuple[Found, list[Look]]:
    """Delete the caller's dead resources of that name, and return the live ones.

    If there is none, also returns the looks that slow zones have yet to answer.
    """
    orders = [order for wave in waves for order in wave]
    context = backend.context
    live, dead, leaving = list[Snapshot](), list[Snapshot](), list[Snapshot]()
    drivers = registry.drivers(orders[0].description.kind)
    zones = list(dict.fromkeys(order.ref.zone for order in orders))
    holders, late = name_lookups.with_name(backend, drivers, zones, orders[0].ref.name, seen_in)
    for snapshot in holders:
        row, mine = context.row_for(snapshot), backend.owns(snapshot)
        expired = (snapshot.expires or math.inf) <= context.clock.now()
        if snapshot.phase is Phase.DELETING or (mine and (expired or context.is_leaving(row))):
            leaving.append(snapshot)
        elif scoped or not mine:
            raise _name_conflict(backend, snapshot)
        elif is_being_assembled(context, snapshot):
            continue  # The name claim waits until its other parts exist.
        elif row.delete_after and snapshot.phase not in DEAD:
            raise ConflictError(
                f"{snapshot.ref} is kept only for a post-mortem, until "
                f"{format_moment(moment(row.delete_after))}.",
                hint="attach() to look at it or extend() it; or remove it first: "
                + finishing_command(context, row),
            )
        else:
            is_dead = snapshot.phase in DEAD and not _create_still_runs(backend, row)
            (dead if is_dead else live).append(snapshot)
            if row.mode is Mode.SCOPED and snapshot.phase not in DEAD:
                say(f"{snapshot.ref} belongs to a `with` block, and is deleted when it ends.")
    attaching.require_one_race(backend, live)
    found = [(_matching_order(backend, orders, snapshot), snapshot) for snapshot in live]
    for snapshot in dead:  # Another create may be watching it, and must not give up.
        context.update_row(context.row_for(snapshot), race=DISMISSED)
    if blocking := dead + ([] if live else leaving):
        with backend.progress() as report:
            notices = tear_down(context, [context.row_for(each) for each in blocking], report)
        if notices and not live:
            hint = "Use another name, or wait until it is gone."
            raise ConflictError(" ".join(notices), hint=hint)
    for order, snapshot in found:
        if snapshot.phase is Phase.STOPPED:
            resource_on(backend, snapshot, order.description).resume()
    return found, [] if found else late


def claim_for(backend: Backend, waves: Waves, scoped: bool, late: list[Look]) -> NameClaim:
    """Handles resources of that name that appear after `find_existing`, or that it missed."""
    context, orders = backend.context, [order for wave in waves for order in wave]
    description, zones = orders[0].description, {order.ref.zone for order in orders}

    def match(snapshot: Snapshot) -> Order | None:
        mine, row = backend.owns(snapshot), context.row_for(snapshot)
        expired = (snapshot.expires or math.inf) <= context.clock.now()
        leaving = expired or row.mode in LEAVING or context.is_leaving(row)
        if leaving if mine else snapshot.ref.zone not in zones:
            return None
        if scoped or not mine:
            raise _name_conflict(backend, snapshot)
        return _matching_order(backend, orders, snapshot)

    def may_clear(snapshot: Snapshot) -> bool:
        is_own = backend.owns(snapshot) and not scoped
        return is_own and not _create_still_runs(backend, context.row_for(snapshot))

    drivers = registry.drivers(description.kind)
    anywhere = not (scoped or description.nested or description.origin.place)
    name = orders[0].ref.name
    return NameClaim(context, name, drivers, None if anywhere else zones, match, may_clear, late)


def _create_still_runs(backend: Backend, row: Row) -> bool:
    """Whether the create operation still runs. A delete now would hide why it failed."""
    with contextlib.suppress(TpukitError):
        driver = backend.context.drivers(row.driver)
        return bool(row.operation) and not driver.outcome(row.ref, row.operation, "create").done
    return False


def _name_conflict(backend: Backend, snapshot: Snapshot) -> ConflictError:
    if not backend.owns(snapshot):
        owner = backend.owner_of(snapshot)
        whose = f"belongs to {owner}" if owner else "was not created by tpukit"
        return ConflictError(
            f"{snapshot.ref} exists and {whose}.",
            hint=f"Use another name, or tpukit.attach({snapshot.ref.name!r}) to work with it.",
        )
    command = finishing_command(backend.context, backend.context.row_for(snapshot))
    return ConflictError(
        f"{snapshot.ref} exists ({snapshot.state}), and `with` would delete it at the end.",
        hint=f"Use another name, attach with create(), or remove it: {command}",
    )


def _matching_order(backend: Backend, orders: Sequence[Order], snapshot: Snapshot) -> Order:
    driver, mismatches = backend.context.drivers(snapshot.ref.driver), []
    for order in orders:
        if order.ref.zone == snapshot.ref.zone:
            differences = driver.differences(order.description, snapshot)
            if order.description.ttl and not snapshot.ttl:
                differences.append("ttl was not set when it was created")
            if order.description.idle_timeout and not snapshot.idle_timeout:
                differences.append("idle_timeout was not set when it was created")
            if not differences:
                return order
            mismatches.append(differences)
    raise _settings_conflict(backend, snapshot, mismatches[0] if mismatches else ["its zone"])


def _settings_conflict(
    backend: Backend, snapshot: Snapshot, differences: Sequence[str]
) -> ConflictError:
    command = finishing_command(backend.context, backend.context.row_for(snapshot))
    return ConflictError(
        f"{snapshot.ref} already exists with settings that cannot be updated: "
        f"{'; '.join(differences)}.",
        hint=f"Use another name, or remove it first: {command}",
    )
