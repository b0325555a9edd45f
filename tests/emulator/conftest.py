import logging

import pytest

from tests.emulator import discovery
from tests.emulator.gce import Compute
from tests.emulator.gke import Gke
from tests.emulator.wire import Api
from tpukit._clock import SimulatedClock
from tpukit._emulator import EmulatedCloud


@pytest.fixture
def clock():
    return SimulatedClock(1_800_000_000)


@pytest.fixture
def cloud(clock, caplog):
    """An emulator that logs no error of its own during the test."""
    with EmulatedCloud(clock=clock) as cloud:
        yield cloud
    records = [*caplog.get_records("call"), *caplog.get_records("teardown")]
    assert [each.getMessage() for each in records if each.levelno >= logging.ERROR] == []


@pytest.fixture
def api(cloud):
    return Api(cloud)


@pytest.fixture
def alpha(cloud):
    return Api(cloud, version="v2alpha1")


@pytest.fixture
def documented(cloud):
    """Holds every call of the test that succeeded to Google's discovery documents."""
    yield
    for call in cloud.calls:
        if call.status == 200:
            discovery.check_call(call)


@pytest.fixture
def gce(cloud, documented):
    return Compute(cloud)


@pytest.fixture
def gke(cloud, documented):
    return Gke(cloud)
