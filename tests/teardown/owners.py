"""Real processes that own resources on an emulator in this one, and their guards."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile

from jupyter_client import KernelManager

from tpukit._lifecycle.process import Process
from tpukit._pytest import end_guards

PRELUDE = """
import os, sys, time, warnings, tpukit
warnings.filterwarnings("ignore", ".*guard can die together")
A, B = "us-east5-a", "us-east5-b"
small = tpukit.tpu("v6e-4").zones(A)
"""


class Owners:
    """Starts owners that share one TPUKIT_HOME, and on leaving ends them and their guards."""

    def __init__(self, cloud, home):
        self.home = home
        self.environment = {**os.environ, **cloud.environment(), "TPUKIT_HOME": str(home)}
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self._stack.callback(end_guards, self.home)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def script(self, program, **variables):
        """Its standard error is in `stderr.log`."""
        self.home.mkdir(exist_ok=True)
        with (self.home / "stderr.log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", PRELUDE + program],
                env=self.environment | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self._stack.enter_context(process)
        self._stack.callback(kill_group, process)
        return process

    def kernel(self, cell):
        """A real Jupyter kernel that is running that cell."""
        # TCP ports are picked before the kernel binds them, and another test can take one.
        sockets = self._stack.enter_context(tempfile.TemporaryDirectory())
        manager = KernelManager(kernel_name="python3", transport="ipc", ip=f"{sockets}/kernel")
        manager.start_kernel(env=self.environment, stderr=subprocess.DEVNULL)
        self._stack.callback(lambda: manager.has_kernel and manager.shutdown_kernel(now=True))
        client = manager.client()
        client.start_channels()
        self._stack.callback(client.stop_channels)
        client.wait_for_ready(timeout=120)
        client.execute(PRELUDE + cell)
        return manager

    def query(self, statement):
        if not (self.home / "ledger.sqlite3").exists():
            return []
        with contextlib.closing(sqlite3.connect(self.home / "ledger.sqlite3", timeout=60)) as db:
            db.isolation_level = None
            tables = db.execute("SELECT name FROM sqlite_master").fetchall()
            return db.execute(statement).fetchall() if tables else []

    def read(self, name):
        return (self.home / name).read_text() if (self.home / name).exists() else ""

    def guards(self):
        """Those that are on duty and alive."""
        listed = [Process.parse(text) for (text,) in self.query("SELECT process FROM guards")]
        return [guard for guard in listed if not guard.has_ended()]


def kill_group(process):
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
