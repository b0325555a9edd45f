"""Queued resources over the wire."""

import uuid

import pytest

from tests.emulator.wire import ZONE, error_of

RESERVATIONS = f"projects/p/locations/{ZONE}/reservations"


def test_a_request_waits_provisions_and_becomes_active(cloud, api, clock):
    cloud.delay(queue=3600, create=120)
    assert api.poll(api.queue(spot={}))["done"]
    assert (api.queue_state(), cloud.nodes()) == ("WAITING_FOR_RESOURCES", [])
    clock.advance(3600)
    assert (api.queue_state(), api.state("q-node")) == ("PROVISIONING", "CREATING")
    clock.advance(120)
    node = api.get("nodes/q-node")
    assert (api.queue_state(), node["state"]) == ("ACTIVE", "READY")
    assert node["schedulingConfig"] == {"spot": True}
    assert node["queuedResource"].split("/")[1].isdigit()
    assert api.get(f"/v2/{node['queuedResource']}")["name"] == f"{api.parent}/queuedResources/q"


def test_a_stockout_ends_at_its_exact_time_however_far_the_clock_jumps(cloud, api, clock):
    cloud.stockout(ZONE, duration=7200)
    cloud.delay(create=100)
    start = clock.now()
    api.queue()
    clock.advance(86400)
    [life] = cloud.history()
    assert (life.created - start, life.ready - start) == (7200, 7300)


def test_a_request_fails_once_its_valid_until_time_has_passed(cloud, api, clock):
    cloud.stockout(duration=7200)
    api.queue(queueingPolicy={"validUntilDuration": "3600s"})
    clock.advance(86400)
    state = api.get("queuedResources/q")["state"]
    assert (state["state"], state["failedData"]["error"]["code"]) == ("FAILED", 4)
    assert cloud.history() == []


def test_a_validity_interval_limits_the_wait_and_not_the_run(api, clock):
    interval = {"startTime": "2027-01-15T09:00:00Z", "endTime": "2027-01-15T10:00:00Z"}
    api.queue(queueingPolicy={"validInterval": interval})
    assert api.queue_state() == "WAITING_FOR_RESOURCES"
    clock.advance(86400)
    assert api.queue_state() == "ACTIVE"


@pytest.mark.parametrize(
    ("state", "script", "plain", "forced"),
    [
        ("WAITING_FOR_RESOURCES", lambda cloud: cloud.stockout(), 200, 200),
        ("PROVISIONING", lambda cloud: cloud.delay(create=60), 400, 400),
        ("ACTIVE", lambda cloud: None, 400, 200),
        ("FAILED", lambda cloud: cloud.fail_late(13, "internal", times=2), 200, 200),
    ],
)
def test_the_state_decides_whether_a_delete_is_accepted(cloud, api, state, script, plain, forced):
    script(cloud)
    for name, force, expected in (("q", "false", plain), ("r", "true", forced)):
        api.queue(name)
        assert api.queue_state(name) == state
        reply = api.send("DELETE", f"queuedResources/{name}", force=force)
        assert reply.status_code == expected
        if expected == 200:
            assert api.status(f"queuedResources/{name}") == api.status(f"nodes/{name}-node") == 404
        else:
            assert error_of(reply)[1] == "FAILED_PRECONDITION"
            assert f"not supported when state is {state}" in error_of(reply)[2]


def test_a_deleted_request_is_never_granted(cloud, api, clock):
    cloud.delay(queue=60)
    api.queue()
    api.ok("DELETE", "queuedResources/q")
    clock.advance(600)
    assert cloud.history() == []


