"""Keeping a job alive across preemptions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TypeVar, cast

from tpukit._core.backend import Backend
from tpukit._core.handle import resource_of
from tpukit._core.spec import description_of
from tpukit._kinds._shared.machine import MachineResource, loss_in
from tpukit._kinds.tpu.handle import Tpu
from tpukit._kinds.tpu.spec import TpuSpec
from tpukit._lifecycle.attempt import not_ready_error
from tpukit._lifecycle.expiry import enforcing
from tpukit._lifecycle.poller import SLOW
from tpukit._model import rules
from tpukit._model.durations import Duration, parse_timeout
from tpukit._model.snapshots import Phase, Snapshot
from tpukit._runs.freezing import frozen
from tpukit._runs.replacement import Replacements, out_of_time
from tpukit.errors import CloudError, InvalidSpecError, PreemptedError, RemoteError

T = TypeVar("T")

_MAX_COUNT = 1_000_000
_CONFIRMATION_SECONDS = 30
# Google has not said how soon after a notice its API reports the preemption.
_SECONDS_AFTER_NOTICE = 600
_KILLED_EXIT_CODES = (137, 143, 255)


class Supervisor:
    """A TPU counts as lost only when Google says so. Any other error is the job's own failure.

    A subclass can override `check`, `show_progress`, `replacements`, `may_be_loss`, `on_tpu`,
    `on_preemption` and `on_failure`.
    """

    def __init__(
        self,
        backend: Backend,
        spec: TpuSpec,
        max_preemptions: int | None,
        max_failures: int,
        timeout: Duration | None,
    ) -> None:
        if not isinstance(spec, TpuSpec):
            raise InvalidSpecError(f"supervise() takes a TPU spec, not {type(spec).__name__}.")
        self._backend = backend
        self._clock = backend.clock
        self._description = description_of(spec)
        self._preemptions_left = math.inf
        if max_preemptions is not None:
            self._preemptions_left = rules.count(max_preemptions, "max_preemptions", 0, _MAX_COUNT)
        self._failures_left = rules.count(max_failures, "max_failures", 0, _MAX_COUNT)
        self._timeout = parse_timeout(timeout)
        self._calls = 0
        self._maintenances_before = self._notices_before = 0

    def run(self, job: Callable[[Tpu], T]) -> T:
        if not callable(job):
            raise InvalidSpecError(f"supervise() takes a function, not {type(job).__name__}.")
        with frozen(self._description, self._backend.home) as self._description:
            return self._run_frozen(job)

    def _run_frozen(self, job: Callable[[Tpu], T]) -> T:
        self._tpus = self.replacements()
        self._story = self._tpus.story
        with contextlib.closing(self._tpus) as tpus, self._story.ongoing():
            while True:
                with contextlib.suppress(_TpuLost), tpus.next() as tpu:
                    machine = cast(MachineResource, resource_of(tpu))
                    tpus.adopt(machine)
                    with enforcing(machine.context, machine.tracker), self.on_tpu(machine):
                        return self._run_on(tpu, machine, job)

    def replacements(self) -> Replacements:
        return Replacements(self._backend, self._description, self._timeout)

    def check(self) -> None:
        """Called while waiting for Google. It may raise, to end the run."""

    def on_tpu(self, machine: MachineResource) -> contextlib.AbstractContextManager[None]:
        """Entered once a TPU is ready, and left before it is deleted."""
        return contextlib.nullcontext()

    def may_be_loss(self, error: Exception) -> bool:
        return _host_went_down(error)

    def _run_on(self, tpu: Tpu, machine: MachineResource, job: Callable[[Tpu], T]) -> T:
        while True:
            self._maintenances_before = machine.tracker.maintenances
            self._notices_before = machine.hosts.host_state.notices.count
            # A listener keeps the poller reading, so that even a short maintenance is seen.
            stop_listening = machine.tracker.listen(None, lambda event: None)
            try:
                tpu.wait()
                machine.hosts.rejoins = True
                self._calls += 1
                tpu.attempt = self._calls
                self.show_progress(f"Attempt {self._calls} of the job starts.")
                result = job(tpu)
                # The jobs that the function submitted count as part of it.
                machine.hosts.check_jobs()
                if self._had_notice(machine):  # The function may have caught the error.
                    raise machine.hosts.host_state.notices.error(tpu.name)
                self.show_progress("The job is done.")
                return result
            except Exception as error:
                self._recover(machine, error)
            finally:
                stop_listening()

    def show_progress(self, text: str) -> None:
        if self._backend.shows_progress:
            self._story.tell(text)

    def _had_notice(self, machine: MachineResource) -> bool:
        return machine.hosts.host_state.notices.count > self._notices_before

    def _was_maintained(self, machine: MachineResource) -> bool:
        return machine.tracker.maintenances > self._maintenances_before

    def _recover(self, machine: MachineResource, error: Exception) -> None:
        """Returns if the job should run again on this TPU, and raises if not."""
        is_doomed = self._had_notice(machine) and machine.hosts.host_state.notices.is_preemption
        snapshot = self._confirmed_snapshot(machine, error)
        self._tpus.update_deadline(machine)
        loss = loss_in(snapshot)
        if loss and not isinstance(loss, PreemptedError):
            raise loss from error  # Someone deleted or stopped the TPU on purpose.
        if self._tpus.has_expired:
            raise out_of_time() if loss else error
        if snapshot.phase is Phase.LOST or is_doomed:
            self.on_preemption(not_ready_error(snapshot) if snapshot.phase is Phase.LOST else error)
            self._story.tell(
                f"{snapshot.ref} was preempted: Google took it back, with its disks. "
                "tpukit deletes what is left, and gets another TPU."
            )
            raise _TpuLost from error
        if loss or (self._was_maintained(machine) and self.may_be_loss(error)):
            self.on_preemption(loss or error)
            self._story.tell(
                f"{snapshot.ref} is under maintenance: Google restarts its hosts. "
                "The job runs again when that is over."
            )
            self._wait_for_maintenance(machine)
        else:
            self.on_failure(error)
        # The job's old processes must end first, or two of them would write the same checkpoint.
        try:
            machine.hosts.end_work()
        except PreemptedError as interruption:
            self._recover(machine, interruption)

    def _confirmed_snapshot(self, machine: MachineResource, error: Exception) -> Snapshot:
        """A fresh snapshot. This waits for as long as Google's API is down."""
        # Hosts can go down a little before Google reports why.
        unexplained = self.may_be_loss(error) and not self._was_maintained(machine)
        seconds = _CONFIRMATION_SECONDS if unexplained else 0
        if self._had_notice(machine):
            # Deleting the TPU now would cut short the hosts that are still saving.
            self._story.tell(f"{machine.snapshot.ref} is going down. Waiting for Google's word.")
            self._notices_before = machine.hosts.host_state.notices.count
            seconds = _SECONDS_AFTER_NOTICE
        until = self._clock.monotonic() + seconds
        while True:
            try:
                snapshot = machine.refresh().snapshot
                if loss_in(snapshot) or self._clock.monotonic() >= until:
                    return snapshot
            except CloudError:
                pass
            self.check()
            self._clock.sleep(SLOW)

    def _wait_for_maintenance(self, machine: MachineResource) -> None:
        while self._confirmed_snapshot(machine, Exception()).under_maintenance:
            self.check()
            self._clock.sleep(SLOW)
            self._tpus.update_deadline(machine)
            if self._tpus.has_expired:
                raise out_of_time()
        machine.hosts.close()
        machine.prepared = False  # Maintenance can erase the boot disks.

    def on_failure(self, error: Exception) -> None:
        """The job has failed on a healthy TPU. Returns if the job should run again."""
        if not self._failures_left:
            raise error
        self._failures_left -= 1
        self._story.tell(f"The job failed with {type(error).__name__}, and runs again.")

    def on_preemption(self, error: Exception) -> None:
        """Google has taken the hosts, for good or for maintenance. Returns to go on."""
        if self._preemptions_left == 0:
            if isinstance(error, PreemptedError):
                error.hint = "Start the run again from its checkpoint, or allow more preemptions."
            error.add_note("tpukit: max_preemptions is used up.")
            raise error
        self._preemptions_left -= 1


def _host_went_down(error: BaseException | None) -> bool:
    """Whether a host went away, which is not the same as a command failing on it."""
    if isinstance(error, RemoteError):
        return error.exit_code is None or error.exit_code in _KILLED_EXIT_CODES
    if isinstance(error, PreemptedError):
        return True
    return error is not None and _host_went_down(error.__cause__)


class _TpuLost(Exception):
    """Raised to leave a lost TPU's `with` block, which deletes what is left of the TPU."""
