"""The guard: a detached process that cleans up after its owner, the process that started it."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from tpukit._catalog.generations import generations
from tpukit._cloud.preloading import preload
from tpukit._core import registry
from tpukit._core.wiring import context_in_guard
from tpukit._lifecycle import handover, scratch
from tpukit._lifecycle.acquisition import Acquisition
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.guard import DONE, READY
from tpukit._lifecycle.handover import GuardConfig
from tpukit._lifecycle.ledger import Mode, Row
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.resuming import resume_race
from tpukit._lifecycle.sweeper import Sweeper, log
from tpukit._lifecycle.teardown import hand_over
from tpukit._lifecycle.ttls import TtlKeeper
from tpukit._model.events import Progress
from tpukit._model.snapshots import Ref
from tpukit.errors import LedgerError, NotFoundError, TpukitError

_CHECK_SECONDS = 0.2
_LEDGER_SECONDS = 2.0
_SHUTDOWN_SECONDS = 25


class GuardProcess:
    def __init__(
        self, config: GuardConfig, context: Context, send_to_owner: Callable[[bytes], None]
    ) -> None:
        self._config = config
        self._send_to_owner = send_to_owner
        self._context = context
        self._owner = str(config.owner)
        self._owner_sweeper = Sweeper(context, self._owner, self._register_again_if_needed)
        self._own_sweeper = Sweeper(context, str(Process.current()), self._register_again_if_needed)
        self._ttl_keeper = TtlKeeper(context, self._owner, self._warn_owner)
        self._warned: set[Ref] = set()
        self._exit_at = math.inf
        self._registered = False
        self._race: Acquisition | None = None
        self._last_progress: dict[object, Progress] = {}

    def begin(self) -> None:
        """Register in the ledger. If that fails, the guard can still work on the rows it read."""
        has_rows = any([self._owner_sweeper.read(), self._ttl_keeper.read()])
        try:
            self._register()
        except LedgerError as error:
            if not has_rows:
                raise
            log.info("%s", error.message)
        log.info("On duty for process %d in %s.", self._config.owner.pid, self._context.project)

    def _register(self) -> None:
        self._context.ledger.register_guard(self._config.token, self._owner, str(Process.current()))
        self._registered = True

    def _register_again_if_needed(self) -> bool:
        if not self._registered or self._config.token in self._context.ledger.guards():
            return False
        for each in (self._owner_sweeper, self._own_sweeper, self._ttl_keeper):
            each.restore()
        self._register()
        log.info("The ledger was replaced, so its rows are written again.")
        return True

    def _warn_owner(self, ref: Ref, notice: str) -> None:
        if ref not in self._warned:
            self._warned.add(ref)
            self._send_to_owner(json.dumps([ref, notice]).encode() + b"\n")

    def begin_shutdown(self, *_: object) -> None:
        """On SIGTERM, stay briefly: a shutdown or a cancelled Slurm job ends the owner too."""
        self._exit_at = min(self._exit_at, time.monotonic() + _SHUTDOWN_SECONDS)
        self._context.outputs.hurry(_SHUTDOWN_SECONDS / 3)

    def serve(self) -> bool:
        """The main loop. Returns True when no work is left, and False if a shutdown ends it."""
        orphaned = False
        while time.monotonic() < self._exit_at:
            if not self._registered:
                with contextlib.suppress(LedgerError):
                    self._register()
            modified_at = self._context.ledger.modified_at()
            if not orphaned and (orphaned := self._config.owner.has_ended()):
                log.info("Process %d has ended.", self._config.owner.pid)
                scratch.remove_orphans(Path(self._config.home))
                if self._exit_at < math.inf:  # Nothing will replace this guard now.
                    self._exit_at = time.monotonic() + _SHUTDOWN_SECONDS
            sweepers = [s for s in (self._owner_sweeper, self._own_sweeper) if s.read()]
            for sweeper in sweepers:
                sweeper.sweep(owner_is_dead=orphaned)
            racing = self._run_race() if orphaned else bool(self._racing_rows())
            has_work = self._enforce_ttls(orphaned) or sweepers or racing
            if not has_work and self._unregister(orphaned):
                log.info("Nothing is left to do.")
                return True
            self._pause(orphaned, bool(sweepers or racing), modified_at)
        return False

    def _enforce_ttls(self, orphaned: bool) -> bool:
        with contextlib.suppress(LedgerError):
            if self._context.ledger.path.exists():
                self._register_again_if_needed()
        has_ttls = self._ttl_keeper.read()
        self._ttl_keeper.enforce(owner_is_dead=orphaned)
        return has_ttls

    def _pause(self, orphaned: bool, busy: bool, modified_at: int) -> None:
        """Sleep, but wake as soon as the owner dies or the ledger's file changes."""
        until = time.monotonic() + _LEDGER_SECONDS
        while time.monotonic() < until:
            time.sleep(_CHECK_SECONDS)
            urgent = busy if orphaned else self._config.owner.has_ended()
            if urgent or self._context.ledger.modified_at() != modified_at:
                return

    def _unregister(self, orphaned: bool) -> bool:
        try:
            ledger = self._context.ledger
            return not ledger.path.exists() or (
                not self._own_sweeper.read()
                and ledger.unregister_guard(self._config.token, self._owner)
            )
        except LedgerError:
            return orphaned  # A living owner would still rely on this guard.

    def _racing_rows(self) -> list[Row]:
        if race := self._config.race:
            wanted = (Mode.RACING, self._owner, race.id)
            with contextlib.suppress(LedgerError):
                rows = self._context.ledger.rows()
                return [row for row in rows if (row.mode, row.process, row.race) == wanted]
        return []

    def _run_race(self) -> bool:
        """Run one step of a race that the owner left undecided. Returns whether it continues."""
        try:
            if self._race is None:
                if not (self._config.race and (rows := self._racing_rows())):
                    return False
                self._race = resume_race(self._context, self._config.race.waves, rows)
            if self._was_taken_over():
                self._race.cancel()
            return not (self._race.finished or self._race.step(self._log_progress))
        except TpukitError as error:
            if self._race.failed if self._race else isinstance(error, NotFoundError):
                return self._give_up(error)
            log.info("%s", error)
            time.sleep(_LEDGER_SECONDS)
            return True

    def _was_taken_over(self) -> bool:
        """Whether a new kernel has attached to the race, and so taken it over."""
        race, ours = self._config.race, (self._owner, str(Process.current()))
        return any(
            race and row.race == race.id and row.mode is Mode.RACING and row.process not in ours
            for row in self._context.ledger.rows()
        )

    def _give_up(self, error: TpukitError) -> bool:
        log.info("The race is lost: %s", error)
        if self._race:
            hand_over(self._context, self._race.cancel(everything=True))
        return False

    def _log_progress(self, progress: Progress) -> None:
        if self._last_progress.get(progress.ref) != progress:
            self._last_progress[progress.ref] = progress
            log.info("%s: %s %s", progress.ref, progress.state, progress.note)


