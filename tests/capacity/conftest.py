"""A network in which a test makes some requests hang."""

import threading

import pytest

from tests.relay import relay, session_through
from tpukit._core import name_lookups
from tpukit._lifecycle import exchanges


class Network:
    """Holds back the requests that `hangs` picks, until `heal`. They then take effect."""

    def __init__(self, proxy, session):
        self.proxy, self.session, self.held = proxy, session, []
        self.hangs, self._healed = lambda method, path: False, threading.Event()
        self.heal = self._healed.set
        proxy.hook = self._hook

    def _hook(self, method, path):
        if self.hangs(method, path):
            self.held.append((method, path))
            self._healed.wait(120)

    def tpu(self, *zones):
        return self.session.tpu("v6e-4").zones(*zones)


@pytest.fixture
def network(cloud, monkeypatch):
    monkeypatch.setattr(name_lookups, "_STRAGGLER_SECONDS", 0.3)
    monkeypatch.setattr(exchanges, "_HANGING_SECONDS", 0.3)
    with relay(cloud) as proxy, session_through(proxy, cloud) as session:
        network = Network(proxy, session)
        try:
            yield network
        finally:
            network.heal()
