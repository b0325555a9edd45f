"""The limits on labels and metadata, which are the same in every API."""

from __future__ import annotations

import re

MOST_LABELS = 64
_LONGEST_METADATA_VALUE = 256 * 1024


def is_label(key: str, value: str) -> bool:
    return key[:1].isalpha() and all(
        re.fullmatch(r"[-\w]{0,63}", text) and text == text.lower() for text in (key, value)
    )


def is_metadata_key(key: str) -> bool:
    return bool(re.fullmatch(r"[-\w]{1,128}", key, re.ASCII))


def fits_in_metadata(value: str) -> bool:
    return len(value.encode(errors="replace")) <= _LONGEST_METADATA_VALUE
