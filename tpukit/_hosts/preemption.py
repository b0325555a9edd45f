"""Has spot hosts watch for their preemption notice, and hears of it: see `remote/notices.py`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import shlex
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

from tpukit._hosts import loop
from tpukit._hosts.machines import Machines
from tpukit._hosts.ssh import scripts
from tpukit._hosts.ssh.connections import NETWORK_ERRORS, Link, connect
from tpukit.errors import RemoteError, TpukitError

# The file and the delay of `remote.notices`, which cannot be imported on every client's system.
_FILE = "~/.tpukit/notice"
_SHORTEST_SIGNALLED = 0.3
# Prints an empty line once the host watches, and then the file whenever it changes. A line from the
# client is sent back after one more look at the file. The loop ends when the client has gone.
_LISTEN = f"""
for program in "$forget" "$ensure"; do
  printf %s "$program" | "${{TPUKIT_HOST_PYTHON:-python3}}" -I -S -X utf8 - "$HOME" &>/dev/null
done
echo
while :; do
  [ ! -s {_FILE} ] || [ "$said" = "$(<{_FILE})" ] || {{ said=$(<{_FILE}); echo "$said"; }}
  [ -z "$asked" ] || echo "$asked"
  read -t 1 asked || [ $? -gt 128 ] || exit 0
done
"""


class NoticeWatch:
    """Does nothing on hosts that cannot be preempted. Call only from the hosts' event loop."""

    def __init__(self, machines: Machines) -> None:
        self._machines = machines
        self._notices = machines.pool.state.notices
        self._listeners: dict[Link, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._processes: dict[Link, scripts.RemoteProcess] = {}
        self._questions: dict[Link, dict[str, asyncio.Future[bool]]] = defaultdict(dict)
        self._numbers = itertools.count()
        self._were_warned: set[int] = set()
        self._has_saved: set[int] = set()

    async def start(self) -> None:
        """Start on every host that is connected, in the background."""
        if not self._notices.are_possible:
            return
        self._machines.pool.closers.add(self._close)
        for link in await self._machines.links():
            if link.is_connected and link not in self._listeners:
                ready = asyncio.Event()
                self._listeners[link] = (
                    asyncio.create_task(self._keep_listening(link, ready)),
                    ready,
                )

    def _close(self) -> None:
        for task, _ in self._listeners.values():
            task.cancel()

    @contextlib.asynccontextmanager
    async def over_work(
        self, links: Sequence[Link], note: Callable[[str], None]
    ) -> AsyncIterator[None]:
        """Raise if a notice came during the block, however its work ended."""
        if not self._notices.are_possible:
            yield
            return
        await connect(links, note)
        await self.start()
        began, before = time.monotonic(), self._notices.count
        failure = None
        try:
            yield
        except RemoteError as error:
            failure = error
        if self._notices.count == before and time.monotonic() - began > _SHORTEST_SIGNALLED:
            await loop.together(self._ask(link) for link in links if link.is_connected)
        if self._notices.count > before:
            raise self._notices.error(self._machines.name) from failure
        if failure:
            raise failure

    async def _ask(self, link: Link) -> None:
        """The work may end before the listener has reported. Raises if the host is lost by now."""
        with contextlib.suppress(RemoteError, TimeoutError):
            async with asyncio.timeout(link.timeouts.notice_answer):
                # Before that, nothing has been signalled, and the file may be of an earlier boot.
                is_watching = link in self._listeners and self._listeners[link][1].is_set()
                if is_watching and not await self._ask_listener(link):
                    said = await scripts.shell_output(link, f"cat {_FILE}")
                    self._hear(link, said.decode().partition("\n")[0])

    async def _ask_listener(self, link: Link) -> bool:
        """Have the listener look now, in one round trip. False if it has ended."""
        if link not in self._processes:
            return False
        question, questions = str(next(self._numbers)), self._questions[link]
        answer = questions[question] = asyncio.get_running_loop().create_future()
        try:
            await self._processes[link].send(f"{question}\n".encode())
            return bool(await answer)
        except NETWORK_ERRORS:
            return False
        finally:
            del questions[question]

    def _answer(self, link: Link, questions: Iterable[str], *, has_looked: bool) -> None:
        for answer in map(self._questions[link].get, questions):
            if answer and not answer.done():
                answer.set_result(has_looked)

    def _hear(self, link: Link, line: str) -> None:
        if line == "saved" and link.worker not in self._has_saved:
            self._has_saved.add(link.worker)
            if self._has_saved >= self._were_warned:
                self._notices.on_saved()
        elif " " in line:
            self._were_warned.add(link.worker)
            self._notices.hear(link.worker, line)

    async def _keep_listening(self, link: Link, ready: asyncio.Event) -> None:
        while True:
            # It never dials by itself: an idle handle would otherwise keep asking Google.
            if link.is_connected:
                with contextlib.suppress(TpukitError):
                    await self._listen(link, ready)
            await asyncio.sleep(link.timeouts.cloud_poll)

    async def _listen(self, link: Link, ready: asyncio.Event) -> None:
        unread = bytearray()

        async def take(data: bytes) -> None:
            *lines, unread[:] = (unread + data).split(b"\n")
            ready.set()
            texts = [line.decode(errors="replace") for line in lines]
            for text in texts:
                self._hear(link, text)
            self._answer(link, texts, has_looked=True)

        async with scripts.started(link, _script(), polling=True) as process:
            self._processes[link] = process
            try:
                await process.finish(take, scripts.append_to(bytearray()))
            finally:
                del self._processes[link]
                self._answer(link, self._questions[link], has_looked=False)


@functools.cache
def _script() -> str:
    watch = scripts.program("notices.watch")
    ensure = scripts.program("services.ensure", name="notice", program=watch, stops_first=True)
    forget = scripts.program("notices.forget_earlier_boot")
    return (
        f"ensure={shlex.quote(ensure)}\n[ ! -e {_FILE} ] || forget={shlex.quote(forget)}{_LISTEN}"
    )
