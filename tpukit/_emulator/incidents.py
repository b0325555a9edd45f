"""The scripting calls that act on a TPU that exists."""

from __future__ import annotations

from pathlib import Path

from tpukit._emulator import arguments as check
from tpukit._emulator.rest import timestamp
from tpukit._emulator.tpu.records import Name, Node, QueuedRequest
from tpukit._emulator.tpu.schema import SCHEMAS
from tpukit._emulator.tpu.service import TpuService
from tpukit._emulator.world import World
from tpukit.errors import ConflictError, InvalidSpecError, NotFoundError

_ENUMS = SCHEMAS["v2"].enums
_REQUEST_ONLY_STATES = _ENUMS["RequestState"].keys() - _ENUMS["NodeState"].keys()


class IncidentScripts:
    """Part of `EmulatedCloud`.

    `name` is the id or full name of a node, or of a queued request and then means all its
    nodes. `zone` tells apart those of one id. Workers count on through a request's slices.
    """

    _world: World
    _tpu: TpuService

    def preempt(self, name: str, *, zone: str | None = None) -> None:
        """Take the TPU back, ending its hosts' processes and erasing their files.

        A node stays, as PREEMPTED. A queued request loses its nodes and ends SUSPENDED.
        """
        with self._world.current():
            node = self._nodes(name, zone)[0]
            if node.request:
                self._tpu.queue.suspend(node.request, "SERVICE")
            else:
                self._tpu.nodes.preempt(node)

    def maintenance(
        self, name: str, *, start_in: float = 0, duration: float = 60, zone: str | None = None
    ) -> None:
        """Announce maintenance. While it lasts the hosts are down; then they boot again."""
        window = check.seconds(start_in, "start_in"), check.seconds(duration, "duration")
        with self._world.current():
            for node in self._nodes(name, zone):
                self._tpu.nodes.plan_maintenance(node, *window)

    def symptom(
        self, name: str, type: str, *, worker: int = 0, details: str = "", zone: str | None = None
    ) -> None:
        """Report a symptom, such as ``HBM_OUT_OF_MEMORY``, on one worker."""
        with self._world.current():
            node, worker = self._worker(name, zone, worker)
            symptom = {
                "createTime": timestamp(self._world.timeline.now),
                "symptomType": check.text(type, "type"),
                "details": check.text(details, "details"),
                "workerId": str(worker),
            }
            node.fields.setdefault("symptoms", []).append(symptom)

    def set_state(
        self,
        name: str,
        state: str | None = None,
        *,
        health: str | None = None,
        description: str | None = None,
        zone: str | None = None,
    ) -> None:
        """Change the reported state, health or health description, to any text.

        The hosts carry on. A state goes to a queued request if it is one that only requests
        have, or if the request has no nodes.
        """
        given = {"state": state, "health": health, "healthDescription": description}
        changes = {key: check.text(value, key) for key, value in given.items() if value is not None}
        with self._world.current():
            nodes, request = self._find(name, zone)
            if request and state and (state in _REQUEST_ONLY_STATES or not nodes):
                self._tpu.queue.set_state(request, changes.pop("state"))
            for node in self._nodes(name, zone) if changes else ():
                node.fields.update(changes)

    def reboot(self, name: str, *, zone: str | None = None) -> None:
        """Restart the running hosts: processes end, HOME stays, the startup script runs."""
        with self._world.current():
            for node in self._nodes(name, zone):
                if node.hosts.running:
                    node.hosts.halt()
                    node.hosts.boot()

    def disconnect(self, name: str, *, zone: str | None = None) -> None:
        """Drop every open SSH connection. Processes live on."""
        with self._world.current():
            for node in self._nodes(name, zone):
                node.hosts.disconnect()

    def host_folder(self, name: str, worker: int = 0, *, zone: str | None = None) -> Path:
        """The HOME of one host."""
        with self._world.current():
            node, worker = self._worker(name, zone, worker)
            if node.hosts.erased:
                raise NotFoundError(f"{name!r} is {node.state}, and its hosts are gone.")
            return node.hosts.host(worker).disk().home

    def _find(self, name: str, zone: str | None) -> tuple[list[Node], QueuedRequest | None]:
        def named(each: Name) -> bool:
            return name in (each.id, str(each)) and zone in (None, each.zone)

        nodes = [node for key, node in self._tpu.nodes.by_name.items() if named(key)]
        requests = [each for key, each in self._tpu.queue.by_name.items() if named(key)]
        places = {node.name[:2] for node in nodes} | {each.name[:2] for each in requests}
        if not places:
            raise NotFoundError(f"The emulator has no node or queued request named {name!r}.")
        if len(places) > 1:
            listed = ", ".join(sorted("/".join(place) for place in places))
            raise InvalidSpecError(
                f"{name!r} exists in several places: {listed}.", hint="Give zone= or a full name."
            )
        return (nodes, nodes[0].request) if nodes else (list(requests[0].nodes), requests[0])

    def _nodes(self, name: str, zone: str | None) -> list[Node]:
        nodes, request = self._find(name, zone)
        if request and not nodes:
            raise ConflictError(f"The queued request {name!r} is {request.state} and has no nodes.")
        return nodes

    def _worker(self, name: str, zone: str | None, worker: int) -> tuple[Node, int]:
        nodes = self._nodes(name, zone)
        each = nodes[0].shape.hosts
        index, worker = divmod(check.whole(worker, "worker", 0, each * len(nodes) - 1), each)
        return nodes[index], worker
