"""Cloud Resource Manager: who holds which role on a project."""

from __future__ import annotations

from tpukit._emulator.ids import fingerprint
from tpukit._emulator.rest import Request, Route, without_empty
from tpukit._emulator.status import Json
from tpukit._emulator.world import World


class IamService:
    """Only reports the policy. What a host's token may do does not depend on it."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.routes = [Route("POST", "/v1/projects/{project}:getIamPolicy", self._get_policy)]

    def _get_policy(self, request: Request) -> Json:
        roles = self._world.iam_roles
        if roles is None:
            account = self._world.default_account(request["project"])
            roles = {"roles/editor": [f"serviceAccount:{account}"]}
        bindings = [{"role": role, "members": each} for role, each in roles.items() if each]
        return without_empty({"version": 1, "etag": fingerprint(bindings), "bindings": bindings})
