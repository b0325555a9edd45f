"""Slow networks, proxies, replicas that are behind, and causes that come late."""

import collections
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime

import pytest

from tests.emulator.gce import FLEX_START, Compute
from tests.emulator.wire import Api


def test_every_reply_has_the_date_of_the_emulators_clock(cloud, clock, api):
    clock.advance(86400)
    cloud.proxy_page()
    replies = [api.send("GET", path) for path in ("nodes", "nodes", "nodes/absent")]
    replies.append(Api(cloud, token="wrong").send("GET", "nodes"))
    assert [reply.status_code for reply in replies] == [502, 200, 404, 401]
    assert {parsedate_to_datetime(r.headers["Date"]).timestamp() for r in replies} == {clock.now()}


def test_with_latency_requests_take_effect_on_the_way_and_wait_side_by_side(cloud, api):
    cloud.latency(2)
    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        creates = [pool.submit(api.create, name) for name in "ab"]
        while len(cloud.nodes()) < 2:
            time.sleep(0.01)
        assert time.monotonic() - began >= 1
        assert not any(each.done() for each in creates)
    assert time.monotonic() - began >= 2


@pytest.mark.parametrize(("status", "takes_effect"), [(200, False), (504, True)])
def test_a_proxys_page_hides_whether_the_call_took_effect(cloud, api, status, takes_effect):
    cloud.proxy_page(status, method="POST", takes_effect=takes_effect)
    reply = api.try_create()
    assert (reply.status_code, reply.headers["Content-Type"][:9]) == (status, "text/html")
    assert "<html>" in reply.text
    assert (cloud.calls[-1].fault, cloud.calls[-1].reply) == ("proxy page", None)
    assert len(cloud.nodes()) == takes_effect


def test_a_lagging_read_lacks_what_is_new(cloud, clock, api, gce):
    api.create("old")
    gce.create("old")
    clock.advance(10)
    api.create()
    gce.create()
    assert api.state() == "READY"
    cloud.lag_reads(3)
    assert (api.status("nodes/a"), gce.status("instances/a")) == (404, 404)
    assert [each["name"][-4:] for each in api.get("nodes")["nodes"]] == ["/old"]
    (scope,) = gce.get("aggregated/instances")["items"].values()
    assert [each["name"] for each in scope["instances"]] == ["old"]
    clock.advance(3)
    assert (api.state(), gce.state()) == ("READY", "RUNNING")


def test_a_lagging_read_repeats_an_answer_for_no_longer_than_its_lag(cloud, clock, api):
    api.create()
    clock.advance(10)
    cloud.fail(404)
    assert (api.status("nodes/a"), api.state()) == (404, "READY")
    api.ok("DELETE", "nodes/a")
    cloud.lag_reads(3, path="nodes/")
    clock.advance(2)
    assert (api.state(), cloud.nodes()) == ("READY", [])
    clock.advance(2)
    assert api.status("nodes/a") == 404


def test_chaos_draws_pages_and_lagging_reads_only_when_asked(cloud, api):
    api.create()
    cloud.chaos(1, errors=0, rate_limits=0, lost_replies=0, proxy_pages=0.3, lagging_reads=0.3)
    for _ in range(60):
        api.send("GET", "nodes/a")
    statuses = collections.defaultdict(set)
    for call in cloud.calls:
        statuses[call.fault].add(call.status)
    assert statuses.keys() == {None, "proxy page", "lagging read"}
    assert (statuses[None], statuses["lagging read"]) == ({200}, {404})
    assert len(statuses["proxy page"]) > 3


def test_a_failed_node_goes_before_its_operation_says_why(cloud, clock, api):
    cloud.delay(cause=4)
    cloud.stockout()
    operation = api.create()
    assert (api.state(), api.poll(operation)["done"]) == ("DELETING", False)
    clock.advance(2)
    assert (api.status("nodes/a"), api.poll(operation)["done"]) == (404, False)
    clock.advance(2)
    assert api.poll(operation)["error"]["code"] == 8


def test_a_failed_request_loses_its_nodes_before_it_says_why(cloud, clock, api):
    cloud.delay(cause=4)
    cloud.fail_late(13, "an internal error has occurred")
    api.queue()
    assert (api.queue_state(), cloud.nodes()) == ("PROVISIONING", [])
    clock.advance(4)
    assert api.queue_state() == "FAILED"


@pytest.mark.parametrize("wait", [0, 90])
def test_a_failed_vm_stops_and_goes_before_its_operation_says_why(cloud, clock, gce, wait):
    cloud.delay(cause=3)
    cloud.stockout()
    limit = {"scheduling": FLEX_START, "params": {"requestValidForDuration": {"seconds": wait}}}
    operation, seen = gce.create(**(limit if wait else {})), []
    clock.advance(wait)
    for _ in range(3):
        seen += [[each["status"] for each in cloud.resources("instances")]]
        assert gce.poll(operation)["status"] == "RUNNING"
        clock.advance(1)
    assert seen == [["STOPPING"], ["TERMINATED"], []]
    assert gce.failure(operation) == "ZONE_RESOURCE_POOL_EXHAUSTED"


def test_deleting_a_failing_vm_keeps_the_cause_and_spares_its_namesake(cloud, clock):
    gce = Compute(cloud)
    cloud.delay(cause=3)
    cloud.stockout(duration=0.5)
    operation = gce.create()
    gce.done("DELETE", "instances/a")
    clock.advance(0.5)
    gce.create()
    clock.advance(3)
    assert (gce.failure(operation), gce.state()) == ("ZONE_RESOURCE_POOL_EXHAUSTED", "RUNNING")
