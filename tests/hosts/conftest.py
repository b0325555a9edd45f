import pytest

from tests import outside
from tests.hosts.sshd import Handle, Source, Sshd


@pytest.fixture
def start_sshd(tmp_path_factory):
    outside.require("sshd", "ssh")
    started = []

    def start(**variables):
        started.append(Sshd(tmp_path_factory.mktemp("host"), **variables))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def servers(start_sshd):
    return [start_sshd(), start_sshd()]


@pytest.fixture
def source(servers):
    return Source(servers)


@pytest.fixture
def connect(home):
    """Makes handles, as a new kernel would."""
    handles = []

    def connect(source, spec=None, **platform):
        handles.append(Handle(source, home, spec, **platform))
        return handles[-1]

    yield connect
    for handle in handles:
        handle._close_hosts()


@pytest.fixture
def box(connect, source):
    """A handle on two real SSH servers."""
    return connect(source)
