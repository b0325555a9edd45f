"""The endpoint, project and credentials that a session uses. Nothing here uses the network."""

from __future__ import annotations

import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tpukit._locks import delaying_forks
from tpukit._model import rules
from tpukit.errors import InvalidSpecError

GOOGLE = "https://googleapis.com"


@dataclass(frozen=True)
class Target:
    """A session's arguments, completed from the environment.

    Attributes:
        endpoint: One base URL in place of Google's hosts.
        credentials: Google credentials, a bearer token, or None to look up the default ones.
    """

    project: str | None
    endpoint: str | None
    credentials: Any = field(repr=False)

    @classmethod
    def resolve(cls, project: str | None, credentials: Any, endpoint: str | None) -> Target:
        if endpoint is None and (endpoint := os.environ.get("TPUKIT_ENDPOINT") or None):
            # Never send Google credentials to an address that only an environment variable chose.
            credentials = credentials if isinstance(credentials, str) else None
        if endpoint is not None:
            endpoint = _checked_endpoint(endpoint)
            if credentials is None:
                credentials = os.environ.get("TPUKIT_TOKEN", "")
        if isinstance(credentials, str):
            credentials = credentials.strip()
            if not (credentials.isascii() and credentials.isprintable()):
                raise InvalidSpecError(
                    "The bearer token may contain only printable ASCII characters."
                )
        elif credentials is not None and not hasattr(credentials, "before_request"):
            raise InvalidSpecError(
                f"credentials must be google-auth credentials, not {type(credentials).__name__}."
            )
        project = project or os.environ.get("GOOGLE_CLOUD_PROJECT") or _gcloud_project()
        return cls(rules.project(project) if project else None, endpoint, credentials)

    @property
    def uses_token(self) -> bool:
        """Whether this is a custom endpoint with its own token, and so has no Google account."""
        return self.endpoint is not None and isinstance(self.credentials, str)

    def base(self, service: str) -> str:
        return self.endpoint or f"https://{service}.googleapis.com"


def _checked_endpoint(endpoint: str) -> str:
    try:
        url = urlsplit(rules.text(endpoint, "The endpoint").strip())
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or url.query or url.fragment or url.username:
        raise InvalidSpecError("The endpoint must be a base URL such as 'http://127.0.0.1:8470'.")
    if url.scheme == "http" and not is_loopback(url.hostname or ""):
        raise InvalidSpecError(
            f"Plain HTTP would show the token to the network on the way to {url.hostname}.",
            hint="Use https://, or a loopback address.",
        )
    return url.geturl().rstrip("/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _gcloud_project() -> str | None:
    """gcloud's active project, read from its files: starting gcloud takes a second or more."""
    if project := os.environ.get("CLOUDSDK_CORE_PROJECT"):
        return project
    parent = Path(os.environ.get("APPDATA", "")) if os.name == "nt" else Path.home() / ".config"
    folder = Path(os.environ.get("CLOUDSDK_CONFIG") or parent / "gcloud")
    with delaying_forks():
        import configparser

    settings = configparser.ConfigParser(interpolation=None)
    try:
        active = os.environ.get("CLOUDSDK_ACTIVE_CONFIG_NAME")
        if not active and (folder / "active_config").exists():
            active = (folder / "active_config").read_text(encoding="utf-8").strip()
        settings.read(folder / "configurations" / f"config_{active or 'default'}", encoding="utf-8")
    except (OSError, ValueError, configparser.Error):
        return None
    return settings.get("core", "project", fallback=None)
