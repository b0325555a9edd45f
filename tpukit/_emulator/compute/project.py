"""A project's metadata and networks, as Compute Engine shows them."""

from __future__ import annotations

from tpukit._emulator.compute import vm_defaults
from tpukit._emulator.compute.errors import missing
from tpukit._emulator.compute.paths import LINKS, PROJECT
from tpukit._emulator.rest import Request, Route
from tpukit._emulator.status import Json
from tpukit._emulator.world import World


class ProjectService:
    """Reads only: scripts make the changes."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.routes = [
            Route("GET", PROJECT, self._project),
            Route("GET", PROJECT + "/global/networks/{name}", self._network),
            Route("GET", PROJECT + "/regions/{region}/subnetworks/{name}", self._subnetwork),
        ]

    def _project(self, request: Request) -> Json:
        project = request["project"]
        number = self._world.project_number(project)
        items = [{"key": k, "value": v} for k, v in self._world.project_metadata.items()]
        return {
            "kind": "compute#project",
            "id": number,
            "name": project,
            "selfLink": f"{LINKS}projects/{project}",
            "defaultServiceAccount": self._world.default_account(project),
            "commonInstanceMetadata": vm_defaults.metadata({"items": items}),
        }

    def _network(self, request: Request) -> Json:
        project, name = request["project"], request["name"]
        path = f"projects/{project}/global/networks/{name}"
        if name not in self._world.networks:
            raise missing(path)
        links = [
            f"{LINKS}projects/{project}/regions/{region}/subnetworks/{subnetwork}"
            for region, subnetwork in self._world.networks[name].items()
        ]
        return {
            "kind": "compute#network",
            "name": name,
            "selfLink": f"{LINKS}{path}",
            "autoCreateSubnetworks": not links,
            **({"subnetworks": links} if links else {}),
        }

    def _subnetwork(self, request: Request) -> Json:
        project, region, name = request["project"], request["region"], request["name"]
        path = f"projects/{project}/regions/{region}/subnetworks/{name}"
        networks = self._world.networks_of(name, region)
        if not networks:
            raise missing(path)
        return {
            "kind": "compute#subnetwork",
            "name": name,
            "selfLink": f"{LINKS}{path}",
            "network": f"{LINKS}projects/{project}/global/networks/{networks[0]}",
            "region": f"{LINKS}projects/{project}/regions/{region}",
            "ipCidrRange": "10.128.0.0/20",
            "privateIpGoogleAccess": networks[0] in self._world.networks_with_google_access,
        }
