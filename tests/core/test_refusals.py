import pickle

import pytest

import tpukit
from tests.scenes import A, B, colleague, creates, everything, small
from tpukit import errors

EID = " [EID: 0x1f]"
METRIC = "TPUV6EPerProjectPerZoneForTPUAPI"
QUOTA_DETAIL = {
    "@type": "type.googleapis.com/google.rpc.QuotaFailure",
    "violations": [{"description": f"Quota '{METRIC}' exhausted. Limit 8 in zone {A}"}],
}


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize(
    ("code", "phrase", "error", "advice"),
    [
        (8, f'There is no more capacity in the zone "{A}"', errors.CapacityError, "zones"),
        (8, "Insufficient capacity.", errors.CapacityError, "zones"),
        (8, "Insufficient reserved capacity.", errors.CapacityError, "zones"),
        (9, "Insufficient reserved capacity.", errors.CapacityError, "zones"),
        (5, "Reservation not found", errors.CapacityError, "zones"),
        (13, "You have reached IN_USE_ADDRESSES limit.", errors.QuotaError, "external_ips=False"),
        (
            7,
            "User does not have permission to submit requests here for accelerator type v6e-4",
            errors.ZoneUnavailableError,
            B,
        ),
        (3, "A target reservation must be specified", errors.InvalidSpecError, "reserved(name)"),
        (3, "That is not supported while in state PREEMPTED", errors.PreemptedError, "try again"),
        (13, "an internal error has occurred", errors.CloudError, "again"),
    ],
)
def test_a_late_failure_gets_its_class_and_leaves_nothing(sim, queued, code, phrase, error, advice):
    sim.delay(create=5)
    sim.fail_late(code, phrase + EID, times=9)
    with pytest.raises(error) as caught:
        (small().queued() if queued else small()).create()
    assert type(caught.value) is error
    assert phrase + EID in str(caught.value)
    assert advice in caught.value.hint
    assert "your reservation" not in caught.value.hint
    assert len(creates(sim)) == (3 if error in (errors.CloudError, errors.PreemptedError) else 1)
    assert everything(sim) == []


@pytest.mark.parametrize(
    ("status", "phrase", "error", "advice"),
    [
        (
            403,
            "Permission 'tpu.nodes.create' denied on 'x'",
            errors.PermissionDeniedError,
            "tpu.nodes.create. ",
        ),
        (
            403,
            "Permission 'tpu.nodes.get' denied on 'x'",
            errors.PermissionDeniedError,
            "roles/tpu.admin",
        ),
        (
            403,
            "Cloud TPU API has not been used in project 1 before or it is disabled.",
            errors.ApiDisabledError,
            "gcloud services enable tpu.googleapis.com --project=emulated-project",
        ),
        (403, f"Permission denied on 'locations/{A}'", errors.ZoneUnavailableError, "grant"),
        (
            403,
            f"Location {A} is not found or access is unauthorized.",
            errors.ZoneUnavailableError,
            B,
        ),
        (400, f"the accelerator v6e-4 was not found in zone {A}", errors.ZoneUnavailableError, B),
        (400, f'The requested zone "{A}" is not supported', errors.ZoneUnavailableError, B),
        (409, "Resource 'x' already exists", errors.ConflictError, "tpukit ls"),
        (
            401,
            "Request had invalid authentication credentials.",
            errors.AuthenticationError,
            "TPUKIT_TOKEN",
        ),
    ],
)
def test_an_immediate_refusal_gets_its_class_and_no_retry(sim, status, phrase, error, advice):
    sim.fail(status, phrase, method="POST", times=None)
    with pytest.raises(error) as caught:
        small().create()
    assert type(caught.value) is error
    assert phrase in str(caught.value)
    assert advice in caught.value.hint
    assert [call.method for call in sim.calls].count("POST") <= (3 if status == 401 else 1)


@pytest.mark.parametrize(
    ("message", "details", "location"),
    [
        (f"Quota limit '{METRIC}' has been exceeded. Limit: 8 in zone {A}.", None, A),
        (
            f"Quota limit '{METRIC}' has been exceeded. Limit: 8 in region us-east5.",
            None,
            "us-east5",
        ),
        ("Resource exhausted", [QUOTA_DETAIL], A),
    ],
)
def test_a_quota_error_has_its_figures_and_is_not_retried(sim, message, details, location):
    sim.fail(429, message, method="POST", times=None, details=details)
    with pytest.raises(tpukit.QuotaError) as caught:
        small().create()
    assert (caught.value.metric, caught.value.limit, caught.value.location) == (METRIC, 8, location)
    assert len(creates(sim)) == 1


def test_a_quota_error_names_what_holds_the_quota_or_says_that_it_is_too_small(sim):
    sim.quota(8)
    colleague(sim).tpu("v6e-8").zones(A).name("hog").create()
    with pytest.raises(tpukit.QuotaError, match=r"held by hog \(v6e-8, READY\)"):
        small().create()
    with pytest.raises(tpukit.QuotaError, match="8 is below the 16"):
        tpukit.tpu("v6e-16").zones(A).create()


@pytest.mark.parametrize(
    ("status", "message", "times"),
    [
        (429, "Quota exceeded for quota metric 'Creates' and limit 'requests per minute'", 10),
        (500, None, 4),
        (503, None, 4),
    ],
)
def test_rate_limits_and_faults_are_retried_in_the_same_zone(sim, status, message, times):
    sim.fail(status, message, method="POST", times=times)
    assert small().zones(A, B).create().zone == A
    moments = [call.time for call in creates(sim)]
    assert len(moments) == times + 1
    assert moments == sorted(set(moments))


def test_a_lasting_fault_ends_as_a_cloud_error(sim):
    sim.fail(503, times=None)
    with pytest.raises(tpukit.CloudError):
        tpukit.fleet()


@pytest.mark.parametrize("name", [name for name in tpukit.__all__ if name.endswith("Error")])
def test_every_error_is_built_from_a_message_alone(name):
    error = pickle.loads(pickle.dumps(getattr(tpukit, name)("just this")))
    assert isinstance(error, tpukit.TpukitError)
    assert str(error) == "just this"
