"""The public members of a handle that work on its hosts."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec

from tpukit._hosts.lazy_hosts import LazyHosts
from tpukit._locks import delaying_forks
from tpukit._model import rules
from tpukit._model.durations import Duration, parse_duration, parse_timeout
from tpukit._model.spelling import SuggestsMembers
from tpukit.errors import InvalidSpecError

if TYPE_CHECKING:
    from tpukit._hosts.commands.jobs import Job
    from tpukit._hosts.ssh.tunnels import Forward
    from tpukit._model.results import PerHost, Probe, RunResult, Transfer

    Command = str | Sequence[str | os.PathLike[str]]
    AnyPath = str | os.PathLike[str]

P = ParamSpec("P")

WORKER_RANGES = re.compile(r"[0-9]{1,9}(-[0-9]{1,9})?(, ?[0-9]{1,9}(-[0-9]{1,9})?)*")


class _WorkerMethods(SuggestsMembers, ABC):
    """The methods that work on all hosts, or on the chosen workers."""

    _chosen: tuple[int, ...] | None = None

    @property
    @abstractmethod
    def _hosts(self) -> LazyHosts: ...

    def run(
        self,
        command: Command,
        check: bool = True,
        *,
        stream: bool = True,
        timeout: Duration | None = None,
        cwd: AnyPath | None = None,
        env: Mapping[str, object] | None = None,
    ) -> PerHost[RunResult]:
        """Run a command on all hosts in parallel, and return one result per host.

        Args:
            command: Text for bash, or a list of words that no shell interprets.
            check: If the command fails on a host, raise `RemoteError` and soon stop the others.
            stream: Show output as it comes, after the worker's number.
            timeout: After this long, stop the command and raise `WaitTimeoutError`. It counts from
                the command's start. `ssh(timeout=...)` limits the wait for a host.
            cwd: The folder to run in. A relative path starts from the hosts' working folder.
            env: Variables for this command only, on top of the spec's.

        Raises:
            RemoteError: The command failed on a host, or a host could not be reached.
            WaitTimeoutError: The timeout passed first.
            PreemptedError: Google took the hosts back.

        Example:
            results = tpu.run("hostname", timeout="5m")
            print(results[0].stdout)
        """
        seconds, keep = parse_timeout(timeout), self._hosts.on_job_seen
        return self._hosts.open().run(self._chosen, command, check, stream, seconds, cwd, env, keep)

    def call(self, function: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> list[Any]:
        """Call a function on all hosts in parallel, and return the results in worker order.

        Its output is shown here, and device arrays come back as NumPy arrays. If the function
        raises or dies on a host, the others are interrupted and `RemoteError` has the traceback.

        Args:
            function: Any function, also one that is defined in a notebook.
            *args: Its arguments, which are pickled.
            **kwargs: Its keyword arguments.

        Raises:
            RemoteError: The function failed on a host, or a host could not be reached.
            PreemptedError: Google took the hosts back.

        Example:
            squares = tpu.call(lambda x: x * x, 7)
        """
        if not callable(function):
            hint = "run() takes a command." if isinstance(function, str) else None
            raise InvalidSpecError(f"call() takes a function, not {function!r}.", hint=hint)
        return self._hosts.open().calls.perform(self._chosen, "call", function, args, kwargs)

    def restart_python(self) -> None:
        """End the interpreters behind `call` and ``%%tpu``, which releases the chips.

        Raises:
            RemoteError: A host could not be reached.
        """
        self._hosts.open().calls.restart(self._chosen)

    def submit(
        self,
        command: Command,
        name: str | None = None,
        *,
        cwd: AnyPath | None = None,
        env: Mapping[str, object] | None = None,
    ) -> Job:
        """Start a command on each host as a job, which outlives this process.

        Args:
            command: Text for bash, or a list of words that no shell interprets.
            name: The job's name. By default a unique one.
            cwd: The folder to run in. A relative path starts from the hosts' working folder.
            env: Variables for this job only, on top of the spec's.

        Raises:
            ConflictError: A job of that name is still running.
            RemoteError: A host could not be reached.

        Example:
            job = tpu.submit("python train.py", name="train")
            job.wait(timeout="8h")
        """
        record = self._hosts.open().submit(self._chosen, command, name, cwd, env)
        return self._hosts.job(record, submitted=True)

    def jobs(self) -> PerHost[Job]:
        """The jobs on the hosts, whoever submitted them, oldest first.

        Raises:
            RemoteError: A host could not be reached.
        """
        with delaying_forks():
            from tpukit._model.results import PerHost

        return PerHost(map(self._hosts.job, self._hosts.open().jobs(self._chosen)))

    def forward(self, port: int, *, local_port: int = 0) -> Forward:
        """Forward a port of the first worker to localhost.

        Args:
            port: The port on the host.
            local_port: The port on this machine. By default a free one.

        Raises:
            InvalidSpecError: A port is out of range.
            RemoteError: A host could not be reached.
        """
        return self._hosts.open().forward(self._chosen, port, local_port, owner=self._hosts)

    def upload(
        self,
        local: AnyPath,
        remote: AnyPath | None = None,
        *,
        ignore: bool = True,
        delete: bool = False,
    ) -> Transfer:
        """Copy a file or folder to each host, except for files that are there already.

        Args:
            local: The file or folder on this machine.
            remote: The path on the hosts. With a final slash, the folder to copy into. By default
                the copy keeps its name, in the working folder.
            ignore: Skip the files that git ignores. Tracked files are always copied.
            delete: Remove files that an earlier upload of this folder sent and that no longer exist
                here. Files that the hosts made or changed stay.

        Raises:
            TpukitError: The path cannot be read or written, or a host could not be reached.

        Example:
            tpu.upload("train.py", "scripts/")
        """
        return self._hosts.open().upload(self._chosen, local, remote, ignore, delete)

    def download(self, remote: AnyPath, local: AnyPath) -> Transfer:
        """Copy a file or folder from the hosts.

        Args:
            remote: The path on the hosts. A relative path starts from their working folder.
            local: The path on this machine. From several hosts, the copies go to
                ``local/worker-N``.

        Raises:
            TpukitError: The path cannot be read or written, or a host could not be reached.

        Example:
            tpu.run("mkdir -p out && date > out/result.txt")
            tpu.download("out", "results")
        """
        return self._hosts.open().download(self._chosen, remote, local)

    def probe(self, *, timeout: Duration = 20.0) -> PerHost[Probe]:
        """Check each host: whether it answers, its disk and memory, and who holds its chips.

        Args:
            timeout: How long to wait for each host, such as "20s".

        Raises:
            TpukitError: The resource has no running hosts. A silent host is a result, not an error.
        """
        return self._hosts.open().probe(self._chosen, parse_duration(timeout, "timeout", zero=True))

    def ssh_config(self) -> str:
        """Text for OpenSSH's and VS Code's configuration, with each host as ``NAME-WORKER``.

        Raises:
            RemoteError: A host could not be reached.
        """
        return self._hosts.open().ssh_config(self._chosen)

    def workers(self, *numbers: int | str | Iterable[int | str]) -> Workers:
        """Return an object with the same methods, which act on those workers only.

        Args:
            *numbers: Numbers from 0, lists or ranges of them, or text such as "0,2-3".

        Raises:
            InvalidSpecError: There is no such worker.

        Example:
            tpu.workers("0-1").run("hostname")
        """
        chosen = {self._hosts.worker(each) for each in _expanded(rules.flattened(numbers))}
        if not chosen:
            raise InvalidSpecError("workers() needs a number, as in workers(0) or workers('0-1').")
        return Workers(self._hosts, tuple(sorted(chosen)))


def _expanded(workers: Iterable[object]) -> Iterator[object]:
    """The same workers, with text such as ``"0,2-3"`` replaced by its numbers."""
    for each in workers:
        if not isinstance(each, str):
            yield each
            continue
        if not WORKER_RANGES.fullmatch(each):
            raise InvalidSpecError(f"{each!r} is not a list of workers such as '0,2-3'.")
        for part in each.split(","):
            first, _, last = part.partition("-")
            if int(last or first) < int(first):
                raise InvalidSpecError(f"The workers {part!r} are backwards: write {last}-{first}.")
            yield from range(int(first), int(last or first) + 1)


class Workers(_WorkerMethods):
    """Some of a resource's hosts."""

    def __init__(self, hosts: LazyHosts, chosen: tuple[int, ...]) -> None:
        self._all = hosts
        self._chosen = chosen

    @property
    def _hosts(self) -> LazyHosts:
        return self._all

    def __repr__(self) -> str:
        return f"<Workers {', '.join(map(str, self._chosen or ()))} of {self._hosts.name}>"


