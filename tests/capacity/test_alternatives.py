import pytest

import tpukit
from tests.scenes import A, B, creates, everything

ACCOUNT = "trainer@emulated-project.iam.gserviceaccount.com"
EUROPE = "europe-west4-a"
EAST = "projects/emulated-project/regions/us-east5/subnetworks/east"
ROUTES = {
    "node": lambda: tpukit.tpu("v6e-4"),
    "request": lambda: tpukit.tpu("v6e-4").queued(),
    "vm": lambda: tpukit.tpu("v6e-4").via("compute"),
    "slice": lambda: tpukit.tpu("v6e-16").via("compute"),
}


@pytest.fixture
def lab(sim):
    sim.add_network("lab", {"us-east5": "east", "europe-west4": "west"})
    sim.stockout(accelerator_type="v6e-8")
    return sim


def first():
    return tpukit.tpu("v6e-8").zones(A)


def safe(spec, subnetwork="east"):
    spec = spec.network("lab", subnetwork, external_ips=False).service_account(ACCOUNT)
    return spec.tags("no-ingress").metadata({"block-project-ssh-keys": "true", "note": "mine"})


def granted(cloud):
    """What Google has of the one TPU, by either API."""
    if cloud.nodes():
        (node,) = cloud.nodes()
        network, metadata = node["networkConfig"], node["metadata"]
        public = network.get("enableExternalIps", False)
        account, tags = node["serviceAccount"]["email"], node.get("tags", [])
    else:
        vm = next(each for each in cloud.resources() if each["kind"] == "compute#instance")
        network = vm["networkInterfaces"][0]
        metadata = {item["key"]: item["value"] for item in vm["metadata"]["items"]}
        public = bool(network.get("accessConfigs"))
        account, tags = vm["serviceAccounts"][0]["email"], vm["tags"].get("items", [])
    return {
        "public": public,
        "network": [network[key].rpartition("/")[2] for key in ("network", "subnetwork")],
        "account": account,
        "tags": tags,
        "metadata": sorted(metadata.keys() & {"block-project-ssh-keys", "note"}),
    }


SAFE = {
    "public": False,
    "network": ["lab", "east"],
    "account": ACCOUNT,
    "tags": ["no-ingress"],
    "metadata": ["block-project-ssh-keys"],
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", ["verbs first", "verbs last", "nested", "from compute"])
def test_an_alternative_is_as_private_as_the_spec(lab, route, shape):
    other = ROUTES[route]()
    spec = {
        "verbs first": safe(first()).or_else(other),
        "verbs last": safe(first().or_else(other)),
        "nested": safe(first()).or_else(tpukit.tpu("v6e-8").spot().or_else(other)),
        "from compute": safe(first().via("compute")).or_else(other),
    }[shape].name("n")
    tpu = spec.create()
    assert granted(lab) == SAFE
    assert spec.create().labels["tpukit-id"] == tpu.labels["tpukit-id"]


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(
    ("change", "own"),
    [
        (lambda spec: spec.network(external_ips=True), {"public": True}),
        (lambda spec: spec.network("default"), {"network": ["default", "default"]}),
        (lambda spec: spec.service_account(f"x{ACCOUNT}"), {"account": f"x{ACCOUNT}"}),
        (lambda spec: spec.tags("web"), {"tags": ["web"]}),
    ],
)
def test_an_alternative_keeps_what_it_sets_and_inherits_the_rest(lab, change, own, exported):
    spec = safe(first()).or_else(change(tpukit.tpu("v6e-4")))
    if exported:
        (spec,) = tpukit.manifests.load(spec.to_manifest())
    spec.create()
    assert granted(lab) == SAFE | own


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("subnetwork", ["east", EAST])
def test_in_another_region_it_joins_the_same_network(lab, route, subnetwork):
    safe(first(), subnetwork).or_else(ROUTES[route]().zones(EUROPE)).create()
    assert granted(lab) == SAFE | {"network": ["lab", "west"]}


def test_in_another_zone_of_the_region_it_keeps_the_subnetwork(lab):
    safe(first(), EAST).or_else(tpukit.tpu("v6e-4").zones(B)).create()
    assert creates(lab)[-1].body["networkConfig"] == {"network": "lab", "subnetwork": EAST}


@pytest.mark.filterwarnings("ignore:This races several zones")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("subnetwork", ["east", EAST])
@pytest.mark.parametrize("network", [None, "lab"])
def test_each_zone_gets_the_network_of_the_subnetwork(lab, route, subnetwork, network):
    lab.close_zone(B)
    spec = safe(first()).network(network, subnetwork, external_ips=False)
    spec.or_else(ROUTES[route]().zones(B, EUROPE)).create()
    assert granted(lab) == SAFE | {"network": ["lab", "west"]}


def test_a_subnetwork_whose_network_cannot_be_read_never_becomes_the_default(lab):
    lab.fail(403, "The caller does not have permission", path="subnetworks/east", times=None)
    spec = first().via("compute").network(subnetwork=EAST, external_ips=False)
    lab.close_zone(A)
    with pytest.raises(tpukit.TpukitError, match="its network cannot be read"):
        spec.or_else(tpukit.tpu("v6e-4").zones(EUROPE)).create()
    assert creates(lab) == everything(lab) == []


def test_an_alternative_with_its_own_variables_keeps_the_others_and_the_secrets(cloud):
    cloud.stockout(accelerator_type="v6e-8")
    spec = first().env(KEPT="1", OWN="first", HIDDEN="plain").secrets(TOKEN="s3cret", OPEN="shut")
    other = tpukit.tpu("v6e-4").env(OWN="other", OPEN="open").secrets(HIDDEN="unseen")
    with spec.setup("echo ran > setup.txt").or_else(other) as tpu:
        (result,) = tpu.run("echo $KEPT $OWN $OPEN ${#TOKEN} ${#HIDDEN} $(cat setup.txt)")
        assert result.stdout.split() == ["1", "other", "open", "6", "6", "ran"]
        shown = repr(tpu.run("echo $TOKEN $HIDDEN $OPEN"))
        assert [word in shown for word in ("s3cret", "unseen", "open")] == [False, False, True]


@pytest.mark.parametrize(
    ("own", "proxied"), [({"timeout": 1}, True), ({"internal_ips": False, "timeout": 30}, False)]
)
def test_an_alternative_is_reached_the_same_way_unless_it_names_another(
    cloud, tmp_path, own, proxied
):
    cloud.stockout(accelerator_type="v6e-8")
    spec = first().ssh(proxy_command=f"touch {tmp_path}/proxied")
    with spec.or_else(tpukit.tpu("v6e-4").ssh(**own)) as tpu:
        if proxied:
            with pytest.raises(tpukit.RemoteError):
                tpu.run("true")
        else:
            tpu.run("true")
    assert (tmp_path / "proxied").exists() is proxied
