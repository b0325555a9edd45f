"""The startup script that enforces a ttl beside the user's own."""

from __future__ import annotations

import functools
import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path

_MARK = "# tpukit: worker 0 deletes this TPU when its ttl runs out."


@functools.cache
def watchdog_source() -> str:
    return Path(__file__).with_name("ttl_watchdog.py").read_text(encoding="utf-8")


def with_watchdog(users_script: str | None, arguments: Sequence[str]) -> str:
    """The watchdog goes first and detaches, so that no failure or hang of the user's stops it."""
    source = watchdog_source()
    lines = [
        "#!/bin/bash",
        _MARK,
        f"python3 - {shlex.join(arguments)} >>~/tpukit-ttl.log 2>&1 {_here_document(source)}",
    ]
    if users_script:
        run = '"$script"' if users_script.startswith("#!") else 'bash "$script"'
        lines += [
            'script=$(mktemp "${TMPDIR:-/tmp}/startup.XXXXXX")',
            "trap 'rm -f \"$script\"' EXIT",
            f'cat >"$script" {_here_document(users_script)}',
            f'chmod +x "$script" && {run}',
        ]
    return "\n".join(lines) + "\n"


def has_watchdog(script: str) -> bool:
    return script.startswith(f"#!/bin/bash\n{_MARK}\n")


def runs(script: str, users_script: str) -> bool:
    """Whether that startup script is the user's, alone or beside the watchdog."""
    return script == users_script or (
        has_watchdog(script) and _here_document(users_script) in script
    )


def _here_document(text: str) -> str:
    # A text cannot hold its own digest, so none can end the document early.
    end = f"END_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    return f"<<'{end}'\n{text.removesuffix(chr(10))}\n{end}"
