"""The public members that every spec has.

A spec must be quick to build, so the code that talks to Google is imported where it is first used.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar, cast

from tpukit._core import defaults, registry, with_blocks
from tpukit._core.backend import Backend
from tpukit._model import rules
from tpukit._model.descriptions import Description
from tpukit._model.durations import Duration, parse_lifetime, parse_timeout
from tpukit._model.spelling import SuggestsMembers
from tpukit.errors import InvalidSpecError, TpukitError

if TYPE_CHECKING:
    from tpukit._core.handle import Handle
    from tpukit._model.cost import Estimate
    from tpukit._model.findings import Findings

D = TypeVar("D", bound=Description)
H = TypeVar("H", bound="Handle")
# Verbs say `self: S` and `-> S`. Jedi, which completes in IPython, would take `Self` for the class
# that defines the verb, and offer nothing of the subclass after it.
S = TypeVar("S", bound="Spec[Any, Any]")


class Spec(SuggestsMembers, Generic[D, H]):
    """An immutable description of a resource. Each setting returns a new spec, with no I/O."""

    __slots__ = ("_bound", "_description")
    _description: D
    _bound: Backend | None

    def __init__(self, description: D, backend: Backend | None = None) -> None:
        """Without a backend, the spec uses the one that is the default when it is used."""
        object.__setattr__(self, "_description", description)
        object.__setattr__(self, "_bound", backend)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A spec is frozen: write spec = spec.{name}(...).")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._description == other._description

    def __hash__(self) -> int:
        return hash(self._description)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._bound is None:
            return type(self), (self._description, None)
        return _in_new_session, (type(self), self._description, _without_login(self._bound))

    def __copy__(self) -> Self:
        return self._with()

    def __deepcopy__(self, memo: object) -> Self:
        return self._with()

    def __repr__(self) -> str:
        from tpukit._render import spec_card

        settings = (f"{key}={value!r}" for key, value in spec_card.set_fields(self._description))
        return f"<{type(self).__name__} {', '.join([self._description.title, *settings])}>"

    def name(self: S, name: str) -> S:
        """Name the resource. By default each resource gets a unique name.

        Args:
            name: Up to 63 lowercase letters, digits and hyphens.

        Raises:
            InvalidSpecError: Google does not allow that name.
        """
        return self._with(name=rules.name(name))

    def zones(self: S, *zones: str | Iterable[str]) -> S:
        """The zones to try, best first. A pattern such as ``"us-*"`` stands for its matches.

        Args:
            *zones: Zones or patterns, one by one or in a list.

        Raises:
            InvalidSpecError: There is none, or one does not look like a zone.

        Example:
            spec = tpukit.tpu("v6e-16").zones("us-east5-*", "europe-west4-a")
        """
        checked = [rules.zone(zone, patterns=True) for zone in rules.flattened(zones)]
        if not checked:
            raise InvalidSpecError("zones() needs a zone, such as 'us-east5-a'.")
        rules.warn_if_misspelt(checked)
        return self._with(zones=tuple(dict.fromkeys(checked)))

    def ttl(self: S, duration: Duration) -> S:
        """Delete the resource this long after it is first ready. Its jobs and files are lost.

        Args:
            duration: Such as "8h" or "1h30m", or a timedelta. A bare number means seconds.

        Raises:
            InvalidSpecError: It is not a positive duration.

        Example:
            spec = tpukit.tpu("v6e-4").ttl("8h")
        """
        return self._with(ttl=parse_lifetime(duration, "ttl"))

    def keep_on_error(self: S, duration: Duration) -> S:
        """If an exception ends the `with` block, keep the resource this long for debugging.

        Args:
            duration: Such as "30m", or a timedelta. A bare number means seconds.

        Raises:
            InvalidSpecError: It is not a positive duration.
        """
        return self._with(keep_on_error=parse_lifetime(duration, "keep_on_error"))

    def create(self, wait: bool = True, timeout: Duration | None = None) -> H:
        """Create the resource, or attach to your own resource of that name.

        It stays until `delete()` or its ttl. After an interrupt, a timeout or a failure, this
        withdraws the requests that it sent.

        Args:
            wait: Wait until the resource is ready. If False, return its handle at once.
            timeout: How long to wait, such as "30m", the hosts' set-up included. By default there
                is no limit.

        Raises:
            InvalidSpecError: The settings do not go together, or your profile refuses them.
            ConflictError: The name belongs to someone else, or to a resource with other settings.
            CapacityError: No zone has the hardware free.
            QuotaError: The project has too little quota.
            WaitTimeoutError: The timeout passed first.

        Example:
            tpu = tpukit.tpu("v6e-4").name("dev").ttl("2h").create(timeout="30m")
            tpu.delete()
        """
        return self._create(wait=rules.flag(wait, "wait"), timeout=parse_timeout(timeout))

    def requests(self) -> list[dict[str, Any]]:
        """The create requests for the first zone, as method, url and body. Sends nothing.

        Raises:
            InvalidSpecError: The settings do not go together, or your profile refuses them.
        """
        from tpukit._core.planning import first_requests

        return first_requests(self._backend, self._description)

    def estimate(self) -> Estimate:
        """The estimated price per hour and for the whole ttl, from a dated price table.

        Raises:
            InvalidSpecError: No zone is known for the spec.
        """
        from tpukit._core.planning import estimate

        return estimate(self._backend, self._description)

    def check(self) -> Findings:
        """Find what would make `create` fail, with a fix for each problem. Creates nothing."""
        from tpukit._core.checking import check_spec

        return check_spec(self._backend, self._description)

    def to_manifest(self) -> str:
        """Config Connector YAML that loads back to an equal spec, without secrets.

        Raises:
            InvalidSpecError: The settings do not go together, or no zone is known for the spec.
        """
        from tpukit._core.exporting import spec_manifest

        return spec_manifest(self._description, self._backend, is_bound=self._bound is not None)

    def __enter__(self) -> H:
        return cast(H, with_blocks.enter(self, lambda: self._create(scoped=True)))

    __exit__ = with_blocks.Exit()

    def _repr_html_(self) -> str:
        from tpukit._render import spec_card

        return str(spec_card.spec_html(self._description, *self._price_and_problem()))

    # IPython would ignore _repr_pretty_, since a subclass can have its own __repr__.
    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        from tpukit._render import spec_card

        return {"text/plain": spec_card.spec_text(self._description, *self._price_and_problem())}

    def _where_to_find(self, name: str) -> str | None:
        # A handle has `zone`, but on a spec that is more likely a slip for `zones`.
        if hasattr(type(self), f"{name}s"):
            return None
        if not hasattr(registry.kind(self._description.kind).handle.value, name):
            return None
        return (
            "A spec only describes a resource. Call create() first, or use `with spec as handle:`, "
            f"and then use {name} on the handle that you get."
        )

    def _price_and_problem(self) -> tuple[Estimate | None, str | None]:
        """The price, and why the spec would be refused. An incomplete spec must display too."""
        from tpukit._core.planning import choose

        estimate = None
        try:
            if self._description.chips:
                estimate = self.estimate()
            choose(self._backend, self._description, ask_google=False)
        except TpukitError as error:
            return estimate, str(error)
        return estimate, None

    @property
    def _backend(self) -> Backend:
        return (self._bound or defaults.current()).in_project(self._description.origin.project)

    def _create(self, **options: Any) -> H:
        from tpukit._core.creation import create

        return cast(H, create(self._backend, self._description, **options))

    def _with(self, **changes: Any) -> Self:
        return type(self)(replace(self._description, **changes), self._bound)


def _without_login(backend: Backend) -> dict[str, Any]:
    """The arguments of a session like this one, but for its credentials."""
    if backend.known_project is None and backend.target.credentials is not None:
        raise InvalidSpecError(
            "This spec cannot be pickled: only its session's credentials know its project, and "
            "credentials are never pickled.",
            hint="Name the project, as in Session(project=...).",
        )
    return {
        "project": backend.known_project,
        "endpoint": backend.target.endpoint,
        **backend.settings,
    }


def _in_new_session(cls: type[S], description: Description, arguments: dict[str, Any]) -> S:
    """Stored pickles name this function."""
    return cls(description, Backend(**arguments))


# For tpukit's own code. A public member would become part of the API for good.


def description_of(spec: Spec[D, Any]) -> D:
    return spec._description  # noqa: SLF001


def backend_of(spec: Spec[Any, Any]) -> Backend:
    return spec._backend  # noqa: SLF001


def with_default_backend(spec: Spec[D, H], backend: Backend | None) -> Spec[D, H]:
    """The spec bound to that backend, unless the spec already has a backend."""
    return type(spec)(description_of(spec), spec._bound or backend)  # noqa: SLF001
