"""Runs the contract on the emulator, over both APIs, with one host and with four.

`live.py` has the same fixtures for a real account.
"""

import pytest

import tpukit
from tests.scenes import A, remains


@pytest.fixture(params=["tpu-api", "compute"])
def route(request):
    return request.param


@pytest.fixture(params=["v6e-4", "v6e-16"])
def type(request):
    return request.param


@pytest.fixture
def zone():
    return A


@pytest.fixture
def name():
    return "contract"


@pytest.fixture
def spot(route, type, zone, name):
    return tpukit.tpu(type).via(route).zones(zone).name(name).spot().ttl("20m")


@pytest.fixture
def left(request):
    """Lists what remains. The cloud's hosts boot only for a test that asks for `hosts`."""
    if "hosts" in request.fixturenames:
        emulator = request.getfixturevalue("cloud")
    else:
        emulator = request.getfixturevalue("sim")
        emulator.delay(create=5, delete=3)
    return lambda: remains(emulator)


@pytest.fixture
def hosts():
    """The shortest ttl that suits them, and how many seconds it may take to have its effect."""
    return "2s", 120
