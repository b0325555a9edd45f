"""What the engine is asked to apply: `greet`, `call` and `cell`."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import hashlib
import importlib
import json
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from zipimport import zipimporter

_BURST = 4 << 20
_RATE = 1 << 18


class _Output:
    """Logs all that is printed, and lets through to the client no more than it can take."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.secrets: list[str] = []
        self.withheld = 0
        self._log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.refill()

    def refill(self) -> None:
        self._allowance, self._refilled, self.withheld = float(_BURST), time.monotonic(), 0

    def _record(self, text: str) -> str:
        """Log text, and give back an end that has to wait because it may begin a secret."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        starts = (each[:size] for each in self.secrets for size in range(1, len(each)))
        held = max(filter(text.endswith, starts), key=len, default="")
        # A full disk must not make print() raise.
        with contextlib.suppress(OSError):
            os.write(self._log, text[: len(text) - len(held)].encode(errors="replace"))
        return held

    def tap(self, stream: Any, descriptor: int) -> None:
        send, owner, held = stream.write, os.getpid(), ""

        def write(text: str) -> int:
            nonlocal held
            if not isinstance(text, str):
                raise TypeError(f"write() argument must be str, not {type(text).__name__}")
            if os.getpid() != owner:
                # A forked child, such as a data loader's, has no sockets; the parent reads this.
                os.write(descriptor, text.encode(errors="replace"))
                return len(text)
            held = self._record(held + text)
            now = time.monotonic()
            self._allowance = min(self._allowance + (now - self._refilled) * _RATE, _BURST)
            self._refilled = now
            if len(text) <= self._allowance:
                send(text)
                self._allowance -= len(text)
            else:
                self.withheld += len(text)
            return len(text)

        stream.write = write


_output: _Output
_module_versions: dict[str, str] = {}
_variables: dict[str, str] = {}
_users_loop = asyncio.new_event_loop()


def start(folder: Path, ident: str) -> None:
    """Tell clients how to connect, and hold the lock that says that this process lives."""
    global _output
    _output = _Output(folder / "output.log")
    _output.tap(sys.stdout, 1)
    _output.tap(sys.stderr, 2)
    shell = _shell()
    # The client reports a failure; IPython's own report would show it a second time.
    shell.showtraceback = shell.showsyntaxerror = lambda *args, **kwargs: None
    # exit() would end the engine after its cell had succeeded, and all its state with it.
    shell.ask_exit = sys.exit
    shell.compile.get_code_name = _cell_name
    _send_less(shell.kernel)
    state = json.loads((folder / "security" / "ipcontroller-client.json").read_text())
    state.update(ident=ident, pid=os.getpid(), python="{}.{}".format(*sys.version_info))
    (folder / "state").write_text(json.dumps(state))
    fcntl.lockf(os.open(folder / "alive", os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX)


def _send_less(kernel: Any) -> None:
    """Nobody reads when a call began, and relaying and parsing that is much of a small cell."""
    describe, publish = kernel.init_metadata, getattr(kernel, "_publish_status", None)
    kernel.init_metadata = lambda parent: describe(parent) | {"started": None}
    if publish:
        kernel._publish_status = lambda status, *args, **kwargs: (
            None if status == "busy" else publish(status, *args, **kwargs)
        )


def _cell_name(raw_code: str, transformed_code: str, number: int) -> str:
    """The same on every host, where ipykernel's has the process id.

    With JAX 0.12, programs whose source files differ in name hang in their first collective.
    """
    return f"<cell {hashlib.sha256(raw_code.encode(errors='replace')).hexdigest()[:12]}>"


def greet() -> None:
    """Its answer shows that the engine is connected and has nothing else to do."""
    _ignore_interrupts()


def call(settings: dict[str, Any], payload: bytes) -> dict[str, Any]:
    """The outcome of a pickled function with its arguments."""
    return _outcome(_call, settings, payload)


def cell(settings: dict[str, Any], payload: bytes) -> dict[str, Any]:
    """The outcome of a cell's pickled code, with the variables to set and the names to fetch."""
    return _outcome(_cell, settings, payload)


