"""Digests by which a named sweep knows a configuration, or a function, in a later process.

Two values with one digest share a result. One value with two digests is paid for twice.
"""

from __future__ import annotations

import bisect
import contextlib
import dis
import functools
import hashlib
import inspect
import pickle
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle

_FILLERS = ("PUSH_NULL", "EXTENDED_ARG", "NOP")


def digest(value: object) -> str:
    """The same for equal values in any process, which a pickle is not."""
    return _Reader().digest(value)


def code_digest(function: object) -> str:
    """`digest`, with the constants and the helper functions that it uses from its own file."""
    return digest([function, _used_by([_unwrapped(function)])])


def task_digests(function: object, configs: Iterable[object]) -> Iterator[tuple[str, str]]:
    """For each configuration, its `digest` and that of the code which gives its result.

    That code is the function's, with what the configuration's functions use from the same file.
    """
    code, own = code_digest(function), ("__main__", _module_of(_unwrapped(function)))
    for config in configs:
        reader = _Reader()
        key = reader.digest(config)
        used = _used_by(each for each in reader.functions if _module_of(each) in own)
        yield key, digest([code, used]) if used else code


def _used_by(functions: Iterable[object]) -> dict[str, object]:
    found: dict[str, object] = {}
    pending = list(functions)
    while pending:
        if not isinstance(each := pending.pop(), FunctionType):
            continue
        for name in _names(each.__code__) & each.__globals__.keys() - found.keys():
            value = _unwrapped(each.__globals__[name])
            if isinstance(value, FunctionType) and value.__globals__ is each.__globals__:
                found[name] = value.__code__
                pending.append(value)
            elif _is_constant(value):
                found[name] = value
    return found


def _unwrapped(value: object) -> object:
    """The function inside a partial, or under a decorator such as `jax.jit`."""
    value = value.func if isinstance(value, functools.partial) else value
    return inspect.getattr_static(value, "__wrapped__", value)


def _names(code: CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _is_constant(value: object, depth: int = 4) -> bool:
    """Whether it is made of numbers and text alone, as settings are."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return depth > 0 and all(_is_constant(each, depth - 1) for each in value)
    return value is None or isinstance(value, int | float | str | PurePath)


class _Reader:
    """Digests one value, by turning it into tuples, lists and text.

    Attributes:
        functions: Those that it has met.
    """

    def __init__(self) -> None:
        self.functions: list[FunctionType] = []
        self._flax_ids: dict[object, int] = {}

    def digest(self, value: object) -> str:
        return hashlib.sha256(repr(self._plain(value)).encode()).hexdigest()[:32]

    def _plain(self, value: Any, parents: tuple[int, ...] = ()) -> object:
        if id(value) in parents:
            return "cycle"
        plain = functools.partial(self._plain, parents=(*parents, id(value)))
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            value = value.item()
        if type(value) is float and value.is_integer():  # A DataFrame turns 1 into 1.0.
            return int(value)
        if value is None or type(value) in (bool, int, float, complex, str):
            return value
        if isinstance(value, bytes | bytearray):
            return "bytes", hashlib.sha256(value).hexdigest()
        kind = _full_name(type(value))
        if type(value) in (dict, MappingProxyType):
            return "dict", sorted(repr((plain(key), plain(each))) for key, each in value.items())
        if isinstance(value, set | frozenset):
            return kind, sorted(repr(plain(each)) for each in value)
        if isinstance(value, list | tuple):
            return kind, getattr(type(value), "_fields", ()), [plain(each) for each in value]
        return kind, plain(self._parts(value))

    def _parts(self, value: Any) -> object:
        if isinstance(value, CodeType):
            return _steps(value)
        if isinstance(value, FunctionType):
            self.functions.append(value)
            return _full_name(value), value.__code__, _captured(value)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            return _full_name(value), _own_members(value)
        if isinstance(value, staticmethod | classmethod):
            return value.__func__
        if isinstance(value, property):
            return value.fget
        if isinstance(value, functools.cached_property):
            return value.func
        if type(value).__name__ == "PjitFunction":  # Its pickle has the name of the cell's file.
            return value.__wrapped__
        if type(value).__name__ == "FlaxId":  # A count in the process. It tells shared layers.
            return self._flax_ids.setdefault(value, len(self._flax_ids))
        with contextlib.suppress(TypeError, pickle.PicklingError):
            return _reduced(value)
        return cloudpickle.dumps(value)


def _module_of(value: object) -> str:
    return getattr(value, "__module__", None) or "__main__"


def _full_name(value: type | FunctionType) -> str:
    return f"{_module_of(value)}:{value.__qualname__}"


def _own_members(kind: type) -> object:
    """What tells apart the classes that one function makes, which may all have one name."""
    name, module = kind.__qualname__, sys.modules.get(kind.__module__)
    is_named = "<locals>" not in name and hasattr(module, name.partition(".")[0])
    if is_named or kind.__module__ == "builtins":
        return None
    # Python and libraries keep caches and addresses in private members, such as `__doc__`.
    members = {
        name: each
        for name, each in vars(kind).items()
        if not name.startswith("_")
        or isinstance(each, FunctionType)
        or (_is_constant(each) and not name.endswith("__"))
    }
    return kind.__bases__, members


def _reduced(value: Any) -> list[object]:
    """What a pickle would hold. An iterator of the user's is not used up by it."""
    parts = value.__reduce_ex__(4)
    if isinstance(parts, str):  # The name of a global, such as `math.tanh` or `numpy.tanh`.
        return [_module_of(value), parts]
    # The fourth and the fifth part are new iterators over the value's items.
    return [*parts[:3], *(list(items or ()) for items in parts[3:5])]


def _steps(code: CodeType) -> list[tuple[str, object]]:
    """Without what depends on the cell: its lines, and whether a module is imported in it too."""
    kept = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    offsets = [each.offset for each in kept]
    return [
        (
            each.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
            bisect.bisect_left(offsets, each.argval) if each.opcode in dis.hasjrel else each.argval,
        )
        for each in kept
    ]


def _captured(function: FunctionType) -> list[object]:
    captured: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            captured.append(cell.cell_contents)
    return captured
