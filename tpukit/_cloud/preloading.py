"""Loads the files that calls to Google need, since an upgrade can remove them under a guard."""

from __future__ import annotations

import atexit
import importlib
import os
import tempfile
from pathlib import Path

import requests.adapters

# The standard library, requests, google-auth and tpukit import these on first use.
_LAZILY_IMPORTED = (
    "_strptime",
    "concurrent.futures.thread",
    "encodings.ascii",
    "encodings.idna",
    "encodings.latin_1",
    "fcntl" if os.name == "posix" else "msvcrt",
    "gc",
    "netrc",
    "tenacity",
    "unicodedata",
    "google.auth.compute_engine",
    "google.auth.identity_pool",
    "google.auth.impersonated_credentials",
    "google.oauth2.credentials",
    "google.oauth2.service_account",
)
_CA_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def preload(*, compute_client: bool) -> None:
    """`compute_client` takes seconds, and is needed to create and label on Compute Engine."""
    for name in _LAZILY_IMPORTED:
        importlib.import_module(name)
    if compute_client:
        from google.cloud import compute_v1

        for name in compute_v1.__all__:  # Newer releases load each class on first use.
            if name.startswith(("Instance", "ResourcePolic")):
                getattr(compute_v1, name)
    # requests reads the certificate authorities again for each connection.
    adapters = vars(requests.adapters)
    adapters["DEFAULT_CA_BUNDLE_PATH"] = _private_copy(adapters["DEFAULT_CA_BUNDLE_PATH"])
    for name in _CA_BUNDLE_VARIABLES:
        if os.path.isfile(os.environ.get(name, "")):
            os.environ[name] = _private_copy(os.environ[name])


def _private_copy(path: str) -> str:
    """Copy a file for the life of this process (on Linux, into memory). Returns the new path."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        copy = f"/proc/self/fd/{os.memfd_create('authorities')}"
    else:
        descriptor, copy = tempfile.mkstemp(prefix="tpukit-", suffix=".pem")
        os.close(descriptor)
        atexit.register(Path(copy).unlink, missing_ok=True)
    Path(copy).write_bytes(Path(path).read_bytes())
    return copy
