"""A project's metadata and networks, as Compute Engine shows them."""

from __future__ import annotations

import base64
import hashlib

from tpukit._emulator.rest import Request, Route
from tpukit._emulator.status import ApiError, Code, Json
from tpukit._emulator.world import World

_LINKS = "https://www.googleapis.com/compute/v1"


class MissingResourceError(ApiError):
    """Compute Engine's 404, which has reasons and no status name."""

    def __init__(self, path: str) -> None:
        super().__init__(Code.NOT_FOUND, f"The resource '{path}' was not found")

    def as_body(self) -> Json:
        reason = {"domain": "global", "message": self.message, "reason": "notFound"}
        return {"error": {"code": 404, "message": self.message, "errors": [reason]}}


class ProjectService:
    """Reads only: scripts make the changes."""

    def __init__(self, world: World) -> None:
        self._world = world
        root = "/compute/v1/projects/{project}"
        self.routes = [
            Route("GET", root, self._project),
            Route("GET", root + "/global/networks/{name}", self._network),
            Route("GET", root + "/regions/{region}/subnetworks/{name}", self._subnetwork),
        ]

    def _project(self, request: Request) -> Json:
        project = request["project"]
        number = self._world.project_number(project)
        items = [{"key": k, "value": v} for k, v in self._world.project_metadata.items()]
        fingerprint = base64.b64encode(hashlib.sha256(repr(items).encode()).digest()[:8]).decode()
        return {
            "kind": "compute#project",
            "id": number,
            "name": project,
            "selfLink": f"{_LINKS}/projects/{project}",
            "defaultServiceAccount": f"{number}-compute@developer.gserviceaccount.com",
            "commonInstanceMetadata": {
                "kind": "compute#metadata",
                "fingerprint": fingerprint,
                **({"items": items} if items else {}),
            },
        }

    def _network(self, request: Request) -> Json:
        project, name = request["project"], request["name"]
        path = f"projects/{project}/global/networks/{name}"
        if name not in self._world.networks:
            raise MissingResourceError(path)
        links = [
            f"{_LINKS}/projects/{project}/regions/{region}/subnetworks/{subnetwork}"
            for region, subnetwork in self._world.networks[name].items()
        ]
        return {
            "kind": "compute#network",
            "name": name,
            "selfLink": f"{_LINKS}/{path}",
            "autoCreateSubnetworks": not links,
            **({"subnetworks": links} if links else {}),
        }

    def _subnetwork(self, request: Request) -> Json:
        project, region, name = request["project"], request["region"], request["name"]
        path = f"projects/{project}/regions/{region}/subnetworks/{name}"
        for network, subnetworks in self._world.networks.items():
            # A network in auto mode has a subnetwork of its own name in every region.
            if name == (subnetworks.get(region) if subnetworks else network):
                return {
                    "kind": "compute#subnetwork",
                    "name": name,
                    "selfLink": f"{_LINKS}/{path}",
                    "network": f"{_LINKS}/projects/{project}/global/networks/{network}",
                    "region": f"{_LINKS}/projects/{project}/regions/{region}",
                    "ipCidrRange": "10.128.0.0/20",
                    "privateIpGoogleAccess": False,
                }
        raise MissingResourceError(path)