@pytest.mark.parametrize(
    ("cause", "initiator"),
    [
        (lambda api: api.cloud.preempt("q"), "SERVICE"),
        (lambda api: api.cloud.preempt("q-1"), "SERVICE"),
        (lambda api: api.ok("DELETE", "nodes/q-0"), "USER"),
    ],
)
def test_losing_a_node_suspends_the_request_for_good(cloud, api, clock, cause, initiator):
    cloud.delay(delete=30)
    api.queue(slices=2)
    cause(api)
    assert api.queue_state() == "SUSPENDING"
    assert api.send("DELETE", "queuedResources/q", force="true").status_code == 400
    clock.advance(86400)
    cloud.restock()
    state = api.get("queuedResources/q")["state"]
    assert (state["state"], state["stateInitiator"], cloud.nodes()) == ("SUSPENDED", initiator, [])
    assert api.send("POST", "queuedResources/q:reset").status_code == 400
    api.ok("DELETE", "queuedResources/q")


def test_a_dead_request_holds_quota_until_it_is_deleted(cloud, api):
    cloud.quota(16)
    api.queue(slices=2)
    cloud.preempt("q")
    assert api.try_create().status_code == 429
    api.ok("DELETE", "queuedResources/q")
    api.create()


def test_a_zone_holds_twenty_requests(cloud, api):
    cloud.stockout()
    replies = [api.try_queue(f"q{number}") for number in range(21)]
    assert [reply.status_code for reply in replies] == [200] * 20 + [429]
    assert "QueuedResourcePerProjectPerZone" in error_of(replies[-1])[2]


def test_slices_are_numbered_and_each_version_has_its_own_name_for_them(api, alpha):
    alpha.queue(slices=3)
    nodes = api.get("nodes")["nodes"]
    assert [each["name"].rpartition("/")[2] for each in nodes] == ["q-0", "q-1", "q-2"]
    assert all(each["multisliceNode"] for each in nodes)
    [spec] = api.get("queuedResources/q")["tpu"]["nodeSpec"]
    assert spec.keys() == {"parent", "node", "multisliceParams"}


def test_a_repeated_request_id_returns_the_first_operation(api):
    query = {"queuedResourceId": "q", "requestId": str(uuid.uuid4())}
    first, second = (api.ok("POST", "queuedResources", api.request(), **query) for _ in range(2))
    assert first["name"] == second["name"]
    assert api.try_queue().status_code == 409


def test_flex_start_runs_for_its_duration_from_the_grant(cloud, api, alpha, clock):
    flex = {"provisioningModel": "FLEX_START", "runDuration": {"maxRunDuration": "3600s"}}
    assert "Unknown name" in error_of(api.try_queue(**flex))[2]
    cloud.delay(queue=7200)
    alpha.queue(**flex)
    clock.advance(7200 + 3599)
    ends = alpha.get("nodes/q-node")["schedulingConfig"]["terminationTimestamp"]
    assert ends.startswith("2027-01-15T11:00:00")
    clock.advance(1)
    assert (api.queue_state(), cloud.nodes()) == ("SUSPENDED", [])


def test_a_reservation_makes_the_node_reserved(api):
    api.queue(reservationName=f"{RESERVATIONS}/-")
    assert api.get("nodes/q-node")["schedulingConfig"] == {"reserved": True}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"spot": {}, "guaranteed": {}}, "Only one of"),
        ({"spot": {}, "provisioningModel": "STANDARD"}, "cannot be combined"),
        ({"spot": {}, "reservationName": f"{RESERVATIONS}/r"}, "both reserved"),
        ({"provisioningModel": "RESERVATION_BOUND"}, "A target reservation must be specified"),
        ({"reservationName": "bare"}, "reservation_name must be"),
        ({"runDuration": {"maxRunDuration": "60s"}}, "only with the FLEX_START"),
        ({"provisioningModel": 4, "runDuration": {"maxRunDuration": "700000s"}}, "7 days"),
        ({"queueingPolicy": {"validUntilTime": "2020-01-01T00:00:00Z"}}, "in the future"),
        ({"queueingPolicy": {"validUntilDuration": "1h"}}, "Invalid value"),
        ({"slices": 1}, "between 2 and 256"),
        ({"tpu": {}}, "at least one node"),
    ],
)
def test_a_bad_request_is_refused_and_makes_nothing(cloud, alpha, fields, complaint):
    status, _, message = error_of(alpha.try_queue(**fields))
    assert status == 400
    assert complaint in message
    assert cloud.queued_resources() == []
