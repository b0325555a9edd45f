"""The client's half of pickling: local code goes by value, and split arrays come back whole."""

from __future__ import annotations

import functools
import importlib
import io
import math
import pickle
import site
import sys
import sysconfig
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from tpukit._hosts.remote import pickling
from tpukit.errors import InvalidSpecError, RemoteError

# cloudpickle's list of modules that go by value is global.
_registering = threading.Lock()


@functools.cache
def _is_local(file: str) -> bool:
    installed = [*sysconfig.get_paths().values(), *site.getsitepackages()]
    path = Path(file)
    return (
        path.suffix == ".py"
        and not {"site-packages", "dist-packages"} & set(path.parts)
        and not any(path.is_relative_to(each) for each in installed if "python" in Path(each).name)
    )


class _Pickler(pickling.Pickler):
    """Sends by value whatever comes from a module of the user's that the hosts do not have."""

    def __init__(self, shipped: Collection[str]) -> None:
        super().__init__()
        self.registered: list[ModuleType] = []
        self._settled = {"__main__", *shipped, *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
            module = sys.modules.get(name)
            is_open = not {name, name.partition(".")[0]} & self._settled
            if module and is_open and _is_local(getattr(module, "__file__", None) or ""):
                cloudpickle.register_pickle_by_value(module)
                self.registered.append(module)
                self._settled.add(name)
        return super().reducer_override(value)


def pack(value: object, shipped: Collection[str]) -> bytes:
    """Pickle for the hosts, which can import the shipped modules."""
    with _registering:
        pickler = _Pickler(shipped)
        try:
            pickler.dump(value)
        except Exception as error:
            raise InvalidSpecError(
                f"This cannot be sent to the hosts: {error}",
                hint="Open files, locks and handles stay here, so make them inside the function. "
                "Ship a module that holds one with modules().",
            ) from error
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return pickler.file.getvalue()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, arrays: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._arrays = arrays

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("tpukit_pickling", pickling.joined.__name__):
            return self._arrays.__getitem__
        return super().find_class(module, name)


def unpack(outcomes: Sequence[dict[str, Any]]) -> list[Any]:
    """Each host's value."""
    try:
        arrays = _join([pickle.loads(each["buffers"][1]) for each in outcomes])
        return [_Unpickler(each["buffers"][0], arrays).load() for each in outcomes]
    except RemoteError:
        raise
    except Exception as error:
        raise RemoteError(
            f"The work is done, but its result cannot be read here: {error}",
            hint="Install the same package here, or return plain values and NumPy arrays.",
        ) from error


def _join(parts: Sequence[list[Any]]) -> list[Any]:
    incomplete = RemoteError(
        "The result holds an array that spans hosts, and not all of them returned it.",
        hint="Return it from every host, or gather it first with "
        "jax.experimental.multihost_utils.process_allgather.",
    )
    layouts = [[part[:2] for part in host] for host in parts]
    if any(layout != layouts[0] for layout in layouts):
        raise incomplete
    arrays = []
    for index, (shape, _) in enumerate(layouts[0]):
        pieces = [piece for host in parts for piece in host[index][2]]
        if not pieces or sum(data.size for _, data in pieces) != math.prod(shape):
            raise incomplete
        whole = importlib.import_module("numpy").empty(shape, pieces[0][1].dtype)
        for where, data in pieces:
            whole[where] = data
        arrays.append(whole)
    return arrays
