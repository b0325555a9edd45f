"""Config Connector and Pulumi manifests, without a Kubernetes cluster.

A source is a file, a folder, a manifest's text, a spec, or a list of those::

    print(tpukit.manifests.plan("infra/"))
    results = tpukit.manifests.apply("infra/")
    tpukit.manifests.delete("infra/")
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from tpukit._manifests import applying
from tpukit._manifests.planner import plan_apply, plan_delete
from tpukit._manifests.results import Plan, Results
from tpukit._manifests.targets import AnySpec, Sources, specs_in
from tpukit._model import rules
from tpukit._model.durations import Duration, parse_timeout
from tpukit._model.notices import warn
from tpukit._model.spelling import SuggestsMembers, no_attribute
from tpukit._render.progress import say

if TYPE_CHECKING:
    from tpukit._core.backend import Backend

__all__ = ["apply", "delete", "load", "plan"]


class Manifests(SuggestsMembers):
    """The module's functions, on one session. A manifest's own project overrides the session's."""

    def __init__(self, backend: Backend | None) -> None:
        self._backend = backend

    def load(self, source: Sources) -> list[AnySpec]:
        """A spec for each resource. Sends nothing, and warns of the kinds that it skips.

        Args:
            source: A file, a folder, a manifest's text, a spec, or a list of those.

        Raises:
            ManifestError: With every problem's file, line and path.
        """
        specs, notices = specs_in(source, self._backend)
        if notices:
            warn("\n".join(notices))
        return specs

    def plan(self, source: Sources, *, replace: bool | str | Collection[str] = False) -> Plan:
        """What `apply` would do. Changes nothing.

        Args:
            source: A file, a folder, a manifest's text, a spec, or a list of those.
            replace: As for `apply`.

        Raises:
            ManifestError: A manifest cannot be read.
            TpukitError: Google refused the call, or could not be reached.
        """
        return plan_apply(source, self._backend, replace).plan

    def apply(
        self,
        source: Sources,
        *,
        replace: bool | str | Collection[str] = False,
        timeout: Duration | None = None,
    ) -> Results:
        """Create, acquire and update resources in dependency order, and wait until all are ready.

        If the plan refuses anything, nothing is changed.

        Args:
            source: A file, a folder, a manifest's text, a spec, or a list of those.
            replace: The names of the resources that may be deleted and created again, where a field
                cannot change in place. True allows it for all.
            timeout: How long the plan may take, and then each delete, create or update.

        Raises:
            ManifestError: A manifest cannot be read.
            TpukitError: The plan refuses a change, or a resource could not be made ready.

        Example:
            manifest = tpukit.tpu("v6e-4").name("dev").zones("us-east5-a").to_manifest()
            tpukit.manifests.apply(manifest, timeout="30m")
            tpukit.manifests.delete(manifest)
        """
        seconds = parse_timeout(timeout)
        work = plan_apply(source, self._backend, replace, seconds)
        for notice in work.notices:
            say(notice)
        return applying.apply(work, seconds)

    def delete(self, source: Sources, *, force: bool = False) -> Plan:
        """Delete the resources in reverse order, and return the steps that were taken.

        A resource whose deletion policy is abandon stays.

        Args:
            source: A file, a folder, a manifest's text, a spec, or a list of those.
            force: Also delete resources that another person owns.

        Raises:
            ManifestError: A manifest cannot be read.
            TpukitError: A resource may not be deleted, or its delete could not be confirmed.
        """
        work = plan_delete(source, self._backend, rules.flag(force, "force"))
        applying.delete(work, force)
        return work.plan


_default = Manifests(None)
load, plan, apply, delete = _default.load, _default.plan, _default.apply, _default.delete

if not TYPE_CHECKING:  # A type checker that saw this function would accept any name.

    def __getattr__(name: str) -> object:
        raise no_attribute("module 'tpukit.manifests'", name, __all__)
