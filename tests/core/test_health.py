import sys
import threading
import time

import pytest

import tpukit
from tests.scenes import A, B, after, eventually, foreign_node, small


def reads(sim, since):
    return [call for call in sim.calls[since:] if call.method == "GET" and "/nodes" in call.path]


def test_symptoms_come_with_worker_time_and_advice(sim):
    tpu = tpukit.tpu("v6e-16").create()
    sim.symptom(tpu.name, "HBM_OUT_OF_MEMORY", worker=2, details="17G")
    (symptom,) = tpu.refresh().symptoms
    assert (symptom.type, symptom.worker_id, symptom.details) == ("HBM_OUT_OF_MEMORY", "2", "17G")
    assert symptom.create_time.timestamp() == pytest.approx(sim.clock.now(), abs=1)
    assert "smaller batch" in symptom.advice


def test_values_newer_than_this_version_are_kept(sim):
    tpu = small().create()
    sim.set_state(tpu.name, "HIBERNATING", health="DROWSY", description="zzz")
    sim.symptom(tpu.name, "BAD_DREAM")
    tpu.refresh()
    assert (tpu.state, tpu.health, tpu.health_description) == ("HIBERNATING", "DROWSY", "zzz")
    assert tpu.symptoms[0].type == "BAD_DREAM"
    assert "does not know HIBERNATING" in tpu.advice


def test_maintenance_is_seen_coming_and_in_the_ready_condition(sim):
    tpu = small().create()
    (ready,) = tpu.conditions
    sim.maintenance(tpu.name, start_in=600, duration=60)
    start = tpu.refresh().upcoming_maintenance.start_time
    assert start.timestamp() == pytest.approx(sim.clock.now() + 600, abs=1)
    assert tpu.conditions == [ready]
    assert (ready.type, ready.status) == ("Ready", "True")
    sim.clock.advance(610)
    (ready,) = tpu.refresh().conditions
    assert (ready.status, ready.reason) == ("False", "UnhealthyMaintenance")
    assert ready.last_transition_time.timestamp() == pytest.approx(sim.clock.now())
    assert "checkpoint" in ready.message


def test_history_lists_each_change_once(sim):
    sim.delay(create=30)
    tpu = small().spot().create()
    sim.symptom(tpu.name, "LOW_MEMORY")
    tpu.refresh().refresh()
    sim.preempt(tpu.name)
    tpu.refresh().delete()
    history = tpu.history()
    assert list(zip(history.event, history.new, strict=True)) == [
        ("state", "CREATING"),
        ("state", "READY"),
        ("health", "HEALTHY"),
        ("symptom", "LOW_MEMORY"),
        ("state", "PREEMPTED"),
        ("preempted", "PREEMPTED"),
        ("state", "DELETED"),
    ]
    assert (history.time[1] - history.time[0]).total_seconds() == pytest.approx(30, abs=1.8)


def test_callbacks_fire_once_without_being_asked_and_a_failing_one_stops_nothing(sim, caplog):
    tpu, seen = small().spot().create(), []
    tpu.on("symptom", lambda event: 1 / 0)
    tpu.on("symptom", sys.exit)
    for kind in ("symptom", "preempted"):
        tpu.on(kind, seen.append)
    sim.symptom(tpu.name, "LOW_MEMORY")
    eventually(lambda: seen, sim)
    sim.fail(503, times=20)
    sim.preempt(tpu.name)
    eventually(lambda: len(seen) > 1, sim)
    tpu.refresh()
    assert [event.type for event in seen] == ["symptom", "preempted"]
    assert "ZeroDivisionError" in caplog.text


def test_nothing_is_polled_while_nobody_watches(sim):
    tpu = small().create()
    stop = tpu.on("state", print)
    before = len(sim.calls)
    eventually(lambda: len(sim.calls) > before, sim)
    stop()
    eventually(lambda: "tpukit-poller" not in [thread.name for thread in threading.enumerate()])
    before = len(sim.calls)
    sim.clock.advance(3600)
    time.sleep(0.05)
    assert len(sim.calls) == before


def test_a_waiter_looks_more_often_than_every_two_seconds(sim):
    sim.delay(create=100)
    small().create()
    assert 65 <= len(reads(sim, 0)) <= 75
    assert sim.clock.now() - sim.history()[0].ready < 2


def test_a_read_that_answers_for_several_is_made_every_second_at_first(sim):
    sim.delay(create=60)
    began = sim.clock.now()
    sim.stockout(duration=45)
    tpukit.tpu("v6e-4").zones("us-east5-a", "us-east5-b").queued().ttl("1h").create()
    times = {int(call.time) - int(began) for call in sim.calls if call.path.endswith("Resources")}
    assert times >= set(range(2, 30))
    assert len(times & set(range(33, 42))) == 6


def test_many_watchers_share_one_listing(sim):
    for index in range(20):
        foreign_node(sim, f"n{index}", (A, B)[index % 2])
    tpus, seen = [tpukit.attach(f"n{index}", (A, B)[index % 2]) for index in range(20)], []
    for tpu in tpus:
        tpu.on("health", seen.append)
        sim.set_state(tpu.name, health="TIMEOUT")
    before = len(sim.calls)
    eventually(lambda: len(seen) == 20, sim)
    assert {call.path.partition("locations/")[2] for call in reads(sim, before)} == {"-/nodes"}


def test_a_ready_tpu_does_not_wait_for_its_operation(sim):
    sim.delay(create=3600)
    after(sim, 20, lambda: sim.set_state("early", "READY"))
    started = sim.clock.now()
    assert small().name("early").create().state == "READY"
    assert sim.clock.now() - started < 30


def test_an_outage_does_not_end_a_wait(sim):
    sim.delay(create=600)
    after(sim, 10, lambda: sim.fail(503, times=None))
    after(sim, 1200, sim.heal)
    assert small().create().state == "READY"


def test_an_unknown_event_is_refused(sim):
    with pytest.raises(tpukit.InvalidSpecError, match="preempted"):
        small().create().on("preemption", print)


def test_a_stockout_after_an_unwaited_create_shows_in_the_condition(sim):
    sim.delay(create=30)
    sim.stockout()
    tpu = small().create(wait=False)
    sim.clock.advance(60)
    assert "no capacity" in tpu.refresh().conditions[0].message
    with pytest.raises(tpukit.CapacityError):
        tpu.wait()
