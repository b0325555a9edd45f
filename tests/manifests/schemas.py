"""Config Connector's schemas, from the outside data."""

import functools

import jsonschema
import yaml

from tests.outside import SHARED_DATA


@functools.cache
def schemas():
    """The stored version of each kind: its apiVersion and its schema."""
    found = {}
    for path in (SHARED_DATA / "crds").glob("*.yaml"):
        crd = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
        version = next(each for each in crd["versions"] if each["storage"])
        schema = version["schema"]["openAPIV3Schema"]
        found[crd["names"]["kind"]] = (f"{crd['group']}/{version['name']}", schema)
    return found


def unknown_fields(value, schema, path=""):
    """Kubernetes would prune these, where JSON Schema lets them pass."""
    if isinstance(value, list):
        return [each for item in value for each in unknown_fields(item, schema["items"], path)]
    known = schema.get("properties")
    return [
        each
        for key in (value if known else ())
        for each in (
            unknown_fields(value[key], known[key], f"{path}.{key}")
            if key in known
            else [f"{path}.{key}"]
        )
    ]


def validate(text):
    manifest = yaml.safe_load(text)
    api_version, schema = schemas()[manifest["kind"]]
    assert manifest["apiVersion"] == api_version
    jsonschema.Draft4Validator(schema).validate(manifest)
    assert not unknown_fields(manifest, schema)
    return manifest
