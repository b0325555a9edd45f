"""The state behind a TPU's or instance's handle: hosts, their set-up, stopping and starting."""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tpukit._catalog.accelerators import Accelerator
from tpukit._core.resource import Resource
from tpukit._hosts.lazy_hosts import LazyHosts
from tpukit._hosts.setup.remembered import LocalCopy
from tpukit._kinds._shared.handle_outputs import HandleOutputs
from tpukit._lifecycle import ttls
from tpukit._lifecycle.absence import HOLD_SECONDS
from tpukit._lifecycle.attempt import not_ready_error
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.timeout import Timeout
from tpukit._lifecycle.tracker import Tracker
from tpukit._model import events, labels, rules
from tpukit._model.durations import moment
from tpukit._model.hosts import Host, Login
from tpukit._model.lives import JobNote
from tpukit._model.notices import warn
from tpukit._model.snapshots import DEAD, Phase, Snapshot
from tpukit._model.software import Software
from tpukit._model.tiers import PREEMPTIBLE, SPOT
from tpukit.errors import CloudError, ConflictError, PreemptedError, TpukitError

_WITHOUT_HOSTS = (*DEAD, Phase.STOPPED, Phase.DELETING, Phase.GONE)
_KEEP_ON_ERROR = (
    "With keep_on_error('1h') in the spec, a failed set-up does not delete it: you can look at "
    "the hosts, and fix the problem without waiting for capacity again."
)
_NOT_KEPT_IN_A_RUN = (
    "A launched run deletes its TPU, with the set-up's log. To look at the hosts, create the spec "
    "yourself, with keep_on_error('1h')."
)


class MachineResource(Resource, ABC):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._bind_hosts()

    def stop(self) -> None:
        if self.existing().phase is not Phase.STOPPED:
            self._outputs.before_stop()
            self.switch("stop")
        self.refresh()
        # The stop is complete, even if a lagging read does not show that yet.
        self.context.pauses.note(replace(self.snapshot, phase=Phase.STOPPED))
        self.warn_if_unprotected()
        for notice in self.context.outputs.take_notices():
            warn(notice)

    def start(self) -> None:
        clock, sent_at = self.context.clock, None
        while True:
            if sent_at is None and (snapshot := self.existing()).phase is not Phase.READY:
                self._send_start(snapshot)
                sent_at = clock.monotonic()
            try:
                self.wait()
                self.review_ttl()
                self._outputs.follow()
                return
            except ConflictError:
                # A stale read can show the state from before the stop, or from before the start.
                is_late = sent_at is not None and clock.monotonic() - sent_at >= HOLD_SECONDS
                if is_late or self.snapshot.phase is not Phase.STOPPED:
                    raise
            clock.sleep(1)

    def _send_start(self, snapshot: Snapshot) -> None:
        expired = snapshot.expires and snapshot.expires <= self.context.clock.now()
        if expired and snapshot.phase is Phase.STOPPED:
            raise ConflictError(
                f"The ttl of {snapshot.ref} has run out, so it would delete itself at once.",
                hint="Call extend() first.",
            )
        if self.has_watchdog and self.backend.owns(snapshot):
            ttls.watch_before_start(self.context, snapshot)
        self.context.pauses.note(snapshot, at_once=True)
        self.switch("start")
        self.context.pauses.note(replace(snapshot, phase=Phase.BUSY))

    @abstractmethod
    def switch(self, verb: str) -> None:
        """Send "stop" or "start", and wait for its operation."""

    def platform(self) -> tuple[Accelerator | None, str | None, str | None]:
        """The accelerator, topology and runtime of the hosts."""
        return None, None, None

    def label_changes(self, given: Mapping[str, str | None] | None) -> dict[str, str | None]:
        """Check the labels given to `update`, alone and together with the present ones."""
        changes = rules.entries(given, {}, "labels")
        kept = dict(rules.labels({key: "" if v is None else v for key, v in changes.items()}))
        rules.labels(labels.without_tpukit_labels({**self.existing().labels, **kept}))
        return {key: None if value is None else kept[key] for key, value in changes.items()}

    def _software_for_hosts(self) -> Software:
        """The spec's software. Without a spec, the software of the owner's last spec."""
        if self.has_spec:
            return self.granted.host_software.in_zone(self.snapshot.ref.zone)
        # While requests in several zones race, there are no labels yet, but the caller owns it.
        if self.snapshot.raw and not self.is_own:
            return self.granted.software
        copy, software = self._local_copy(), self.granted.software
        ssh = replace(software.ssh, was_iap=copy.used_iap())
        return replace(software, env=copy.variables(), ssh=ssh, inherits=True)

    def _remember_route(self) -> None:
        if self.has_spec and (iap := self.granted.software.ssh.iap) is not None:
            self._local_copy().save_iap(iap)

    def _local_copy(self) -> LocalCopy:
        identity = self.snapshot.labels.get(labels.RACE) or self.snapshot.uid
        return LocalCopy(
            self.backend.home, self.context.project, self.snapshot.ref.name, str(identity)
        )

    def begin(self, **options: Any) -> None:
        super().begin(**options)
        self._remember_route()
        self._remember_variables()

    def _remember_variables(self) -> None:
        software = self.granted.software
        # Which of several buckets it gets is open until a zone has granted it.
        if len(software.buckets) == 1 or self.snapshot.phase is Phase.READY:
            software = software.in_zone(self.snapshot.ref.zone)
        if software.env:
            self._local_copy().save(software)

    def wait(self, timeout: Timeout | None = None) -> None:
        if self.acquisition is None:
            return super().wait(timeout)
        self.acquisition.on_ready = self._connect_early
        try:
            super().wait(timeout)
        finally:
            self.acquisition.on_ready = None

    def _connect_early(self) -> None:
        """Log in while the ttl's label is written. `prepare` meets and reports any failure."""
        if self.snapshot.ttl and self.granted.software.needs_hosts:
            with contextlib.suppress(TpukitError):
                self._bind_granted_hosts()
                self.hosts.connect_soon()

    def _bind_granted_hosts(self) -> None:
        if self._bound_to != self._binding():
            self.hosts.close()
            self._bind_hosts()

    def prepare(self) -> None:
        self._remember_route()  # An alternative may have its own.
        self._remember_variables()
        self._bind_granted_hosts()
        if not self.granted.software.needs_hosts:
            return
        try:
            self.hosts.open().prepare()
            self._outputs.set_up(self.hosts)
        except TpukitError as error:
            is_lost = isinstance(error, PreemptedError)
            if self.created and not self.granted.keep_on_error and not is_lost:
                is_launched = labels.RUN in self.snapshot.labels
                advice = _NOT_KEPT_IN_A_RUN if is_launched else _KEEP_ON_ERROR
                error.hint = " ".join(filter(None, [error.hint, advice]))
            raise

    def on_attach(self) -> None:
        super().on_attach()
        self._outputs.follow()

    def finish_work(self) -> None:
        self.hosts.await_jobs()

    def before_delete(self) -> None:
        self._local_copy().remove()
        self.hosts.close()

    def resume(self) -> None:
        self.start()

    def _bind_hosts(self) -> None:
        """Runs again when the resource is ready, since Google may have granted an alternative."""
        source, name = TrackedHosts(self.context, self.tracker), self.snapshot.ref.name
        software = self._software_for_hosts()
        self.hosts = LazyHosts(source, name, self.backend.home, software, self.platform())
        self.hosts.on_job_seen = source.note_job
        self._outputs = HandleOutputs(self.context, self.tracker, software)
        self.hosts.on_use, self.hosts.stored_logs = self._outputs.follow, self._outputs.stored_logs
        notices = self.hosts.host_state.notices
        notices.are_possible = self._is_preemptible and (not self.snapshot.raw or self.is_own)
        notices.on_notice = partial(_in_background, source.note_notice)
        notices.on_saved = self._outputs.before_preemption
        self._bound_to = self._binding()

    @property
    def _is_preemptible(self) -> bool:
        tier = self.snapshot.tier if self.snapshot.raw else self.granted.tier
        return tier in (SPOT, PREEMPTIBLE)

    def watch_for_notice(self) -> None:
        """Hosts that are not ready yet begin to watch with their first work."""
        if self.hosts.host_state.notices.are_possible and self.snapshot.phase is Phase.READY:
            self.hosts.open().watch_for_notice()

    def _binding(self) -> object:
        software = self.granted.software.in_zone(self.snapshot.ref.zone)
        return self.platform(), software, self._is_preemptible


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    """For the hosts' event loop, which a user's callback must not hold up."""
    threading.Thread(target=function, args=arguments, name="tpukit-notice", daemon=True).start()


