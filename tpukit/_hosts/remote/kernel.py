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
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from zipimport import zipimporter

_output: Any
_folder: Path
_activity: int
_streams: dict[str, Any] = {}
_module_versions: dict[str, str] = {}
_variables: dict[str, str] = {}
_users_loop = asyncio.new_event_loop()


def start(folder: Path, ident: str) -> None:
    """Tell clients how to connect, and hold the lock that says that this process lives."""
    global _output, _folder, _activity
    _folder, _activity = folder, os.open(folder / "activity", os.O_WRONLY | os.O_CREAT)
    _announce("-", "idle")
    _streams.update(stdout=sys.stdout, stderr=sys.stderr)
    output = importlib.import_module("tpukit_output")
    sys.meta_path.insert(0, output.TextBars())
    _output = output.Output(folder / "output.log")
    _output.tap(sys.stdout, 1)
    _output.tap(sys.stderr, 2)
    shell = _shell()
    # The client reports a failure; IPython's own report would show it a second time.
    shell.showtraceback = shell.showsyntaxerror = lambda *args, **kwargs: None
    # exit() would end the engine after its cell had succeeded, and all its state with it.
    shell.ask_exit = sys.exit
    shell.compile.get_code_name = _cell_name
    shell.loop_runner = _run_to_its_end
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


def greet() -> list[str]:
    """Its answer shows that the engine is connected and has nothing else to do.

    It is what to mask, since the secrets of earlier callers are still here.
    """
    _ignore_interrupts()
    return list(_output.secrets)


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
    tag, process = settings["tag"], os.getpid()

    def interrupt(*_: object) -> None:
        if os.getpid() == process:
            _announce(tag, "interrupted")
        raise KeyboardInterrupt

    try:
        try:
            signal.signal(signal.SIGINT, interrupt)
            _announce(tag, "running")
            if (_folder / f"withdrawn-{tag}").exists():
                raise KeyboardInterrupt
            _enter(settings)
            pickler = importlib.import_module("tpukit_pickling").Pickler()
            with _outside_the_event_loop():
                pickler.dump(work(*pickle.loads(payload)))
            outcome.update(value=pickler.file.getvalue(), parts=pickle.dumps(pickler.parts))
        finally:
            _ignore_interrupts()
    except BaseException as error:
        if os.getpid() != process and isinstance(error, SystemExit):
            os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
        outcome.update(error=_traceback(error))
    if os.getpid() != process:  # A forked child must not go on as a second engine.
        os._exit(int("error" in outcome))
    _mend_streams()
    outcome.update(in_cluster=_keep_jax_runtime(), withheld=_output.withheld, log=str(_output.path))
    _announce(tag, "idle")
    return outcome


def _announce(tag: str, state: str) -> None:
    """For `engines.await_end`. Always as long, so that it is one write and needs no new space."""
    os.pwrite(_activity, f"{tag} {state} {_jax_runtime() is not None}".ljust(64).encode(), 0)


def _mend_streams() -> None:
    """The engine flushes both before it replies, and would never reply if that raised."""
    for name, original in _streams.items():
        try:
            getattr(sys, name).flush()
        except Exception:
            setattr(sys, name, original)


def _run_to_its_end(cell: Any) -> Any:
    """An interrupt only stops the loop, on which the cell would go on at the next `await`."""
    task = _users_loop.create_task(cell)
    try:
        return _users_loop.run_until_complete(task)
    except KeyboardInterrupt:
        if task.cancel():
            with contextlib.suppress(asyncio.CancelledError):
                _users_loop.run_until_complete(task)
        raise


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
    return str(_output.masked("".join(report.format())))[-20_000:].rstrip()


def _jax_runtime() -> Any:
    """JAX's module for it, once this process has joined a cluster."""
    module = sys.modules.get("jax._src.distributed")
    return module if getattr(getattr(module, "global_state", None), "client", None) else None


def _keep_jax_runtime() -> bool:
    """Once JAX has joined its cluster, make joining again do nothing, where it would raise."""
    module = _jax_runtime()
    if module is None:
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
