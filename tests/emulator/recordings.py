"""Reads the HTTP exchanges that Config Connector recorded against Google Cloud."""

import json
import re
from dataclasses import dataclass, replace
from urllib.parse import parse_qsl, urlsplit

import yaml

from tests.outside import SHARED_DATA

RECORDINGS = SHARED_DATA / "recordings"
TPU_RECORDING = "tpu-v2-node-crud-gcloud.log"
PLACEHOLDERS = {
    "projectId": "recorded-project",
    "projectNumber": "123456789012",
    "uniqueId": "recorded",
    "operationID": "operation-recorded",
}


@dataclass(frozen=True)
class Exchange:
    method: str
    path: str
    query: dict
    body: dict | None
    status: int
    reply: dict | None


def read_log(name=TPU_RECORDING, **placeholders):
    """The exchanges of a .log file, with each ${placeholder} filled in."""
    values = PLACEHOLDERS | placeholders
    text = (RECORDINGS / name).read_text(encoding="utf-8")
    text = re.sub(r"\$\{(\w+)\}", lambda match: values.get(match[1], match[1]), text)
    return [_exchange(part.strip()) for part in text.split("\n---\n") if part.strip()]


def read(name, **placeholders):
    """The exchanges of a log or a cassette, with Compute Engine and GKE moved to their v1."""
    exchanges = read_log(name, **placeholders) if name.endswith(".log") else _read_cassette(name)
    return [
        replace(each, path=_on_v1(each.path), reply=json.loads(_on_v1(json.dumps(each.reply))))
        for each in exchanges
    ]


def _on_v1(text):
    return text.replace("/compute/beta/", "/compute/v1/").replace("/v1beta1/", "/v1/")


def _read_cassette(name):
    """A cassette keeps raw ids and times. Its error bodies were replaced, so they are None."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    cassette = yaml.load((RECORDINGS / name).read_text(encoding="utf-8"), loader)
    exchanges = []
    for each in cassette["interactions"]:
        request, response = each["request"], each["response"]
        url, status = urlsplit(request["url"]), response["code"]
        body = json.loads(request["body"] or "null")
        reply = json.loads(response["body"]) if status == 200 else None
        query = dict(parse_qsl(url.query))
        exchanges.append(Exchange(request["method"], url.path, query, body, status, reply))
    return exchanges


def _exchange(text):
    request, status, response = re.split(r"^(\d{3}) [A-Z].*$", text, maxsplit=1, flags=re.M)
    method, url = request.splitlines()[0].split()
    url = urlsplit(url)
    query = dict(parse_qsl(url.query))
    return Exchange(method, url.path, query, _body(request), int(status), _body(response))


def _body(message):
    body = message.strip().partition("\n\n")[2]
    return json.loads(body) if body else None
