"""Reservations of VMs and of TPUs, bookings, and who uses them."""

import pytest

from tests.emulator.gce import BOUND, Compute, affinity, refusal
from tests.emulator.wire import ZONE
from tpukit._emulator.times import timestamp
from tpukit.errors import ConflictError, InvalidSpecError, NotFoundError

DAY = 86400
STOCKOUT = "ZONE_RESOURCE_POOL_EXHAUSTED"


def booking(clock, chips=16, days=2, **fields):
    start = clock.now() + DAY
    return {
        "name": "b",
        "reservationName": "r",
        "reservationMode": "CALENDAR",
        "planningStatus": "SUBMITTED",
        "specificReservationRequired": True,
        "autoDeleteAutoCreatedReservations": True,
        "timeWindow": {"startTime": timestamp(start), "endTime": timestamp(start + days * DAY)},
        "aggregateReservation": {
            "vmFamily": "VM_FAMILY_CLOUD_TPU_LITE_POD_SLICE_CT6E",
            "reservedResources": [{"accelerator": {"acceleratorCount": chips}}],
        },
        **fields,
    }


def test_matching_vms_use_an_open_reservation_even_in_a_stockout(cloud, gce):
    gce.reserve(count=1)
    gce.create("other-shape", "e2-small")
    gce.create("declines", reservationAffinity={"consumeReservationType": "NO_RESERVATION"})
    gce.create("spot", scheduling={"provisioningModel": "SPOT"})
    assert gce.in_use() == 0
    cloud.stockout()
    assert [gce.failure(gce.create(name)) for name in "ab"] == [None, STOCKOUT]
    assert gce.in_use() == 1
    gce.done("POST", "instances/a/stop")
    assert gce.in_use() == 0


def test_a_specific_reservation_serves_only_those_that_name_it_and_waits_for_them(cloud, gce):
    gce.reserve(specificReservationRequired=True)
    gce.create("unrelated")
    codes = [gce.failure(gce.create(name, reservationAffinity=affinity("r"))) for name in "abc"]
    assert (codes, gce.in_use()) == ([None, None, STOCKOUT], 2)
    assert (
        "in use" in refusal(gce.send("POST", "reservations/r/resize", {"specificSkuCount": 1}))[2]
    )
    assert refusal(gce.send("DELETE", "reservations/r"))[1] == "resourceInUseByAnotherResource"
    for path in ("instances/a", "instances/b", "reservations/r"):
        gce.done("DELETE", path)
    assert cloud.resources("reservations") == []


@pytest.mark.parametrize(
    ("zone", "fields", "complaint"),
    [
        ("us-east5-b", {}, "do not exist in us-east5-b"),
        (ZONE, {"machine_type": "e2-small"}, "machine type n2-standard-2, not e2-small"),
        (ZONE, {"minCpuPlatform": "Intel Ice Lake"}, "minimum CPU platform"),
        (ZONE, {"guestAccelerators": [{"acceleratorType": "t4", "acceleratorCount": 1}]}, "t4"),
        (ZONE, {"scheduling": {"provisioningModel": "SPOT"}}, "cannot use reservations"),
    ],
)
def test_a_vm_that_does_not_match_its_reservation_is_refused(cloud, gce, zone, fields, complaint):
    gce.reserve(specificReservationRequired=True)
    reply = Compute(cloud, zone=zone).try_create(reservationAffinity=affinity("r"), **fields)
    assert complaint in refusal(reply)[2]
    assert cloud.resources("instances") == []


def test_a_shared_reservation_serves_a_project_until_it_is_taken_off(cloud, gce):
    guest = Compute(cloud, project="guest")
    number = guest.get(guest.root)["id"]
    sharing = {"shareType": "SPECIFIC_PROJECTS", "projectMap": {number: {"projectId": number}}}
    gce.reserve(specificReservationRequired=True, shareSettings=sharing)
    use = affinity(f"projects/{cloud.project}/reservations/r")
    guest.create(reservationAffinity=use)
    assert gce.in_use() == 1
    gce.done("PATCH", "reservations/r", {"name": "r"}, paths=f"shareSettings.projectMap.{number}")
    assert "do not exist" in refusal(guest.try_create("b", reservationAffinity=use))[2]


def test_a_reservation_takes_quota_and_stock_and_a_failed_resize_changes_nothing(cloud, gce):
    cloud.quota(4)
    assert gce.failure(gce.reserve("large", 3)) == "QUOTA_EXCEEDED"
    gce.reserve(count=2)
    assert gce.failure(gce.create()) is None
    cloud.stockout()
    cloud.quota(None)
    grow = gce.ok("POST", "reservations/r/resize", {"specificSkuCount": 3})
    assert gce.failure(grow) == STOCKOUT
    (left,) = gce.get("reservations")["items"]
    assert (left["status"], left["specificReservation"]["count"]) == ("READY", "2")
    gce.done("POST", "reservations/r/resize", {"specificSkuCount": 1})


def test_a_reservation_deletes_itself_after_its_duration_and_its_vms_run_on(cloud, clock, gce):
    gce.reserve(deleteAfterDuration={"seconds": 600})
    gce.create()
    assert gce.get("reservations/r")["deleteAtTime"] == timestamp(clock.now() + 600)
    clock.advance(600)
    assert [each["status"] for each in cloud.resources()] == ["RUNNING"]


@pytest.mark.parametrize("seconds", [0, 10**18])
def test_a_duration_that_is_out_of_range_is_refused(cloud, gce, seconds):
    assert "out of range" in refusal(gce.try_reserve(deleteAfterDuration={"seconds": seconds}))[2]
    assert cloud.resources() == []


def test_tpus_cannot_be_reserved_on_demand(cloud, gce):
    assert "do not support TPUs" in refusal(gce.try_reserve(machine_type="ct6e-standard-4t"))[2]
    assert cloud.resources() == []


