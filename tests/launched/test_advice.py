"""What a user is told after a preemption, when a supervisor is at work already."""

import pytest

import tpukit
from tests.scenes import small


def test_a_supervised_run_is_not_told_to_use_supervise(sim):
    events = []

    def job(tpu):
        tpu.on("preempted", events.append)
        sim.preempt(tpu.name)
        tpu.refresh()
        raise OSError

    with pytest.raises(tpukit.PreemptedError, match="allow more preemptions") as raised:
        tpukit.supervise(small().spot(), job, max_preemptions=0)
    (event,) = events
    assert "supervise()" not in event.message + str(raised.value)