class _AlreadyGuarded:
    """The context's guard inside the guard process, which must not start another guard."""

    outlives_owner = True

    def arm(self, race: object = None) -> None:
        pass

    def covers(self, process: str) -> bool:
        return True

    def unreliable_reason(self) -> None:
        pass


def _load_everything(context: Context, config: GuardConfig) -> None:
    """Import everything now: an upgrade can remove any file while the guard waits."""
    for name in registry.all_drivers():
        context.drivers(name)
    generations()
    orders = [order for wave in config.race.waves for order in wave] if config.race else []
    drivers = [context.drivers(order.ref.driver) for order in orders]
    preload(compute_client=any(each.uses_compute_client for each in drivers))


def main() -> None:
    for name in ("SIGHUP", "SIGINT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    logging.basicConfig(format="%(asctime)s guard %(process)d: %(message)s")
    log.setLevel(logging.INFO)
    # The owner learns of this process's end from this pipe, so no child may inherit it.
    to_owner = os.dup(1)
    os.dup2(2, 1)

    def send_to_owner(line: bytes) -> None:
        with contextlib.suppress(OSError):  # The owner may have died already.
            os.write(to_owner, line)

    assert isinstance(sys.stdin.buffer, io.BufferedReader)
    config = handover.decode(
        sys.stdin.buffer, lambda name: registry.kind_of(name).description.value
    )
    context = context_in_guard(config.access, Path(config.home))
    context.guard = _AlreadyGuarded()
    guard = GuardProcess(config, context, send_to_owner)
    signal.signal(signal.SIGTERM, guard.begin_shutdown)
    _load_everything(context, config)
    os.chdir(config.home)  # so that it keeps no user's folder busy
    guard.begin()
    send_to_owner(READY)
    if guard.serve():
        send_to_owner(DONE)


if __name__ == "__main__":
    main()
