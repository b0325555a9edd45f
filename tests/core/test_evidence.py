"""The client against other people's work: Google's documents, a recording, and TensorFlow."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

import tpukit
from tests.emulator import discovery, recordings
from tests.outside import SHARED_DATA
from tests.scenes import A, creates, small


def test_every_request_of_the_client_fits_googles_discovery_documents(sim):
    full = small().name("n").description("d").labels(a="b").tags("t").ttl("1h").disk("d")
    full = full.network("net", "sub", cidr_block="10.0.0.0/29").service_account(
        "a@example.org", ["cloud-platform"]
    )
    sim.lose_reply(method="POST")
    with full.topology("2x2") as tpu:
        tpu.update(labels={"c": "d"}, description="e").extend("1h")
    small().create().stop().start()
    for spec in (
        small().slices(2).spot(),
        small().reserved("r"),
        small().flex_start().slices(2).ttl("1h"),
    ):
        spec.create(timeout="1h").delete()
    small().zones("us-*").check()
    tpukit.fleet()
    used = {discovery.check_call(call) for call in sim.calls if call.path.startswith("/v2")}
    verbs = {method.rpartition("locations.")[2] for method in used}
    assert verbs >= {
        f"nodes.{verb}" for verb in ("create", "get", "list", "patch", "stop", "start", "delete")
    }
    assert verbs >= {f"queuedResources.{verb}" for verb in ("create", "get", "list", "delete")}


@pytest.mark.parametrize("spec", [small().ttl("1h"), small().queued().spot(), small().flex_start()])
def test_requests_shows_what_create_sends(sim, spec):
    def shape(value):
        if isinstance(value, dict):
            return {
                key: shape(each)
                for key, each in value.items()
                if key not in ("tpukit-id", "startup-script")
            }
        return [shape(each) for each in value] if isinstance(value, list) else value

    (shown,) = spec.name("n").requests()
    spec.name("n").create()
    sent = creates(sim)[0]
    assert (urlsplit(shown["url"]).path, shape(shown["body"])) == (sent.path, shape(sent.body))


@pytest.fixture
def replay():
    """Serves `answer(method, path, query)`, and 404 where that gives None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            url = urlsplit(self.path)
            reply = server.answer(self.command, url.path, parse_qs(url.query))
            self.send_response(404 if reply is None else 200)
            self.end_headers()
            self.wfile.write(
                json.dumps(reply or {"error": {"code": 404, "status": "NOT_FOUND"}}).encode()
            )

        do_POST = do_PATCH = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.needs("shared")
def test_the_client_reads_the_real_replies_of_a_nodes_whole_life(replay, monkeypatch):
    create, created, get, _, patch, patched, delete, _ = recordings.read_log()
    _, _, project, _, zone, _, name = get.path.strip("/").split("/")
    node, operation = {}, {}

    def answer(method, path, query):
        if method == "POST":
            # Ownership is proved by a label, which the recorded create did not send.
            node.update(get.reply, labels={"tpukit-id": "1" * 32})
            operation.update(created.reply)
        elif method == "PATCH":
            node.update(patched.reply["response"])
            operation.update(patched.reply)
        elif method == "DELETE":
            node.clear()
        else:
            return (
                operation if "/operations/" in path else node or None if path == get.path else None
            )
        return {"POST": create, "PATCH": patch, "DELETE": delete}[method].reply

    replay.answer = answer
    monkeypatch.setattr("tpukit._model.orders.unique_id", lambda: "1" * 32)
    with (
        tpukit.Session(project, "t", replay.url).tpu("v5p-8").zones(zone).name(name).create() as tpu
    ):
        assert (tpu.state, tpu.health, tpu.api_version) == ("READY", "HEALTHY", "V2")
        assert (tpu.ip_address, tpu.port, tpu.cidr_block) == ("10.20.30.40", 8470, "10.20.30.0/24")
        assert tpu.update(description="new description").description == "new description"
    assert (tpu.state, node) == ("DELETED", {})


@pytest.mark.needs("shared")
def test_the_client_reads_a_node_of_2022_even_with_two_networks_and_a_new_field(replay):
    node = yaml.safe_load((SHARED_DATA / "recordings" / "tpu-vm-describe-v3-8.yaml").read_text())
    node |= {"networkConfigs": [{}, {}], "networkEndpoints": node["networkEndpoints"] * 2, "new": 1}
    replay.answer = lambda method, path, query: node if path.endswith("/nodes/my-tpu") else None
    tpu = tpukit.Session("my-project", "t", replay.url).attach("my-tpu", "us-central1-b")
    assert (tpu.tensorflow_version, len(tpu.network_endpoints)) == ("2.8.0", 1)
    assert tpu.create_time.isoformat() == "2022-06-17T21:32:13.859274+00:00"


def test_listing_goes_zone_by_zone_if_google_refuses_the_wildcard(sim):
    small().name("n").create()
    sim.fail(400, "Invalid location", path="/locations/-/(nodes|queuedResources)", times=None)
    assert list(tpukit.fleet().zone) == [A]
