"""Reads the HTTP exchanges that Config Connector recorded against Google Cloud."""

import json
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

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


def _exchange(text):
    request, status, response = re.split(r"^(\d{3}) [A-Z].*$", text, maxsplit=1, flags=re.M)
    method, url = request.splitlines()[0].split()
    url = urlsplit(url)
    query = dict(parse_qsl(url.query))
    return Exchange(method, url.path, query, _body(request), int(status), _body(response))


def _body(message):
    body = message.strip().partition("\n\n")[2]
    return json.loads(body) if body else None
