"""Pickles values with device arrays as NumPy. Both ends use it.

Unpickling a device array would start a runtime, which takes the chips or fails without them.
"""

from __future__ import annotations

import importlib
import io
import sys
from types import CodeType
from typing import Any

import cloudpickle

# Each end has its own prefix for these modules.
_portable = importlib.import_module(__name__.replace("pickling", "portable"))


def _is(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def _plain(array: Any) -> Any:
    jax = sys.modules["jax"]
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def _as_numpy(value: Any) -> Any:
    if _is(value, "jax", "Array"):
        return sys.modules["numpy"].asarray(_plain(value))
    if _is(value, "torch", "Tensor") and value.device.type != "cpu":
        tensor = value.detach().cpu()
        # NumPy has no bfloat16 of its own.
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    if _is(value, "tensorflow", "Tensor") or _is(value, "tensorflow", "Variable"):
        return sys.modules["numpy"].asarray(value.numpy())
    return None


class ArrayPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sets aside this host's part of each array that spans hosts, for the caller to join.

    Gathering it here would be a collective, which hangs unless every host returns the array.

    Attributes:
        has_code: Whether it holds bytecode, which only this version of Python can run.
    """

    def __init__(self, file: Any = None) -> None:
        self.file = io.BytesIO() if file is None else file
        self.parts: list[tuple[Any, str, list[Any]]] = []
        self.has_code = False
        super().__init__(self.file, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        if _is(value, "jax", "Array") and not (
            value.is_fully_addressable or value.is_fully_replicated
        ):
            whole = _plain(value)
            shards = [each for each in whole.addressable_shards if each.replica_id == 0]
            pieces = [(each.index, _as_numpy(each.data)) for each in shards]
            self.parts.append((whole.shape, str(whole.dtype), pieces))
            return _portable.joined, (len(self.parts) - 1,)
        self.has_code |= type(value) is CodeType
        array = _as_numpy(value)
        if array is not None:
            return _portable.reduce(array) or array.__reduce_ex__(4)
        return _portable.reduce(value) or super().reducer_override(value)


def dumps(value: object) -> bytes:
    pickler = ArrayPickler()
    pickler.dump(value)
    return pickler.file.getvalue()
