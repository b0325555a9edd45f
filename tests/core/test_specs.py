import itertools
import pickle
import subprocess
import sys

import pytest

import tpukit
from tests.scenes import A, B, small
from tpukit import InvalidSpecError, TpukitWarning


def body(spec):
    (request,) = spec.requests()
    return request["body"]


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("v5e-8", "v5litepod-8"),
        ("v5litepod-16", "v5litepod-16"),
        ("V6E-16", "v6e-16"),
        ("tpu-v4-8", "v4-8"),
        ("  v6e - 8 ", "v6e-8"),
        ("TPU v5p-128", "v5p-128"),
    ],
)
def test_a_type_is_read_as_people_type_it(sim, typed, sent):
    assert body(tpukit.tpu(typed))["acceleratorType"] == sent


@pytest.mark.parametrize(
    ("typo", "suggestion"),
    [("v6-16", "v6e-16"), ("v6e16", "v6e-16"), ("v6e-12", "v6e-16"), ("v5lpod-8", "v5litepod-8")],
)
def test_a_typo_gets_a_suggestion(typo, suggestion):
    with pytest.raises(InvalidSpecError, match=f"Did you mean .*'{suggestion}'"):
        tpukit.tpu(typo)


@pytest.mark.parametrize(
    ("name", "chips", "hosts", "topology", "devices", "hbm"),
    [
        ("v2-8", 4, 1, "2x2", 8, 64),
        ("v3-32", 16, 4, "4x4", 32, 512),
        ("v4-32", 16, 4, "2x2x4", 16, 512),
        ("v5litepod-8", 8, 1, "2x4", 8, 128),
        ("v5p-12288", 6144, 1536, "16x16x24", 6144, 583680),
        ("v6e-16", 16, 4, "4x4", 16, 512),
        ("tpu7x-32", 16, 4, "2x2x4", 32, 3072),
    ],
)
def test_the_catalogue_counts_chips_and_vms(name, chips, hosts, topology, devices, hbm):
    row = tpukit.accelerators().set_index("type").loc[name]
    assert (row.chips, row.hosts, row.topology) == (chips, hosts, topology)
    assert (row.devices, row.hbm_gib) == (devices, hbm)


@pytest.mark.parametrize(
    ("spec", "runtime"),
    [
        (tpukit.tpu("v4-8"), "tpu-ubuntu2204-base"),
        (tpukit.tpu("v5e-4"), "v2-alpha-tpuv5-lite"),
        (tpukit.tpu("v6e-8").tensorflow("2.18.0"), "tpu-vm-tf-2.18.0-pjrt"),
        (tpukit.tpu("v6e-16").tensorflow("2.17"), "tpu-vm-tf-2.17.1-pod-pjrt"),
        (tpukit.tpu("v3-8").tensorflow("2.12.0"), "tpu-vm-tf-2.12.0"),
    ],
)
def test_the_runtime_follows_generation_and_framework(sim, spec, runtime):
    assert body(spec)["runtimeVersion"] == runtime


@pytest.mark.parametrize(
    ("spec", "warning"),
    [
        (small("me-west1-a"), "does not list v6e-4 in me-west1-a"),
        (small().runtime("tpu-ubuntu2204-base"), "no usable chips"),
        (small().runtime("something-new"), "not in tpukit's catalogue"),
        (tpukit.tpu("v8e-8").zones(A).runtime("v2-alpha-tpuv8e"), "v8e-8 is not in"),
        (small().network(service_networking=True), "joins the network directly"),
    ],
)
def test_what_the_catalogue_doubts_warns_and_goes_ahead(sim, spec, warning):
    sim.offer("me-west1-a", "v6e-4")
    sim.offer(A, "v8e-8")
    with pytest.warns(TpukitWarning, match=warning):
        assert spec.create().state == "READY"


