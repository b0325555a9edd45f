"""What the token of a node's service account may do."""

from __future__ import annotations

from tpukit._emulator.rest import Request
from tpukit._emulator.status import ApiError, Code
from tpukit._emulator.tpu.operations import Operations
from tpukit._emulator.tpu.records import Name, Node
from tpukit._emulator.world import World

_PERMISSIONS = {"GET": "get", "PATCH": "update", "DELETE": "delete"}


def check_permit(world: World, operations: Operations, node: Node, request: Request) -> None:
    """It may read, patch and delete that node and its request."""
    name = Name(*(request.args.get(part, "") for part in Name._fields))
    if operation := operations.by_name.get(name):
        name = operation.target
    own = name == node.name or (node.request is not None and name == node.request.name)
    ids = {node.name.id, node.request.name.id if node.request else ""}
    denied = world.denies_account(ids, node.name.zone)
    if denied or not own or request.method not in _PERMISSIONS:
        permission = f"tpu.nodes.{_PERMISSIONS.get(request.method, 'create')}"
        resource = request.path.split("/", 2)[-1]
        message = f"Permission '{permission}' denied on '{resource}'"
        raise ApiError(Code.PERMISSION_DENIED, message)
