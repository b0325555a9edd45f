"""The results of checking a spec or a set-up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tpukit.errors import TpukitError

Status = Literal["passed", "failed", "warning", "unknown"]


@dataclass(frozen=True)
class Finding:
    """One check, and its result.

    Attributes:
        check: What was checked.
        status: "passed", "failed", "warning" or "unknown". What could not be checked is "unknown".
        detail: What tpukit found.
        fix: What to do about a problem.
    """

    check: str
    status: Status
    detail: str
    fix: str = ""


def finding_from(check: str, status: Status, error: TpukitError) -> Finding:
    said = f" Google said: {error.google_message}" if error.google_message else ""
    return Finding(check, status, error.message + said, error.hint or "")


class Findings(tuple[Finding, ...]):
    """A tuple with a `Finding` for every check that was made."""

    __slots__ = ()

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not any(finding.status == "failed" for finding in self)

    def __repr__(self) -> str:
        lines = []
        for finding in self:
            lines.append(f"{finding.status:8} {finding.check}: {finding.detail}")
            if finding.fix:
                lines.append(f"{'':8} -> {finding.fix}")
        return "\n".join(lines)