@pytest.mark.parametrize(
    "verb",
    [
        lambda s: s.name("Upper"),
        lambda s: s.name("ends-"),
        lambda s: s.name("a" * 64),
        lambda s: s.name("line\n"),
        lambda s: s.zones(),
        lambda s: s.zones("us-east5"),
        lambda s: s.zones("../other"),
        lambda s: s.labels(Team="x"),
        lambda s: s.labels(team="a@b.c"),
        lambda s: s.labels({"tpukit-id": "x"}),
        lambda s: s.description("x" * 513),
        lambda s: s.network(cidr_block="10.0.0.0/28"),
        lambda s: s.network(cidr_block="10.0.0.1/29"),
        lambda s: s.network(cidr_block="10.0.0.0/29", service_networking=True),
        lambda s: s.network(external_ips="no"),
        lambda s: s.ttl("8"),
        lambda s: s.ttl(0),
        lambda s: s.ttl(float("nan")),
        lambda s: s.slices(0),
        lambda s: s.topology("4"),
        lambda s: s.tensorflow(2.10),
        lambda s: s.service_account("nobody"),
        lambda s: s.via("gke"),
        lambda s: s.or_else("v4-8"),
    ],
)
def test_a_bad_value_raises_at_the_verb(verb):
    with pytest.raises(InvalidSpecError):
        verb(small())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (small().spot().reserved(), "one tier"),
        (small().reserved().spot(), "one tier"),
        (small().preemptible().queued(), "cannot be preemptible"),
        (small().topology("4x4"), "has 4 chips"),
        (small().flex_start().ttl("8d"), "at most 7 days"),
        (small().tensorflow("2.18.0").runtime("v2-alpha-tpuv6e"), "disagree"),
        (small().tensorflow("2.12.0"), "nearest is tensorflow..2.15.0"),
        (tpukit.tpu("v6e-16").disk("data"), "read_only=True"),
        (tpukit.tpu("v8e-8").zones(A), "no default runtime"),
        (tpukit.tpu("tpu7x-8").via("tpu-api"), "does not have tpu7x"),
        (small().or_else(small().spot().reserved()), "one tier"),
    ],
)
def test_a_bad_combination_raises_before_anything_is_sent(sim, spec, message):
    with pytest.raises(InvalidSpecError, match=message):
        spec.create()
    assert sim.calls == []


def test_verbs_commute_and_leave_the_spec_they_were_called_on():
    verbs = [
        lambda s: s.spot(),
        lambda s: s.ttl("1h"),
        lambda s: s.labels(a="1"),
        lambda s: s.labels(b="2"),
    ]
    base, results = small(), set()
    for order in itertools.permutations(verbs):
        spec = base
        for verb in order:
            spec = verb(spec)
        results.add(spec)
    assert len(results) == 1
    assert base == small() == pickle.loads(pickle.dumps(base))
    with pytest.raises(AttributeError, match="frozen"):
        base.name = "x"


def test_every_verb_reaches_the_request_and_nothing_is_sent(sim):
    spec = (
        tpukit.tpu("v6e-16")
        .name("full")
        .zones(B)
        .zones(A, B)
        .spot()
        .topology("2x8")
        .description("é" * 512)
        .labels(team="a")
        .labels({"run": 7})
        .network("lab", subnetwork="east", external_ips=False, cidr_block="10.2.0.0/29")
        .service_account("trainer@example.org", scopes=["cloud-platform"])
        .disk("data", read_only=True)
        .metadata({"ssh-keys": "own:ssh-rsa AAAA"}, colour="blue")
        .tags("b")
        .tags("a")
        .startup_script("echo hi")
        .secrets(KEY="hunter2")
    )
    (request,) = spec.requests()
    sent, project = request["body"], f"projects/{sim.project}"
    assert request["method"] == "POST"
    assert request["url"] == f"{sim.endpoint}/v2/{project}/locations/{A}/nodes?nodeId=full"
    assert sent["acceleratorConfig"] == {"type": "V6E", "topology": "2x8"}
    assert sent["schedulingConfig"] == {"spot": True}
    assert sent["labels"].items() >= {"team": "a", "run": "7"}.items()
    assert sent["networkConfig"] == {
        "network": "lab",
        "subnetwork": f"{project}/regions/us-east5/subnetworks/east",
    }
    assert sent["cidrBlock"] == "10.2.0.0/29"
    assert sent["serviceAccount"]["scope"] == ["https://www.googleapis.com/auth/cloud-platform"]
    assert sent["dataDisks"] == [
        {"sourceDisk": f"{project}/zones/{A}/disks/data", "mode": "READ_ONLY"}
    ]
    assert sent["metadata"]["ssh-keys"].startswith("own:ssh-rsa AAAA\ntpukit:ssh-ed25519 ")
    assert (sent["metadata"]["startup-script"], sent["tags"]) == ("echo hi", ["a", "b"])
    assert "hunter2" not in f"{request} {spec!r}"
    assert sim.calls == []


def test_importing_and_building_a_spec_loads_nothing_heavy_and_does_nothing():
    program = """
import sys, threading
sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
import tpukit
tpukit.tpu("v6e-16").spot().ttl("8h").pip("jax")
heavy = {"google.auth", "requests", "pandas", "asyncssh", "ipywidgets", "aiohttp", "jax", "yaml"}
print(sorted(heavy & set(sys.modules)), threading.active_count())
"""
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", program], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("[] 1\n", "")
