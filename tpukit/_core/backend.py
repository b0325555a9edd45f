"""What tpukit needs to work on one project. A `Session` is the public wrapper of a backend."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpukit._clock import Clock, ServerClock
from tpukit._cloud.target import Target
from tpukit._locks import delaying_forks, new_lock
from tpukit._model import labels
from tpukit._model.profile import Profile
from tpukit._model.snapshots import Snapshot
from tpukit.errors import ConflictError, InvalidSpecError

if TYPE_CHECKING:
    from tpukit._cloud.connection import Connection
    from tpukit._lifecycle.context import Context, Report
    from tpukit._lifecycle.guard import DetachedGuard, ThreadGuard


class Backend:
    """The connection, profile, clock and progress display. It connects on first use.

    Attributes:
        settings: The profile's settings that were given as arguments.
        home: The folder of the ledger, keys and logs.
        detached: Whether the guard is a process that outlives this one. False for an emulator
            that runs in this process.
        nickname: What `place` calls this cloud, in place of its project and endpoint.
    """

    _connection: Connection | None
    _context: Context | None
    _guard: DetachedGuard | ThreadGuard | None

    def __init__(
        self,
        project: str | None = None,
        credentials: Any = None,
        endpoint: str | None = None,
        **settings: Any,
    ) -> None:
        Profile.read(settings)
        self.settings = settings
        self.target = Target.resolve(project, credentials, endpoint)
        self.home = default_home()
        self.clock: Clock = ServerClock()
        self.detached = True
        self.nickname: str | None = None
        self._reset_connection()

    @property
    def project(self) -> str:
        return self.target.project or self.connection.project

    @property
    def known_project(self) -> str | None:
        """The project, if it is known without waiting for a login."""
        return self._context.project if self._context else self.target.project

    @property
    def place(self) -> str:
        """Where resources are created, such as "project my-lab". Makes no call."""
        if self.nickname:
            return self.nickname
        project = f"project {self.known_project}" if self.known_project else "the default project"
        return f"{project} at {self.target.endpoint}" if self.target.endpoint else project

    @property
    def profile(self) -> Profile:
        given = {key: value for key, value in self.settings.items() if value is not None}
        return Profile.read(project_settings() | given)

    @property
    def connection(self) -> Connection:
        if self._connection:
            return self._connection
        with delaying_forks():
            from tpukit._cloud.connection import Connection

        with self._lock:
            if self._connection is None:
                self._connection = Connection(self.target, self.clock, home=self.home)
            return self._connection

    @property
    def context(self) -> Context:
        if self._context:
            return self._context
        with delaying_forks():
            from tpukit._core import wiring

        with self._lock:
            if self._context:
                return self._context
            context, self._guard = wiring.build_context(
                self.connection, self.home, detached=self.detached
            )
            self._context = context
        wiring.mention_leftovers(context)
        return context

    def progress(self) -> AbstractContextManager[Report]:
        from tpukit._render.progress import showing_progress

        return showing_progress(self.clock, self.place, enabled=self.shows_progress)

    @property
    def shows_progress(self) -> bool:
        with contextlib.suppress(ValueError):  # A broken pyproject.toml must not stop a teardown.
            return self.profile.progress
        return True

    @property
    def owner_label(self) -> str:
        return labels.owner_label(self.connection.account)

    def owns(self, snapshot: Snapshot) -> bool:
        accounts = filter(None, (self.connection.account, self.connection.former_account))
        return snapshot.labels.get(labels.OWNER) in set(map(labels.owner_label, accounts))

    def require_own(self, snapshot: Snapshot, force: bool) -> None:
        """Refuse to delete another person's resource. One with no owner label may be deleted."""
        if labels.OWNER in snapshot.labels and not (force or self.owns(snapshot)):
            raise ConflictError(
                f"{snapshot.ref} belongs to {self.owner_of(snapshot)}.",
                hint="To delete it all the same, pass force=True (--force on the command line).",
            )

    def owner_of(self, snapshot: Snapshot) -> str | None:
        """The account that created the resource. None if tpukit did not create it."""
        label, account = snapshot.labels.get(labels.OWNER), self.connection.known_account
        if account and label == labels.owner_label(account):
            return account
        return labels.owner_from_label(label) if label else None

    def with_settings(self, settings: Mapping[str, Any]) -> Backend:
        """A copy with other settings. It shares the context unless the connection changes."""
        changed = Backend(**{**vars(self.target), **self.settings, **settings})
        if changed.target.endpoint != self.target.endpoint:
            raise InvalidSpecError("The endpoint cannot change while an emulator is running.")
        copied: Backend = copy.copy(self)
        copied.settings = changed.settings
        if changed.target != self.target:
            copied.target = changed.target
            copied._reset_connection()
        return copied

    def in_project(self, project: str | None) -> Backend:
        """This backend, or one like it for the project that a manifest names."""
        if project is None or project == self.target.project:
            return self
        with self._lock:
            if project not in self._other_projects:
                self._other_projects[project] = self.with_settings({"project": project})
            self._other_projects[project].settings = self.settings
            return self._other_projects[project]

    def shares_context_with(self, other: Backend) -> bool:
        return self._context is not None and self._context is other._context

    def close(self) -> None:
        if self._context and self._guard:
            self._context.outputs.close()
            self._context.poller.background.close()
            self._guard.close()
        for other in self._other_projects.values():
            other.close()

    def _reset_connection(self) -> None:
        self._lock = new_lock()
        self._connection = self._context = self._guard = None
        self._other_projects: dict[str, Backend] = {}


def default_home() -> Path:
    """Where the ledger, keys and logs live."""
    if given := os.environ.get("TPUKIT_HOME"):
        return Path(given).expanduser().absolute()
    import platformdirs

    return platformdirs.user_state_path("tpukit", appauthor=False)


def project_settings() -> dict[str, Any]:
    """``[tool.tpukit]`` of the nearest pyproject.toml that has one."""
    try:
        here = Path.cwd()
    except FileNotFoundError:
        return {}
    for path in (folder / "pyproject.toml" for folder in (here, *here.parents)):
        try:
            text = path.read_text(encoding="utf-8-sig") if os.path.isfile(path) else ""
            if "tpukit" not in text:
                continue
            with delaying_forks():
                import tomllib
            table = tomllib.loads(text).get("tool", {}).get("tpukit")
            if table is not None:
                settings = {key.replace("-", "_"): value for key, value in dict(table).items()}
                Profile.read(settings)
                return settings
        except (OSError, ValueError, TypeError) as error:
            # Ignoring a broken file would silently lift the limits that it sets.
            raise InvalidSpecError(f"{path}: {error}") from None
    return {}
