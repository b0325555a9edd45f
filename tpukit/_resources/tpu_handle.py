"""The handle on a TPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

from tpukit._catalog.accelerators import Accelerator, parse_accelerator
from tpukit._catalog.runtimes import tensorflow_version_of
from tpukit._kinds.tpu_api import TpuApiKind
from tpukit._kinds.tpu_node import NodeKind
from tpukit._model import advice, cost, rules
from tpukit._model import labels as marks
from tpukit._model.events import EVENTS, Event
from tpukit._model.snapshots import Maintenance, Phase, Scheduling, Symptom, TpuSnapshot
from tpukit._model.tpu import ON_DEMAND
from tpukit._render.frames import history_frame
from tpukit._resources.handle import Handle
from tpukit._resources.host_source import TrackedHosts
from tpukit._resources.hosts import HostMethods
from tpukit.errors import ConflictError, InvalidSpecError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class NetworkEndpoint:
    """One worker's addresses."""

    ip_address: str
    port: int
    external_ip: str | None


class Tpu(Handle, HostMethods):
    """A TPU: one node, or a queued request with its slices.

    Attributes:
        attempt: Which call of the job this is under `supervise`, from 1.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.attempt = 1
        self._bind_hosts()

    @property
    def accelerator_type(self) -> str:
        return self._tpu.type

    @property
    def runtime_version(self) -> str | None:
        return self._tpu.runtime_version

    @property
    def tensorflow_version(self) -> str | None:
        """The TensorFlow version that its runtime carries, if any."""
        return tensorflow_version_of(self._tpu.runtime_version or "")

    @property
    def api_version(self) -> str | None:
        return self._tpu.api_version

    @property
    def create_time(self) -> datetime | None:
        return self._tpu.create_time

    @property
    def description(self) -> str:
        return self._tpu.description

    @property
    def labels(self) -> dict[str, str]:
        """Its labels, with tpukit's own."""
        return dict(self._tpu.labels)

    @property
    def network(self) -> str | None:
        return self._tpu.network

    @property
    def cidr_block(self) -> str | None:
        return self._tpu.cidr_block

    @property
    def use_service_networking(self) -> bool:
        """Always False: a TPU VM joins its network directly."""
        return False

    @property
    def scheduling(self) -> Scheduling:
        tier = self._tpu.tier
        return Scheduling() if tier == ON_DEMAND else Scheduling(**{tier.replace("-", "_"): True})

    @property
    def service_account(self) -> str | None:
        return self._tpu.service_account

    @property
    def health(self) -> str | None:
        """As Google reports it, which can be "HEALTHY" on dead hosts: see `probe`."""
        return self._tpu.health

    @property
    def health_description(self) -> str:
        return self._tpu.health_description

    @property
    def advice(self) -> str:
        """What to do, given its state and health."""
        return advice.for_status(self.state, self.health)

    @property
    def symptoms(self) -> list[Symptom]:
        return list(self._tpu.symptoms)

    @property
    def upcoming_maintenance(self) -> Maintenance | None:
        return self._tpu.maintenance

    @property
    def network_endpoints(self) -> list[NetworkEndpoint]:
        """One per worker, worker 0 first."""
        return [NetworkEndpoint(h.ip_address, h.port, h.external_ip) for h in self._tpu.hosts]

    @property
    def ip_address(self) -> str | None:
        """Worker 0's internal address."""
        return self._tpu.hosts[0].ip_address if self._tpu.hosts else None

    @property
    def port(self) -> int | None:
        return self._tpu.hosts[0].port if self._tpu.hosts else None

    def history(self) -> pd.DataFrame:
        """The changes that this handle has seen. `on` and `watch` keep it looking."""
        return history_frame(list(self._tracker.history))

    def on(self, event: str, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call back once for each change, from any thread. Returns a function that stops it.

        Args:
            event: "state", "health", "symptom", "maintenance" or "preempted".
        """
        if event not in EVENTS:
            raise InvalidSpecError(
                f"{event!r} is not an event.", hint=f"There are: {', '.join(EVENTS)}."
            )
        if not callable(callback):
            raise InvalidSpecError(f"on() takes a function, not {type(callback).__name__}.")
        return self._tracker.listen(event, callback)

    def cost(self) -> cost.Estimate:
        """An estimate of its price per hour, and of what it has cost so far."""
        over = self._tpu.phase is Phase.GONE
        until = self._tracker.seen_at if over else self._context.clock.now()
        return cost.cost_so_far(self._tpu, until, self._session._profile.prices)

    def update(
        self, *, labels: Mapping[str, str | None] | None = None, description: str | None = None
    ) -> Self:
        """Set labels, removing those given as None, or replace the description."""
        changes = rules.entries(labels, {}, "labels")
        text = None if description is None else rules.description(description)
        kept = dict(rules.labels({key: "" if v is None else v for key, v in changes.items()}))
        snapshot, kind = self._existing(), self._kind
        rules.labels(marks.users_own({**snapshot.labels, **kept}))
        if changes:
            kind.relabel(
                snapshot, {key: None if v is None else kept[key] for key, v in changes.items()}
            )
        if text is not None:
            assert isinstance(kind, TpuApiKind)
            kind.describe(snapshot, text)
        return self.refresh()

    def stop(self) -> Self:
        """Stop a single-host TPU, which ends the billing for its chips."""
        if self._existing().phase is not Phase.STOPPED:
            kind = self._switchable("stop")
            self._close_hosts()
            kind.switch(self._tpu, "stop")
        self.refresh()._warn_if_unprotected()
        return self

    def start(self) -> Self:
        """Start a stopped TPU, and wait until it is ready."""
        snapshot = self._existing()
        if snapshot.phase is not Phase.READY:
            kind = self._switchable("start")
            if snapshot.expires and snapshot.expires <= self._context.clock.now():
                raise ConflictError(
                    f"The ttl of {snapshot.ref} has run out, so it would delete itself at once.",
                    hint="Call extend() first.",
                )
            kind.switch(snapshot, "start")
        return self.wait()

    @property
    def _tpu(self) -> TpuSnapshot:
        assert isinstance(self._snapshot, TpuSnapshot)
        return self._snapshot

    def _switchable(self, verb: str) -> NodeKind:
        kind = self._kind
        if (obstacle := self._tpu.why_unstoppable) or not isinstance(kind, NodeKind):
            raise ConflictError(
                f"Google cannot {verb} {self._tpu.ref}: {obstacle}.",
                hint="Save your work, delete it, and create another later.",
            )
        return kind

    def _bind_hosts(self) -> None:
        """Again once it is ready, since by then an alternative may have been granted."""
        accelerator: Accelerator | None = None
        with contextlib.suppress(InvalidSpecError):
            accelerator = parse_accelerator(self._tpu.type)
        self._init_hosts(
            TrackedHosts(self._context, self._tracker),
            name=self.name,
            home=self._backend.home,
            software=self._granted.software,
            accelerator=accelerator,
            topology=self._tpu.topology,
            runtime=self._tpu.runtime_version,
        )
        self._bound_to = (self._tpu.type, self._granted.software)

    def _prepare(self) -> None:
        if self._bound_to != (self._tpu.type, self._granted.software):
            self._close_hosts()
            self._bind_hosts()
        if self._granted.software.needs_hosts:
            self._prepare_hosts()

    def _finish_work(self) -> None:
        self._await_jobs()

    def _let_go(self) -> None:
        self._close_hosts()

    def _resume(self) -> None:
        self.start()
