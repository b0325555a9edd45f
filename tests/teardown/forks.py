"""Owners that are cheap to start, since they and their guards are forks of a warm process."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.teardown import warm
from tests.teardown.owners import PRELUDE, Owners
from tpukit._lifecycle.process import Process, _started

_ROOT = Path(__file__).parents[2]


def process_of(pid):
    return Process(Process.current().machine, pid, _started(pid) or "never")


class ForkServer:
    """The process of which `ForkedOwners` can have forks, in place of new interpreters."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder = stack.enter_context(tempfile.TemporaryDirectory())
            command = [sys.executable, "-u", "-m", warm.__name__, "serve", self.folder]
            server = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, cwd=_ROOT
            )
            stack.enter_context(server)
            stack.callback(server.kill)
            self._process = psutil.Process(server.pid)
            stack.callback(self.end_forks)
            assert server.stdout.readline() == b"ready\n"
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def end_forks(self, pids=None):
        for pid in [each.pid for each in self._process.children()] if pids is None else pids:
            with contextlib.suppress(psutil.Error):
                if (fork := psutil.Process(pid)).ppid() == self._process.pid:
                    fork.kill()


class _Fork:
    """What the kill test uses of `Popen`. Only its parent could learn its exit status."""

    def __init__(self, pid):
        self.pid, self._process = pid, process_of(pid)

    def poll(self):
        return "ended" if self._process.has_ended() else None

    def wait(self):
        while self.poll() is None:
            time.sleep(0.1)

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self.pid, number)


class ForkedOwners(Owners):
    """A script's standard input and output are closed."""

    def __init__(self, cloud, home, server):
        super().__init__(cloud, home)
        self._server = server

    def __enter__(self):
        self._stack.callback(lambda: self._server.end_forks(map(int, self.read(warm.PIDS).split())))
        return self

    def script(self, program, **variables):
        with open(os.devnull, "r+b") as nothing, (self.home / "stderr.log").open("a") as log:
            streams = [nothing.fileno(), nothing.fileno(), log.fileno()]
            environment = self.environment | variables
            fork = _Fork(warm.fork(self._server.folder, PRELUDE + program, environment, streams))
        self._stack.callback(fork.send_signal, signal.SIGKILL)
        return fork
