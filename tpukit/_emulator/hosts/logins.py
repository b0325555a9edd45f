"""Who may log in to a host, by the rules of Google's guest environment."""

from __future__ import annotations

import json
from collections.abc import Mapping

from tpukit._emulator.times import read_timestamp
from tpukit._emulator.world import World


def authorized_keys(world: World, metadata: Mapping[str, str], user: str) -> set[str]:
    """The user's current keys, each as its type and base64 text."""
    now, project = world.timeline.now, world.project_metadata
    if is_on(metadata.get("enable-oslogin", project.get("enable-oslogin"))):
        keys = [
            each.key
            for each in world.login_keys.values()
            if each.user == user and (each.expires is None or now < each.expires)
        ]
    else:
        lines = metadata.get("ssh-keys", "").splitlines()
        if not is_on(metadata.get("block-project-ssh-keys")):
            lines += project.get("ssh-keys", "").splitlines()
        entries = (line.strip().partition(":") for line in lines)
        keys = [key for owner, _, key in entries if owner == user and not _has_expired(key, now)]
    return {" ".join(key.split()[:2]) for key in keys}


def is_on(value: str | None) -> bool:
    return (value or "").lower() in ("true", "1", "y", "yes")


def _has_expired(key: str, now: float) -> bool:
    _, dated, terms = key.partition(" google-ssh ")
    try:
        return bool(dated) and read_timestamp(json.loads(terms)["expireOn"]) <= now
    except (ValueError, KeyError, TypeError):
        return True
