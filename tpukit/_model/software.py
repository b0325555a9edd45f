"""What is installed and set on a resource's hosts."""

from __future__ import annotations

from dataclasses import dataclass, field

Variables = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class SshOptions:
    """How the hosts are reached.

    Attributes:
        internal_ips: None means internal behind a jump host or proxy, and external otherwise.
        timeout: How long a host may stay unreachable, or refuse a new key, in seconds.
    """

    internal_ips: bool | None = None
    jump: str | None = None
    proxy_command: str | None = None
    timeout: float = 180.0


@dataclass(frozen=True)
class Software:
    """Everything about the hosts that travels over SSH, and never through the cloud's API.

    Attributes:
        pip: Arguments of ``pip install``.
        modules: Absolute paths of local modules and packages that the hosts can import.
    """

    pip: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    env: Variables = ()
    secrets: Variables = field(default=(), repr=False)
    modules: tuple[str, ...] = ()
    ssh: SshOptions = SshOptions()

    @property
    def needs_hosts(self) -> bool:
        """Whether creation has to open SSH."""
        return bool(self.pip or self.setup)
