"""Each of Google's wordings over the wire: its class, its hint, and whether the search goes on."""

import pytest

import tpukit
from tests.scenes import A, B, creates, everything, small
from tpukit import errors

Denied, Invalid = errors.PermissionDeniedError, errors.InvalidSpecError
SUBNET = "projects/host/regions/us-east5/subnetworks/east"


def info(reason, **metadata):
    kind = "type.googleapis.com/google.rpc.ErrorInfo"
    return [{"@type": kind, "reason": reason, "domain": "googleapis.com", "metadata": metadata}]


def refused(spec):
    with pytest.raises(tpukit.TpukitError) as caught:
        spec.create()
    return caught.value


@pytest.mark.parametrize(
    ("status", "words", "details", "cls", "advice"),
    [
        (403, "The caller does not have permission", None, Denied, "roles/tpu.admin"),
        (
            403,
            f"Permission 'tpu.nodes.create' denied on 'projects/p/locations/{A}/nodes/n'",
            None,
            Denied,
            "You lack tpu.nodes.create",
        ),
        (
            403,
            "No.",
            info("IAM_PERMISSION_DENIED", permission="iam.serviceAccounts.actAs"),
            Denied,
            "roles/iam.serviceAccountUser",
        ),
        (403, "Read access to project 'p' was denied", None, Denied, "project id"),
        (403, "Request had insufficient authentication scopes.", None, Denied, "access scope"),
        (403, "No.", info("ACCESS_TOKEN_SCOPE_INSUFFICIENT"), Denied, "access scope"),
        (
            403,
            "Caller does not have required permission to use project old. Grant the caller the "
            "roles/serviceusage.serviceUsageConsumer role",
            info("USER_PROJECT_DENIED", consumer="projects/old"),
            Denied,
            "set-quota-project emulated-project",
        ),
        (
            403,
            "This API method requires billing to be enabled.",
            info("BILLING_DISABLED", consumer="projects/42"),
            Denied,
            "gcloud billing projects link 42 ",
        ),
        (
            400,
            "Billing account for project '42' is not found. Billing must be enabled.",
            None,
            Invalid,
            "gcloud billing projects link emulated-project ",
        ),
        (
            403,
            "Cloud TPU API has not been used in project 42 before or it is disabled.",
            info("SERVICE_DISABLED", consumer="projects/42", service="tpu.googleapis.com"),
            errors.ApiDisabledError,
            "tpu.googleapis.com --project=42\nIf 42 is not emulated-project, it is the quota",
        ),
        (
            403,
            "No.",
            info("SERVICE_DISABLED", containerInfo="a;b", service="compute.googleapis.com"),
            errors.ApiDisabledError,
            "enable compute.googleapis.com '--project=a;b'",
        ),
        (
            403,
            "Permission denied on resource project typo.",
            info("CONSUMER_INVALID", consumer="projects/typo"),
            Denied,
            "gcloud projects list",
        ),
        (403, "Suspended.", info("CONSUMER_SUSPENDED"), Denied, None),
        (403, "Request is prohibited.", info("SECURITY_POLICY_VIOLATED"), Denied, "perimeter"),
        (
            403,
            "generic::permission_denied: Cloud TPU got permissions denied when trying to access "
            "the customer project. Make sure that the IAM account 'service-42@cloud-tpu.iam."
            "gserviceaccount.com' has the 'Cloud TPU API Service Agent' role",
            None,
            Denied,
            "roles/cloudtpu.serviceAgent",
        ),
        (401, "Request had invalid credentials.", None, errors.AuthenticationError, "TPUKIT_TOKEN"),
    ],
)
def test_what_no_zone_could_mend_ends_the_search(sim, status, words, details, cls, advice):
    sim.fail(status, words, method="POST", times=None, details=details)
    error = refused(small().zones(A, B))
    assert (type(error), error.ends_search, error.google_message) == (cls, True, words)
    assert advice in error.hint if advice else error.hint is None
    assert not any(B in call.path for call in creates(sim))


ONE_ZONE = [
    (3, "Words that nobody has seen.", Invalid, None),
    (7, "Words that nobody has seen.", Denied, None),
    (9, "Words that nobody has seen.", errors.ConflictError, None),
    (7, f"You do not have permission to use v6e in {A}.", Denied, None),
    (
        7,
        f"Required 'compute.subnetworks.use' permission for '{SUBNET}'",
        Denied,
        "administrator of host for roles/compute.networkUser",
    ),
    (
        3,
        "generic::invalid_argument: Accelerator type v6e-4 as preemptible (false) and reserved "
        f"(false) is not available in zone {A}, please contact support.",
        Invalid,
        "another zone, or another tier",
    ),
    (
        3,
        'FLEX_START provisioning model is not supported for accelerator type "v6e-4" '
        f'in location "{A}"',
        Invalid,
        "another zone, or another tier",
    ),
    (
        3,
        'Cloud TPU received a bad request. The field "Network" cannot be "lab": requested '
        "resource not found",
        Invalid,
        "network()",
    ),
    (
        8,
        "You have reached FIREWALLS limit. Please request an increase for the 'Firewall rules' "
        "quota for Compute Engine API",
        errors.QuotaError,
        "Delete what holds the quota",
    ),
    (
        8,
        "You have reached OPERATION_READ_REQUESTS limit. Please request an increase for the "
        "'Operation read requests per minute' quota",
        errors.QuotaError,
        "Wait a minute",
    ),
    (
        9,
        f"Location ZONE:{A} violates constraint constraints/gcp.resourceLocations",
        errors.ConflictError,
        "that the policy allows",
    ),
    (
        9,
        "Constraint constraints/compute.vmExternalIpAccess violated for project 42.",
        errors.ConflictError,
        "external_ips=False",
    ),
    (9, "Instance failed to start due to preemption.", errors.PreemptedError, "Try again"),
    (13, "INSUFFICIENT_CAPACITY", errors.CapacityError, "zones"),
    (13, "Requested minimum count of 1 VMs could not be created", errors.CapacityError, "zones"),
]


@pytest.mark.parametrize(("code", "words", "cls", "advice"), ONE_ZONE)
def test_any_other_refusal_rules_out_one_zone(sim, code, words, cls, advice):
    sim.fail_late(code, words, zone=A, times=None)
    error = refused(small())
    assert (type(error), error.ends_search, error.google_message) == (cls, False, words)
    assert advice in error.hint if advice else error.hint is None
    assert everything(sim) == []
    assert small().zones(A, B).create().zone == B


@pytest.mark.parametrize(("code", "words", "cls", "advice"), ONE_ZONE[:3])
def test_where_all_zones_agree_the_error_keeps_its_class(sim, code, words, cls, advice):
    sim.fail_late(code, words, times=None)
    error = refused(small().zones(A, B))
    assert [type(each) for each in (error, *dict(error.attempts).values())] == [cls] * 3


def test_a_pool_over_its_regional_quota_is_a_quota_error(sim):
    sim.add_cluster("train", A)
    words = (
        "Insufficient regional quota to satisfy request: resource \"CPUS\": request requires '9.0' "
        "and is short '1.0'. project has a quota of '8.0' with '8.0' available."
    )
    sim.fail(403, words, method="POST", times=None)
    error = refused(tpukit.node_pool("train"))
    assert (type(error), error.metric, error.limit) == (errors.QuotaError, "CPUS", 8)
    assert not error.ends_search


def test_an_error_shows_its_operation_as_text():
    error = errors.CloudError("It failed.", operation="operation-<1>")
    assert "Operation: operation-<1>" in str(error)
    assert "Operation: operation-&lt;1&gt;" in error._repr_html_()
