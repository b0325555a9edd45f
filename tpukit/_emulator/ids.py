"""Resource ids, request ids and fingerprints."""

from __future__ import annotations

import base64
import hashlib
import json
import secrets
import uuid


def new_id() -> str:
    return str(10**18 + secrets.randbelow(8 * 10**18))


def is_request_id(text: str) -> bool:
    try:
        return uuid.UUID(text).int != 0
    except ValueError:
        return False


def fingerprint(value: object) -> str:
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
    return base64.urlsafe_b64encode(digest[:8]).decode()
