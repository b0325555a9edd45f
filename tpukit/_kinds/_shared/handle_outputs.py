"""A handle's part in copying outputs: it starts the copies, and knows where its jobs' logs go."""

from __future__ import annotations

from pathlib import Path

from tpukit._hosts.lazy_hosts import LazyHosts
from tpukit._lifecycle.context import Context
from tpukit._lifecycle.tracker import Tracker
from tpukit._model.outputs import IGNORE_COPIES, CopyPlan, attempt_name, plan_copies
from tpukit._model.snapshots import Phase
from tpukit._model.software import Software
from tpukit._render.progress import say
from tpukit.errors import TpukitError


class HandleOutputs:
    def __init__(self, context: Context, tracker: Tracker, software: Software) -> None:
        self._context = context
        self._tracker = tracker
        self._software = software
        self._plan: CopyPlan | None = None
        self._is_following = False

    def follow(self) -> None:
        """Copy in the background from now on, if the hosts are ready. This does not wait."""
        snapshot, software = self._tracker.snapshot, self._software
        if self._is_following or snapshot.phase is not Phase.READY:
            return
        bucket = software.bucket.url if software.bucket else None
        workdir = software.workdir.name if software.workdir else ""
        attempt = attempt_name(snapshot.create_time, snapshot.uid)
        plan = plan_copies(software.outputs, bucket, workdir, snapshot.ref.name, attempt)
        if plan and plan.local:
            self._make_local_folder(Path(plan.local))
        before = self._plan
        self._plan = self._context.outputs.follow(snapshot, plan, software.ssh)
        self._is_following = True
        if plan and plan.folder and plan != before:
            how = ", while this program runs" if plan.local else ""
            say(f"The outputs of {snapshot.ref.name} are copied to {plan.destination}{how}.")

    def set_up(self, hosts: LazyHosts) -> None:
        """Like `follow`, but it returns only once every host is ready to copy."""
        self._is_following = False
        self.follow()
        if plan := self._plan:
            from tpukit._hosts import copiers  # asyncssh is slow to import.

            machines = hosts.open().machines
            machines.block(lambda _: copiers.start(machines.pool, plan))

    def before_preemption(self) -> None:
        self._context.outputs.copy_now(self._tracker.snapshot)

    def before_stop(self) -> None:
        is_over = self._context.outputs.last_copy(self._tracker.snapshot)
        while not is_over():
            pass
        self._is_following = False  # A last copy ends the copying, and the next use resumes it.

    def stored_logs(
        self, named: str | None, job: str, most: int
    ) -> tuple[str, dict[int, tuple[int, bytes]]] | None:
        """`named` is the folder that a host has named, for a machine that never saw the spec."""
        logs = named or (self._plan.logs if self._plan else None)
        return (logs, self._context.outputs.stored_logs(logs, job, most)) if logs else None

    def _make_local_folder(self, folder: Path) -> None:
        workdir = self._software.workdir
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Otherwise every command would send the copies back to the hosts.
            if workdir and folder.resolve().is_relative_to(Path(workdir.path).resolve()):
                (folder / ".gitignore").write_bytes(IGNORE_COPIES)
        except OSError as error:
            raise TpukitError(
                f"The outputs cannot go to {folder}: {error.strerror}.",
                hint="Give outputs(to=...) a folder that you can write.",
            ) from error
