"""The scripting calls, and the emulator's own life."""

import re
import socket
import subprocess
import sys
import threading

import psutil
import pytest
import requests

from tests.emulator.wire import ZONE, Api, error_of, run
from tpukit._emulator import EmulatedCloud, gateway
from tpukit.errors import ConflictError, InvalidSpecError, NotFoundError, TpukitError


def test_a_stockout_arrives_late_and_only_for_its_type(cloud, api, clock):
    cloud.stockout(ZONE, "V6E-8")
    cloud.delay(create=30)
    operation = api.create()
    api.create("small", "v6e-4")
    assert api.state() == "CREATING"
    clock.advance(30)
    error = api.poll(operation)["error"]
    assert error["code"] == 8
    assert re.match(r"There is no more capacity in the zone .*\[EID: 0x\w+\]$", error["message"])
    assert (api.status("nodes/a"), api.state("small")) == (404, "READY")


def test_restocking_one_zone_leaves_the_others_empty(cloud, api):
    other = Api(cloud, zone="us-east5-b")
    cloud.stockout()
    api.queue()
    other.queue()
    cloud.restock(ZONE)
    assert (api.queue_state(), other.queue_state()) == ("ACTIVE", "WAITING_FOR_RESOURCES")


def test_quota_refuses_at_once_and_is_kept_by_zone_and_tier(cloud, api):
    cloud.quota(8, zone=ZONE)
    api.create()
    reply = api.try_create("b", "v6e-1")
    assert error_of(reply)[:2] == (429, "RESOURCE_EXHAUSTED")
    assert error_of(reply)[2].endswith("has been exceeded. Limit: 8 in zone us-east5-a.")
    assert reply.json()["error"]["details"][0]["@type"].endswith("QuotaFailure")
    api.create("spot", schedulingConfig={"spot": True})
    Api(cloud, zone="us-east5-b").create("big", "v6e-16")


def test_the_rate_limit_passes_with_the_minute(cloud, api, clock):
    cloud.rate_limit(1)
    api.create()
    assert "requests per minute" in error_of(api.try_queue())[2]
    clock.advance(60)
    api.queue()


def test_a_closed_zone_refuses_with_a_policy_violation(cloud, api):
    cloud.close_zone(ZONE)
    error = api.try_create().json()["error"]
    assert (error["code"], error["details"][0]["reason"]) == (403, "LOCATION_POLICY_VIOLATED")


def test_an_unreachable_zone_hides_its_nodes_and_is_named(cloud, api):
    api.create()
    everywhere = Api(cloud, zone="-")
    cloud.unreachable(ZONE)
    assert (everywhere.get("nodes"), api.status("nodes/a")) == ({"unreachable": [ZONE]}, 503)
    cloud.unreachable()
    assert everywhere.get("nodes").keys() == {"nodes"}


def test_a_scripted_failure_meets_only_matching_requests_and_has_no_effect(cloud, api):
    cloud.fail(403, "No.", method="post", path="/nodes$", times=2)
    assert api.get("nodes") == {}
    assert [error_of(api.try_create()) for _ in "12"] == [(403, "PERMISSION_DENIED", "No.")] * 2
    assert cloud.history() == []
    api.create()
    cloud.fail(times=None)
    assert [api.status("nodes/a") for _ in range(5)] == [503] * 5
    cloud.heal()
    assert api.state() == "READY"


def test_a_late_failure_takes_a_request_through_provisioning(cloud, api, clock):
    cloud.delay(create=10)
    cloud.fail_late(13, "an internal error has occurred")
    api.queue()
    assert api.queue_state() == "PROVISIONING"
    clock.advance(10)
    error = api.get("queuedResources/q")["state"]["failedData"]["error"]
    assert (error, cloud.nodes()) == ({"code": 13, "message": "an internal error has occurred"}, [])


@pytest.mark.parametrize(("appear_after", "at_first"), [(0, 200), (90, 404)])
def test_a_create_whose_reply_is_lost_still_happens(cloud, api, clock, appear_after, at_first):
    cloud.lose_reply(method="POST", appear_after=appear_after)
    with pytest.raises(requests.ConnectionError):
        api.create()
    assert api.status("nodes/a") == at_first
    clock.advance(90)
    assert api.state() == "READY"
    assert cloud.calls[0].status is None


def test_chaos_repeats_with_its_seed(cloud, api):
    def outcomes(seed):
        cloud.chaos(seed, errors=0.3, rate_limits=0.2, lost_replies=0.2)
        for _ in range(40):
            try:
                yield api.status("nodes")
            except requests.ConnectionError:
                yield None

    first = list(outcomes(1))
    assert set(first) == {200, 429, 500, 503, None}
    assert first == list(outcomes(1)) != list(outcomes(2))


def test_maintenance_is_announced_happens_and_is_remembered(cloud, api, clock):
    api.create()
    cloud.maintenance("a", start_in=600, duration=60)
    seen = []
    for seconds in (0, 600, 60):
        clock.advance(seconds)
        node = api.get("nodes/a")
        seen.append((node["health"], node.get("upcomingMaintenance", {}).get("maintenanceStatus")))
    assert seen == [("HEALTHY", "PENDING"), ("UNHEALTHY_MAINTENANCE", "ONGOING"), ("HEALTHY", None)]
    assert "maintenance" in node["healthDescription"]


