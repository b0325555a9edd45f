"""A plain HTTP client for the emulator's GKE, which shares nothing with tpukit's own."""

from tests.emulator.gce import Compute
from tests.emulator.wire import ZONE, Api, accepted


class Gke(Api):
    """One cluster, which it adds. A path is taken from that cluster's pools."""

    def __init__(self, cloud, location=ZONE, cluster="c", **settings):
        super().__init__(cloud, zone=location, version="v1")
        self.cluster = f"/v1/{self.parent}/clusters/{cluster}"
        cloud.add_cluster(cluster, location, **settings)

    def send(self, method, path, body=None, **query):
        path = path if path.startswith("/") else f"{self.cluster}/nodePools/{path}".rstrip("/")
        return super().send(method, path, body, **query)

    def poll(self, operation):
        return self.get(f"/v1/{self.parent}/operations/{operation['name']}")

    def done(self, method, path, body=None):
        operation = self.poll(self.ok(method, path, body))
        assert (operation["status"], operation.get("error")) == ("DONE", None)

    def try_create(self, name="p", machine_type="n2-standard-2", nodes=1, config=None, **fields):
        config = {"machineType": machine_type, **(config or {})}
        pool = {"name": name, "initialNodeCount": nodes, "config": config, **fields}
        return self.send("POST", "", {"nodePool": pool})

    def create(self, *args, **fields):
        return accepted(self.try_create(*args, **fields))

    def state(self, name="p"):
        return self.get(name)["status"]

    def sizes(self, name="p"):
        """The number of nodes in each zone, which only Compute Engine knows."""
        links = self.get(name)["instanceGroupUrls"]
        return [Compute(self.cloud).get(link)["targetSize"] for link in links]
