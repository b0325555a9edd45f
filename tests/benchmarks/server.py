"""The emulator, apart from the process that is measured."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys


@contextlib.contextmanager
def emulator():
    """In a process of its own, so that its memory and its share of the GIL are not the client's."""
    command = [sys.executable, "-m", "tpukit", "emulator"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            wanted = {"TPUKIT_ENDPOINT", "TPUKIT_TOKEN", "GOOGLE_CLOUD_PROJECT"}
            while wanted:
                name, _, value = shlex.split(next(server.stdout))[1].partition("=")
                os.environ[name] = value
                wanted.discard(name)
            yield
        finally:
            server.send_signal(signal.SIGINT)