class HostMethods(_WorkerMethods):
    """The base class of handles with hosts. A subclass supplies `_hosts`."""

    def jax_config(self, worker: int) -> dict[str, Any]:
        """The arguments of ``jax.distributed.initialize`` for a worker, with internal addresses.

        Args:
            worker: The worker's number, from 0.

        Raises:
            InvalidSpecError: There is no such worker.
        """
        from tpukit._hosts import frameworks

        return frameworks.jax_config(self._hosts.source.hosts(), self._hosts.worker(worker))

    def ray(self) -> str:
        """Start Ray on all hosts, as the job ``ray``, and return the head's internal address.

        Raises:
            RemoteError: Ray did not start, or a host could not be reached.
        """
        return self._hosts.open().ray()

    def tf_resolver(self) -> Any:
        """TensorFlow's ``TPUClusterResolver`` for the hosts, with internal addresses.

        Raises:
            TpukitError: TensorFlow is not installed here, or the resource has no running hosts.
        """
        from tpukit._hosts import frameworks

        return frameworks.tf_resolver(self._hosts.source.hosts())


def hosts_of(handle: _WorkerMethods) -> tuple[LazyHosts, tuple[int, ...] | None]:
    """For tpukit's own code: the hosts, and the chosen workers if not all of them."""
    return handle._hosts, handle._chosen  # noqa: SLF001


def run_cell(
    handle: _WorkerMethods, code: str, sent: dict[str, Any], fetched: list[str]
) -> list[Any]:
    """What ``%%tpu`` does."""
    hosts, chosen = hosts_of(handle)
    return hosts.open().calls.perform(chosen, "cell", code, sent, fetched)
