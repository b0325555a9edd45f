"""ipykernel, with one more kind of request, on sockets that only this user can reach."""

from __future__ import annotations

import asyncio
import collections
import fcntl
import hashlib
import importlib
import inspect
import json
import os
import sys
import traceback
import uuid
from pathlib import Path
from typing import Any

import zmq
from ipykernel.iostream import IOPubThread
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.compilerop import CachingCompiler
from traitlets.config import Config

_work: Any = importlib.import_module("tpukit_kernel")
_PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4, "hb": 5}
# Outcomes wait for a caller whose connection has dropped. The latest two may be of any size.
_KEPT_BYTES = 64 << 20
_KEPT_OUTCOMES = 256
# ZeroMQ's default would drop output once a slow network is 1,000 messages behind.
_QUEUED_MESSAGES = 100_000


class _Compiler(CachingCompiler):
    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        """A name that is the same on every host. ipykernel's name has the process id in it.

        With JAX 0.12, programs whose source files differ in name hang in their first collective.
        """
        return f"<cell {hashlib.sha256(raw_code.encode(errors='replace')).hexdigest()[:12]}>"


class _Shell(ZMQInteractiveShell):  # type: ignore[misc]
    def init_instance_attrs(self) -> None:
        self.compiler_class = _Compiler
        super().init_instance_attrs()

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """The client reports a failure; IPython's own report would show it a second time."""

    showsyntaxerror = showtraceback

    def ask_exit(self) -> None:
        """End the cell, and not the kernel with all its state."""
        sys.exit()


def _names(namespace: dict[str, Any], path: str) -> list[str]:
    """The names under a dotted path. No property is read, since one could wait for other hosts."""
    if not path:
        return [name for name in namespace if isinstance(name, str)]
    first, *rest = path.split(".")
    try:
        value = namespace[first]
        for name in rest:
            value = inspect.getattr_static(value, name)
    except (KeyError, AttributeError):
        return []
    return [] if inspect.isdatadescriptor(value) else dir(value)


class _Kernel(IPythonKernel):  # type: ignore[misc]
    shell_class = _Shell
    msg_types = (*IPythonKernel.msg_types, "tpukit_request")

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.pending: tuple[Any, ...] | None = None
        self._begun: set[str] = set()
        self._outcomes: collections.OrderedDict[str, dict[str, Any]] = collections.OrderedDict()

    def pre_handler_hook(self) -> None:
        """Do nothing. With ipykernel's hooks, an interrupt just after a call loses its outcome."""

    post_handler_hook = pre_handler_hook

    async def tpukit_request(self, stream: Any, ident: Any, request: dict[str, Any]) -> None:
        """Answer `greet`, `names`, `call`, `cell` or `collect`, in the order they came."""
        try:
            reply = dict(await self._answer(request["content"], request["buffers"]))
        except Exception:
            reply = {"fault": traceback.format_exc()}
        buffers = reply.pop("buffers", None)
        self.session.send(stream, "tpukit_reply", reply, request, ident, buffers=buffers)

    async def _answer(self, settings: dict[str, Any], buffers: list[Any]) -> dict[str, Any]:
        if settings["action"] == "greet":
            # The secrets of earlier callers are still here, and the new one must mask them too.
            return {"secrets": _work.secrets()}
        if settings["action"] == "names":
            return {"names": _names(self.shell.user_ns, settings["path"])}
        tag = settings["tag"]
        if tag not in self._begun:
            if settings["action"] == "collect":
                return {"never_ran": True}
            payload = self._staged(tag) if settings.get("is_staged") else buffers[0]
            if payload is None:
                return {"never_ran": True}
            self._begun.add(tag)
            events = asyncio.get_running_loop()
            done = events.create_future()
            self.pending = done, settings, payload
            events.stop()
            self._keep(tag, await done)
        replaced = {"fault": "the call ended, but later ones have replaced its result"}
        return self._outcomes.get(tag, replaced)

    def _staged(self, tag: str) -> bytes | None:
        """The arguments that `staging.receive` has stored, if they are still there."""
        path = Path(__file__).with_name(f"arguments-{tag}")
        try:
            with open(path, "rb") as file:
                path.unlink()
                return file.read()
        except OSError:
            return None

    def _keep(self, tag: str, outcome: dict[str, Any]) -> None:
        kept = self._outcomes
        kept[tag] = outcome
        size = sum(len(data) for each in kept.values() for data in each.get("buffers", ()))
        while len(kept) > _KEPT_OUTCOMES or (len(kept) > 2 and size > _KEPT_BYTES):
            size -= sum(map(len, kept.popitem(last=False)[1].get("buffers", ())))

    def work(self) -> None:
        """Run the pending call while the event loop is stopped.

        So the user's code has the main thread, and can use `asyncio.run`, as in a script.
        """
        assert self.pending
        (done, settings, payload), self.pending = self.pending, None
        try:
            done.set_result(_work.perform(settings, payload))
        except Exception as error:
            done.set_exception(error)
        asyncio.set_event_loop(done.get_loop())


class _App(IPKernelApp):  # type: ignore[misc]
    kernel_class = _Kernel
    outstream_class = None  # `output` takes its place.

    def load_config_file(self, *args: Any, **kwargs: Any) -> None:
        """Load no settings. They are for notebooks, and Colab's would load its own extensions."""

    def init_iopub(self, context: Any) -> None:
        """Open IOPub without ipykernel's TCP port for forks, which any user could write to."""
        socket = context.socket(zmq.PUB)
        socket.sndhwm = _QUEUED_MESSAGES
        socket.bind(f"ipc://{self.ip}-{self.iopub_port}")
        self.iopub_thread = IOPubThread(socket)
        self.iopub_thread.start()
        self.iopub_socket = self.iopub_thread.background_socket


def serve(folder: Path, sockets: Path) -> None:
    """Run the kernel. Nobody else may be able to enter either folder."""
    config = Config()
    config.HistoryManager.enabled = False
    # Remembered results of cells would keep their arrays on the chips.
    config.InteractiveShell.cache_size = 0
    config.InteractiveShell.display_page = True
    # The user's own profile and start-up files are for the user's notebooks.
    os.environ["IPYTHONDIR"] = str(folder / "ipython")
    app = _App.instance(
        config=config,
        connection_file=str(folder / "connection.json"),
        transport="ipc",
        ip=str(sockets / "socket"),
        log_level="CRITICAL",
        exec_PYTHONSTARTUP=False,
        **{f"{name}_port": port for name, port in _PORTS.items()},
    )
    app.initialize([])

    def publish(name: str, text: str) -> None:
        app.session.send(app.iopub_socket, "stream", {"name": name, "text": text})

    _work.start(folder, app.shell, publish)
    state = {
        **{name: f"{app.ip}-{_PORTS[name]}" for name in ("shell", "iopub")},
        "key": app.session.key.decode(),
        "reads_staged": True,
        "ident": uuid.uuid4().hex,
        "pid": os.getpid(),
        "supervisor": os.getppid(),
        "python": "{}.{}".format(*sys.version_info),
        "program": os.path.realpath(sys.executable),
        # Removed from argv, since the user's code may parse the command line.
        "protocol": int(sys.argv.pop()),
    }
    os.truncate(folder / "crash.log", 0)  # Start-up warnings would look like a crash's cause.
    (folder / "state").write_text(json.dumps(state))
    # Holding this lock shows that the kernel is alive.
    fcntl.lockf(os.open(folder / "alive", os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX)
    app.start()
    while app.kernel.pending:
        app.kernel.work()
        app.io_loop.start()