def test_a_booking_becomes_a_reservation_for_its_window_and_takes_its_tpus_along(cloud, clock, gce):
    gce.done("POST", "futureReservations", booking(clock))
    (booked,) = gce.get("futureReservations")["items"]
    assert (booked["status"]["procurementStatus"], gce.status("reservations/r")) == (
        "APPROVED",
        404,
    )
    clock.advance(DAY)
    assert gce.get("futureReservations/b")["status"]["procurementStatus"] == "FULFILLED"
    cloud.stockout()
    cloud.quota(0)
    gce.slice(scheduling=BOUND, reservationAffinity=affinity("r"))
    assert (gce.topology_state(), gce.in_use()) == ("ACTIVE", 16)
    for collection in ("reservations", "futureReservations"):
        assert len(gce.get(f"aggregated/{collection}")["items"][f"zones/{ZONE}"][collection]) == 1
    assert "commitment" in refusal(gce.send("DELETE", "reservations/r"))[2]
    clock.advance(2 * DAY)
    assert cloud.resources("reservations") == cloud.resources("instances") == []


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"chips": 12}, "number of chips"),
        ({"days": 91}, "1 to 90 days"),
        ({"timeWindow": {}}, "start in the future"),
        ({"planningStatus": "DRAFT"}, "needs SUBMITTED"),
    ],
)
def test_a_bad_booking_is_refused(cloud, clock, gce, fields, complaint):
    assert complaint in refusal(gce.send("POST", "futureReservations", booking(clock, **fields)))[2]
    assert cloud.resources() == []


def test_the_tpu_api_lists_its_reservations_with_their_use(cloud, alpha, documented):
    cloud.add_tpu_reservation("r", ZONE, "v5p-32")
    alpha.create("a", "v5p-8", schedulingConfig={"reserved": True})
    alpha.queue("q", "v5p-16", reservationName=f"{alpha.parent}/reservations/r")
    alpha.create("on-demand", "v5p-8")
    (listed,) = alpha.get(f"/v2alpha1/projects/{cloud.project}/locations/-/reservations")[
        "reservations"
    ]
    standard = listed["standard"]
    assert (standard["size"], standard["capacityUnits"]) == (32, "CORES")
    assert standard["usage"] == {"total": "24"}


def test_a_queued_request_counts_against_the_compute_reservation_that_it_names(cloud, api, gce):
    cloud.add_tpu_reservation("r", ZONE, "v6e-16", api="compute")
    api.queue(reservationName=f"{api.parent}/reservations/r")
    assert gce.in_use() == 8


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda cloud: cloud.add_tpu_reservation("r", ZONE, "v6e-8"), ConflictError),
        (lambda cloud: cloud.add_tpu_reservation("a/b", ZONE, "v6e-8"), InvalidSpecError),
        (lambda cloud: cloud.add_tpu_reservation("x", ZONE, "v6e-8", api="gke"), InvalidSpecError),
        (
            lambda cloud: cloud.add_tpu_reservation("x", ZONE, "v2-8", api="compute"),
            InvalidSpecError,
        ),
        (lambda cloud: cloud.add_cluster("c", "Ohio"), InvalidSpecError),
        (lambda cloud: cloud.busy_cluster("absent", 1), NotFoundError),
        (lambda cloud: cloud.iam_policy({"roles/viewer": "user:a"}), InvalidSpecError),
        (lambda cloud: cloud.resources("disks"), InvalidSpecError),
    ],
)
def test_a_mistaken_script_call_raises_and_changes_nothing(cloud, call, error):
    cloud.add_tpu_reservation("r", ZONE, "v6e-8", api="compute")
    before = cloud.resources()
    with pytest.raises(error):
        call(cloud)
    assert cloud.resources() == before


def test_shared_projects_are_reported_by_number_through_every_change(cloud, api, gce):
    def share(project, *, add):
        entries = {project: {"projectId": project}} if add else {}
        body = {"name": "r", "shareSettings": {"projectMap": entries}}
        gce.done("PATCH", "reservations/r", body, paths=f"shareSettings.projectMap.{project}")
        return gce.get("reservations/r")["shareSettings"]["projectMap"]

    one, two = (api.get(f"/v1/projects/{name}")["projectNumber"] for name in ("one", "two"))
    first = {"one": {"projectId": "one"}}
    gce.reserve(shareSettings={"shareType": "SPECIFIC_PROJECTS", "projectMap": first})
    assert share("two", add=True) == {one: {"projectId": one}, two: {"projectId": two}}
    assert share(one, add=False) == {two: {"projectId": two}}


def test_an_affinity_may_name_a_block_of_the_reservation(gce):
    gce.reserve(specificReservationRequired=True)
    gce.create(reservationAffinity=affinity("r/reservationBlocks/b/reservationSubBlocks/s"))
    assert gce.in_use() == 1


def test_the_tpu_api_uses_a_booking_only_when_bound_to_it(cloud, clock, api, alpha, gce):
    gce.done("POST", "futureReservations", booking(clock))
    clock.advance(DAY)
    assert "reservationMode" not in gce.get("reservations/r")
    assert Compute(cloud, version="beta").get("reservations/r")["reservationMode"] == "CALENDAR"
    named = {"reservationName": f"{api.parent}/reservations/r"}
    for each in (api, alpha):
        assert "RESERVATION_BOUND" in each.try_queue(**named).json()["error"]["message"]
    alpha.queue(**named, provisioningModel="RESERVATION_BOUND")
    assert (alpha.queue_state(), gce.in_use()) == ("ACTIVE", 8)
    clock.advance(2 * DAY)
    assert alpha.queue_state() == "SUSPENDED"
