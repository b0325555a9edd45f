"""From a description to orders: its name, its zones and the profile's limits."""

from __future__ import annotations

import contextlib
import fnmatch
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tpukit._catalog.zones import is_pattern
from tpukit._core import buckets, disks, registry
from tpukit._core.backend import Backend, project_settings
from tpukit._hosts.ssh.keys import public_key
from tpukit._model import cost, labels, rules, spelling
from tpukit._model.descriptions import Description
from tpukit._model.durations import parse_lifetime
from tpukit._model.orders import Order, Waves, unique_id
from tpukit._model.profile import Profile
from tpukit._model.quotas import QUOTA_TIERS, Limit, stated_limits
from tpukit.errors import CloudError, InvalidSpecError

Choices = Sequence[tuple[Description, Sequence[str]]]


def choose(backend: Backend, description: Description, *, ask_google: bool) -> Choices:
    """Each alternative with its zones. Raises if any is invalid or outside the profile."""
    profile = backend.profile
    if ask_google:
        _warn_of_slips_in_profile(backend, description)
    completed = replace(description, ttl=description.ttl or profile.ttl)
    if description.can_idle:
        completed = replace(completed, idle_timeout=completed.idle_timeout or profile.idle_timeout)
    if completed.nested and ask_google:
        completed.validate()
        completed = backend.context.drivers(completed.driver).locate(completed)
    for choice in completed.choices():
        choice.validate()
        _raise_if_refused(choice, profile.why_refused(choice, backend.clock.now()))
        for zone in choice.zones or (choice.known_zones if choice.nested else ()):
            if not is_pattern(zone):
                _raise_if_refused(choice, profile.why_refused_in(choice, zone))
    choices = list(completed.choices())
    if ask_google:
        choices = buckets.located(backend, choices)
    return [(each, _zones(backend, profile, each, ask_google)) for each in choices]


def _warn_of_slips_in_profile(backend: Backend, description: Description) -> None:
    """The warnings of a spec's verbs. They come here since the profile is read again and again."""
    rules.warn_if_misspelt(backend.profile.zones)
    ttl = backend.settings.get("ttl") or project_settings().get("ttl")
    if ttl and not description.ttl:
        parse_lifetime(ttl, "The profile's ttl")
    idle = backend.settings.get("idle_timeout") or project_settings().get("idle_timeout")
    if idle and description.can_idle and not description.idle_timeout:
        parse_lifetime(idle, "The profile's idle_timeout")


def name_for(description: Description) -> str:
    return description.name or f"{description.name_stem}{unique_id()[:10]}"


def plan(
    backend: Backend,
    choices: Choices,
    marks: Mapping[str, str],
    valid_until: float | None = None,
    *,
    name: str | None = None,
    expires: float | None = None,
) -> Waves:
    """The orders to send. `expires` is an existing deadline, which no choice may outlast."""
    name = name or name_for(choices[0][0])
    if any(choice.races and len(zones) > 1 for choice, zones in choices):
        marks = {labels.RACE: unique_id(), **marks}
    key = public_key(backend.home)
    valid_until = min(filter(None, (valid_until, expires)), default=None)
    waves: list[list[Order]] = []
    for choice, zones in choices:
        own = dict(marks)
        if expires and backend.clock.now() + (choice.ttl or math.inf) >= expires - 1:
            own[labels.EXPIRES] = str(math.ceil(expires))
        orders = [
            Order(choice.ref(zone, name), choice, own, key, valid_until, deadline=expires)
            for zone in zones
        ]
        waves += [orders] if choice.races else [[order] for order in orders]
    return waves


def first_requests(backend: Backend, description: Description) -> list[dict[str, Any]]:
    connection = backend.connection
    owner = labels.owner_label(connection.known_account or "you")
    choices = choose(backend, description, ask_google=False)
    order = plan(backend, choices, {labels.OWNER: owner})[0][0]
    # Not the context's driver: building the context would need a login.
    driver = registry.kind(description.kind).drivers[order.ref.driver].value(connection)
    return driver.requests(order)


def estimate(backend: Backend, description: Description) -> cost.Estimate:
    # The price of a spec that the limits would refuse is still worth knowing.
    profile = replace(backend.profile, max_per_hour=None)
    estimates = []
    for choice in replace(description, ttl=description.ttl or profile.ttl).choices():
        zones = _zones(backend, profile, choice, ask_google=False)
        estimates += [cost.estimate(choice, zone, profile.prices) for zone in zones]
    return replace(estimates[0], alternatives=tuple(estimates[1:]))


def _zones(backend: Backend, profile: Profile, choice: Description, ask_google: bool) -> list[str]:
    if choice.place:
        return [choice.place]
    named = [zone for zone in choice.zones if not is_pattern(zone)]
    matches = list(dict.fromkeys(_matches(backend, profile, choice, ask_google)))
    zones = [z for z in matches if z in named or not profile.why_refused_in(choice, z)]
    if matches and not zones:
        _raise_if_refused(choice, profile.why_refused_in(choice, matches[0]))
    if not zones:
        asked, known = ", ".join(choice.zones or profile.zones), ", ".join(choice.known_zones)
        if not known:
            ending = f", and none is known to match {asked}." if asked else "."
            hint = "Name one, as in zones('us-east5-a')."
            raise InvalidSpecError(f"The {choice.title} needs a zone{ending}", hint=hint)
        ending = f" matches {asked}." if asked else "."
        guess = spelling.did_you_mean(asked, choice.known_zones)
        hint = f"{guess}Name one with zones(). Known zones: {known}."
        raise InvalidSpecError(f"No zone known to have {choice.title}{ending}", hint=hint)
    zones = disks.usable_zones(backend, choice, zones, ask_google=ask_google)
    if choice.zones or profile.zones:
        return zones
    # By default only one zone is tried, since another region has other prices, and egress fees.
    zones = sorted(zones, key=lambda zone: bool(exceeded_limit(profile, choice, zone)))
    return buckets.nearest_first(choice, zones)[:1]


def exceeded_limit(profile: Profile, choice: Description, zone: str) -> Limit | None:
    """The profile's quota in the zone, if the choice alone needs more chips than that."""
    accelerator, slices = choice.chips or (None, 0)
    if not (accelerator and accelerator.generation and choice.tier in QUOTA_TIERS):
        return None
    limits = stated_limits(profile.quota, accelerator.generation.name, choice.tier, zone)
    return next((each for each in limits if each.chips < (accelerator.chips or 0) * slices), None)


def _matches(
    backend: Backend, profile: Profile, choice: Description, ask_google: bool
) -> Iterator[str]:
    known = choice.known_zones
    if not choice.zones:
        # A grant's zones are often undocumented, so use them if the profile allows no known zone.
        allowed = [z for each in profile.zones or ("*",) for z in fnmatch.filter(known, each)]
        yield from allowed or (zone for zone in profile.zones if not is_pattern(zone))
    for wanted in choice.zones:
        if not is_pattern(wanted):
            yield wanted
            continue
        yield from fnmatch.filter(known, wanted)
        if ask_google:
            with contextlib.suppress(CloudError):
                yield from backend.context.drivers(choice.driver).zones_with(choice, wanted)


def _raise_if_refused(choice: Description, objection: str | None) -> None:
    if objection:
        raise InvalidSpecError(
            f"Your profile refuses {choice.title}: {objection}.",
            hint="Change the spec, or that setting in tpukit.configure() or [tool.tpukit].",
        )
