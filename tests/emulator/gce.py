"""Plain HTTP clients for the emulator's Compute Engine, which share nothing with tpukit's own."""

from tests.emulator.wire import PUBLIC_KEY, USER, ZONE, Api, accepted

IMAGE = "projects/debian-cloud/global/images/family/debian-12"
CLOUD_PLATFORM = "https://www.googleapis.com/auth/cloud-platform"
ON_DEMAND = {"onHostMaintenance": "TERMINATE"}
FLEX_START = {
    "provisioningModel": "FLEX_START",
    "instanceTerminationAction": "DELETE",
    "maxRunDuration": {"seconds": 3600},
}
BOUND = {"provisioningModel": "RESERVATION_BOUND", "instanceTerminationAction": "DELETE"}
BULK = {
    "targetSizePolicy": {"mode": "BULK"},
    "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
}


def metadata(items):
    return {"items": [{"key": key, "value": value} for key, value in items.items()]}


LOGIN = {
    "metadata": metadata({"ssh-keys": f"{USER}:{PUBLIC_KEY}", "enable-guest-attributes": "TRUE"}),
    "serviceAccounts": [{"email": "default", "scopes": [CLOUD_PLATFORM]}],
}


def properties(machine_type, **fields):
    return {
        "machineType": machine_type,
        "disks": [{"boot": True, "initializeParams": {"sourceImage": IMAGE}}],
        "networkInterfaces": [{}],
        **fields,
    }


def affinity(name):
    return {
        "consumeReservationType": "SPECIFIC_RESERVATION",
        "key": "compute.googleapis.com/reservation-name",
        "values": [name],
    }


def refusal(reply):
    """The HTTP status, the reason and the message."""
    error = reply.json()["error"]
    return reply.status_code, error["errors"][0]["reason"], error["message"]


class Compute(Api):
    """One zone. A path that starts with a scope is taken from the project."""

    def __init__(self, cloud, *, zone=ZONE, project=None, version="v1", token=None):
        super().__init__(cloud, token=token)
        self.zone, self.region = zone, zone.rpartition("-")[0]
        self.root = f"/compute/{version}/projects/{project or cloud.project}"

    def send(self, method, path, body=None, **query):
        path = path.removeprefix("https://www.googleapis.com")
        if path.startswith(("global", "regions", "zones", "aggregated")):
            path = f"{self.root}/{path}"
        elif not path.startswith("/"):
            path = f"{self.root}/zones/{self.zone}/{path}"
        return super().send(method, path, body, **query)

    def poll(self, operation):
        return self.get(operation["selfLink"])

    def failure(self, operation):
        """The code with which a finished operation failed, or None."""
        operation = self.poll(operation)
        assert operation["status"] == "DONE"
        return operation["error"]["errors"][0]["code"] if "error" in operation else None

    def done(self, method, path, body=None, **query):
        assert self.failure(self.ok(method, path, body, **query)) is None

    def try_create(self, name="a", machine_type="n2-standard-2", **fields):
        body = properties(f"zones/{self.zone}/machineTypes/{machine_type}", name=name, **fields)
        return self.send("POST", "instances", body)

    def create(self, *args, **fields):
        return accepted(self.try_create(*args, **fields))

    def state(self, name="a"):
        return self.get(f"instances/{name}")["status"]

    def guest(self, name="a"):
        items = self.get(f"instances/{name}/getGuestAttributes")["queryValue"]["items"]
        return {each["key"]: each["value"] for each in items}

    def try_reserve(self, name="r", count=2, machine_type="n2-standard-2", **fields):
        specific = {"count": count, "instanceProperties": {"machineType": machine_type}}
        body = {"name": name, "specificReservation": specific, **fields}
        return self.send("POST", "reservations", body)

    def reserve(self, *args, **fields):
        return accepted(self.try_reserve(*args, **fields))

    def in_use(self, name="r"):
        reservation = self.get(f"reservations/{name}")
        if aggregate := reservation.get("aggregateReservation"):
            used = aggregate.get("inUseResources", ())
            return sum(each["accelerator"]["acceleratorCount"] for each in used)
        return int(reservation["specificReservation"]["inUseCount"])

    def add_policy(self, name="s", topology="4x4"):
        workload = {"type": "HIGH_THROUGHPUT", "acceleratorTopology": topology}
        body = {"name": name, "workloadPolicy": workload}
        self.done("POST", f"regions/{self.region}/resourcePolicies", body)

    def try_slice(self, name="s", topology="4x4", size=4, *, group=None, **fields):
        template = properties("ct6e-standard-4t", **{"scheduling": ON_DEMAND, **fields})
        self.done("POST", "global/instanceTemplates", {"name": name, "properties": template})
        self.add_policy(name, topology)
        body = {
            "name": name,
            "targetSize": size,
            "instanceTemplate": f"global/instanceTemplates/{name}",
            "resourcePolicies": {
                "workloadPolicy": f"regions/{self.region}/resourcePolicies/{name}"
            },
        }
        return self.send("POST", "instanceGroupManagers", body | BULK | (group or {}))

    def slice(self, *args, **fields):
        return accepted(self.try_slice(*args, **fields))

    def group_status(self, name="s"):
        return self.get(f"instanceGroupManagers/{name}")["status"]

    def topology_state(self, name="s"):
        applied = self.group_status(name).get("appliedAcceleratorTopologies")
        return applied and applied[0]["state"]

    def members(self, name="s"):
        listed = self.ok("POST", f"instanceGroupManagers/{name}/listManagedInstances")
        return listed.get("managedInstances", [])
