"""What can be known of a spec's software before anything is created."""

from __future__ import annotations

import os
from collections.abc import Iterator

from tpukit._model.descriptions import Description
from tpukit._model.findings import Finding, finding_from
from tpukit.errors import InvalidSpecError


def require_usable(description: Description) -> None:
    """Found only during the hosts' set-up, a fault would cost the TPU and its wait in the queue."""
    software = description.software
    wheels = [word for word in software.pip if word.endswith(".whl") and os.path.isabs(word)]
    for path in (*wheels, *software.modules):
        if not os.path.exists(path):
            raise InvalidSpecError(f"{path} does not exist, so the hosts cannot be given it.")


def findings(description: Description) -> Iterator[Finding]:
    """The same for ``check()``."""
    try:
        require_usable(description)
    except InvalidSpecError as error:
        yield finding_from("software", "failed", error)
