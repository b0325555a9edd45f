"""The client against replies that were recorded from GKE."""

import pytest

import tpukit
from tests.core.test_evidence import replay  # noqa: F401
from tests.emulator import recordings

pytestmark = pytest.mark.needs("shared")


class Recorded:
    """Answers with a recording's own replies, for the stage that the pool has reached."""

    def __init__(self, name):
        exchanges = [each for each in recordings.read(name) if each.status == 200]
        of_pool = [each for each in exchanges if "/nodePools" in each.path]
        self.started = {each.method: each for each in of_pool if each.method != "GET"}
        self.pools = [each for each in of_pool if each.method == "GET"]
        self.others = {each.path: each.reply for each in exchanges if each.method == "GET"}
        self.finished = {each.reply.get("operationType"): each.reply for each in exchanges}
        self.cluster = self.others[self.pools[0].path.partition("/nodePools")[0]]
        self.pool = self.operation = None

    def __call__(self, method, path, query):
        if method != "GET":
            stages = {"POST": self.pools[0].reply, "PUT": self.pools[-1].reply, "DELETE": None}
            self.pool, self.operation = stages[method], self.started[method].reply
            return self.operation
        if path.endswith("/clusters"):
            return {"clusters": [self.cluster]}
        if "/operations/" in path:
            return self.finished[self.operation["operationType"]]
        if path == self.pools[0].path and self.pool:
            # Ownership is proved by a label, which the recorded create did not send.
            config = self.pool["config"]
            labels = config.get("resourceLabels", {}) | {"tpukit-id": "1" * 32}
            return self.pool | {"config": config | {"resourceLabels": labels}}
        return None if "/nodePools/" in path else self.others.get(path)


@pytest.mark.parametrize(
    "name",
    ["nodepool-basic.log", "nodepool-advanced-machine-features.log", "nodepool-crud.vcr.yaml"],
)
def test_the_client_reads_the_real_replies_of_a_pools_whole_life(replay, monkeypatch, name):  # noqa: F811
    replay.answer = recorded = Recorded(name)
    replay.RequestHandlerClass.do_PUT = replay.RequestHandlerClass.do_GET
    monkeypatch.setattr("tpukit._model.orders.unique_id", lambda: "1" * 32)
    asked = dict(recorded.started["POST"].body["nodePool"])
    session = tpukit.Session(recorded.pools[0].path.split("/")[3], "token", replay.url)
    spec = session.node_pool(recorded.cluster["name"]).location(recorded.cluster["location"])
    spec = spec.name(asked.pop("name")).fields(asked, initialNodeCount=None)

    pool = spec.create()
    assert (pool.state, pool.zones, pool.size()) == ("RUNNING", ["us-central1-a"], 0)
    assert pool.version == recorded.pools[0].reply["version"]
    assert session.manifests.plan(spec).empty
    assert session.manifests.plan(pool.to_manifest()).empty

    taints = recorded.started["PUT"].body["taints"]["taints"]
    assert pool.update(config={"taints": taints}).fields["config"]["taints"] == taints
    pool.delete()
    assert pool.state == "DELETED"


def test_a_pool_in_error_long_after_its_creation_is_not_taken_for_dead(replay):  # noqa: F811
    recorded = Recorded("nodepool-basic.log")
    ailing = recorded.pools[0].reply | {"status": "ERROR", "statusMessage": "GCE_STOCKOUT"}
    listing = {"clusters": [recorded.cluster | {"nodePools": [ailing]}], "operations": []}
    replay.answer = lambda method, path, query: ailing if "/nodePools/" in path else listing
    pool = tpukit.Session("p", "token", replay.url).attach(ailing["name"], kind="node_pool")
    assert (pool.wait().state, pool.conditions[0].status) == ("ERROR", "False")
