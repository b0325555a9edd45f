"""Pickles a call's arguments, and unpickles its results or saves them if that fails."""

from __future__ import annotations

import functools
import os
import pickle
import site
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from tpukit._hosts.remote import pickling, portable
from tpukit._hosts.ssh import scripts
from tpukit._locks import new_lock
from tpukit.errors import InvalidSpecError, RemoteError

# cloudpickle's list of modules that go by value is global.
_registering = new_lock()
_LONG_TEXT = 1 << 20

# Returns the local working folder, if any, and the paths in it that the hosts also have.
WorkdirFiles = Callable[[], tuple[Path, Collection[str]] | None]
PickledResults = Sequence[tuple[bytes, bytes, str | None]]


@dataclass(frozen=True)
class Payload:
    """What is sent for a call or a cell.

    Attributes:
        pieces: The pickle, in order. They are never joined here, which would be another copy.
        has_code: Whether it holds bytecode, which only this version of Python can run.
        roots: The folders, within the working folder, from which it imports.
    """

    pieces: Sequence[bytes] = field(repr=False)
    has_code: bool
    roots: list[str]

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))


class _Pieces(list[bytes]):
    """A file for a pickler. It shares large `bytes` with their owner, and copies the rest."""

    def write(self, data: bytes | bytearray | pickle.PickleBuffer) -> None:
        self.append(bytes(data.raw() if isinstance(data, pickle.PickleBuffer) else data))


@functools.cache
def _is_local(file: str) -> bool:
    installed = [*sysconfig.get_paths().values(), *site.getsitepackages()]
    path = Path(file)
    return (
        path.suffix == ".py"
        and not {"site-packages", "dist-packages"} & set(path.parts)
        and not any(path.is_relative_to(each) for each in installed if "python" in Path(each).name)
    )


class _ArgumentPickler(pickling.ArrayPickler):
    """Sends by value whatever comes from a module of the user's that the hosts do not have."""

    def __init__(self, shipped: Collection[str], workdir: WorkdirFiles) -> None:
        super().__init__(_Pieces())
        self.registered: list[ModuleType] = []
        self.roots: list[str] = []
        self._workdir = functools.cache(workdir)
        self._shipped = {"__main__", *shipped, *cloudpickle.list_registry_pickle_by_value()}
        self._checked = {portable.__name__}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
            if name not in self._checked and not {name, name.partition(".")[0]} & self._shipped:
                self._checked.add(name)
                self._choose_transport(name)
        return super().reducer_override(value)

    def _choose_transport(self, name: str) -> None:
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        if not _is_local(file):
            return
        if (root := self._root_in_workdir(name, Path(file))) is not None:
            self.roots.append(root)
        else:
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self.registered.append(sys.modules[name])

    def _root_in_workdir(self, name: str, file: Path) -> str | None:
        """The folder from which the hosts can import the module, or None if they lack its file."""
        if not (workdir := self._workdir()):
            return None
        folder, file = workdir[0].resolve(), file.parent.resolve() / file.name
        if not file.is_relative_to(folder) or file.relative_to(folder).as_posix() not in workdir[1]:
            return None
        module = file.parent if file.stem == "__init__" else file.with_suffix("")
        parts, names = module.relative_to(folder).parts, tuple(name.split("."))
        return "/".join(parts[: -len(names)]) if parts[-len(names) :] == names else None


class _LongText:
    """Pickles as its text, with one encoded copy. pickle makes two of text that is not ASCII."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __reduce__(self) -> tuple[Any, ...]:
        codec = "utf-8", "surrogatepass"
        return str, (self._text.encode(*codec), *codec)


def _with_long_texts(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Only whole arguments are replaced. Looking inside them would slow every other call."""
    texts: dict[int, _LongText] = {}

    def argument(value: Any) -> Any:
        if type(value) is str and len(value) >= _LONG_TEXT and not value.isascii():
            return texts.setdefault(id(value), _LongText(value))
        return value

    def part(value: Any) -> Any:
        if type(value) is dict:
            return {name: argument(each) for name, each in value.items()}
        return tuple(map(argument, value)) if type(value) is tuple else value

    return tuple(map(part, parts))


def pack(parts: tuple[Any, ...], shipped: Collection[str], workdir: WorkdirFiles) -> Payload:
    """Pickle for the hosts, which can import the shipped modules and the working folder's.

    `parts` are the code, and the tuples and dicts that hold its arguments.
    """
    with _registering:
        pickler = _ArgumentPickler(shipped, workdir)
        try:
            pickler.dump(_with_long_texts(parts))
        except Exception as error:
            raise InvalidSpecError(
                f"This cannot be sent to the hosts: {error}",
                hint="Open files, locks and handles stay here, so make them inside the function. "
                "Ship a module that holds one with modules().",
            ) from error
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return Payload(tuple(pickler.file), pickler.has_code, pickler.roots)


def unpack(results: PickledResults, home: Path) -> list[Any]:
    """Unpickle each host's value. Results that cannot be read here are saved under `home`."""
    try:
        return portable.read(results)
    except portable.IncompleteArray:
        raise RemoteError(
            "The result holds an array that spans hosts, and not all of them returned it.",
            hint="Return it from every host, or gather it first with "
            "jax.experimental.multihost_utils.process_allgather.",
        ) from None
    except Exception as error:
        try:
            path = _keep(results, home / "results")
            kept = (
                f"It is kept in {path}. Where the hosts' packages are installed, pickle.load() "
                "reads that as a list in worker order."
            )
        except OSError as failure:
            kept = f"It could not be kept in a file either: {failure}."
        raise RemoteError(
            f"The work is done, but its result cannot be read here: {error}",
            hint=f"{kept} Plain values, NumPy arrays and DataFrames need no other package.",
        ) from error


class _SavedResults:
    """Pickles the results with the code that reads them, so that the file needs no tpukit."""

    def __init__(self, results: PickledResults) -> None:
        self._names = {"source": scripts.source("portable"), "results": results}

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(source) or read(results)", self._names)


def _keep(results: PickledResults, folder: Path) -> str:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, path = tempfile.mkstemp(".pickle", time.strftime("%Y%m%d-%H%M%S-"), folder)
    try:
        with open(descriptor, "wb") as file:
            pickle.dump(_SavedResults(results), file, protocol=5)
    except BaseException:
        os.unlink(path)
        raise
    return path
