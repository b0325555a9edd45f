"""What is installed and set on a resource's hosts."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Software:
    """Everything about the hosts that travels over SSH, and never through the cloud's API."""
