import pytest

from tests.emulator.discovery import check_call


@pytest.fixture
def gke(sim):
    """A zonal and a regional cluster. Every call of the test must fit Google's documents."""
    sim.add_cluster("zonal", "us-east5-a")
    sim.add_cluster("regional", "us-central1")
    yield sim
    for call in sim.calls:
        check_call(call)
