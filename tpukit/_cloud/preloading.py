"""Reading now what calls to Google would read from disk later, for a process that outlives it."""

from __future__ import annotations

import atexit
import importlib
import os
import tempfile
from pathlib import Path

import requests.adapters

# The standard library, requests and google-auth import these on first use.
_LATE_MODULES = (
    "_strptime",
    "concurrent.futures.thread",
    "encodings.ascii",
    "encodings.idna",
    "encodings.latin_1",
    "fcntl" if os.name == "posix" else "msvcrt",
    "gc",
    "netrc",
    "unicodedata",
    "google.auth.compute_engine",
    "google.auth.identity_pool",
    "google.auth.impersonated_credentials",
    "google.oauth2.credentials",
    "google.oauth2.service_account",
)
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def preload(*, compute_client: bool) -> None:
    """`compute_client` is for creating and labelling on Compute Engine, and takes seconds."""
    for name in _LATE_MODULES:
        importlib.import_module(name)
    if compute_client:
        from google.cloud import compute_v1

        for name in compute_v1.__all__:  # Its later releases load each part on first use.
            if name.startswith(("Instance", "ResourcePolic")):
                getattr(compute_v1, name)
    # requests reads the certificate authorities again for each connection.
    adapters = vars(requests.adapters)
    adapters["DEFAULT_CA_BUNDLE_PATH"] = _private_copy(adapters["DEFAULT_CA_BUNDLE_PATH"])
    for name in _BUNDLE_VARIABLES:
        if os.path.isfile(os.environ.get(name, "")):
            os.environ[name] = _private_copy(os.environ[name])


def _private_copy(path: str) -> str:
    """The path of a copy that lasts as long as this process: on Linux, in memory."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        copy = f"/proc/self/fd/{os.memfd_create('authorities')}"
    else:
        descriptor, copy = tempfile.mkstemp(prefix="tpukit-", suffix=".pem")
        os.close(descriptor)
        atexit.register(Path(copy).unlink, missing_ok=True)
    Path(copy).write_bytes(Path(path).read_bytes())
    return copy
