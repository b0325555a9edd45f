"""An open dashboard adds no request to a create or a delete, and still follows it."""

import math
import threading

import pytest

import tpukit
from tests.scenes import eventually
from tpukit._core.handle import resource_of

SPEC = tpukit.tpu("v6e-8").zones("us-east5-a")


def listings(cloud):
    return sum(call.path.endswith("/aggregated/instances") for call in cloud.calls)


@pytest.fixture
def advance(cloud, monkeypatch):
    """Moves the clock only while the poller waits, and returns when it has done what fell due."""
    clock, wakes_at = cloud.clock, [-math.inf]

    def wait(event, seconds, real=clock.wait):
        if threading.current_thread().name != "tpukit-poller":
            return real(event, seconds)
        wakes_at[0] = clock.now() + seconds
        while clock.now() < wakes_at[0] and not event.wait(0.005):
            pass
        wakes_at[0] = -math.inf
        return event.is_set()

    def advance(seconds):
        eventually(lambda: wakes_at[0] > clock.now())
        clock.advance(seconds)
        eventually(lambda: wakes_at[0] > clock.now())

    monkeypatch.setattr(clock, "wait", wait)
    return advance


def wait_in_stopped_time(screen, text):
    eventually(lambda: text in screen.text)


@pytest.mark.parametrize("state", ["CREATING", "DELETING"])
def test_a_change_that_takes_long_makes_the_dashboard_list_no_faster(show, cloud, advance, state):
    SPEC.name("run").create()
    cloud.set_state("run", state)
    screen = show()
    wait_in_stopped_time(screen, state)
    before = listings(cloud)
    for _ in range(15):
        advance(1)
    assert 1 <= listings(cloud) - before <= 4


def test_what_a_waiter_reads_is_shown_without_another_listing(show, cloud, advance):
    tpu = SPEC.name("run").create()
    cloud.clock.advance(5.1 - cloud.clock.monotonic() % 5)
    screen = show()
    cloud.symptom("run", "OUT_OF_MEMORY")
    advance(5)
    # A listing has just ended, so the next is seconds away.
    wait_in_stopped_time(screen, "OUT_OF_MEMORY")
    before, resource = listings(cloud), resource_of(tpu)
    cloud.set_state("run", "DELETING")
    resource.context.poller.changed(resource.snapshot.ref)
    tpu.refresh()
    advance(1.1)
    wait_in_stopped_time(screen, "DELETING")
    assert listings(cloud) == before
