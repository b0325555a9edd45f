"""The emulator, apart from the process that is measured."""

import contextlib
import json
import os
import subprocess
import sys
from unittest import mock

from tests.trips import LATENCY

_SERVE = """
import json, sys, tpukit
with tpukit.emulator.Emulator() as cloud:
    cloud.latency(float(sys.argv[1]))
    print(json.dumps(cloud.environment()), flush=True)
    sys.stdin.read()
"""
_WANTED = ("TPUKIT_ENDPOINT", "TPUKIT_TOKEN", "GOOGLE_CLOUD_PROJECT")


@contextlib.contextmanager
def emulator(latency=LATENCY):
    """In a process of its own, so that its memory and its share of the GIL are not the client's."""
    command = [sys.executable, "-c", _SERVE, str(latency)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        variables = json.loads(server.stdout.readline())
        with mock.patch.dict(os.environ, {name: variables[name] for name in _WANTED}):
            yield
