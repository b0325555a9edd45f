"""What a handle remembers about its hosts after their connections are closed."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass, field

from tpukit._hosts.heard_notices import HeardNotices
from tpukit._hosts.timeouts import Timeouts
from tpukit._model.masking import Mask
from tpukit._model.software import Software, Variables, checked_variables


@dataclass
class HostState:
    """The state of one handle's hosts. It survives when the handle closes and reopens them.

    Attributes:
        timeouts: How long work on these hosts waits for each thing.
        rejoins: Whether work waits out every outage, until the cloud confirms that a host is lost.
        keeps_metrics: Whether these are hosts of the user's own TPU, where the sampler may run.
        reached: Whether a host has ever answered. Until then, silence may be a firewall.
        runs: The worker and id of each detached command that may be left on a host.
        mark: An id in the environment of supervised work, used to find its child processes.
        marked: The workers that have run supervised work.
        interpreters: The workers that have run a call or a cell.
        cut_off_until: For two workers that could not connect, when they may try again.
    """

    timeouts: Timeouts = field(default_factory=Timeouts)
    notices: HeardNotices = field(default_factory=HeardNotices)
    rejoins: bool = False
    keeps_metrics: bool = False
    reached: bool = False
    runs: set[tuple[int, str]] = field(default_factory=set)
    mark: str = field(default_factory=lambda: os.urandom(16).hex())
    marked: set[int] = field(default_factory=set)
    interpreters: set[int] = field(default_factory=set)
    cut_off_until: dict[tuple[int, int], float] = field(default_factory=dict)


def encode_settings(software: Software) -> str:
    """The variables and working folder that `attach` restores, as JSON. Secrets are left out."""
    mask = Mask(value for _, value in software.secrets)
    env = {name: value for name, value in software.env if mask(value) == value}
    return json.dumps({"env": env, "folder": software.workdir.name if software.workdir else ""})


def decode_settings(text: str | bytes) -> tuple[Variables, str] | None:
    """The variables and folder from `encode_settings`, or None if the text is not valid."""
    with contextlib.suppress(ValueError, KeyError):
        record = json.loads(text)
        return tuple(checked_variables(record["env"]).items()), str(record["folder"])
    return None
