"""Checks calls against the discovery documents that google-api-python-client ships."""

import functools
import json
import re
from pathlib import Path

import googleapiclient

DOCUMENTS = Path(googleapiclient.__file__).parent / "discovery_cache" / "documents"
APIS = [
    ("tpu", "v2"),
    ("tpu", "v2alpha1"),
    ("tpu", "v1"),
    ("oslogin", "v1"),
    ("container", "v1"),
    ("compute", "v1"),
    ("compute", "beta"),
    ("cloudresourcemanager", "v1"),
]
_TYPES = {"string": str, "boolean": bool, "integer": int, "number": (int, float)}
_TYPES |= {"object": dict, "array": list, "any": object}
_FORMATS = {
    "int64": r"-?\d+",
    "uint64": r"\d+",
    "google-duration": r"-?\d+(\.\d{1,9})?s",
    "google-datetime": r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)",
}


class Document:
    """One version of one API."""

    def __init__(self, api, version):
        self.raw = json.loads((DOCUMENTS / f"{api}.{version}.json").read_text(encoding="utf-8"))
        self.schemas = self.raw["schemas"]
        self.methods = [(self._pattern(each), each) for each in _methods(self.raw)]

    def _pattern(self, method):
        path = f"/{self.raw['servicePath']}{method.get('flatPath', method['path'])}"
        return "[^/:]+".join(map(re.escape, re.split(r"\{[^}]+\}", path)))

    def method(self, verb, path):
        for pattern, method in self.methods:
            if method["httpMethod"] == verb and re.fullmatch(pattern, path):
                return method
        return None

    def problems(self, schema, value, where, integer_enums=False):
        """Each way in which a JSON value departs from a schema."""
        schema = self.schemas[schema["$ref"]] if "$ref" in schema else schema
        if "enum" in schema:
            if value not in schema["enum"] and not (integer_enums and type(value) is int):
                yield f"{where}: {value!r} is not one of {schema['enum']}"
        elif where.startswith("request") and schema.get("format") == "int64" and type(value) is int:
            return  # Google takes these as numbers too, as the recordings show.
        elif not isinstance(value, _TYPES[schema["type"]]):
            yield f"{where}: {value!r} is not of type {schema['type']}"
        elif schema["type"] == "string":
            if not re.fullmatch(_FORMATS.get(schema.get("format"), "(?s).*"), value):
                yield f"{where}: {value!r} is not in the format {schema['format']}"
        elif schema["type"] == "array":
            for index, item in enumerate(value):
                yield from self.problems(schema["items"], item, f"{where}[{index}]", integer_enums)
        elif schema["type"] == "object":
            if "@type" in value:
                schema = self.schemas.get(value["@type"].rpartition(".")[2], schema)
            for key in value.keys() - {"@type"}:
                field = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
                if field is None:
                    yield f"{where}: no field {key!r} in {schema.get('id')}"
                else:
                    yield from self.problems(field, value[key], f"{where}.{key}", integer_enums)


def _methods(resource):
    yield from resource.get("methods", {}).values()
    for child in resource.get("resources", {}).values():
        yield from _methods(child)


@functools.cache
def document(api, version):
    return Document(api, version)


def check_request(verb, path, query=None, body=None, *, reply=None, apis=APIS):
    """Fail unless a documented method takes this request and may give this reply.

    Returns the method's id. Enums may be numbers in a request, as Google's clients send them,
    and in a reply only where the request asked for that.
    """
    query = query or {}
    complaints = []
    # The TPU API's v1 and GKE share the paths of operations, so any one document may fit.
    for described in (document(*api) for api in apis):
        if method := described.method(verb, path):
            problems = _problems(described, method, query, body, reply)
            if not problems:
                return method["id"]
            complaints += [f"{method['id']} ({verb} {path}):", *problems]
    raise AssertionError("\n".join(complaints) or f"No discovery document has {verb} {path}")


def _problems(described, method, query, body, reply):
    known = {*described.raw["parameters"], "$alt"}
    known |= {name for name, each in method["parameters"].items() if each["location"] == "query"}
    # Compute Engine v1 recommends returnPartialSuccess in its prose, and lists it only in beta.
    known |= set(re.findall(r"`(\w+)` parameter", method.get("description", "")))
    problems = [f"query: no parameter {name!r}" for name in query.keys() - known]
    if body and "request" not in method:
        problems.append("request: the method takes no body")
    elif body:
        problems += described.problems(method["request"], body, "request", integer_enums=True)
    if reply is not None:
        integer_enums = "enum-encoding=int" in query.get("$alt", "")
        problems += described.problems(method["response"], reply, "reply", integer_enums)
    return problems


def check_call(call, apis=APIS):
    """`check_request` for one of an emulator's `calls`, with its reply if that was a success."""
    reply = call.reply if call.status == 200 else None
    return check_request(call.method, call.path, call.query, call.body, reply=reply, apis=apis)
