"""Plain HTTP and SSH clients for the emulator's tests, which share nothing with tpukit's own."""

import asyncio
import contextlib
import time

import asyncssh
import psutil
import requests

ZONE = "us-east5-a"
USER = "ada"
KEY = asyncssh.generate_private_key("ssh-ed25519")
PUBLIC_KEY = KEY.export_public_key().decode().strip()


def node(accelerator_type="v6e-8", **fields):
    return {"acceleratorType": accelerator_type, "runtimeVersion": "v2-alpha-tpuv6e", **fields}


class Api:
    """One zone of one project. A path that starts with a slash is taken from the root."""

    def __init__(self, cloud, *, zone=ZONE, project=None, version="v2", token=None):
        self.cloud, self.version = cloud, version
        self.parent = f"projects/{project or cloud.project}/locations/{zone}"
        self.token = token or cloud.token

    def send(self, method, path, body=None, **query):
        path = path if path.startswith("/") else f"/{self.version}/{self.parent}/{path}"
        headers = {"Authorization": f"Bearer {self.token}"}
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method, self.cloud.endpoint + path, json=body, params=query, headers=headers
            )

    def ok(self, method, path, body=None, **query):
        return accepted(self.send(method, path, body, **query))

    def get(self, path, **query):
        return self.ok("GET", path, **query)

    def status(self, path):
        return self.send("GET", path).status_code

    def poll(self, operation):
        return self.get(f"/{self.version}/{operation['name']}")

    def try_create(self, name="a", accelerator_type="v6e-8", **fields):
        return self.send("POST", "nodes", node(accelerator_type, **fields), nodeId=name)

    def create(self, name="a", accelerator_type="v6e-8", **fields):
        return accepted(self.try_create(name, accelerator_type, **fields))

    def request(self, name="q", accelerator_type="v6e-8", *, slices=None, of=None, **fields):
        spec = {"parent": self.parent, "node": node(accelerator_type, **(of or {}))}
        key = "multisliceParams" if self.version == "v2" else "multiNodeParams"
        spec |= {key: {"nodeCount": slices}} if slices else {"nodeId": f"{name}-node"}
        return {"tpu": {"nodeSpec": [spec]}, **fields}

    def try_queue(self, name="q", *args, **kwargs):
        body = self.request(name, *args, **kwargs)
        return self.send("POST", "queuedResources", body, queuedResourceId=name)

    def queue(self, name="q", *args, **kwargs):
        return accepted(self.try_queue(name, *args, **kwargs))

    def state(self, name="a"):
        return self.get(f"nodes/{name}")["state"]

    def queue_state(self, name="q"):
        return self.get(f"queuedResources/{name}")["state"]["state"]

    def guests(self, name="a"):
        """Each worker's guest attributes, by key."""
        workers = self.ok("POST", f"nodes/{name}:getGuestAttributes", {})["guestAttributes"]
        return [{i["key"]: i["value"] for i in each["queryValue"]["items"]} for each in workers]

    def create_with_key(self, name="a", accelerator_type="v6e-8", metadata=None):
        keys = {"ssh-keys": f"{USER}:{PUBLIC_KEY}"}
        self.create(name, accelerator_type, metadata=keys | (metadata or {}))
        return self.guests(name)


def accepted(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def error_of(reply):
    """The HTTP status, the status name and the message of a refusal."""
    error = reply.json()["error"]
    return reply.status_code, error.get("status"), error["message"]


def connect(guest, user=USER, key=KEY):
    """A connection that trusts only the host key in the guest attributes."""
    host_key = asyncssh.import_public_key(f"ssh-ed25519 {guest['ssh-ed25519']}")
    return asyncssh.connect(
        "127.0.0.1",
        int(guest["ssh-port"]),
        username=user,
        client_keys=[key],
        known_hosts=([host_key], [], []),
        config=None,
        agent_path=None,
        gss_host=None,
    )


def on_host(guest, work, **login):
    async def connected():
        async with connect(guest, **login) as connection:
            return await work(connection)

    return asyncio.run(connected())


def run(guest, command, *, check=True, **options):
    return on_host(guest, lambda connection: connection.run(command, check=check, **options))


def run_on_all(guests, command):
    async def one(guest):
        async with connect(guest) as connection:
            result = await connection.run(command)
            assert result.exit_status == 0, result.stderr
            return result.stdout

    async def everywhere():
        return await asyncio.gather(*map(one, guests))

    return asyncio.run(everywhere())


def eventually(condition):
    """Wait for something that another process does. Only the test's own timeout ends the wait."""
    while not (value := condition()):
        time.sleep(0.02)
    return value


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
