"""The finished results of a named sweep: a file for each, on this machine."""

from __future__ import annotations

import bisect
import contextlib
import dis
import functools
import hashlib
import inspect
import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tpukit._locks import LockFile, new_lock
from tpukit.errors import ConflictError, TpukitError

_FILLERS = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
_lock = new_lock()
_in_use: set[Path] = set()


class KeptResults:
    """Each file is a pickled dict, with `result`, `attempts`, `seconds` and `function`."""

    def __init__(self, home: Path, project: str, name: str) -> None:
        self.name = name
        self.folder = home / "sweeps" / project.replace(":", "_") / name

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other threads and kernels from running this sweep, which would pay for it twice."""
        busy = ConflictError(
            f"The sweep {self.name} is already running on this machine.",
            hint="Wait for it, interrupt it, or give this one another name.",
        )
        with contextlib.ExitStack() as stack:
            with _lock:
                if self.folder in _in_use:
                    raise busy
                _in_use.add(self.folder)
            stack.callback(_in_use.discard, self.folder)
            file = LockFile(self.folder / "lock")
            if file.descriptor is None:
                raise TpukitError(
                    f"The results of {self.name} cannot be kept in {self.folder}.",
                    hint="Set TPUKIT_HOME to a folder that you can write.",
                )
            stack.callback(os.close, file.descriptor)
            if not file.set(0, locked=True):
                raise busy
            yield

    def load(self, key: str) -> dict[str, Any] | None:
        with contextlib.suppress(FileNotFoundError), open(self._path(key), "rb") as file:
            record = pickle.load(file)
            return {each: record[each] for each in ("result", "attempts", "seconds", "function")}
        return None

    def save(self, key: str, record: Mapping[str, Any]) -> None:
        """A crash or a full disk leaves no half of a result."""
        descriptor, part = tempfile.mkstemp(".part", dir=self.folder)
        try:
            with open(descriptor, "wb") as file:
                cloudpickle.dump(dict(record), file)
            os.replace(part, self._path(key))
        finally:
            Path(part).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.pickle"


def digest(value: object) -> str:
    """The same for equal values in any process, which a pickle is not."""
    return hashlib.sha256(repr(_plain(value, ())).encode()).hexdigest()[:32]


def code_digest(function: object) -> str:
    """`digest`, with the constants and the helper functions that it uses from its own file."""
    found: dict[str, object] = {}
    pending = [_unwrapped(function)]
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
    return digest([function, found])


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


def _plain(value: Any, parents: tuple[int, ...]) -> object:
    if id(value) in parents:
        return "cycle"
    plain = functools.partial(_plain, parents=(*parents, id(value)))
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if type(value) is float and value.is_integer():  # A DataFrame turns 1 into 1.0.
        return int(value)
    if value is None or type(value) in (bool, int, float, complex, str):
        return value
    if isinstance(value, bytes | bytearray):
        return "bytes", hashlib.sha256(value).hexdigest()
    kind = _full_name(type(value))
    if isinstance(value, Mapping):
        return kind, sorted(repr((plain(key), plain(each))) for key, each in value.items())
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(plain(each)) for each in value)
    if isinstance(value, list | tuple):
        return kind, [plain(each) for each in value]
    if isinstance(value, CodeType):
        return plain(_steps(value))
    if isinstance(value, FunctionType):
        return plain([_full_name(value), value.__code__, _captured(value)])
    if isinstance(value, ModuleType):
        return kind, value.__name__
    if isinstance(value, type):
        return "class", _full_name(value), plain(_own_members(value))
    with contextlib.suppress(TypeError, pickle.PicklingError):
        return plain(_reduced(value))
    return plain(cloudpickle.dumps(value))


def _full_name(value: type | FunctionType) -> str:
    return f"{value.__module__ or '__main__'}:{value.__qualname__}"


def _own_members(kind: type) -> list[object]:
    """What tells apart the classes that one function makes, which all have one name."""
    if "<locals>" not in kind.__qualname__:
        return []
    members = vars(kind).items()
    kept = {k: v for k, v in members if isinstance(v, FunctionType) or _is_constant(v)}
    return [kind.__bases__, {k: v for k, v in kept.items() if k != "__firstlineno__"}]


def _reduced(value: Any) -> list[object]:
    """What a pickle would hold. An iterator of the user's is not used up by it."""
    parts = value.__reduce_ex__(4)
    if isinstance(parts, str):  # The name of a global, such as `math.tanh` or `numpy.tanh`.
        return [getattr(value, "__module__", None) or type(value), parts]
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