class TrackedHosts:
    """A tracked resource, as the SSH layer sees it."""

    def __init__(self, context: Context, tracker: Tracker) -> None:
        self._context = context
        self._tracker = tracker

    def hosts(self) -> Sequence[Host]:
        snapshot = self._tracker.snapshot
        if snapshot.phase is not Phase.READY and snapshot.phase is not Phase.GONE:
            snapshot = self._fresh()
        return _usable(snapshot).hosts

    def authorize(self, public_key: str) -> Sequence[Login]:
        snapshot = _usable(self._fresh())
        return self._context.drivers(snapshot.ref.driver).logins(snapshot, public_key)

    def loss(self) -> TpukitError | None:
        ref = self._tracker.snapshot.ref
        self._context.poller.changed(ref)
        if isinstance(self._context.poller.read([ref])[ref], CloudError):
            return None
        if self._tracker.missing:
            with contextlib.suppress(CloudError):
                self._fresh()
        return loss_in(self._tracker.snapshot)

    def note_job(self, note: JobNote) -> None:
        snapshot = self._tracker.snapshot
        self._context.history.job(snapshot.ref, snapshot.uid, note)

    def note_notice(self, worker: int, is_preemption: bool) -> None:
        name, now = self._tracker.snapshot.ref.name, moment(self._context.clock.now())
        self._tracker.announce(events.notice(name, now, worker, is_preemption))

    def _fresh(self) -> Snapshot:
        self._context.poller.refresh(self._tracker.snapshot.ref)
        return self._tracker.snapshot


def loss_in(snapshot: Snapshot) -> TpukitError | None:
    """The error for work that ran on the hosts, if the snapshot shows that the hosts are gone."""
    if snapshot.phase in _WITHOUT_HOSTS:
        return not_ready_error(snapshot)
    if snapshot.under_maintenance:
        return PreemptedError(
            f"Google is restarting the hosts of {snapshot.ref} for maintenance or repair.",
            hint="Resume from a checkpoint once it is healthy, or let tpukit.supervise() do so.",
        )
    return None


def _usable(snapshot: Snapshot) -> Snapshot:
    if snapshot.phase in _WITHOUT_HOSTS:
        raise not_ready_error(snapshot)
    if not snapshot.hosts or snapshot.phase in (Phase.WAITING, Phase.PROVISIONING):
        raise ConflictError(
            f"{snapshot.ref} is {snapshot.state}, so it has no hosts yet.", hint="Call wait()."
        )
    return snapshot
