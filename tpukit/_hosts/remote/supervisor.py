"""Runs an ipyparallel controller and one engine, and ends each with the other.

Every host has its own controller, so no engine depends on another machine or on a tunnel.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import secrets
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent
_COMMON = [f"--profile-dir={_FOLDER}", "--log-level=ERROR", "--location=127.0.0.1"]


def main() -> None:
    # Imported once, before the fork, since importing is most of the start-up time.
    from ipyparallel.controller.app import IPController
    from ipyparallel.controller.hub import Hub
    from ipyparallel.engine.app import IPEngine

    register = Hub.register_engine

    def register_at_once(hub: Any, sender: Any, message: dict[str, Any]) -> None:
        """The library waits for the engine's second heartbeat, which takes seconds."""
        register(hub, sender, message)
        hub.finish_registration(message["content"]["uuid"].encode())

    def controller() -> None:
        Hub.register_engine = register_at_once
        # It would keep all output, which the engine logs.
        Hub.monitor_iopub_message = lambda *_: None
        threading.excepthook = lambda failure: os._exit(1)
        IPController.launch_instance(
            [
                *_COMMON,
                "--ip=127.0.0.1",
                "--usethreads",
                "--IPController.db_class=tpukit_results.Results",
                "--IPController.enable_curve=True",
                # Without one, every client warns that its messages are unsigned.
                f"--Session.key={secrets.token_hex(16)}",
                "--IPController.broadcast_scheduler_depth=0",
                "--TaskScheduler.scheme_name=none",
                # The supervisor sees a death at once; heartbeats could only be wrong about one.
                "--HeartMonitor.max_heartmonitor_misses=1000000000",
            ]
        )

    def engine() -> None:
        os.setpgid(0, 0)
        faulthandler.enable(os.dup(2), all_threads=False)
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        app = IPEngine.instance()
        app.initialize(
            [
                *_COMMON,
                "--IPEngine.wait_for_url_file=120",
                "--IPEngine.enable_nanny=False",
                "--IPEngine.max_heartbeat_misses=0",
                "--HistoryManager.enabled=False",
                # Remembered results of cells would keep their arrays on the chips.
                "--InteractiveShell.cache_size=0",
                "--InteractiveShell.display_page=True",
            ]
        )
        redirect_output = app.redirect_output

        def go_live(iopub: socket.socket) -> None:
            # What is captured is echoed to these, and the kernel keeps a log of its own.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, 1)
            os.dup2(nowhere, 2)
            redirect_output(iopub)
            importlib.import_module("tpukit_kernel").start(_FOLDER, app.ident)

        app.redirect_output = go_live
        app.start()

    children = {_fork(controller): "Its controller"}
    while not (_FOLDER / "security" / "ipcontroller-engine.json").exists():
        if os.waitpid(-1, os.WNOHANG)[0]:
            sys.exit("The controller did not start.")
        time.sleep(0.01)
    engine_pid = _fork(engine)
    pid, status = os.wait()
    with contextlib.suppress(OSError):
        os.killpg(engine_pid, signal.SIGKILL)
    if os.WIFSIGNALED(status):
        how = f"was killed by {signal.Signals(os.WTERMSIG(status)).name}"
    else:
        how = f"exited with code {os.WEXITSTATUS(status)}"
    (_FOLDER / "exit").write_text(f"{children.get(pid, 'It')} {how}.")
    os.killpg(0, signal.SIGKILL)


def _fork(work: Callable[[], None]) -> int:
    pid = os.fork()
    if pid:
        return pid
    try:
        work()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    main()
