"""What runs inside the engine: calls and cells, each at most once."""

from __future__ import annotations

import fcntl
import importlib
import json
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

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

    def tap(self, stream: Any) -> None:
        send = stream.write

        def write(text: str) -> int:
            if not isinstance(text, str):
                raise TypeError(f"write() argument must be str, not {type(text).__name__}")
            logged = text
            for secret in self.secrets:
                logged = logged.replace(secret, "***")
            os.write(self._log, logged.encode(errors="replace"))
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
_performed: set[str] = set()
_latest: tuple[str, bytes] = ("", b"")
_module_versions: dict[str, str] = {}


def start(folder: Path, ident: str) -> None:
    """Tell clients how to connect, and hold the lock that says that this process lives."""
    global _output
    _output = _Output(folder / "output.log")
    _output.tap(sys.stdout)
    _output.tap(sys.stderr)
    state = json.loads((folder / "security" / "ipcontroller-client.json").read_text())
    state.update(ident=ident, pid=os.getpid(), python="{}.{}".format(*sys.version_info))
    (folder / "state").write_text(json.dumps(state))
    fcntl.lockf(os.open(folder / "alive", os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX)


def perform(header: bytes, payload: bytes) -> bytes:
    """Do a request, or give its outcome again to a client that lost the first reply."""
    global _latest
    # An interrupt that came outside the user's code would lose the outcome.
    signal.signal(signal.SIGINT, lambda *_: None)
    request = json.loads(header)
    if request is None:
        return b""
    if request["id"] == _latest[0]:
        return _latest[1]
    if request["id"] in _performed:
        return pickle.dumps({"error": "It ran, but another client's call replaced its result."})
    _performed.add(request["id"])
    _latest = "", b""
    outcome: dict[str, Any] = {}
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _enter(request)
            pickler = importlib.import_module("tpukit_pickling").Pickler()
            pickler.dump(_ACTIONS[request["action"]](*pickle.loads(payload)))
            outcome.update(value=pickler.file.getvalue(), parts=pickle.dumps(pickler.parts))
        finally:
            signal.signal(signal.SIGINT, lambda *_: None)
    except BaseException as error:
        outcome.update(error=_traceback(error))
    outcome.update(in_cluster=_keep_jax_runtime(), withheld=_output.withheld, log=str(_output.path))
    _latest = request["id"], pickle.dumps(outcome)
    return _latest[1]


def _enter(request: dict[str, Any]) -> None:
    os.environ.update(request["variables"])
    _output.secrets = sorted({*_output.secrets, *request["secrets"]}, key=len, reverse=True)
    _output.refill()
    for name, version in request["modules"].items():
        if _module_versions.get(name) != version:
            for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[loaded]
            _module_versions[name] = version
    # Files may have been uploaded or installed since the last import.
    importlib.invalidate_caches()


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
    # The client reports the failure; IPython's own report would show it a second time.
    shell.showtraceback = shell.showsyntaxerror = lambda *args, **kwargs: None
    shell.run_cell(code, store_history=True).raise_error()
    for name in fetched:
        if name not in shell.user_ns:
            raise NameError(f"There is no variable {name!r} to fetch.")
    return {name: shell.user_ns[name] for name in fetched}


_ACTIONS: dict[str, Any] = {"call": _call, "cell": _cell}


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