def _ignore_interrupts() -> None:
    """One that came outside the user's code would lose the outcome."""
    signal.signal(signal.SIGINT, lambda *_: None)


def _outcome(work: Callable[..., Any], settings: dict[str, Any], payload: bytes) -> dict[str, Any]:
    outcome: dict[str, Any] = {}
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _enter(settings)
            pickler = importlib.import_module("tpukit_pickling").Pickler()
            with _outside_the_event_loop():
                pickler.dump(work(*pickle.loads(payload)))
            outcome.update(value=pickler.file.getvalue(), parts=pickle.dumps(pickler.parts))
        finally:
            _ignore_interrupts()
    except BaseException as error:
        outcome.update(error=_traceback(error))
    outcome.update(in_cluster=_keep_jax_runtime(), withheld=_output.withheld, log=str(_output.path))
    return outcome


@contextlib.contextmanager
def _outside_the_event_loop() -> Iterator[None]:
    """Let `await` and `asyncio.run`, which checkpointing libraries use, work as in a script.

    The engine's loop is blocked meanwhile, and asyncio has no public way to set a loop aside.
    """
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    if task:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    asyncio.set_event_loop(_users_loop)
    try:
        yield
    finally:
        asyncio.set_event_loop(loop)
        asyncio._set_running_loop(loop)
        if task:
            asyncio._enter_task(loop, task)


def _enter(settings: dict[str, Any]) -> None:
    for name, value in settings["variables"].items():
        # What a cell has set stays, and so does tpukit's own folder at the head of a search path.
        extended = name.endswith("PATH") and os.environ.get(name, "").endswith(f":{value}")
        if _variables.get(name) != value and not extended:
            os.environ[name] = value
        _variables[name] = value
    _output.secrets = sorted({*_output.secrets, *settings["secrets"]}, key=len, reverse=True)
    _output.refill()
    for name, version in settings["modules"].items():
        if _module_versions.get(name) != version:
            for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[loaded]
            _module_versions[name] = version
    _notice_new_files()


def _notice_new_files() -> None:
    """Let imports find what has been uploaded or installed since the last one."""
    cache = sys.path_importer_cache
    # Python would read each archive's whole directory again, which takes longer than a cell.
    archives = {k: cache.pop(k) for k, v in list(cache.items()) if isinstance(v, zipimporter)}
    importlib.invalidate_caches()
    cache.update(archives)


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython()


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    finally:
        _shell().events.trigger("post_execute")  # Shows figures, as the end of a cell does.


def _cell(code: str, sent: dict[str, Any], fetched: list[str]) -> dict[str, Any]:
    shell = _shell()
    shell.user_ns.update(sent)
    shell.run_cell(code, store_history=True).raise_error()
    for name in fetched:
        if name not in shell.user_ns:
            raise NameError(f"There is no variable {name!r} to fetch.")
    return {name: shell.user_ns[name] for name in fetched}


def _traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if frame.filename != __file__ and not frame.filename.endswith("interactiveshell.py")
    ]
    return "".join(report.format())[-20_000:].rstrip()


def _keep_jax_runtime() -> bool:
    """Once JAX has joined its cluster, make joining again do nothing, where it would raise."""
    module: Any = sys.modules.get("jax._src.distributed")
    if getattr(getattr(module, "global_state", None), "client", None) is None:
        return False
    original = module.initialize
    if not hasattr(original, "tpukit"):

        def initialize(*args: Any, **kwargs: Any) -> None:
            if module.global_state.client is None:
                original(*args, **kwargs)

        initialize.__dict__["tpukit"] = True
        for namespace in (vars(module), vars(sys.modules["jax.distributed"]), _shell().user_ns):
            namespace.update({k: initialize for k, v in namespace.items() if v is original})
    return True