def test_maintenance_that_is_announced_again_replaces_the_first(cloud, api, gce, clock):
    api.create("node")
    gce.create("vm", scheduling={"onHostMaintenance": "TERMINATE"})
    for name in ("node", "vm"):
        cloud.maintenance(name, start_in=10, duration=20)
        cloud.maintenance(name, start_in=20, duration=20)
    seen = []
    for _ in range(4):
        clock.advance(10)
        seen.append((api.get("nodes/node")["health"], gce.state("vm")))
    up, down = ("HEALTHY", "RUNNING"), ("UNHEALTHY_MAINTENANCE", "REPAIRING")
    assert seen == [up, down, down, up]


def test_symptoms_and_unknown_states_are_reported_as_given(cloud, api):
    api.queue("q", "v6e-16", slices=2)
    cloud.symptom("q", "HBM_OUT_OF_MEMORY", worker=5, details="step 7")
    cloud.set_state("q-1", "HIBERNATING", health="DROWSY", description="zzz")
    node = api.get("nodes/q-1")
    assert (node["state"], node["health"], node["healthDescription"]) == (
        "HIBERNATING",
        "DROWSY",
        "zzz",
    )
    assert [(each["workerId"], each["details"]) for each in node["symptoms"]] == [("1", "step 7")]
    cloud.set_state("q", "FAILED")
    assert (api.queue_state(), api.state("q-0")) == ("FAILED", "READY")


def test_a_name_must_mean_one_tpu_that_exists(cloud, api):
    api.create()
    Api(cloud, zone="us-east5-b").create()
    with pytest.raises(InvalidSpecError, match="several places"):
        cloud.preempt("a")
    with pytest.raises(NotFoundError):
        cloud.preempt("b")
    cloud.preempt("a", zone=ZONE)
    assert [each["state"] for each in cloud.nodes()] == ["PREEMPTED", "READY"]
    cloud.stockout()
    api.queue()
    with pytest.raises(ConflictError, match="has no nodes"):
        cloud.preempt("q")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda cloud: cloud.delay(create=5, delete=-1),
        lambda cloud: cloud.delay(create="5m"),
        lambda cloud: cloud.stockout("v6e-8"),
        lambda cloud: cloud.stockout(ZONE, "v6e-7"),
        lambda cloud: cloud.quota(-1),
        lambda cloud: cloud.page_size(0),
        lambda cloud: cloud.fail(200),
        lambda cloud: cloud.fail(path="("),
        lambda cloud: cloud.fail_late(429, "an HTTP status"),
        lambda cloud: cloud.chaos(1, errors=2),
        lambda cloud: cloud.chaos(1, proxy_pages=0.5, lagging_reads=0.5),
        lambda cloud: cloud.latency(-1),
        lambda cloud: cloud.lag_reads("3s"),
        lambda cloud: cloud.proxy_page(100),
        lambda cloud: cloud.add_cluster("c", ZONE, release_channel="regular"),
        lambda cloud: cloud.project_metadata({"enable-oslogin": True}),
    ],
)
def test_a_mistaken_script_raises_and_changes_nothing(cloud, api, mistake):
    with pytest.raises(InvalidSpecError):
        mistake(cloud)
    api.create()
    assert api.state() == "READY"


def test_a_wrong_token_is_refused_and_the_right_one_is_never_recorded(cloud, api):
    assert error_of(Api(cloud, token="wrong").try_create())[:2] == (401, "UNAUTHENTICATED")
    api.get("nodes", access_token=cloud.token)
    assert [(call.method, call.status) for call in cloud.calls] == [("POST", 401), ("GET", 200)]
    assert cloud.token not in repr([cloud, *map(vars, cloud.calls)])
    assert cloud.history() == []


def test_the_record_of_calls_keeps_the_latest(cloud, api, monkeypatch):
    monkeypatch.setattr(gateway, "_MOST_CALLS", 8)
    for number in range(20):
        api.status(f"nodes/n{number}")
    assert len(cloud.calls) <= 8
    assert cloud.calls[-1].path.endswith("/n19")


def test_stopping_leaves_no_folder_thread_or_descriptor():
    def cycle():
        with EmulatedCloud() as cloud:
            run(Api(cloud).create_with_key()[0], "true")
            own = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
            assert {each.laddr.ip for each in own} == {"127.0.0.1"}
        cloud.stop()
        return cloud

    cycle()
    descriptors, threads = psutil.Process().num_fds(), set(threading.enumerate())
    assert not cycle().folder.exists()
    assert psutil.Process().num_fds() <= descriptors
    assert "tpukit-emulator" not in [each.name for each in set(threading.enumerate()) - threads]


def test_a_port_in_use_gets_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cloud = EmulatedCloud(port=taken.getsockname()[1])
        with pytest.raises(TpukitError, match="cannot listen on port"):
            cloud.start()
    assert not cloud.folder.exists()
    with cloud:
        assert Api(cloud).get("nodes") == {}


def test_importing_starts_nothing_and_loads_neither_ssh_nor_googles_packages():
    code = (
        "import sys, threading, tpukit._emulator as e; e.EmulatedCloud();"
        "print(threading.active_count(), {'asyncssh', 'google.auth'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 set()\n", "")
