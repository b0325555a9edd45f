"""How long work on hosts waits for each thing."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Timeouts:
    """Every time is in seconds. The user's own ``ssh(timeout=...)`` is in `SshOptions`."""

    connect_attempt: float = 15.0
    """For one attempt to log in directly."""
    proxied_connect_attempt: float = 60.0
    """For one attempt to log in through a proxy, a jump host or another host."""
    internal_answer: float = 3.0
    """For the first byte from a host that has only an internal address, before IAP is tried."""
    longest_connect_pause: float = 5.0
    """The pause between attempts doubles up to this."""
    pauses_after_refusal: tuple[float, ...] = (5.0, 30.0)
    """After each refused login; the last pause repeats.

    sshguard bans an address for two minutes at its third refused login. So the third try comes late
    enough for a new key to have arrived, and early enough for the default timeout to outlast a ban.
    """
    keepalive: float = 2.0
    """Between keepalives. A preempted host goes silent, and only these show that it is gone."""
    keepalives_missed: int = 9
    """How many keepalives may go unanswered before the connection is dropped."""
    waiting_notice: float = 10.0
    """Until the user is told that tpukit is waiting for a host."""

    silence: float = 3.0
    """Until a host counts as silent. A live host answers a keepalive well within this."""
    cloud_poll: float = 2.0
    """Between questions to the cloud about a silent host."""
    peer_probe: float = 3.0
    """For another host to reach a silent host, which otherwise counts as dead."""
    peer_probe_pause: float = 10.0
    """Until a silent host that another host has reached is probed again."""
    firewall_recheck: float = 60.0
    """Until hosts that could not reach each other are tested again."""
    peer_connect: float = 1.5
    """For a host to connect to another for an upload. It allows for one lost packet."""
    peer_recheck: float = 600.0
    """How long a host that failed to do so gets its uploads directly."""

    command_grace: float = 15.0
    """After a command or job fails on one host, for the others. They may wait for it for ever."""
    command_start: float = 5.0
    """For a command that is being stopped to finish starting, so that it has a process id."""
    command_kill: float = 2.0
    """Between SIGINT and SIGKILL when a command is stopped."""
    stop_answer: float = 10.0
    """For a host to answer a request to stop processes."""
    discard_answer: float = 10.0
    """For a host to remove a detached command and its output."""
    submit_undo: float = 15.0
    """For the hosts to cancel a job that could not start on all of them."""
    job_status: float = 2.0
    """For slow hosts, when a job is displayed or has already failed on another host."""
    job_poll: float = 30.0
    """How long one request for a job's news stays open on a host."""
    chip_probe: float = 10.0
    """For a host to say who holds its chips, for the hint of an error."""
    metrics_service: float = 4.0
    """For libtpu's metric service to answer on one port."""
    metrics_answer: float = 15.0
    """For the first host to give its metrics, and for the next part of a host's history."""
    metrics_stragglers: float = 6.0
    """After a host has given its metrics, for the next one. The rest are then missing."""
    notice_answer: float = 5.0
    """For a spot host to say whether a preemption notice came during work that has ended."""
    ray_start: float = 300.0
    """For all hosts to join a Ray cluster."""

    call_grace: float = 3.0
    """After a call fails on one host, for the others to end; and again after their interrupt."""
    call_cleanup: float = 60.0
    """For code that has caught the user's interrupt, and may be saving a checkpoint."""
    interrupt_answer: float = 10.0
    """For a host to report the state of a call."""
    late_reply: float = 1.0
    """For the reply of an interrupted call that has already ended on its host."""
    late_output: float = 5.0
    """For a call's output to arrive after its reply."""
    busy_notice: float = 5.0
    """Until the user is told that an earlier call is blocking this one."""
    names_wait: float = 1.0
    """How long Tab waits for the names on a host."""
    names_answer: float = 30.0
    """For a host to send those names, which are then kept for the next Tab."""
    unfinished_notice: float = 15.0
    """After a call ends on one host, until the user is told which hosts have not finished it."""
    output_hold: float = 0.5
    """How long a cell's line waits for the same line from other hosts, to be shown once."""
    jax_check_pauses: tuple[float, ...] = (2, 1, 1, 1, 2, 3, 5, 15, 30, 60)
    """Before each check for JAX on part of a slice. Programs import JAX early, so checks end."""
    jax_stragglers: float = 1.5
    """For the rest of a slice to start JAX too, when it is started on each host in turn."""
