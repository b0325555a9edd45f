"""An open dashboard adds no request to a create or a delete, and still follows it."""

import time

import pytest

import tpukit
from tpukit._core.handle import resource_of

SPEC = tpukit.tpu("v6e-8").zones("us-east5-a")


def listings(cloud):
    return sum(call.path.endswith("/aggregated/instances") for call in cloud.calls)


@pytest.mark.parametrize("state", ["CREATING", "DELETING"])
def test_a_change_that_takes_long_makes_the_dashboard_list_no_faster(show, cloud, state):
    SPEC.name("run").create()
    cloud.set_state("run", state)
    screen = show()
    screen.wait_for(state)
    before = listings(cloud)
    for _ in range(15):
        cloud.clock.advance(1)
        time.sleep(0.02)
    assert 1 <= listings(cloud) - before <= 4


def test_what_a_waiter_reads_is_shown_without_another_listing(show, cloud):
    tpu = SPEC.name("run").create()
    cloud.clock.advance(5.1 - cloud.clock.monotonic() % 5)
    screen = show()
    still = type(screen)(screen.widget, type("Stopped", (), {"clock": None}))
    cloud.symptom("run", "LOW_MEMORY")
    screen.wait_for("LOW_MEMORY")
    cloud.symptom("run", "OUT_OF_MEMORY")
    screen.wait_for("OUT_OF_MEMORY")  # A listing has just ended, so the next is seconds away.
    before, resource = listings(cloud), resource_of(tpu)
    cloud.set_state("run", "DELETING")
    resource.context.poller.changed(resource.snapshot.ref)
    tpu.refresh()
    cloud.clock.advance(1.1)
    still.until(lambda: "DELETING" in screen.text)
    assert listings(cloud) == before
