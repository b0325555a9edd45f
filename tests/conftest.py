"""Keeps every test away from Google Cloud, and from the user's own files."""

import ast
import ipaddress
import os
import signal
import sys

import pytest

import tpukit
from tests import outside, tiers
from tests.system.cloud import SystemCloud
from tpukit._locks import new_lock
from tpukit._pytest import end_guards

os.environ.update(
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    GCE_METADATA_ROOT="127.0.0.1:9",
    CLOUDSDK_CORE_CHECK_GCE_METADATA="false",
    CLOUDSDK_CORE_DISABLE_USAGE_REPORTING="true",
    CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK="true",
    RAY_USAGE_STATS_ENABLED="0",
)
for _name in list(os.environ):
    if _name.startswith(("TPUKIT_", "GOOGLE_", "GCLOUD_")) or _name == "CLOUDSDK_CORE_PROJECT":
        del os.environ[_name]


def _is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "", "localhost")


def _refuse_beyond_loopback(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if not _is_loopback(host.decode() if isinstance(host, bytes) else host):
        raise ConnectionRefusedError(f"tests stay on loopback, and {host!r} is beyond it")


sys.addaudithook(_refuse_beyond_loopback)
# A background job starts with Ctrl-C ignored, and hands that down to what it runs.
signal.signal(signal.SIGINT, signal.default_int_handler)


# pytest parses each tpukit module that a thread imports. In early releases of Python 3.11 and 3.12,
# two threads that parse at once can get a SystemError.
if sys.version_info < (3, 12, 2):
    _parsing, _parse = new_lock(), ast.parse

    def _parse_in_turn(*args, **kwargs):
        with _parsing:
            return _parse(*args, **kwargs)

    ast.parse = _parse_in_turn


@pytest.hookimpl(tryfirst=True)  # Before -m selects by mark.
def pytest_collection_modifyitems(items):
    for item in items:
        if tiers.is_slow(item.nodeid):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        outside.require(*mark.args)


@pytest.fixture(autouse=True, scope="session")
def no_guard_stays(tmp_path_factory):
    """Ends this run's guards. One whose emulator stopped during a delete would try for ever."""
    yield
    for log in tmp_path_factory.getbasetemp().glob("*/*/guard.log"):
        end_guards(log.parent)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty TPUKIT_HOME, and no gcloud login to find."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("TPUKIT_HOME", str(folder / "tpukit"))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(folder / "gcloud"))
    return folder / "tpukit"


@pytest.fixture
def cloud():
    """The emulator in real time, as the default session's cloud."""
    with tpukit.emulator.Emulator() as emulator:
        yield emulator


@pytest.fixture
def system():
    """The emulator in real time, with system hosts as its workers: see tests/system."""
    outside.require("system")
    with SystemCloud() as emulator:
        yield emulator


@pytest.fixture
def sim():
    """The emulator on a simulated clock, where waiting takes no time and hosts do not boot."""
    clock = tpukit.emulator.SimulatedClock()
    with tpukit.emulator.Emulator(clock=clock, startup_scripts=False) as emulator:
        yield emulator
