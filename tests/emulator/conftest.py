import logging

import pytest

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
